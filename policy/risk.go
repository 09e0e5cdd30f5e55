package policy

import (
	"net/netip"
	"path"
	"slices"
	"strconv"
	"strings"
)

// Tier is how much harm a capability could do.
type Tier int

// The tiers, in rising order.
const (
	Green Tier = iota
	Yellow
	Red
)

func (t Tier) String() string {
	switch t {
	case Green:
		return "green"
	case Yellow:
		return "yellow"
	default:
		return "red"
	}
}

var (
	// livePaths hold the host's sockets and the kernel's controls.
	livePaths = []string{"/run", "/var/run", "/sys"}
	// systemPaths hold what the host runs or obeys.
	systemPaths = []string{"/bin", "/boot", "/efi", "/etc", "/lib", "/lib32", "/lib64", "/libx32", "/nix", "/sbin", "/snap", "/usr", "/var", "~/bin", "~/.local/bin"}
	// workPaths lie inside system folders, and hold people's own work.
	workPaths = []string{"/usr/local/src", "/usr/src", "/var/home", "/var/mnt", "/var/srv", "/var/tmp", "/var/www"}
)

// Risk returns the tier of c on a host whose executing user has this home.
func (p *Policy) Risk(c Capability, home string) Tier {
	entry, red := c.Name.entry(), false
	switch entry.form {
	case formPath:
		home = path.Clean("/" + home)
		red = p.exposesHost(c.Target, home) || c.Name == FSWrite && p.altersHost(c.Target, home)
	case formDevice:
		device, err := p.Device(c.Target)
		red = err != nil || device.Block
	case formHost:
		host, port := splitEndpoint(c.Target)
		address, _ := netip.ParseAddr(strings.Trim(host, "[]"))
		number, _ := strconv.Atoi(port)
		red = strings.Contains(c.Target, wildcard) || address.IsLinkLocalUnicast() || slices.Contains(p.document.Risk.ControlPorts, number)
	case formModel:
		red = c.Name == ModelMutate && c.Target == wildcard
	}
	if red {
		return Red
	}
	return entry.tier
}

func (p *Policy) exposesHost(target, home string) bool {
	for _, h := range homes(home) {
		if below, ok := meet(target, h); ok && (below == "" || isToken(below)) {
			return true
		}
	}
	touched := func(pattern string) bool { return touches(target, pattern, home) }
	return slices.ContainsFunc(livePaths, touched) || slices.ContainsFunc(p.document.Risk.Sensitive, touched)
}

func (p *Policy) altersHost(target, home string) bool {
	work := workPaths
	if strings.HasPrefix(home, "/var/lib/") { // a service's home, such as a CI runner's
		work = append(slices.Clip(work), home)
	}
	touched := func(system string) bool {
		return touches(target, system, home) && !slices.ContainsFunc(work, func(w string) bool {
			return Within(target, w) && w != system && Within(w, system)
		})
	}
	return target == "/opt" || slices.ContainsFunc(systemPaths, touched) || slices.ContainsFunc(p.Worker.Base, touched)
}

func homes(home string) [4]string { return [...]string{home, "/root", "/home/*", "/var/home/*"} }

// touches reports whether target covers, or lies within, a path that pattern matches. A leading "~"
// stands for every home.
func touches(target, pattern, home string) bool {
	inHome, ok := strings.CutPrefix(pattern, "~")
	if !ok {
		_, ok = meet(target, pattern)
		return ok
	}
	for _, h := range homes(home) {
		if below, ok := meet(target, h); ok && touches(below, inHome, home) {
			return true
		}
	}
	return false
}

// meet compares target with pattern, element by element, until either ends. It returns what is left
// of target, which is empty when target is the pattern's path or lies above it.
func meet(target, pattern string) (below string, ok bool) {
	target, pattern = strings.TrimSuffix(target, "/"), strings.TrimSuffix(pattern, "/")
	for target != "" && pattern != "" {
		name, _, _ := strings.Cut(target[1:], "/")
		glob, _, _ := strings.Cut(pattern[1:], "/")
		if matched, _ := path.Match(glob, name); !matched && glob != name {
			return "", false
		}
		target, pattern = target[1+len(name):], pattern[1+len(glob):]
	}
	return target, true
}

// assess returns the highest tier that g allows, and the approvals that it needs. Denies lower
// neither. A red op in a layer is approved before its merge, so the right to make one counts as yellow.
func (p *Policy) assess(g Grant, home string) (Tier, int) {
	tier, beforeRun := Green, Green
	for _, c := range g.Allow {
		risk := p.Risk(c, home)
		if tier = max(tier, risk); c.Name.OverRef() {
			risk = min(risk, Yellow)
		}
		beforeRun = max(beforeRun, risk)
	}
	needed := p.document.Approvals
	return tier, slices.Max([]int{needed.Green, needed.Yellow, needed.Red}[:beforeRun+1])
}

// ApprovalsFor returns how many approvals g needs.
func (p *Policy) ApprovalsFor(g Grant, home string) int {
	_, approvals := p.assess(g, home)
	return approvals
}
