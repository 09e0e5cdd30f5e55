package mcp

import (
	"bufio"
	"crypto/rand"
	"io"
	"os"
	"sync/atomic"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
)

const largeMessage = 16 << 10

// A bypass takes a large call's arguments around the SDK, which would scan them a dozen times and has
// no use for them. It holds one call's at a time, and the SDK gets a ticket in their place.
type bypass struct {
	ticket string
	held   atomic.Pointer[jsontext.Value]
}

// newBypass also returns the transport on standard input and output.
func newBypass() (*bypass, sdk.Transport) {
	b := &bypass{ticket: `"` + rand.Text() + `"`}
	messages, pipe := io.Pipe()
	go func() {
		lines := bufio.NewScanner(os.Stdin)
		lines.Buffer(make([]byte, 64<<10), sdk.DefaultMaxLineLength)
		for lines.Scan() {
			if _, err := pipe.Write(append(b.shorten(lines.Bytes()), '\n')); err != nil {
				return
			}
		}
		_ = pipe.CloseWithError(lines.Err())
	}()
	return b, &sdk.IOTransport{Reader: messages, Writer: keptOpen{os.Stdout}}
}

type keptOpen struct{ io.Writer }

func (keptOpen) Close() error { return nil }

// shorten leaves any line that it has no room for, or does not understand, to the SDK.
func (b *bypass) shorten(line []byte) []byte {
	var message struct {
		Method string `json:"method"`
		Params struct {
			Arguments jsontext.Value `json:"arguments"`
			Others    jsontext.Value `json:",embed"`
		} `json:"params"`
		Others jsontext.Value `json:",embed"`
	}
	if len(line) < largeMessage || b.held.Load() != nil || json.Unmarshal(line, &message) != nil || message.Method != "tools/call" {
		return line
	}
	arguments := message.Params.Arguments
	message.Params.Arguments = jsontext.Value(b.ticket)
	short, err := json.Marshal(message)
	if err != nil {
		return line
	}
	b.held.Store(&arguments)
	return short
}

// redeem returns the arguments that the client sent.
func (b *bypass) redeem(arguments []byte) []byte {
	if string(arguments) == b.ticket {
		if held := b.held.Swap(nil); held != nil {
			return *held
		}
	}
	return arguments
}
