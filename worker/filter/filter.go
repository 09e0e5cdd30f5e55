// Package filter is the worker's seccomp allow-list. table.go states it; libseccomp compiles it under
// `go generate`, because compiling takes longer than starting a worker and would differ between hosts.
package filter

//go:generate go run -tags generate ./generate

import (
	"embed"
	"encoding/binary"
	"runtime"

	"golang.org/x/sys/unix"
)

//go:embed *.bpf
var compiled embed.FS

var ioctlNumber = map[string]uint32{"amd64": 16, "arm64": 29}

// InstructionSize is the size of one BPF instruction.
const InstructionSize = 8

// Program returns this machine's filter, with further ioctls allowed beside the ordinary ones.
func Program(ioctls []Ioctl) ([]byte, error) { return programFor(runtime.GOARCH, ioctls) }

// programFor puts the choice of ioctls before the compiled table. That part only refuses or falls
// through, so the table's check of the architecture still has the last word.
func programFor(architecture string, ioctls []Ioctl) ([]byte, error) {
	table, err := compiled.ReadFile(architecture + ".bpf")
	if err != nil {
		return nil, err
	}
	const (
		load, and, equal = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_ALU | unix.BPF_AND | unix.BPF_K, unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
		jump, answer     = unix.BPF_JMP | unix.BPF_JA, unix.BPF_RET | unix.BPF_K
		number, request  = 0, 24 // offsets in struct seccomp_data; the latter is the low half of argument 1
	)
	var code []unix.SockFilter
	var toTable []int
	leave := func() {
		toTable = append(toTable, len(code))
		code = append(code, unix.SockFilter{Code: jump})
	}
	// oneOf goes on to the next instruction if the request is listed, and skips it otherwise.
	oneOf := func(requests []uint32) {
		for i, listed := range requests {
			code = append(code, unix.SockFilter{Code: equal, K: listed, Jt: uint8(len(requests) - 1 - i)})
		}
		code[len(code)-1].Jf = 1
	}
	code = append(code, unix.SockFilter{Code: load, K: number}, unix.SockFilter{Code: equal, K: ioctlNumber[architecture], Jt: 1})
	leave()
	code = append(code, unix.SockFilter{Code: load, K: request})
	oneOf(forbidden)
	code = append(code, unix.SockFilter{Code: answer, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)})
	oneOf(ordinary)
	leave()
	for _, ioctl := range ioctls {
		if ioctl.Mask != low32 {
			code = append(code, unix.SockFilter{Code: and, K: ioctl.Mask})
		}
		oneOf([]uint32{ioctl.Value})
		leave()
		if ioctl.Mask != low32 {
			code = append(code, unix.SockFilter{Code: load, K: request})
		}
	}
	code = append(code, unix.SockFilter{Code: answer, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOTTY)})
	for _, i := range toTable {
		code[i].K = uint32(len(code) - i - 1)
	}
	program, err := binary.Append(nil, binary.LittleEndian, code)
	return append(program, table...), err
}
