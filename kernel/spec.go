package kernel

import (
	"errors"
	"slices"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/policy"
	"github.com/talos/talos/worker"
	"github.com/talos/talos/worker/filter"
)

func workerConfig(dir state.Dir, p *policy.Policy) worker.Config {
	w := p.Worker
	return worker.Config{
		Base: w.Base, Path: w.Path, ScratchBytes: w.ScratchBytes, UID: w.UID,
		RequireCgroup: w.RequireCgroup, CgroupParent: w.CgroupParent, MinLandlockABI: w.MinLandlockABI, CloseLocalhost: p.Network().CloseLocalhost,
		DigestCache: dir.Path(state.Cache), Baselines: dir.Path(state.Cache) + "/git",
	}
}

// specFor says a request and its grant in the worker's plain terms. No grant shows the state folder.
func specFor(dir state.Dir, p *policy.Policy, grant policy.Grant, request envelope.Request, limits envelope.Limits) (worker.Spec, error) {
	request = request.Filled()
	spec := worker.Spec{
		Action: worker.Action(request.Kind), Argv: request.Argv, Env: request.Env, Cwd: request.Cwd, TTY: request.TTY,
		Path: request.Path, Content: request.Data(),
		Hide: []string{string(dir)}, Network: relayConfig(p, grant),
		Limits: worker.Limits{
			Timeout: time.Duration(limits.TimeoutMS) * time.Millisecond,
			Memory:  limits.MemoryBytes, Pids: limits.Pids, Output: limits.OutputBytes,
		},
	}
	for _, c := range grant.Allow {
		switch c.Name {
		case policy.FSRead:
			spec.Read = append(spec.Read, c.Target)
		case policy.FSWrite:
			spec.Write = append(spec.Write, c.Target)
		case policy.DeviceUse:
			set, err := p.Device(c.Target)
			if err != nil {
				return worker.Spec{}, err
			}
			device := worker.Device{Nodes: set.Nodes, Read: set.Read, Exclusive: set.Exclusive, Block: set.Block}
			for _, ioctl := range set.Ioctls {
				device.Ioctls = append(device.Ioctls, filter.Ioctl(ioctl))
			}
			spec.Devices = append(spec.Devices, device)
		}
	}
	for _, c := range grant.Deny {
		switch c.Name {
		case policy.FSRead:
			spec.Hide = append(spec.Hide, c.Target)
		case policy.FSWrite:
			spec.ReadOnly = append(spec.ReadOnly, c.Target)
		}
	}
	return spec, guardLinked(&spec, dir)
}

// guardLinked extends the state folder's cover to what its links lead to. No mount can hold a link
// in place, so a grant that could replace one is refused.
func guardLinked(spec *worker.Spec, dir state.Dir) error {
	outside := dir.Outside()
	inState := func(name string) bool { return policy.Within(name, string(dir)) }
	for _, link := range slices.DeleteFunc(outside.Links, inState) {
		if withinAny(link, spec.Write) {
			return envelope.Refuse(envelope.BadState, "the grant could replace the link "+envelope.Quote(link)+", which leads to a file of the state folder's",
				"grant less, or put the file itself in the state folder")
		}
	}
	spec.Hide = append(spec.Hide, slices.DeleteFunc(outside.Private, inState)...)
	spec.ReadOnly = append(spec.ReadOnly, slices.DeleteFunc(outside.Rules, inState)...)
	return nil
}

func withinAny(name string, folders []string) bool {
	return slices.ContainsFunc(folders, func(folder string) bool { return policy.Within(name, folder) })
}

// workerRefusal gives a worker's error its reason.
func workerRefusal(err error) error {
	if fault, ok := errors.AsType[*worker.Fault](err); ok {
		return envelope.Refuse(envelope.Reason(fault.Kind), fault.Cause, fault.Next)
	}
	if err != nil {
		return envelope.Refuse(envelope.WorkerFailed, "the worker failed: "+err.Error(), "run `talos doctor`")
	}
	return nil
}
