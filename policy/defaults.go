package policy

import (
	_ "embed" // for the starter
	"time"
)

//go:embed starter.toml
var starter string

// Starter returns the policy file that a new state folder gets.
func Starter() []byte { return []byte(starter) }

// builtIn, as an entry of a list, stands for that list's default.
const builtIn = "default"

// defaults returns the values of the keys that a file leaves out.
func defaults() document {
	return document{
		Approvals: approvalRules{Red: 1, Approvers: []string{wildcard}},
		Envelope: envelopeRules{
			TTL: duration{5 * time.Minute}, ApprovalTTL: duration{time.Hour},
			MaxLifetime: duration{24 * time.Hour}, Skew: duration{30 * time.Second},
		},
		Limits: limitRules{
			Default: limits{Timeout: duration{30 * time.Minute}, Memory: size{8 << 30}, Pids: 4096, Output: size{4 << 30}},
			Max:     limits{Timeout: duration{24 * time.Hour}, Memory: size{1 << 40}, Pids: 65536, Output: size{1 << 40}},
		},
		Risk: riskRules{ControlPorts: []int{2375, 2376}},
		Worker: workerRules{
			Worker:  Worker{Path: "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/go/bin", UID: 65530, MinLandlockABI: 2},
			Scratch: size{4 << 30},
		},
		Devices: map[string]deviceSet{},
	}
}

var defaultBase = []string{
	"/bin", "/lib", "/lib32", "/lib64", "/sbin", "/usr",
	"/etc/alternatives", "/etc/fonts", "/etc/java*", "/etc/ld.so.cache", "/etc/localtime", "/etc/maven/logging",
	"/etc/maven/m2.conf", "/etc/mime.types", "/etc/os-release", "/etc/pki/ca-trust", "/etc/pki/tls/certs",
	"/etc/protocols", "/etc/services", "/etc/ssl/certs", "/etc/ssl/openssl.cnf",
}

var defaultSensitive = []string{
	// Credentials.
	"~/.aws", "~/.azure", "~/.config/gcloud", "~/.config/gh", "~/.config/google-chrome", "~/.config/chromium", "~/.docker",
	"~/.git-credentials", "~/.gnupg", "~/.kube", "~/.local/share/keyrings", "~/.mozilla", "~/.netrc", "~/.npmrc",
	"~/.password-store", "~/.pgpass", "~/.pypirc", "~/.ssh", "~/.vault-token", "~/.*_history",
	// Files that a login, a shell or Git runs.
	"~/.bash*", "~/.config/autostart", "~/.config/environment.d", "~/.config/fish", "~/.config/git", "~/.config/systemd",
	"~/.gitconfig", "~/.profile", "~/.xprofile", "~/.zlogin", "~/.zprofile", "~/.zsh*",
}

func builtInDevices() map[string]deviceSet {
	return map[string]deviceSet{"nvidia": nvidia, "serial": serial}
}

// The driver's libraries and nvidia-smi lie below /usr, which is a base path.
var nvidia = deviceSet{
	Nodes: []string{"/dev/nvidiactl", "/dev/nvidia[0-9]*", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-caps/*"},
	Read: []string{
		"/proc/driver/nvidia", "/sys/module/nvidia*", // libcuda reads params and initstate before it opens a node
		"/sys/bus/pci/devices", "/sys/devices/pci*", // the first holds links into the second
		"/sys/devices/system/cpu", "/sys/devices/system/memory", "/sys/devices/system/node",
	},
	Ioctls: []string{
		"0x4600/0xff00",                                               // type 'F', of any size and direction
		"0x0/0xffffff00", "0x7fe/0xfffffffe", "0x30000000/0xfffffffc", // unified memory numbers its requests plainly
	},
}

// These numbers are the same on amd64 and arm64.
var serial = deviceSet{
	Nodes: []string{"/dev/ttyS*", "/dev/ttyUSB*", "/dev/ttyACM*"},
	Ioctls: []string{
		"0x5401", "0x5402", "0x5403", "0x5404", // TCGETS, TCSETS, TCSETSW, TCSETSF
		"0x802c542a", "0x402c542b", "0x402c542c", "0x402c542d", // the same for termios2, which sets any speed
		"0x5409", "0x540a", "0x540b", "0x5425", "0x5427", "0x5428", // drain, flow, flush and breaks
		"0x540c", "0x540d", "0x5411", "0x541b", "0x541e", // TIOCEXCL, TIOCNXCL, TIOCOUTQ, FIONREAD, TIOCGSERIAL
		"0x5415", "0x5416", "0x5417", "0x5418", "0x545c", "0x545d", // modem lines
	},
}
