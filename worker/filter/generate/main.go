//go:build generate

// Command generate compiles the allow-list with libseccomp, into a program and a readable listing
// for each architecture.
package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"log"
	"maps"
	"os"
	"slices"

	seccomp "github.com/seccomp/libseccomp-golang"

	"github.com/talos/talos/worker/filter"
	"golang.org/x/sys/unix"
)

func main() {
	err := errors.Join(generate("amd64", seccomp.ArchAMD64, unix.AUDIT_ARCH_X86_64), generate("arm64", seccomp.ArchARM64, unix.AUDIT_ARCH_AARCH64))
	if err != nil {
		log.Fatal(err)
	}
}

func generate(name string, architecture seccomp.ScmpArch, audit uint32) error {
	compiler, err := seccomp.NewFilter(seccomp.ActErrno.SetReturnCode(int16(unix.ENOSYS)))
	if err != nil {
		return err
	}
	err = errors.Join(compiler.RemoveArch(seccomp.ArchNative), compiler.AddArch(architecture), compiler.SetBadArchAction(seccomp.ActKillProcess))
	if err != nil {
		return err
	}
	plain := map[uint32]string{}
	for _, rule := range filter.Rules() {
		for _, call := range rule.Calls {
			number, err := seccomp.GetSyscallFromNameByArch(call, architecture)
			switch {
			case err != nil || number < 0: // unknown, or absent here
			case len(rule.When) == 0 && rule.Errno == 0:
				plain[uint32(number)] = call
			default:
				err = add(compiler, call, rule)
			}
			if err != nil {
				return fmt.Errorf("%s: %w", call, err)
			}
		}
	}
	code, listing := ranges(plain, audit)
	program, err := binary.Append(nil, binary.LittleEndian, code)
	return errors.Join(err, write(name+".bpf", program, compiler.ExportBPF), write(name+".txt", listing, compiler.ExportPFC))
}

// ranges allows the plain calls by a binary search over runs of numbers, and leaves the rest to what
// follows. libseccomp would test them one by one, and for every worker the kernel compiles the program
// and then tries it on every call.
func ranges(calls map[uint32]string, audit uint32) (code []unix.SockFilter, listing []byte) {
	const load, test = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_K
	var edges []uint32 // a number is allowed if an odd count of these is at or below it
	listing = []byte("# Always allowed:\n")
	for _, number := range slices.Sorted(maps.Keys(calls)) {
		if calls[number-1] == "" {
			edges = append(edges, number)
		}
		if calls[number+1] == "" {
			edges = append(edges, number+1)
		}
		listing = fmt.Appendf(listing, "%d %s\n", number, calls[number])
	}
	allow := 3 + len(edges) // where that instruction will be; each edge takes one test
	code = []unix.SockFilter{{Code: load, K: 4}, {Code: test | unix.BPF_JEQ, K: audit, Jf: uint8(allow - 1)}, {Code: load, K: 0}}
	var search func(from, to int) (start int)
	search = func(from, to int) int {
		if from == to {
			return allow + 1 - from%2
		}
		at, middle := len(code), (from+to)/2
		code = append(code, unix.SockFilter{})
		below, above := search(from, middle), search(middle+1, to)
		code[at] = unix.SockFilter{Code: test | unix.BPF_JGE, K: edges[middle], Jt: uint8(above - at - 1), Jf: uint8(below - at - 1)}
		return at
	}
	search(0, len(edges))
	return append(code, unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW}), listing
}

func add(compiler *seccomp.ScmpFilter, name string, rule filter.Rule) error {
	call, err := seccomp.GetSyscallFromName(name)
	if err != nil {
		return err
	}
	action := seccomp.ActAllow
	if rule.Errno != 0 {
		action = seccomp.ActErrno.SetReturnCode(int16(rule.Errno))
	}
	var conditions []seccomp.ScmpCondition
	for _, test := range rule.When {
		conditions = append(conditions, seccomp.ScmpCondition{Argument: test.Argument, Op: seccomp.CompareMaskedEqual, Operand1: test.Mask, Operand2: test.Value})
	}
	return compiler.AddRuleConditional(call, action, conditions)
}

func write(name string, first []byte, export func(*os.File) error) error {
	file, err := os.Create(name)
	if err != nil {
		return err
	}
	_, err = file.Write(first)
	return errors.Join(err, export(file), file.Close())
}
