package worker

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const watchInterval = 20 * time.Millisecond

// watch ends the run when a limit or a deny is breached, and passes on terminal sizes. The function
// stops it, and returns the most memory that the watchdog saw.
func (w *Worker) watch(sizes <-chan Size, end func(error)) func() int64 {
	stop, peaks := make(chan struct{}), make(chan int64)
	go func() {
		var peak, previous int64
		defer func() { peaks <- peak }()
		timer := time.NewTimer(watchInterval)
		defer timer.Stop()
		for {
			select {
			case <-stop:
				return
			case size := <-sizes:
				w.resize(size)
			case started := <-timer.C:
				if ending, breached := w.breach(); breached {
					end(ending)
				}
				if w.group == nil {
					// Twice in a row, because a vfork shows its parent's memory twice for a moment.
					used := w.memoryInUse()
					if peak = max(peak, min(used, previous)); peak > w.spec.Limits.Memory {
						end(Ending{"memory", ExitLimit})
					}
					previous = used
				}
				timer.Reset(max(watchInterval, 4*time.Since(started)))
			}
		}
	}()
	return func() int64 {
		close(stop)
		return <-peaks
	}
}

func (w *Worker) breach() (Ending, bool) {
	switch {
	case slices.ContainsFunc(w.watched, entry.replaced):
		return Ending{"tampered", ExitLimit}, true
	case w.group != nil && w.group.OutOfMemory():
		return Ending{"memory", ExitLimit}, true
	}
	return Ending{}, false
}

// memoryInUse is the watchdog's measure where there is no cgroup: the private folders, and the memfds,
// anonymous and shared memory of every process in the worker's own /proc. Shared memory is mostly those
// same files, mapped, so only the larger of the two counts.
func (w *Worker) memoryInUse() int64 {
	var scratch unix.Statfs_t
	_ = unix.Fstatfs(w.root, &scratch)
	root := "/proc/self/fd/" + strconv.Itoa(w.root)
	processes, _ := filepath.Glob(root + "/proc/[0-9]*")
	files := int64(scratch.Blocks-scratch.Bfree)*scratch.Bsize + memfds(processes)
	total := func(measure func(process string) (own, shared int64)) (sum int64) {
		var mapped int64
		for _, process := range processes {
			own, shared := measure(process)
			sum, mapped = sum+own, mapped+shared
		}
		return sum + max(files, mapped)
	}
	if used := total(resident); used <= w.spec.Limits.Memory {
		return used
	}
	// Forked processes share pages. Dividing those fairly is slow, and so is left until it matters.
	return total(func(process string) (own, shared int64) {
		if own, shared = memoryOf(process, "/smaps_rollup", "Pss_Anon", "SwapPss", "Pss_Shmem"); own == 0 {
			return resident(process) // it forbids the closer look
		}
		return own, shared
	})
}

func resident(process string) (own, shared int64) {
	return memoryOf(process, "/status", "RssAnon", "VmSwap", "RssShmem")
}

// memoryOf reads three fields of a process's file. When the first thread has ended, only the others
// show the process's memory.
func memoryOf(process, file, anonymous, swapped, mapped string) (own, shared int64) {
	text, _ := os.ReadFile(process + file)
	if field(string(text), anonymous) == "" {
		if threads, _ := filepath.Glob(process + "/task/*"); len(threads) > 1 {
			text, _ = os.ReadFile(threads[len(threads)-1] + file)
		}
	}
	size := func(name string) int64 {
		kilobytes, _ := strconv.ParseInt(strings.TrimSuffix(field(string(text), name), " kB"), 10, 64)
		return kilobytes << 10
	}
	return size(anonymous) + size(swapped), size(mapped)
}

// memfds adds up the memory files that the processes hold open. It looks at a bounded number of each
// one's descriptors, so that a workload cannot slow the watchdog down with them.
func memfds(processes []string) (total int64) {
	const perProcess = 256
	seen := map[uint64]bool{}
	for _, process := range processes {
		folder, err := os.Open(process + "/fd")
		if err != nil {
			continue
		}
		names, _ := folder.Readdirnames(perProcess)
		_ = folder.Close()
		for _, name := range names {
			var stat unix.Stat_t
			name = process + "/fd/" + name
			if link, _ := os.Readlink(name); strings.HasPrefix(link, "/memfd:") && unix.Stat(name, &stat) == nil && !seen[stat.Ino] {
				seen[stat.Ino] = true
				total += stat.Blocks * 512
			}
		}
	}
	return total
}
