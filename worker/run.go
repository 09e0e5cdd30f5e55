package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/talos/talos/worker/stub"
	"golang.org/x/sys/unix"
)

const mainPID = 2

// Run releases the request and returns when every process of the worker is dead. Cancelling ctx ends
// the run. After an error the workload may have run, and the outcome has an Ending only if that is known.
func (w *Worker) Run(ctx context.Context, streams Streams) (Outcome, error) {
	if w.ran {
		return Outcome{}, errors.New("a worker runs once")
	}
	w.ran = true
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	ctx, stopClock := context.WithTimeoutCause(ctx, w.spec.Limits.Timeout, Ending{"timeout", ExitLimit})
	defer stopClock()

	var reap stub.Program
	status, usage := reap.Reap(mainPID), stub.Put(&reap, unix.Rusage{})
	reap.Call("read the usage", unix.SYS_GETRUSAGE, unix.RUSAGE_CHILDREN, usage)
	w.init.Patience, w.main.Patience = 0, 0
	if err := w.init.Send(&reap); err != nil {
		return Outcome{}, err
	}
	defer context.AfterFunc(ctx, w.init.HangUp)() // init then kills all the others
	select {
	case size := <-streams.Sizes:
		w.resize(size)
	default:
	}
	released := make(chan error, 1)
	go func() {
		err := w.release()
		if released <- err; err != nil {
			w.init.HangUp()
		}
	}()
	stopWatch := w.watch(streams.Sizes, end)
	outputs := w.pump(streams, end)

	err := w.init.Receive(&reap)
	if err != nil {
		err = fmt.Errorf("the worker's init process died: %w", err)
		end(err)
	}
	died := err != nil
	early := ctx.Err() != nil
	watchedPeak := stopWatch()
	outcome := w.outcome(unix.WaitStatus(reap.Result(status)), stub.Get[unix.Rusage](&reap, usage))
	outcome.PeakMemory = max(outcome.PeakMemory, watchedPeak)
	if w.git != nil {
		flags, gitErr := w.git.Disarm()
		outcome.Flags, err = append(outcome.Flags, flags...), cmp.Or(err, gitErr)
	}
	var whole bool
	outcome.Stdout, outcome.Stderr, whole = outputs(ctx)
	outcome.Network = w.relay.Finish(ctx)
	if ending, breached := w.breach(); breached {
		outcome.Ending = ending
	} else if early || !whole {
		if outcome.Ending, breached = errors.AsType[Ending](context.Cause(ctx)); !breached {
			outcome.Ending = Ending{"cancelled", ExitLimit}
		}
	} else {
		releaseErr := <-released
		died, err = died || releaseErr != nil, cmp.Or(err, releaseErr)
	}
	if died {
		return Outcome{}, err
	}
	return outcome, err
}

func (w *Worker) outcome(status unix.WaitStatus, usage unix.Rusage) Outcome {
	outcome := Outcome{
		Ending:     Ending{"exit", status.ExitStatus()},
		CPU:        time.Duration(usage.Utime.Nano() + usage.Stime.Nano()),
		PeakMemory: usage.Maxrss << 10,
		Flags:      w.flags,
	}
	if status.Signaled() {
		outcome.Ending = Ending{"signal", 128 + int(status.Signal())}
	}
	if w.group != nil {
		outcome.PeakMemory = cmp.Or(w.group.PeakMemory(), outcome.PeakMemory)
		if w.group.OutOfPids() {
			outcome.Flags = append(outcome.Flags, "pids_limit")
		}
	}
	return outcome
}

// release hands main the request.
func (w *Worker) release() error {
	if w.spec.Action != Command {
		return w.actOnFile()
	}
	var p stub.Program
	p.Call("close descriptors", unix.SYS_CLOSE_RANGE, stub.Channel, -1, unix.CLOSE_RANGE_CLOEXEC)
	p.Call("unblock signals", unix.SYS_RT_SIGPROCMASK, unix.SIG_SETMASK, p.Space(8), 0, 8)
	w.execute(&p, p.Texts(w.spec.Argv), p.Texts(w.environment()))
	err := w.main.Run(&p)
	if errors.Is(err, stub.ErrGone) {
		return nil // exec closed the socket
	}
	errno, failed := errors.AsType[unix.Errno](err)
	switch {
	case !failed:
		return err
	case errno == unix.ENOENT:
		return w.exit(127, fmt.Sprintf("cannot run %q: its interpreter or loader is not in the worker; grant fs.read of it, or save the script without CRLF", w.Executable.Path))
	}
	return w.exit(126, fmt.Sprintf("cannot run %q: %v", w.Executable.Path, errno))
}

// exit ends main, with a line on its standard error if there is a complaint.
func (w *Worker) exit(code stub.Arg, complaint string) error {
	var p stub.Program
	if complaint != "" {
		line := "talos: " + complaint + "\n"
		p.Try(unix.SYS_WRITE, 2, p.Text(line), stub.Arg(len(line)))
	}
	p.Try(unix.SYS_EXIT_GROUP, code)
	return w.main.Send(&p)
}

// environment is a fixed base under the request's variables. Nothing comes from the host's.
func (w *Worker) environment() []string {
	values := map[string]string{"HOME": Home, "LANG": "C.UTF-8", "LOGNAME": "talos", "PATH": w.pool.config.Path, "USER": "talos"}
	if w.readOnlyTmp {
		values["TMPDIR"] = "/dev/shm"
	}
	if w.spec.TTY {
		values["TERM"] = "xterm-256color"
	}
	maps.Copy(values, w.spec.Env)
	names := slices.Sorted(maps.Keys(values))
	for i, name := range names {
		names[i] = name + "=" + values[name]
	}
	return names
}
