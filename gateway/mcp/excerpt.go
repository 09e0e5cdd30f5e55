package mcp

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"sync"
	"unicode/utf8"
)

// How much is kept at each end of a stream.
const (
	keptText   = 24 << 10
	keptBinary = 256
)

// An excerpt keeps the head and the tail of a stream.
type excerpt struct {
	mu         sync.Mutex // a run that was ended may leave a write behind
	head, tail []byte
	size       int64
}

func (e *excerpt) Write(chunk []byte) (int, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.size += int64(len(chunk))
	n := min(len(chunk), keptText-len(e.head))
	e.head = append(e.head, chunk[:n]...)
	if e.tail = append(e.tail, last(chunk[n:], keptText)...); len(e.tail) > 2*keptText {
		e.tail = append(e.tail[:0], last(e.tail, keptText)...)
	}
	return len(chunk), nil
}

func last(data []byte, n int) []byte { return data[max(len(data)-n, 0):] }

// text returns the stream as text, and its size. If that is not exactly the stream, a note says so and
// ends with rest.
func (e *excerpt) text(rest string) (text string, size int64, cut bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	text, odd, whole := e.ends(keptText)
	note := ""
	if odd > 0 {
		note = `bytes that are not text stand as \xhh; `
	}
	if int64(odd) > min(e.size, 2*keptText)/16 {
		text, _, whole = e.ends(keptBinary)
		note = "it is binary: " + note
	}
	if whole && odd == 0 {
		return text, e.size, false
	}
	return fmt.Sprintf("%s\n[talos: this is not the exact output of %d bytes; %sfor the rest, %s]", text, e.size, note, rest), e.size, true
}

// ends returns at most n bytes from each end, and how many of them it escaped.
func (e *excerpt) ends(n int) (text string, odd int, whole bool) {
	kept := slices.Concat(e.head, e.tail)
	if e.size <= 2*int64(n) {
		text, odd = escape(kept)
		return text, odd, true
	}
	head, tail := kept[:n], last(kept, n)
	for i := n - 1; i > n-utf8.UTFMax; i-- {
		if utf8.RuneStart(head[i]) {
			if !utf8.FullRune(head[i:]) {
				head = head[:i]
			}
			break
		}
	}
	for len(tail) > n-(utf8.UTFMax-1) && !utf8.RuneStart(tail[0]) {
		tail = tail[1:]
	}
	before, oddBefore := escape(head)
	after, oddAfter := escape(tail)
	return fmt.Sprintf("%s\n[talos: %d bytes cut here, from offset %d]\n%s", before, e.size-int64(len(head)+len(tail)), len(head), after), oddBefore + oddAfter, false
}

// escape writes each NUL and each byte that is not UTF-8 as \xhh, and counts them. Unlike
// envelope.Escape it leaves text exact, since a model may write it back.
func escape(data []byte) (text string, odd int) {
	if utf8.Valid(data) && bytes.IndexByte(data, 0) < 0 {
		return string(data), 0
	}
	var out strings.Builder
	for len(data) > 0 {
		r, size := utf8.DecodeRune(data)
		if r == 0 || r == utf8.RuneError && size == 1 {
			fmt.Fprintf(&out, `\x%02x`, data[0])
			odd++
		} else {
			out.Write(data[:size])
		}
		data = data[size:]
	}
	return out.String(), odd
}
