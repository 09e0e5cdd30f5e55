package audit

import (
	"bufio"
	"cmp"
	"encoding/csv"
	"fmt"
	"io"
	"strconv"
	"strings"
	"unicode"

	"github.com/go-json-experiment/json"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/ledger"
)

// A format writes entries. Its writer keeps the first error.
type format interface {
	add(*Entry) error
	end() error
}

// Write writes what matches as table, json, csv or html, in constant memory, and returns how many
// entries that was.
func (q Query) Write(to io.Writer, name string, log *ledger.Ledger) (count int, err error) {
	out := bufio.NewWriterSize(to, 64<<10)
	var f format
	switch name {
	case "table":
		f = newTable(out)
	case "json":
		f = jsonLines{out}
	case "csv":
		f = newSheet(out)
	case "html":
		f = &report{out: out, query: q}
	default:
		return 0, envelope.Refuse(envelope.BadInput, "there is no format "+envelope.Quote(name), "choose table, json, csv or html")
	}
	for entry, err := range q.Entries(log) {
		if err == nil {
			err = f.add(&entry)
		}
		if count++; err != nil {
			return count, err
		}
	}
	return count, cmp.Or(f.end(), out.Flush())
}

type jsonLines struct{ *bufio.Writer }

func (j jsonLines) add(e *Entry) error {
	return cmp.Or(json.MarshalWrite(j, e, json.Deterministic(true)), j.WriteByte('\n'))
}

func (jsonLines) end() error { return nil }

// A table has fixed columns, since fitting them would take all the rows at once.
type table struct{ io.Writer }

const tableRow = "%-20s %7s %-9s %-18s %-4s %-10s %-10s %-10s %-10s %s\n"

func newTable(out io.Writer) table {
	fmt.Fprintf(out, tableRow, "TIME", "ENTRY", "VERDICT", "REASON", "EXIT", "ISSUER", "TENANT", "AGENT", "APPROVERS", "WHAT")
	return table{out}
}

func (t table) add(e *Entry) error {
	cell := func(value string) string {
		if value == "" {
			return "-"
		}
		return word(value)
	}
	_, err := fmt.Fprintf(t, tableRow, e.Date, strconv.FormatInt(e.Index, 10), e.status(), cell(string(e.Reason)), cmp.Or(e.ending(), "-"),
		cell(e.Issuer), cell(e.Tenant), cell(e.Agent), cmp.Or(e.approvers(signerName), "-"), e.what())
	return err
}

func (table) end() error { return nil }

type sheet struct{ *csv.Writer }

func newSheet(out io.Writer) sheet {
	s := sheet{csv.NewWriter(out)}
	_ = s.Write(strings.Fields("time entry verdict reason exit_code ended_by issuer key tenant agent session decision approvers approver_keys what grant envelope evidence"))
	return s
}

func (s sheet) add(e *Entry) error {
	cells := []string{
		e.Date, strconv.FormatInt(e.Index, 10), e.status(), string(e.Reason), e.exitCode(), e.EndedBy, e.Issuer, e.Key, e.Tenant, e.Agent, e.Session,
		e.Decision, e.approvers(signerName), e.approvers(signerKey), e.what(), words(e.Grant), string(e.Envelope), e.Evidence,
	}
	for i, cell := range cells {
		cells[i] = inert(envelope.Escape(cell))
	}
	return s.Write(cells)
}

func (s sheet) end() error {
	s.Flush()
	return s.Error()
}

// inert puts an apostrophe before whatever a spreadsheet would take for a formula. Where the decimal
// mark is a comma, one splits cells at semicolons, so a formula may start after those too.
func inert(cell string) string {
	if !strings.ContainsAny(cell, formulaStarts) {
		return cell
	}
	parts := strings.Split(cell, ";")
	for i, part := range parts {
		if strings.IndexAny(strings.TrimLeftFunc(part, func(r rune) bool { return r == '"' || unicode.IsSpace(r) }), formulaStarts) == 0 {
			parts[i] = "'" + part
		}
	}
	return strings.Join(parts, ";")
}

const formulaStarts = "=+-@＝＋－＠"
