//go:build linux && cgo

package main

import (
	"cmp"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/policy"
	"github.com/urfave/cli/v2"
)

// An expansion is what profiles come to on this host, in the current folder.
type expansion struct {
	grant  policy.Grant
	limits envelope.Limits
	env    map[string]string
	path   []string
}

// readProfiles expands the named profiles. Where two set the same limit or variable, the later wins.
func readProfiles(c *cli.Context, names []string) (x expansion, err error) {
	if len(names) == 0 {
		return x, nil
	}
	host, err := readHost(c)
	if err != nil {
		return x, err
	}
	x.env = map[string]string{}
	for _, name := range names {
		profile, err := host.Policy.Profile(name)
		if err != nil {
			return x, err
		}
		if c.IsSet("target") && needsHost(profile) {
			return x, usage(c, "profile %s depends on the files of the host that executes: authorize there, or write the grant out", envelope.Quote(name))
		}
		if profile.Cache && host.Home == "" {
			return x, envelope.Refuse(envelope.BadInput, "HOME is not set, so profile "+name+" has no place for its cache", "set it")
		}
		if c.String("ref") != "" {
			if i := slices.IndexFunc(profile.Deny, inCurrentFolder); i >= 0 {
				return x, envelope.Refuse(envelope.BadInput, "profile "+name+" denies "+envelope.Quote(profile.Deny[i])+" in the current folder, which would not hold in a ref",
					"use a profile without it, and keep files from changing with --deny file.mutate:GLOB")
			}
			// The ref stands in for the current folder, and writing there would go round the review.
			profile.Allow = slices.DeleteFunc(slices.Clone(profile.Allow), inCurrentFolder)
		}
		if err := x.add(profile, filepath.Join(kernel.Caches(host, c.String("tenant")), name)); err != nil {
			return x, err
		}
	}
	if len(x.path) > 0 {
		x.env["PATH"] = strings.Join(append(x.path, host.Policy.Worker.Path), ":")
	}
	return x, nil
}

func inCurrentFolder(typed string) (relative bool) {
	_, _ = policy.ParseTyped(typed, func(name string) (string, error) {
		relative = !filepath.IsAbs(name) && !inHome(name)
		return name, nil
	})
	return relative
}

func needsHost(p policy.Profile) bool {
	return p.Cache || len(p.Tools)+len(p.Path) > 0 || slices.ContainsFunc(slices.Collect(maps.Values(p.Env)), inHome) ||
		slices.ContainsFunc(slices.Concat(p.Allow, p.Deny), func(typed string) bool { return strings.HasPrefix(strings.TrimSpace(typed), "fs.") })
}

func (x *expansion) add(p policy.Profile, cache string) error {
	allow, allowErr := parseTyped(p.Allow)
	deny, denyErr := parseTyped(p.Deny)
	if err := cmp.Or(allowErr, denyErr); err != nil {
		return err
	}
	// Leaving out an allow only narrows. A deny always stays.
	allow = slices.DeleteFunc(allow, func(c policy.Capability) bool {
		return (c.Name == policy.FSRead || c.Name == policy.FSWrite) && absent(c.Target)
	})
	for _, glob := range p.Tools {
		for _, tool := range present(glob) {
			allow = append(allow, policy.Capability{Name: policy.FSRead, Target: tool})
		}
	}
	if p.Cache {
		allow = append(allow, policy.Capability{Name: policy.FSWrite, Target: cache})
	}
	x.grant = policy.Grant{Allow: append(x.grant.Allow, allow...), Deny: append(x.grant.Deny, deny...)}
	x.limits = p.Limits().Or(x.limits)
	for _, glob := range p.Path {
		x.path = append(x.path, searched(glob)...)
	}
	for name, value := range p.Variables() {
		if !inHome(value) {
			x.env[name] = strings.ReplaceAll(value, policy.CacheMark, cache)
		} else if found, err := canonical(value); err == nil && !absent(found) {
			x.env[name] = found
		}
	}
	return nil
}

func absent(name string) bool {
	_, err := os.Lstat(name)
	return errors.Is(err, fs.ErrNotExist)
}

// present returns the real paths that a typed glob matches, less those behind a link that a workload
// could have made.
func present(glob string) (names []string) {
	start, rest := ".", glob
	if inHome(glob) {
		start, rest = "~", glob[1:]
	} else if filepath.IsAbs(glob) {
		start = "/"
	}
	folder, err := absolute(start) // its own name is no pattern
	if err != nil {
		return nil
	}
	matches, _ := fs.Glob(os.DirFS(folder), filepath.Clean("./"+rest))
	for _, match := range matches {
		if name, err := canonical(filepath.Join(folder, match)); err == nil && !absent(name) {
			names = append(names, name)
		}
	}
	return names
}

// searched returns the folders for PATH. Of the versions that a glob matches, it takes those that
// the caller's own PATH has chosen.
func searched(glob string) (folders []string) {
	matches := slices.DeleteFunc(present(glob), func(name string) bool { return strings.Contains(name, ":") })
	if !strings.ContainsAny(glob, "*?[") {
		return matches
	}
	for _, folder := range filepath.SplitList(os.Getenv("PATH")) {
		if folder = state.RealPath(filepath.Clean(folder)); slices.Contains(matches, folder) {
			folders = append(folders, folder)
		}
	}
	return folders
}
