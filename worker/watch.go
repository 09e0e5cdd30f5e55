package worker

import (
	"io/fs"
	"os"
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

// memoryInUse is the watchdog's measure where there is no cgroup: the private folders, and the
// anonymous and shared memory of every process in the worker's own /proc.
func (w *Worker) memoryInUse() int64 {
	var scratch unix.Statfs_t
	_ = unix.Fstatfs(w.root, &scratch)
	files := int64(scratch.Blocks-scratch.Bfree) * scratch.Bsize
	proc := os.DirFS("/proc/self/fd/" + strconv.Itoa(w.root) + "/proc")
	processes, _ := fs.Glob(proc, "[0-9]*")
	var resident, fair int64
	for _, pid := range processes {
		resident += kilobytes(proc, pid, "status", "RssAnon", "RssShmem", "VmSwap")
	}
	if files+resident <= w.spec.Limits.Memory {
		return files + resident
	}
	// Forked processes share pages. Dividing those fairly is slow, and so is left until it matters.
	for _, pid := range processes {
		share := kilobytes(proc, pid, "smaps_rollup", "Pss_Anon", "Pss_Shmem", "SwapPss")
		if share == 0 {
			share = kilobytes(proc, pid, "status", "RssAnon", "RssShmem", "VmSwap") // it forbids the closer look
		}
		fair += share
	}
	return files + fair
}

// kilobytes adds up fields of a process's file, in bytes. When the first thread has ended, only the
// others show the process's memory.
func kilobytes(proc fs.FS, pid, file string, names ...string) (total int64) {
	text, _ := fs.ReadFile(proc, pid+"/"+file)
	if field(string(text), names[0]) == "" {
		if threads, _ := fs.Glob(proc, pid+"/task/*"); len(threads) > 1 {
			text, _ = fs.ReadFile(proc, threads[len(threads)-1]+"/"+file)
		}
	}
	for _, name := range names {
		n, _ := strconv.ParseInt(strings.TrimSuffix(field(string(text), name), " kB"), 10, 64)
		total += n << 10
	}
	return total
}
