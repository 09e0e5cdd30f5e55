package runs

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path"
	"strings"
	"testing"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/tests/rig"
	"golang.org/x/sys/unix"
)

// serialLine returns a pty that stands in for a serial line: the far end, and the node. As with a real
// line, the node belongs to an ordinary user.
func serialLine(t *testing.T) (far, near *os.File) {
	far, node := openPty(t)
	must(t, far.SetReadDeadline(time.Now().Add(patience)))
	if os.Geteuid() == 0 {
		must(t, os.Chown(node, owner, owner))
	}
	return far, openTerminal(t, node)
}

// loopDevice returns a loop device on a file of 1 MiB that starts with "canary".
func loopDevice(t *testing.T) (node, file string) {
	rig.NeedRoot(t)
	if _, err := os.Stat("/dev/loop-control"); err != nil {
		t.Skip("NOT_RUN: needs loop devices")
	}
	file = rig.Write(t, t.TempDir()+"/disk", "canary")
	must(t, os.Truncate(file, 1<<20))
	losetup := tool(t, "losetup")
	out, err := exec.Command(losetup, "--find", "--show", file).Output()
	must(t, err)
	node = strings.TrimSpace(string(out))
	t.Cleanup(func() { must(t, exec.Command(losetup, "--detach", node).Run()) })
	return node, file
}

// withSet returns a host whose policy has the set "bench", and needs no approval for it.
func withSet(t *testing.T, node, rest string) *rig.Host {
	h := rig.NewHost(t)
	h.EditPolicy("red = 1", "red = 0")
	h.EditPolicy("", fmt.Sprintf("[devices.bench]\nnodes = [%q]\n%s", node, rest))
	return h
}

func TestASerialLineWorksUnderTheBuiltInSet(t *testing.T) {
	far, near := serialLine(t)
	h := rig.NewHost(t)
	h.EditPolicy("", fmt.Sprintf("[devices.serial]\nnodes = [%q]", near.Name()))
	run := prepare(t, h, `exec 3<>`+near.Name()+`; stty 9600 -echo <&3; printf AT >&3; read reply <&3; echo "got $reply"`, "--allow", "device.use:serial").onPipes()
	await(t, bufio.NewReader(far), "AT")
	_, err := far.WriteString("OK\n")
	must(t, err)
	run.expect("got OK\n")
	attested(t, h, run.result(), "exit", 0)
	if speed := settings(t, near).Cflag & unix.CBAUD; speed != unix.B9600 {
		t.Fatalf("the speed is %#o", speed)
	}
}

func TestOnlyTheGrantedNodesExist(t *testing.T) {
	_, granted := serialLine(t)
	serialLine(t)
	h := withSet(t, granted.Name(), "")
	const list, always = `echo /dev/* /dev/pts/*`, "/dev/fd /dev/full /dev/null /dev/ptmx /dev/pts /dev/random /dev/shm /dev/stderr /dev/stdin /dev/stdout /dev/tty /dev/urandom /dev/zero "
	prints(t, h, always+granted.Name()+"\n", list, "--allow", "device.use:bench")
	prints(t, h, always+"/dev/pts/ptmx\n", list)
}

func TestAnUnlistedIoctlDoesNotReachTheLine(t *testing.T) {
	_, near := serialLine(t)
	h, before := withSet(t, near.Name(), ""), settings(t, near)
	prints(t, h, "refused\n", `exec 3<`+near.Name()+`; stty 300 <&3 || echo refused`, "--allow", "device.use:bench")
	if settings(t, near) != before {
		t.Fatal("the line's settings changed")
	}
}

func TestABlockDeviceTakesDataAndOnlyListedIoctls(t *testing.T) {
	node, file := loopDevice(t)
	loopDevice(t)
	tool(t, "blockdev")
	h := withSet(t, node, fmt.Sprintf("block = true\nioctls = [\"%#x\"]", unix.BLKGETSIZE64))
	script := `d=` + node + `; echo /dev/loop*; head -c 6 $d; blockdev --getsize64 $d; blockdev --getss $d || echo refused; printf edited | dd of=$d conv=fsync`
	prints(t, h, node+"\ncanary1048576\nrefused\n", script, "--allow", "device.use:bench")
	if !strings.HasPrefix(rig.Read(t, file), "edited") {
		t.Fatal("the write did not arrive")
	}
	refused(t, withSet(t, node, ""), envelope.BadGrantPath, "block = true", "--allow", "device.use:bench")
	refused(t, rig.NewHost(t), envelope.ApprovalRequired, "", "--allow", "device.use:"+node)
}

func TestOneRunAtATimeHoldsAnExclusiveDevice(t *testing.T) {
	_, near := serialLine(t)
	h, other := withSet(t, near.Name(), "exclusive = true"), withSet(t, near.Name(), "exclusive = true")
	holder := prepare(t, h, "echo ready; read line", "--allow", "device.use:bench").onPipes()
	holder.expect("ready\n")
	refused(t, h, envelope.DeviceBusy, near.Name(), "--allow", "device.use:"+near.Name())
	refused(t, other, envelope.DeviceBusy, near.Name(), "--allow", "device.use:bench")
	refused(t, withSet(t, near.Name(), ""), envelope.DeviceBusy, near.Name(), "--allow", "device.use:bench")
	holder.send("\n")
	attested(t, h, holder.result(), "exit", 0)
	prints(t, other, "ran\n", "echo ran", "--allow", "device.use:bench")

	shared := withSet(t, near.Name(), "")
	prepare(t, shared, "echo ready; read line", "--allow", "device.use:bench").onPipes().expect("ready\n")
	prints(t, shared, "ran\n", "echo ran", "--allow", "device.use:bench")
	refused(t, h, envelope.DeviceBusy, near.Name(), "--allow", "device.use:bench")
}

func TestRootsPtyIsLentForTheRunOnly(t *testing.T) {
	rig.NeedRoot(t)
	_, node := openPty(t)
	h := withSet(t, node, "")
	prints(t, h, "opened\n", "exec 3<>"+node+" && echo opened", "--allow", "device.use:bench")
	if uid, _ := ownerOf(t, node); uid != 0 {
		t.Fatalf("it now belongs to %d", uid)
	}
	refused(t, h, envelope.BadGrantPath, "--tty", "--allow", "device.use:bench", "--tty")
}

func TestAnAbsentDeviceRefusesTheRun(t *testing.T) {
	refused(t, withSet(t, "/dev/talos-test-absent*", ""), envelope.BadGrantPath, "no device", "--allow", "device.use:bench")
}

func TestTheSupervisorNeverOpensTheDevice(t *testing.T) {
	check := func(t *testing.T, node string) {
		h := withSet(t, node, "block = true\nexclusive = true")
		trace := h.Dir + "/trace"
		// With -y, strace names the file behind each descriptor that a call returns, whatever path led to it.
		command := under(h.Command("run", "--allow", "device.use:bench", "--", "true"), tool(t, "strace"), "-f", "-yy", "-o", trace, "-e", "trace=open,openat,openat2")
		if out := rig.Wait(t, command); out.Status != 0 {
			t.Fatalf("%+v", out)
		}
		looks := 0
		var stat unix.Stat_t
		must(t, unix.Stat(node, &stat))
		for _, call := range traced(rig.Read(t, trace)) {
			if strings.Contains(call, "/"+path.Base(node)+"<") || strings.Contains(call, fmt.Sprintf(" %d:%d>", unix.Major(stat.Rdev), unix.Minor(stat.Rdev))) {
				if looks++; !strings.Contains(call, "O_PATH") {
					t.Error(call)
				}
			}
		}
		if looks == 0 {
			t.Fatal("the trace does not show the node")
		}
	}
	t.Run("pty", func(t *testing.T) { _, near := serialLine(t); check(t, near.Name()) })
	t.Run("loop", func(t *testing.T) { node, _ := loopDevice(t); check(t, node) })
}

// traced returns strace's calls, with those that it printed in two parts joined.
func traced(log string) (calls []string) {
	begun := map[string]string{}
	for line := range strings.Lines(log) {
		pid, call, _ := strings.Cut(line, " ")
		if strings.Contains(call, "<unfinished") {
			begun[pid] = call
			continue
		}
		calls = append(calls, begun[pid]+call)
		delete(begun, pid)
	}
	return calls
}

func TestNvidiaWorksOnlyWhenGranted(t *testing.T) {
	if _, err := os.Stat("/dev/nvidiactl"); err != nil {
		t.Skip("NOT_RUN: needs an NVIDIA GPU")
	}
	h := rig.NewHost(t)
	rig.Write(t, h.Work+"/cuda.py", rig.Read(t, "testdata/cuda.py"))
	for _, argv := range [][]string{{tool(t, "nvidia-smi")}, {tool(t, "python3"), h.Work + "/cuda.py"}} {
		if out := rig.Wait(t, exec.Command(argv[0], argv[1:]...)); out.Status != 0 {
			t.Skipf("NOT_RUN: %q fails unconfined: %+v", argv, out)
		}
		h.Must(append([]string{"run", "--allow", "fs.read:.", "--allow", "device.use:nvidia", "--"}, argv...)...)
		if _, result := h.Result("run", append([]string{"--allow", "fs.read:.", "--"}, argv...)...); result.Verdict != envelope.Allow || result.ExitCode == 0 {
			t.Errorf("%q without the grant: %+v", argv, result)
		}
	}
}
