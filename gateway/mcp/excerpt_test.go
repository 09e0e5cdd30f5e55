package mcp

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"
)

func excerptOf(stream string, chunkSize int) *excerpt {
	var e excerpt
	for chunk := range slices.Chunk([]byte(stream), chunkSize) {
		_, _ = e.Write(chunk)
	}
	return &e
}

func TestTextThatFitsIsExact(t *testing.T) {
	for _, stream := range []string{"", "a\tb\r\n\x1b[0m\ufffd", strings.Repeat("x", 2*keptText), "x" + strings.Repeat("é", keptText-1)} {
		if text, size, cut := excerptOf(stream, 1000).text("ask"); text != stream || size != int64(len(stream)) || cut {
			t.Errorf("%d bytes became %d of %d, cut %v", len(stream), len(text), size, cut)
		}
	}
}

func TestCutKeepsBothEndsAndSplitsNoCharacter(t *testing.T) {
	for shift := range 4 {
		for _, chunkSize := range []int{1, 4093, 1 << 20} {
			for _, count := range []int{keptText / 2, 3 * keptText} {
				stream := "<" + strings.Repeat("a", shift) + strings.Repeat("𝄞", count) + strings.Repeat("z", shift) + ">"
				text, _, cut := excerptOf(stream, chunkSize).text("ask")
				lines := strings.Split(text, "\n")
				if !cut || len(lines) != 4 || strings.Contains(text, `\x`) {
					t.Fatalf("shift %d, chunks of %d: cut %v, %d lines, or a split character", shift, chunkSize, cut, len(lines))
				}
				head, tail := lines[0], lines[2]
				note := fmt.Sprintf("[talos: %d bytes cut here, from offset %d]", len(stream)-len(head)-len(tail), len(head))
				if !strings.HasPrefix(stream, head) || !strings.HasSuffix(stream, tail) || min(len(head), len(tail)) < keptText-3 || lines[1] != note || !strings.HasSuffix(text, "ask]") {
					t.Errorf("shift %d, chunks of %d: kept %d and %d: %s %s", shift, chunkSize, len(head), len(tail), lines[1], lines[3])
				}
			}
		}
	}
}

func TestBinaryIsCutShortAndAStrayByteIsNot(t *testing.T) {
	if text, _, cut := excerptOf(strings.Repeat("\x00\xff\x80a", 5000), 999).text("ask"); !cut || len(text) > 10*keptBinary || !strings.Contains(text, "binary") {
		t.Errorf("binary: cut %v: %s", cut, text)
	}
	log := strings.Repeat("a line\n", 1000)
	if text, _, cut := excerptOf(log+"caf\xe9", 999).text("ask"); !cut || !strings.HasPrefix(text, log+`caf\xe9`+"\n[talos:") {
		t.Errorf("a stray byte: cut %v: %s", cut, last([]byte(text), 200))
	}
}

func TestExcerptHoldsBoundedMemory(t *testing.T) {
	var e excerpt
	chunk := bytes.Repeat([]byte("x"), 1<<20)
	for i := range 4096 {
		_, _ = e.Write(chunk[:len(chunk)>>(i%12)])
	}
	if held := cap(e.head) + cap(e.tail); held > 8*keptText {
		t.Errorf("holds %d bytes of %d", held, e.size)
	}
}
