//go:build generate

// Command generate compiles the allow-list with libseccomp, into a program and a readable listing
// for each architecture.
package main

import (
	"errors"
	"fmt"
	"log"
	"os"

	seccomp "github.com/seccomp/libseccomp-golang"

	"github.com/talos/talos/worker/filter"
	"golang.org/x/sys/unix"
)

func main() {
	for name, architecture := range map[string]seccomp.ScmpArch{"amd64": seccomp.ArchAMD64, "arm64": seccomp.ArchARM64} {
		if err := generate(name, architecture); err != nil {
			log.Fatal(err)
		}
	}
}

func generate(name string, architecture seccomp.ScmpArch) error {
	compiler, err := seccomp.NewFilter(seccomp.ActErrno.SetReturnCode(int16(unix.ENOSYS)))
	if err != nil {
		return err
	}
	const binaryTree = 2
	err = errors.Join(compiler.RemoveArch(seccomp.ArchNative), compiler.AddArch(architecture),
		compiler.SetBadArchAction(seccomp.ActKillProcess), compiler.SetOptimize(binaryTree))
	if err != nil {
		return err
	}
	for _, rule := range filter.Rules() {
		for _, call := range rule.Calls {
			if err := add(compiler, architecture, call, rule); err != nil {
				return fmt.Errorf("%s: %w", call, err)
			}
		}
	}
	return errors.Join(write(name+".bpf", compiler.ExportBPF), write(name+".txt", compiler.ExportPFC))
}

func add(compiler *seccomp.ScmpFilter, architecture seccomp.ScmpArch, name string, rule filter.Rule) error {
	if number, err := seccomp.GetSyscallFromNameByArch(name, architecture); err != nil || number < 0 {
		return err
	}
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

func write(name string, export func(*os.File) error) error {
	file, err := os.Create(name)
	if err != nil {
		return err
	}
	return errors.Join(export(file), file.Close())
}
