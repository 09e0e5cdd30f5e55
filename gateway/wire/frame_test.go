package wire

import (
	"bytes"
	"strings"
	"testing"
)

func TestAFrameIsReadWholeOrNotAtAll(t *testing.T) {
	var stream bytes.Buffer
	if err := WriteFrame(&stream, StderrFrame, []byte("a\n\xff")); err != nil || stream.String() != "\x02\x00\x00\x00\x03a\n\xff" {
		t.Fatalf("%q, %v", stream.String(), err)
	}
	for n := range stream.Len() {
		if _, data, err := ReadFrame(bytes.NewReader(stream.Bytes()[:n]), nil); err == nil {
			t.Errorf("its first %d bytes pass for %q", n, data)
		}
	}
	if kind, data, err := ReadFrame(&stream, []byte("an earlier frame")); err != nil || kind != StderrFrame || string(data) != "a\n\xff" {
		t.Errorf("%d, %q, %v", kind, data, err)
	}
}

func TestAnOverlongFrameIsRefusedUnread(t *testing.T) {
	if _, data, err := ReadFrame(strings.NewReader(`{"verdict":"ALLOW"}`), nil); err == nil || cap(data) > 0 {
		t.Errorf("it made room for %d bytes: %v", cap(data), err)
	}
}
