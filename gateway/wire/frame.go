package wire

import (
	"encoding/binary"
	"errors"
	"io"
	"slices"
)

// A FrameKind is the first byte of a frame. Its length follows in four bytes, big-endian, and then its data.
type FrameKind byte

// The kinds of frame.
const (
	StdoutFrame FrameKind = 1
	StderrFrame FrameKind = 2
	BundleFrame FrameKind = 3 // the bundle's file, if there is one
	ResultFrame FrameKind = 4 // the last: an envelope.Result in JSON
)

const frameHeadSize = 5

// MaxFrameSize bounds a frame's data. It holds any bundle, and longer output takes several frames.
const MaxFrameSize = 64 << 20

// WriteFrame writes data as one frame.
func WriteFrame(to io.Writer, kind FrameKind, data []byte) error {
	_, err := to.Write(binary.BigEndian.AppendUint32([]byte{byte(kind)}, uint32(len(data))))
	if err == nil {
		_, err = to.Write(data)
	}
	return err
}

// ReadFrame reads the next frame, into buffer's memory if it fits.
func ReadFrame(from io.Reader, buffer []byte) (kind FrameKind, data []byte, err error) {
	var head [frameHeadSize]byte
	if _, err := io.ReadFull(from, head[:]); err != nil {
		return 0, nil, err
	}
	size := binary.BigEndian.Uint32(head[1:])
	if size > MaxFrameSize {
		return 0, nil, errors.New("a frame is longer than 64 MiB")
	}
	data = slices.Grow(buffer[:0], int(size))[:size]
	_, err = io.ReadFull(from, data)
	return FrameKind(head[0]), data, err
}
