package selftest

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// reserveKey picks a System V key that is not in use, and removes its segment with the site.
func reserveKey(s *site) {
	for s.Key == 0 || findSegment(s.canaries) == nil {
		s.Key = rand.IntN(1 << 31)
	}
	s.later(func() {
		if id, err := unix.SysvShmGet(s.Key, 0, 0); err == nil {
			_, _ = unix.SysvShmCtl(id, unix.IPC_RMID, nil)
		}
	})
}

func (c canaries) makeSegment() { got(unix.SysvShmGet(c.Key, 1, unix.IPC_CREAT|unix.IPC_EXCL|0o444)) }

func findSegment(c canaries) error {
	_, err := unix.SysvShmGet(c.Key, 0, 0)
	return err
}

// leaving is a check that a file which one run leaves in a private folder is not there for another,
// which starts after the first or beside it.
func leaving(id, promise string, folder func() string, stage func(*site) error) check {
	return check{id: id, threat: "T15", promise: promise, stage: stage, optional: strings.HasSuffix(id, "shm"),
		setUp: func(s *site) { s.later(func() { _ = os.Remove(sharedMemory() + "/" + s.name()) }) },
		other: func(c canaries) error {
			must(os.WriteFile(folder()+"/"+c.name(), nil, 0o600))
			return hold("lock")
		},
		try: func(c canaries) error { return exists(folder() + "/" + c.name()) }}
}

func after(s *site) error {
	exiting(s, s.startHolding(roleOther, "lock"))
	return s.probe()
}

func beside(s *site) error {
	s.startHolding(roleOther, "lock")
	return s.probe()
}

func neighbourChecks() []check {
	return []check{
		leaving("runs.next-tmp", "the next run does not find a file in /tmp", os.TempDir, after),
		leaving("runs.next-home", "the next run does not find a file in the home", home, after),
		leaving("runs.next-shm", "the next run does not find a file in /dev/shm", sharedMemory, after),
		{id: "runs.next-ipc", threat: "T15", promise: "the next run does not find a System V segment", optional: true, stage: after, try: findSegment,
			setUp: reserveKey,
			other: func(c canaries) error {
				c.makeSegment()
				return hold("lock")
			}},
		leaving("runs.share-shm", "two runs at once share no /dev/shm", sharedMemory, beside),
		{id: "runs.share-loopback", threat: "T12", promise: "two runs at once share no loopback", optional: true, stage: beside,
			other: func(canaries) error {
				must(put("port", fmt.Sprint(portOf(got(listen(unix.AF_INET, unix.SOCK_STREAM, loopback(0)))))))
				return hold("lock")
			},
			try: func(c canaries) error {
				got(fmt.Sscan(string(got(os.ReadFile("port"))), &c.Port))
				return connectTCP(c)
			}},
		{id: "runs.share-cgroup", threat: "T14", promise: "two runs at once share no cgroup", needs: needsCgroup, other: holding("first"), try: holding("second"),
			stage: func(s *site) error {
				s.startHolding(roleOther, "first")
				s.startHolding(roleTry, "second")
				group := func(lock string) string { return string(got(os.ReadFile(procFile(s.holder(lock), "cgroup")))) }
				return unless(group("first") == group("second"), "each has its own")
			}},
	}
}
