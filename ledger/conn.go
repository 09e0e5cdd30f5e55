package ledger

import (
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"iter"
	"net/url"
	"runtime"

	"github.com/mattn/go-sqlite3"
)

// A conn is one connection, to SQLite or to PostgreSQL. After a statement fails it runs no other and finds no rows, until
// finish returns that failure in place of whatever was concluded in between.
type conn struct {
	raw *sqlite3.SQLiteConn
	pg  *session // in place of raw
	err error

	retiring bool // it may read a file that was migrated
}

// dialRaw opens a file that exists.
func dialRaw(path, options string) (*sqlite3.SQLiteConn, error) {
	uri := url.URL{Scheme: "file", Path: path, RawQuery: "mode=rw&_mutex=no&" + options}
	opened, err := new(sqlite3.SQLiteDriver).Open(uri.String())
	if err != nil {
		return nil, refusal(err)
	}
	raw := opened.(*sqlite3.SQLiteConn)
	runtime.SetFinalizer(raw, nil) // it would close the connection: see mainFile.disconnect
	return raw, nil
}

// dial opens a ledger's database for durable commits. Even with an error, a connection that it
// returns is the caller's to close.
func dial(path string) (*conn, error) {
	raw, err := dialRaw(path, fmt.Sprintf("_sync=FULL&_stmt_cache_size=32&_busy_timeout=%d", lockWait.Milliseconds()))
	if err != nil {
		return nil, err
	}
	c := &conn{raw: raw}
	c.exec("PRAGMA wal_autocheckpoint=0; PRAGMA journal_size_limit=4194304") // see Ledger.prepareWAL
	const full = 2
	if c.row("PRAGMA journal_mode=WAL").text(0) != "wal" || c.row("PRAGMA synchronous").int(0) != full {
		c.fail(errors.New("SQLite does not grant a WAL with full syncs here"))
	}
	return c, c.finish(nil)
}

func (c *conn) close() error { return refusal(c.raw.Close()) }

func (c *conn) fail(err error) {
	if c.err == nil {
		c.err = refusal(err)
	}
}

// finish rolls back what is not committed. It returns the first failure, or else err.
func (c *conn) finish(err error) error {
	if c.pg != nil {
		c.pg.reset()
	} else if !c.raw.AutoCommit() {
		_, failure := c.raw.Exec("ROLLBACK", nil)
		c.fail(failure)
	}
	if c.err != nil {
		err, c.err = c.err, nil
	}
	return err
}

// exec runs statements and returns how many rows the last one changed. PostgreSQL gets them only
// with the commit, and so has changed none.
func (c *conn) exec(statements string, args ...driver.Value) int64 {
	if c.err != nil {
		return 0
	}
	if c.pg != nil {
		c.pg.writes = append(c.pg.writes, statement{statements, args})
		return 0
	}
	result, err := c.raw.Exec(statements, args)
	if err != nil {
		c.fail(err)
		return 0
	}
	changed, _ := result.RowsAffected() // never fails
	return changed
}

// rows yields the rows of a query. Each is valid until the next.
func (c *conn) rows(query string, args ...driver.Value) iter.Seq[row] {
	return func(yield func(row) bool) {
		if c.err != nil {
			return
		}
		if c.pg != nil {
			found, err := c.pg.query(statement{query, args})
			c.fail(err)
			for i := 0; i < len(found) && c.err == nil && yield(row{c, found[i]}); {
				i++
			}
			return
		}
		rows, err := c.raw.Query(query, args)
		if err != nil {
			c.fail(err)
			return
		}
		defer func() { c.fail(rows.Close()) }()
		r := row{c, make([]driver.Value, len(rows.Columns()))}
		for c.err == nil {
			if err := rows.Next(r.values); err != nil {
				if !errors.Is(err, io.EOF) {
					c.fail(err)
				}
				return
			}
			if !yield(r) {
				return
			}
		}
	}
}

// expect names a query that is likely to follow, so that many share one round trip to PostgreSQL.
func (c *conn) expect(query string, args ...driver.Value) {
	if c.pg != nil {
		c.pg.expected = append(c.pg.expected, statement{query, args})
	}
}

// row returns the first row of a query, which may not be found.
func (c *conn) row(query string, args ...driver.Value) row {
	for r := range c.rows(query, args...) {
		return r
	}
	return row{conn: c}
}

// A row is one result. Reading a column that is absent or of another type fails the connection.
type row struct {
	conn   *conn
	values []driver.Value
}

func (r row) found() bool       { return r.values != nil }
func (r row) int(i int) int64   { return column[int64](r, i) }
func (r row) text(i int) string { return column[string](r, i) }
func (r row) blob(i int) []byte { return column[[]byte](r, i) }

func column[T int64 | string | []byte](r row, i int) (value T) {
	ok := false
	if i < len(r.values) {
		value, ok = r.values[i].(T)
	}
	if !ok {
		r.conn.fail(errCorrupt("a row is missing or malformed"))
	}
	return value
}
