package envelope

import (
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"

	"github.com/go-json-experiment/json"
)

// DSSE is a Dead Simple Signing Envelope. It wraps talos envelopes and evidence alike.
type DSSE struct {
	Payload     Base64      `json:"payload"`
	PayloadType string      `json:"payloadType"`
	Signatures  []Signature `json:"signatures"`
}

// Signature is one DSSE signature. KeyID is not signed: it only picks a candidate key.
type Signature struct {
	KeyID string `json:"keyid"`
	Sig   Base64 `json:"sig"`
}

// SignDSSE wraps payload with one signature.
func SignDSSE(key *PrivateKey, payloadType string, payload []byte) DSSE {
	d := DSSE{Payload: payload, PayloadType: payloadType}
	d.Signatures = []Signature{{KeyID: key.Public().ID(), Sig: key.Sign(d.PAE())}}
	return d
}

// Canonical returns the RFC 8785 encoding of d. The members are declared in that order, which saves
// a second pass over the payload.
func (d DSSE) Canonical() ([]byte, error) { return json.Marshal(d) }

// PAE returns the bytes that are signed. They include the payload type, so a signature made for one
// format is worthless in another.
func (d DSSE) PAE() []byte {
	return append(fmt.Appendf(nil, "DSSEv1 %d %s %d ", len(d.PayloadType), d.PayloadType, len(d.Payload)), d.Payload...)
}

// SignedBy reports whether d has exactly one signature, and key made it.
func (d DSSE) SignedBy(key PublicKey) bool {
	return len(d.Signatures) == 1 && key.Verify(d.PAE(), d.Signatures[0].Sig)
}

// Base64 is bytes that are written in JSON as standard, padded base64.
type Base64 []byte

// MarshalText encodes b.
func (b Base64) MarshalText() ([]byte, error) { return b.AppendText(nil) }

// AppendText is MarshalText without a copy.
func (b Base64) AppendText(text []byte) ([]byte, error) {
	return base64.StdEncoding.AppendEncode(text, b), nil
}

// UnmarshalText takes the URL-safe alphabet too, as DSSE demands. It refuses line breaks and stray low
// bits, which the plain decoder lets through.
func (b *Base64) UnmarshalText(text []byte) (err error) {
	if bytes.IndexByte(text, '\n') >= 0 || bytes.IndexByte(text, '\r') >= 0 {
		return errors.New("line break in base64")
	}
	// Empty content is still content, so the result is never nil.
	if *b, err = base64.StdEncoding.Strict().AppendDecode([]byte{}, text); err != nil {
		*b, err = base64.URLEncoding.Strict().AppendDecode(nil, text)
	}
	return err
}
