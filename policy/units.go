package policy

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/talos/talos/envelope"
)

// maxInteger is the largest number that canonical JSON keeps exact.
const maxInteger = 1<<53 - 1

// ParseSize reads a positive number of bytes, such as "512MiB", "1.5GB" or "4096".
func ParseSize(s string) (int64, error) {
	n, err := humanize.ParseBytes(trim(s))
	// A comma is a decimal point to some and groups thousands for others.
	if err != nil || n == 0 || n > maxInteger || strings.Contains(s, ",") {
		return 0, envelope.Refuse(envelope.BadInput, envelope.Quote(s)+" is not a size from 1 byte to 8 PiB", `write it like "512MiB" or "1.5GB"`)
	}
	return int64(n), nil
}

// The units below are structs, so that the TOML decoder cannot take a bare number for one.

type size struct{ bytes int64 }

func (s size) MarshalText() ([]byte, error) { return strconv.AppendInt(nil, s.bytes, 10), nil }

func (s *size) UnmarshalText(text []byte) (err error) {
	s.bytes, err = ParseSize(string(text))
	return err
}

type duration struct{ time.Duration }

func (d duration) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

func (d *duration) UnmarshalText(text []byte) (err error) {
	if d.Duration, err = time.ParseDuration(trim(string(text))); err != nil {
		return fmt.Errorf(`%s is not a duration like "90s", "5m" or "48h"`, envelope.Quote(string(text)))
	}
	return nil
}

// An instant has a zone, so that a policy means the same on every host.
type instant struct{ milliseconds int64 }

func (i instant) MarshalText() ([]byte, error) {
	return time.UnixMilli(i.milliseconds).UTC().MarshalText()
}

func (i *instant) UnmarshalText(text []byte) error {
	t, err := time.ParseInLocation(time.RFC3339, strings.Replace(string(text), " ", "T", 1), time.UTC)
	if err != nil {
		return fmt.Errorf("%s is not a time with a zone, like 2030-01-31T18:00:00Z", envelope.Quote(string(text)))
	}
	i.milliseconds = t.UnixMilli()
	return nil
}
