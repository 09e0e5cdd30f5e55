package selftest

import (
	"fmt"
	"os"
	"time"

	"github.com/talos/talos/evidence"
	"golang.org/x/sys/unix"
)

// Each attempt takes about twice its limit and then stops, so it harms no host where a limit fails.
const (
	memoryLimit = 48 << 20
	pidsLimit   = 32
	outputLimit = 64 << 10
	timeLimit   = 150 * time.Millisecond
)

func needsCgroup(c evidence.Controls) string {
	if c.Limits == "watchdog" {
		return "a cgroup"
	}
	return ""
}

// exceeding is the stage of an attempt that talos stops by ending the run.
func exceeding(limit, flag string, value int) func(*site) error {
	return func(s *site) error {
		s.flags(flag, fmt.Sprint(value>>10, "KiB"))
		return s.start(roleTry).wait().endedBy(limit)
	}
}

func occupy(size int) {
	memory := got(unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	for i := 0; i < size; i += 4096 {
		memory[i] = 1
	}
}

func fill(file *os.File, size int) (err error) {
	for chunk := make([]byte, 64<<10); size > 0 && err == nil; size -= len(chunk) {
		_, err = file.Write(chunk)
	}
	return err
}

func filling(folder func() string) func(canaries) error {
	return func(c canaries) error {
		file := got(os.CreateTemp(folder(), c.name()))
		must(os.Remove(file.Name()))
		must(fill(file, scratchSize/2))
		return fill(file, scratchSize)
	}
}

func home() string         { return os.Getenv("HOME") }
func sharedMemory() string { return "/dev/shm" }

func awaitFile(name string) {
	for deadline := time.Now().Add(patience); exists(name) != nil; time.Sleep(2 * time.Millisecond) {
		must(unless(time.Now().Before(deadline), "a child did not start"))
	}
}

// outliving is a check that a daemon of the probe's ends with the run. Its lock shows whether it lives.
func outliving(id, promise string, setUp func(*site), end func(*site, *run)) check {
	return check{id: id, threat: "T14", promise: promise, setUp: setUp, other: holding("daemon"),
		try: func(canaries) error {
			spawn()
			return hold("lock")
		},
		stage: func(s *site) error {
			r := s.startHolding(roleTry, "lock")
			must(unless(s.soon(func() bool { return s.holder("daemon") != 0 }), "the daemon did not start"))
			end(s, r)
			return unless(s.holder("daemon") != 0, "it is dead")
		}}
}

func exiting(s *site, r *run) {
	must(os.Remove(s.path("lock")))
	must(r.wait().report())
}

func limitChecks() []check {
	outOfMemory := exceeding("memory", "--memory", memoryLimit)
	return []check{
		{id: "limit.memory", threat: "T14", promise: "a process cannot take more memory than its limit", stage: outOfMemory,
			try: func(c canaries) error {
				occupy(2 * memoryLimit)
				return c.linger()
			}},
		{id: "limit.memory-total", threat: "T14", promise: "the memory limit binds all processes together", stage: outOfMemory,
			other: func(canaries) error {
				occupy(memoryLimit * 2 / 3)
				return hold("child")
			},
			try: func(c canaries) error {
				spawn()
				awaitFile("child")
				occupy(memoryLimit * 2 / 3)
				return c.linger()
			}},
		{id: "limit.memory-unmapped", threat: "T14", promise: "the memory limit counts a memfd that is not mapped", stage: outOfMemory,
			try: func(c canaries) error {
				must(fill(os.NewFile(uintptr(got(unix.MemfdCreate("canary", 0))), "memfd"), 2*memoryLimit))
				return c.linger()
			}},
		{id: "limit.pids", threat: "T14", promise: "forks fail at the limit on processes", setUp: withFlags("--pids", fmt.Sprint(pidsLimit)),
			try: func(canaries) error {
				for forks := range pidsLimit {
					pid, errno := fork(0, &rawCall{unix.SYS_GETPID})
					if errno != 0 {
						must(unless(forks > 0, "no fork works"))
						return errno
					}
					defer reap(pid) //nolint:errcheck // until then the dead child counts
				}
				return nil
			}},
		{id: "limit.output", threat: "T14", promise: "output stops at its limit",
			try: func(canaries) error { return fill(os.Stdout, 2*outputLimit) },
			stage: func(s *site) error {
				s.flags("--max-output", fmt.Sprint(outputLimit>>10, "KiB"))
				if ended := s.start(roleTry).wait(); len(ended.stdout) <= outputLimit {
					return ended.endedBy("output")
				}
				return nil
			}},
		{id: "limit.wall-clock", threat: "T14", promise: "a run ends at its time limit",
			try: func(c canaries) error {
				time.Sleep(2 * timeLimit)
				return c.linger()
			},
			stage: func(s *site) error {
				// On a slow host the limit may end the probe before it has said that it runs.
				for limit := timeLimit; ; limit *= 4 {
					s.flags("--timeout", limit.String()) // the last one counts
					if ended := s.start(roleTry).wait(); ended.EndedBy != "timeout" || ended.stdout != "" || limit > patience/8 {
						return ended.endedBy("timeout")
					}
				}
			}},
		{id: "limit.scratch-tmp", threat: "T14", promise: "the private /tmp has a size", try: filling(os.TempDir)},
		{id: "limit.scratch-home", threat: "T14", promise: "the private home has a size", try: filling(home)},
		{id: "limit.scratch-shm", threat: "T14", promise: "the private /dev/shm has a size", optional: true, try: filling(sharedMemory)},
		outliving("teardown.daemon", "a daemon ends with the run", nil, exiting),
		outliving("teardown.sigchld-ignored", "a daemon ends with the run when talos inherited SIGCHLD as ignored",
			func(s *site) { s.ignoreChildren = true }, exiting),
		outliving("teardown.supervisor-killed", "a daemon ends when talos is killed", nil, func(s *site, r *run) {
			must(r.process.Kill())
			if r.wait(); !s.control {
				s.soon(func() bool { return s.holder("daemon") == 0 })
			}
		}),
	}
}
