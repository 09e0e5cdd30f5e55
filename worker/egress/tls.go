package egress

import (
	"cmp"

	"golang.org/x/crypto/cryptobyte"
)

const (
	firstRecord, alertRecord, handshakeRecord, lastRecord = 20, 21, 22, 24

	helloMessage   = 1
	serverName     = 0
	encryptedHello = 0xfe0d
	encryptedName  = 0xffce // the draft before it
)

// clientHello holds records until they make up the first message, and checks it.
func (g *gate) clientHello() error {
	if err := g.need(6); err != nil {
		return err
	}
	// Another protocol may start with the same byte, as a length. Some servers take any version.
	if h := g.held; h[1] != 3 && (h[0] != handshakeRecord || h[5] != helloMessage) && (h[0] != alertRecord || h[3] != 0 || h[4] != 2) {
		return nil
	}
	var message []byte
	for end := 0; ; {
		if err := g.need(end + 5); err != nil {
			return err
		}
		header := g.held[end:]
		size := int(header[3])<<8 | int(header[4])
		if header[0] != handshakeRecord || size == 0 {
			return Malformed
		}
		if err := g.need(end + 5 + size); err != nil {
			return err
		}
		end += 5 + size
		message = append(message, g.held[end-size:end]...)
		var hello cryptobyte.String
		if rest := cryptobyte.String(message[1:]); message[0] != helloMessage {
			return Malformed
		} else if rest.ReadUint24LengthPrefixed(&hello) {
			if !rest.Empty() {
				return Malformed
			}
			return g.checkHello(hello)
		}
	}
}

// checkHello wants the host's name, once, in the clear. An encrypted hello may hold any other: a server
// need not compare the outer name with anything. A decoy (GREASE) is made to look the same, and so is the
// server's answer to it. Nor can it be cut out, since the handshake covers the hello's bytes.
func (g *gate) checkHello(hello cryptobyte.String) error {
	var skipped, extensions cryptobyte.String
	if !hello.Skip(2+32) || !hello.ReadUint8LengthPrefixed(&skipped) || !hello.ReadUint16LengthPrefixed(&skipped) || !hello.ReadUint8LengthPrefixed(&skipped) ||
		!hello.Empty() && !hello.ReadUint16LengthPrefixed(&extensions) || !hello.Empty() {
		return Malformed
	}
	var named bool
	var refusal error
	for !extensions.Empty() {
		var kind uint16
		var body, list, name cryptobyte.String
		if !extensions.ReadUint16(&kind) || !extensions.ReadUint16LengthPrefixed(&body) {
			return Malformed
		}
		switch kind {
		case encryptedHello, encryptedName:
			refusal = cmp.Or[error](refusal, HiddenName)
		case serverName:
			var nameKind uint8
			if named || !body.ReadUint16LengthPrefixed(&list) || !body.Empty() || !list.ReadUint8(&nameKind) || nameKind != 0 || !list.ReadUint16LengthPrefixed(&name) || !list.Empty() {
				return Malformed
			}
			named, refusal = true, cmp.Or(refusal, g.agrees(string(name)))
		}
	}
	if !named && g.host != localhost { // which a client may know by its address
		return HiddenName
	}
	return refusal
}
