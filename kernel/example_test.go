package kernel_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/policy"
	"github.com/talos/talos/worker"
)

// One process issues an envelope and executes it.
func Example() {
	check := func(err error) {
		if err != nil {
			log.Panic(err)
		}
	}
	launcher, err := worker.NewLauncher() // first, while this process holds no key
	check(err)
	folder, err := os.MkdirTemp("", "talos-example-")
	check(err)
	defer os.RemoveAll(folder)
	dir, err := state.Locate(folder)
	check(err)
	_, err = dir.Init()
	check(err)
	k := kernel.OpenWith(launcher, dir)
	defer k.Close()

	host, err := k.Export()
	check(err)
	request := envelope.Request{Argv: []string{"echo", "hello"}}
	file, err := kernel.Issue(dir, host, policy.Proposal{Request: request}, true)
	check(err)

	call := kernel.Call{Envelope: file, Request: request, Streams: worker.Streams{Stdout: os.Stdout}}
	for range 2 {
		result := k.Execute(context.Background(), call)
		fmt.Println(result.Verdict, result.Reason)
	}
	// Output:
	// hello
	// ALLOW authorized
	// DENY replayed
}
