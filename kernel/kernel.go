package kernel

import (
	"sync"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/ledger"
	"github.com/talos/talos/policy"
	"github.com/talos/talos/worker"
)

// A Kernel executes calls against one state folder. Many goroutines may use it at once.
type Kernel struct {
	dir      state.Dir
	launcher *worker.Launcher
	ledger   func() (*ledger.Ledger, error)
	key      func() (*envelope.PrivateKey, error)
	rules    func() (*rules, error)
	opening  sync.WaitGroup
}

// rules are the policy and trust roots in force, and the workers that are built under them.
type rules struct {
	host policy.Export
	pool *worker.Pool
}

// Open starts the launcher, and then opens the state in the background: the policy, the first worker,
// the ledger and the evidence key all at once. What is wrong with the state becomes the result of
// each call. Call Open before this process reads any private key.
func Open(dir state.Dir) (*Kernel, error) {
	launcher, err := worker.NewLauncher()
	if err != nil {
		return nil, workerRefusal(err)
	}
	return OpenWith(launcher, dir), nil
}

// OpenWith is Open with a launcher that was started earlier. The kernel closes it.
func OpenWith(launcher *worker.Launcher, dir state.Dir) *Kernel {
	k := &Kernel{dir: dir, launcher: launcher}
	k.key = sync.OnceValues(func() (*envelope.PrivateKey, error) { return dir.Key(state.EvidenceKey) })
	k.rules = sync.OnceValues(func() (*rules, error) {
		host, err := dir.Export()
		r := &rules{host: host}
		if err == nil {
			r.pool = launcher.Pool(workerConfig(dir, host.Policy))
			r.pool.Prepare()
		}
		return r, err
	})
	k.ledger = sync.OnceValues(func() (*ledger.Ledger, error) {
		log, err := ledger.Open(string(dir))
		if err == nil {
			k.closeOrphans(log)
		}
		return log, err
	})
	k.opening.Go(func() { _ = safely(func() error { _, err := k.ledger(); return err }) })
	return k
}

func (k *Kernel) currentRules() (*rules, error) { return k.rules() }

func (k *Kernel) start(r *rules, spec worker.Spec) (*worker.Worker, error) { return r.pool.Start(spec) }

// Export returns what envelopes for this kernel are issued against.
func (k *Kernel) Export() (policy.Export, error) {
	r, err := k.currentRules()
	return r.host, err
}

// signingKey returns the evidence key, if auditors would know it.
func (k *Kernel) signingKey(r *rules) (*envelope.PrivateKey, error) {
	key, err := k.key()
	if err != nil {
		return nil, err
	}
	if _, trusted := r.host.Trust.Find(policy.RoleEvidence, key.Public().ID()); !trusted {
		return nil, envelope.Refuse(envelope.BadState, "the evidence key is not among the trust roots, so its bundles would not verify",
			"add "+k.dir.Path(state.EvidenceKey)+".pub with `talos trust add --role evidence`")
	}
	return key, nil
}

// Shutdown waits until nothing is left of any worker. It leaves the ledger open, which a process that
// is about to exit should do: every commit is durable already, and closing costs further syncs.
func (k *Kernel) Shutdown() {
	k.opening.Wait()
	if r, err := k.rules(); err == nil {
		r.pool.Close()
	}
	k.launcher.Close()
}

// Close is Shutdown, and closes the ledger. No call may be under way.
func (k *Kernel) Close() error {
	k.Shutdown()
	if log, err := k.ledger(); err == nil {
		return log.Close()
	}
	return nil
}
