package kernel

import (
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/policy"
	"github.com/talos/talos/worker"
)

// Issue signs an envelope for host with the state folder's issuer key. With pin, which is for an
// issuer that shares its machine with the kernel, it pins the file that the command names now.
func Issue(dir state.Dir, host policy.Export, proposal policy.Proposal, pin bool) ([]byte, error) {
	key, err := dir.Key(state.IssuerKey)
	if err != nil {
		return nil, err
	}
	if err := proposal.Request.Check(); err != nil {
		return nil, err
	}
	if pin && proposal.Request.Filled().Kind == envelope.KindArgv {
		spec, err := specFor(dir, host.Policy, proposal.Grant, proposal.Request, proposal.Limits)
		if err != nil {
			return nil, err
		}
		var executable worker.Executable
		executable, err = workerConfig(dir, host.Policy).Resolve(spec)
		if proposal.Executable = envelope.DigestOf(executable.Sum); err != nil {
			// What is wrong with the grant says more than that the command is not in it.
			if _, refused := host.Issue(key, proposal, time.Now()); refused != nil {
				return nil, refused
			}
			return nil, workerRefusal(err)
		}
	}
	return host.Issue(key, proposal, time.Now())
}
