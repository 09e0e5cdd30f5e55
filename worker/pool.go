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
	closed bool
	base   []basePath                // nil until it is needed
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

// Fill starts to build blank workers for later calls of Start, until there are n.
func (pool *Pool) Fill(n int) {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	for !pool.closed && len(pool.blanks) < n {
		blank := sync.OnceValues(func() (*Worker, error) { return pool.build(pool.account, nil) })
		pool.blanks = append(pool.blanks, blank)
		pool.launcher.busy.Go(func() { _, _ = blank() })
	}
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

// basePaths returns the base paths that existed after the last Discard.
func (pool *Pool) basePaths() (base []basePath, err error) {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	if pool.base == nil {
		pool.base, err = findBase(pool.config.Base)
	}
	return pool.base, err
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
	l := pool.launcher
	pool.mu.Lock()
	defer pool.mu.Unlock()
	if last := len(pool.spare) - 1; last >= 0 {
		group := pool.spare[last]
		pool.spare = pool.spare[:last]
		return group, nil
	}
	group := parent.Group(strconv.FormatInt(groupsNamed.Add(1), 10))
	bequeathed := l.bequeath(group.Folders)
	l.busy.Go(func() { _ = bequeathed() }) // a dead launcher shows in the fork
	return group, nil
}

func (pool *Pool) release(group *cgroup.Group) {
	if group.Remove() {
		pool.mu.Lock()
		defer pool.mu.Unlock()
		pool.spare = append(pool.spare, group)
	}
}

// Discard drops the blank workers. Each holds the base paths as they were when it was built.
func (pool *Pool) Discard() {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	for _, blank := range pool.blanks {
		pool.launcher.busy.Go(func() {
			if w, err := blank(); err == nil {
				w.Close()
			}
		})
	}
	pool.blanks, pool.base = nil, nil
}

// Close discards the blank workers for good.
func (pool *Pool) Close() {
	pool.mu.Lock()
	pool.closed = true
	pool.mu.Unlock()
	pool.Discard()
}
