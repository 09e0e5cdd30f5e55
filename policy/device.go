package policy

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/talos/talos/envelope"
)

// An Ioctl allows each request for which request&Mask == Value.
type Ioctl struct{ Value, Mask uint32 }

// Device is what one device.use capability exposes.
type Device struct {
	Nodes     []string // globs; the node of a capability that names one is escaped
	Read      []string // globs of host paths, exposed read-only
	Ioctls    []Ioctl
	Exclusive bool // one run holds it at a time
	Block     bool // a node may be a block device
}

// deviceSet is a Device as the policy file writes it.
type deviceSet struct {
	Nodes     []string `toml:"nodes" json:"nodes"`
	Read      []string `toml:"read" json:"read"`
	Ioctls    []string `toml:"ioctls" json:"ioctls"`
	Exclusive bool     `toml:"exclusive" json:"exclusive"`
	Block     bool     `toml:"block" json:"block"`
}

// Device returns what device.use:target exposes. A node that is in no set gets no ioctls, and may be
// a block device, since nothing says that it is not.
func (p *Policy) Device(target string) (Device, error) {
	set, known := p.document.Devices[target]
	if path.IsAbs(target) {
		set, known = p.setOf(target), true
		set.Nodes = []string{strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`).Replace(target)}
	}
	if !known {
		return Device{}, envelope.Refuse(envelope.MalformedCapability, "the policy has no device set "+envelope.Quote(target),
			"name a node below /dev, or one of: "+strings.Join(slices.Sorted(maps.Keys(p.document.Devices)), ", "))
	}
	device := Device{Nodes: slices.Clone(set.Nodes), Read: slices.Clone(set.Read), Exclusive: set.Exclusive, Block: set.Block}
	for _, text := range set.Ioctls {
		ioctl, err := parseIoctl(text)
		if err != nil {
			return Device{}, errPolicy(err)
		}
		device.Ioctls = append(device.Ioctls, ioctl)
	}
	return device, nil
}

// setOf returns the first set, by name, that lists node itself, or else the first whose glob matches.
func (p *Policy) setOf(node string) deviceSet {
	found := deviceSet{Block: true}
	for _, name := range slices.Sorted(maps.Keys(p.document.Devices)) {
		set := p.document.Devices[name]
		if slices.Contains(set.Nodes, node) {
			return set
		}
		if found.Nodes == nil && slices.ContainsFunc(set.Nodes, func(glob string) bool { ok, _ := path.Match(glob, node); return ok }) {
			found = set
		}
	}
	return found
}

// The ioctls that type into a terminal.
const (
	tiocsti   = 0x5412
	tioclinux = 0x541c
)

func parseIoctl(text string) (Ioctl, error) {
	number := func(s string) (uint32, bool) {
		digits, hex := strings.CutPrefix(strings.ToLower(trim(s)), "0x")
		n, err := strconv.ParseUint(digits, 16, 32)
		return uint32(n), hex && err == nil
	}
	valueText, maskText, masked := strings.Cut(text, "/")
	if !masked {
		maskText = "0xffffffff"
	}
	value, valueOK := number(valueText)
	mask, maskOK := number(maskText)
	switch {
	case !valueOK || !maskOK:
		return Ioctl{}, fmt.Errorf(`the ioctl %s must be 32 bits in hex, like "0x5401" or "0x4600/0xff00"`, envelope.Quote(text))
	case value&^mask != 0:
		return Ioctl{}, fmt.Errorf("the ioctl %s has bits outside its mask", envelope.Quote(text))
	case tiocsti&mask == value || tioclinux&mask == value:
		return Ioctl{}, fmt.Errorf("the ioctl %s includes TIOCSTI (0x5412) or TIOCLINUX (0x541c), which are never allowed", envelope.Quote(text))
	}
	return Ioctl{value, mask}, nil
}

// canonicalIoctl returns the one spelling of an ioctl.
func canonicalIoctl(text string) (string, error) {
	ioctl, err := parseIoctl(text)
	return strings.TrimSuffix(fmt.Sprintf("%#x/%#x", ioctl.Value, ioctl.Mask), "/0xffffffff"), err
}

func (s *deviceSet) settle(name string) error {
	key, builtIn := "devices."+name, builtInDevices()[name]
	return cmp.Or(
		at(key, checkLabel(name)),
		at(key+".nodes", settleList(&s.Nodes, builtIn.Nodes, kept(checkNode))),
		at(key+".read", settleList(&s.Read, builtIn.Read, kept(checkDeviceRead))),
		at(key+".ioctls", settleList(&s.Ioctls, builtIn.Ioctls, canonicalIoctl)),
	)
}

func checkNode(glob string) error {
	if !strings.HasPrefix(glob, "/dev/") {
		return fmt.Errorf("%s does not lie below /dev", envelope.Quote(glob))
	}
	return checkPattern(glob)
}

func checkDeviceRead(glob string) error {
	if Within(glob, "/sys") || Within(glob, "/proc/driver") {
		return checkPattern(glob)
	}
	return checkBase(glob)
}

// withoutDeniedDevices applies the device denies of g. A deny removes a whole capability, and never
// some nodes of a set.
func withoutDeniedDevices(g Grant) (Grant, error) {
	g.Allow = slices.DeleteFunc(g.Allow, func(c Capability) bool { return c.Name == DeviceUse && g.Deny.Covers(c) })
	for _, deny := range g.Deny {
		for _, allow := range g.Allow {
			if deny.Name == DeviceUse && allow.Name == DeviceUse && (!path.IsAbs(deny.Target) || !path.IsAbs(allow.Target)) {
				return Grant{}, envelope.Refuse(envelope.DenyNotEnforceable,
					fmt.Sprintf("the deny %s cannot be taken out of %s", envelope.Quote(deny.String()), envelope.Quote(allow.String())),
					"leave the deny out and allow the nodes one by one")
			}
		}
	}
	return g, nil
}
