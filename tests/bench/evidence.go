package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel/state"
)

// fullLedger times `talos exec` on a ledger of a million entries, beside an empty one.
func fullLedger(h *host) {
	full := newHost()
	defer os.RemoveAll(full.dir)
	whole(exec.Command("go", "test", "-count=1", "./ledger", "-run", "TestFill$", "-fill", string(full.state)))
	times := interleave(*rounds,
		func() time.Duration { return whole(full.exec(trueCommand, full.folders(1))) },
		func() time.Duration { return whole(h.exec(trueCommand, h.folders(1))) },
	)
	heading("command", "1,000,000 entries", "a new ledger", "ratio")
	row("`exec`", ms(times[0].median()), ms(times[1].median()), ratio(times[0].median(), times[1].median()))
}

// verify times `talos verify-bundle` on the bundles of real runs, beside their signature checks alone.
func verify(h *host) {
	c, _, stop := h.serve()
	defer stop()
	heading("bundles", "wall time", "CPU time", "bare signature checks", "ratio", "peak resident")
	made := 0
	for _, n := range []int{1000, 10000} {
		var bare func()
		for ; made < n; made++ {
			cmd := c.Command(h.issue(envelope.Request{Argv: trueCommand}, h.work), trueCommand...)
			if check(cmd.Run(context.Background())); bare == nil {
				bare = h.signatureChecks(cmd.Envelope, cmd.Result.Bundle)
			}
		}
		command := func() *exec.Cmd { return h.talos("verify-bundle", h.state.Path(state.Evidence)) }
		var walls samples
		times := interleave(3,
			func() time.Duration {
				verifier := command()
				walls = append(walls, whole(verifier))
				return verifier.ProcessState.UserTime() + verifier.ProcessState.SystemTime()
			},
			func() time.Duration {
				return timed(func() {
					for range n {
						bare()
					}
				})
			},
		)
		row(fmt.Sprint(n), ms(walls.median()), ms(times[0].median()), ms(times[1].median()), ratio(times[0].median(), times[1].median()), resident(command()))
	}
}

// signatureChecks returns a function that makes a bundle's three: envelope, statement and checkpoint.
func (h *host) signatureChecks(envelopeFile, bundleFile []byte) func() {
	var bundle struct {
		envelope.DSSE
		Proof string `json:"tlogProof"`
	}
	check(json.Unmarshal(bundleFile, &bundle))
	key, checkpoint := must(h.state.Key(state.EvidenceKey)), strings.Split(bundle.Proof, "\n\n")[1]
	messages := [][]byte{must(envelope.ParseDSSE(envelopeFile)).PAE(), bundle.PAE(), []byte(checkpoint)}
	signatures := [][]byte{key.Sign(messages[0]), key.Sign(messages[1]), key.Sign(messages[2])}
	return func() {
		for i, message := range messages {
			if !key.Public().Verify(message, signatures[i]) {
				panic("a signature failed")
			}
		}
	}
}
