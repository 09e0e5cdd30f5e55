package envelope

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"strings"

	"github.com/go-json-experiment/json"
)

// Decode parses JSON and refuses unknown members, duplicates, wrong types and invalid UTF-8.
func Decode[T any](data []byte) (T, error) {
	var value T
	err := json.Unmarshal(data, &value, json.RejectUnknownMembers(true))
	return value, explainJSON(data, err)
}

// DecodeCanonical parses a signed payload. It accepts only the bytes that Canonical gives for the
// parsed value, which also refuses missing members, nulls and floats.
func DecodeCanonical[T any](data []byte) (T, error) {
	var zero T
	value, err := Decode[T](data)
	if err != nil {
		return zero, err
	}
	if again, err := Canonical(value); err != nil || !bytes.Equal(again, data) {
		return zero, errors.New("it lacks a member or is not canonical JSON (RFC 8785)")
	}
	return value, nil
}

// Digest is "sha256:" and 64 lower-case hex digits.
type Digest string

const digestPrefix = "sha256:"

// Sum returns the digest of data.
func Sum(data []byte) Digest { return DigestOf(sha256.Sum256(data)) }

// DigestOf writes a finished SHA-256 as a Digest.
func DigestOf(sum [sha256.Size]byte) Digest {
	return Digest(digestPrefix + hex.EncodeToString(sum[:]))
}

// Hex returns the digest without its prefix.
func (d Digest) Hex() string { return strings.TrimPrefix(string(d), digestPrefix) }

// Valid reports whether d is well formed.
func (d Digest) Valid() bool {
	return strings.HasPrefix(string(d), digestPrefix) && isHex(d.Hex(), 2*sha256.Size)
}

func isHex(s string, length int) bool {
	return len(s) == length && strings.Trim(s, "0123456789abcdef") == ""
}
