package ledger

import (
	"context"
	"database/sql/driver"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/talos/talos/envelope"
)

// How long a fleet's database may take.
const (
	answerWait = 4 * time.Second // to connect, or for one round trip
	callWait   = 8 * time.Second // for a read or a commit, with all its attempts
	scanWait   = time.Minute     // for one round trip of a verification or a migration
)

type statement struct {
	sql  string // with ? for each argument
	args []driver.Value
}

func (s statement) key() string { return fmt.Sprintf("%s %#v", s.sql, s.args) }

// A table holds the rows of one answer.
type table [][]driver.Value

// A session is a connection to PostgreSQL that sends many statements in one round trip.
type session struct {
	config   *pgconn.Config
	raw      *pgconn.PgConn // nil until it is needed, and after it broke
	prepared map[string]string
	deadline time.Time // of the call; without one, each round trip has scanWait
	vetted   bool      // a snapshot on this connection was sound, so it leads to no promoted standby
	warned   bool
	failure  error // of the last round trip, as pgconn gave it

	writes   []statement      // wait for the commit
	expected []statement      // go with the next query
	answers  map[string]table // to the last that were expected
}

func (s *session) limit() time.Time {
	if s.deadline.IsZero() {
		return time.Now().Add(scanWait)
	}
	return time.Now().Add(min(answerWait, time.Until(s.deadline)))
}

func (s *session) connect() (err error) {
	if s.raw != nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), min(answerWait, time.Until(s.limit())))
	defer cancel()
	config := s.config.Copy()
	config.OnNotice = func(_ *pgconn.PgConn, n *pgconn.Notice) { s.warned = s.warned || n.SeverityUnlocalized == "WARNING" }
	s.prepared = map[string]string{}
	s.raw, err = pgconn.ConnectConfig(ctx, config)
	return err
}

func (s *session) disconnect() {
	if s.raw != nil {
		_ = s.raw.Conn().SetDeadline(time.Now().Add(10 * time.Millisecond))
		_ = s.raw.Close(context.Background())
		s.raw, s.vetted = nil, false
	}
}

// reset drops what is not sent, and ends a transaction that is open.
func (s *session) reset() {
	s.writes, s.expected, s.answers = nil, nil, nil
	if failure := s.failure; s.raw != nil && s.raw.TxStatus() != 'I' {
		if s.script("ROLLBACK") != nil {
			s.disconnect()
		}
		s.failure = failure
	}
}

// query answers from what was expected, or else asks.
func (s *session) query(q statement) (table, error) {
	if found, ok := s.answers[q.key()]; ok {
		return found, nil
	}
	asked := append(s.expected, q) //nolint:gocritic // s.expected is given up
	tables, err := s.exchange(asked...)
	if s.expected = nil; err != nil {
		return nil, err
	}
	if len(asked) > 1 {
		s.answers = map[string]table{}
		for i, q := range asked {
			s.answers[q.key()] = tables[i]
		}
	}
	return tables[len(asked)-1], nil
}

// trip makes one round trip.
func (s *session) trip(talk func() error) error {
	if s.failure = s.connect(); s.failure == nil {
		_ = s.raw.Conn().SetDeadline(s.limit()) // cheaper than a context
		s.warned = false
		if s.failure = talk(); s.failure != nil && (s.code() == "" || s.code() == readOnly || s.raw.IsClosed()) {
			s.disconnect()
		}
	}
	return s.refusal()
}

// script runs statements that have no arguments.
func (s *session) script(sql string) error {
	return s.trip(func() error { return s.raw.Exec(context.Background(), sql).Close() })
}

// exchange runs statements. Unless they say otherwise, they are one transaction, which is committed.
func (s *session) exchange(statements ...statement) (tables []table, err error) {
	err = s.trip(func() error {
		p := s.raw.StartPipeline(context.Background())
		binaryFormat := []int16{1}
		var unconfirmed []string
		for _, q := range statements {
			values, types := make([][]byte, len(q.args)), make([]uint32, len(q.args))
			for i, arg := range q.args {
				values[i], types[i] = encode(arg)
			}
			if s.prepared[q.sql] == "" {
				s.prepared[q.sql], unconfirmed = envelope.NewID(), append(unconfirmed, q.sql)
				p.SendPrepare(s.prepared[q.sql], numbered(q.sql), types)
			}
			p.SendQueryPrepared(s.prepared[q.sql], values, binaryFormat, binaryFormat)
		}
		for err = p.Sync(); err == nil; {
			var result any
			if result, err = p.GetResults(); err != nil {
				break
			}
			switch result := result.(type) {
			case *pgconn.StatementDescription:
				unconfirmed = unconfirmed[1:]
			case *pgconn.ResultReader:
				var found table
				found, err = decode(result)
				tables = append(tables, found)
			default:
				if len(tables) != len(statements) {
					err = errors.New("its answer is incomplete")
				}
				return errors.Join(err, p.Close())
			}
		}
		for _, sql := range unconfirmed {
			delete(s.prepared, sql)
		}
		_ = p.Close() // a failure closes the connection, which trip sees
		return err
	})
	return tables, err
}

func numbered(sql string) string {
	for n := 1; strings.Contains(sql, "?"); n++ {
		sql = strings.Replace(sql, "?", "$"+strconv.Itoa(n), 1)
	}
	return sql
}

// The types of PostgreSQL that the ledger uses.
const (
	typeBool, typeBytes, typeInt, typeText = 16, 17, 20, 25
	typeByteses, typeTexts, typeInts       = 1001, 1009, 1016
)

func encode(value driver.Value) (data []byte, kind uint32) {
	switch value := value.(type) {
	case bool:
		if value {
			return []byte{1}, typeBool
		}
		return []byte{0}, typeBool
	case int64:
		return binary.BigEndian.AppendUint64(nil, uint64(value)), typeInt
	case string:
		return append([]byte{}, value...), typeText
	case []int64:
		return encodeArray(value, typeInt), typeInts
	case []string:
		return encodeArray(value, typeText), typeTexts
	case [][]byte:
		return encodeArray(value, typeBytes), typeByteses
	}
	if data, _ = value.([]byte); data == nil {
		data = []byte{} // nil would be NULL
	}
	return data, typeBytes
}

// encodeArray writes one dimension without NULLs, whose first index is 1.
func encodeArray[T int64 | string | []byte](values []T, kind uint32) (data []byte) {
	for _, n := range []uint32{1, 0, kind, uint32(len(values)), 1} {
		data = binary.BigEndian.AppendUint32(data, n)
	}
	for _, value := range values {
		element, _ := encode(value)
		data = append(binary.BigEndian.AppendUint32(data, uint32(len(element))), element...)
	}
	return data
}

func decode(result *pgconn.ResultReader) (found table, err error) {
	for result.NextRow() {
		fields, values := result.FieldDescriptions(), make([]driver.Value, len(result.Values()))
		for i, data := range result.Values() {
			switch {
			case data == nil || i >= len(fields):
			case fields[i].DataTypeOID == typeInt && len(data) == 8:
				values[i] = int64(binary.BigEndian.Uint64(data))
			case fields[i].DataTypeOID == typeText:
				values[i] = string(data)
			default:
				values[i] = append([]byte{}, data...)
			}
		}
		found = append(found, values)
	}
	_, err = result.Close()
	return found, err
}

// The errors of PostgreSQL that the ledger tells apart.
const (
	duplicateKey, readOnly, overtaken, deadlock, lockTimeout = "23505", "25006", "40001", "40P01", "55P03"
	noTable, noFunction, noSchema                            = "42P01", "42883", "3F000"
	noRole, wrongPassword, noDatabase                        = "28000", "28P01", "3D000"
	badStartUp, noSetting                                    = "08P01", "42704"
)

// code is that of the last failure, if the server reported it.
func (s *session) code() string {
	if e, ok := errors.AsType[*pgconn.PgError](s.failure); ok {
		return e.Code
	}
	return ""
}

// refusal gives the last failure its reason, and leaves the password out.
func (s *session) refusal() error {
	if s.failure == nil {
		return nil
	}
	cause, next := s.failure.Error(), checkDatabase
	switch code := s.code(); {
	case code == noTable || code == noFunction || code == noSchema:
		return envelope.Refuse(envelope.LedgerMissing, "the database holds no fleet, or only part of one: "+envelope.Escape(s.oneLine(cause)),
			"check the URL; restore a backup if you have one, then run `talos ledger recover`")
	case code == badStartUp || code == noSetting:
		next = connectDirectly
	case code == noRole || code == wrongPassword || code == noDatabase:
		answer, _ := errors.AsType[*pgconn.PgError](s.failure) // without the attempts that came before
		cause, next = answer.Message, "correct the user, the password or the database in the URL, which a host keeps in "+FleetFile
	case code == "" && (strings.HasSuffix(cause, "refused TLS connection") || strings.Contains(cause, "x509")):
		next = "give the database a certificate for that name, and name your own CA with sslrootcert=/PATH in the URL"
	}
	return errUnusable(s.oneLine(cause), next)
}

// oneLine tells attempts that failed alike only once.
func (s *session) oneLine(cause string) string {
	if s.config.Password != "" {
		cause = strings.ReplaceAll(cause, s.config.Password, "***")
	}
	return strings.Join(strings.Fields(strings.Join(slices.Compact(strings.Split(cause, "\n")), " ")), " ")
}

const (
	checkDatabase   = "check that it is up and takes durable writes, then try again"
	connectDirectly = "connect to PostgreSQL itself, not through a pooler such as PgBouncer"
)

func errDatabase(cause string) error { return errUnusable(cause, checkDatabase) }

func errUnusable(cause, next string) error {
	return envelope.Refuse(envelope.LedgerUnavailable, "the fleet's database cannot be used: "+envelope.Escape(cause), next)
}
