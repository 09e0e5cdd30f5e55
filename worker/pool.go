package worker

import (
	"fmt"
	"os"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/talos/talos/worker/cgroup"
)

// A Pool makes workers under one Config. No worker serves twice.
type Pool struct {
	launcher *Launcher
	config   Config
	account  account
	cgroups  func() (*cgroup.Parent, error)

	mu     sync.Mutex
	blanks []func() (*Worker, error) // oldest first; each waits for its worker
	spare  []*cgroup.Group           // names that are free again
}

// groupsNamed numbers this process's cgroups.
var groupsNamed atomic.Int64

// Pool returns an empty pool.
func (l *Launcher) Pool(config Config) *Pool {
	pool := &Pool{launcher: l, config: config, account: account{os.Geteuid(), os.Getegid()}}
	if l.privileged {
		pool.account = account{config.UID, config.UID}
	}
	pool.cgroups = sync.OnceValues(func() (*cgroup.Parent, error) {
		parent, err := cgroup.Find(config.CgroupParent, l.origin.PID)
		if err == nil {
			l.busy.Go(parent.Sweep)
		}
		return parent, err
	})
	return pool
}

// Prepare starts to build one blank worker, for a later Start.
func (pool *Pool) Prepare() {
	blank := sync.OnceValues(func() (*Worker, error) { return pool.build(pool.account, nil) })
	pool.mu.Lock()
	defer pool.mu.Unlock()
	pool.blanks = append(pool.blanks, blank)
	pool.launcher.busy.Go(func() { _, _ = blank() })
}

// take returns a blank worker for the scope: a prepared one, unless the scope needs another account
// or another filter.
func (pool *Pool) take(s *scope) (*Worker, error) {
	pool.mu.Lock()
	if len(pool.blanks) == 0 || s.account != pool.account || s.ioctls != nil {
		pool.mu.Unlock()
		return pool.build(s.account, s.ioctls)
	}
	blank := pool.blanks[0]
	pool.blanks = pool.blanks[1:]
	pool.mu.Unlock()
	return blank()
}

// NoCgroup says why this pool's limits rest on rlimits and the watchdog, or returns nil.
func (pool *Pool) NoCgroup() error {
	_, err := pool.cgroups()
	return err
}

// group names a cgroup for one worker. It returns nil where there are none and none is required.
func (pool *Pool) group() (*cgroup.Group, error) {
	parent, err := pool.cgroups()
	if err != nil {
		if !pool.config.RequireCgroup && pool.config.CgroupParent == "" {
			return nil, nil // the measured controls say so
		}
		return nil, &Fault{HostUnsupported, fmt.Sprintf("the policy demands a cgroup, but %v", err), "run `talos doctor` to see how to delegate one"}
	}
	pool.mu.Lock()
	defer pool.mu.Unlock()
	if last := len(pool.spare) - 1; last >= 0 {
		group := pool.spare[last]
		pool.spare = pool.spare[:last]
		return group, nil
	}
	group := parent.Group(strconv.FormatInt(groupsNamed.Add(1), 10))
	if _, err := pool.launcher.host(); err != nil {
		return nil, err
	}
	return group, pool.launcher.bequeath(group.Folders)
}

func (pool *Pool) release(group *cgroup.Group) {
	if group.Remove() {
		pool.mu.Lock()
		defer pool.mu.Unlock()
		pool.spare = append(pool.spare, group)
	}
}

// Close discards the blank workers.
func (pool *Pool) Close() {
	pool.mu.Lock()
	blanks := pool.blanks
	pool.blanks = nil
	pool.mu.Unlock()
	for _, blank := range blanks {
		if w, err := blank(); err == nil {
			w.Close()
		}
	}
}
