package explain

import (
	"os"
	"path"
	"slices"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/policy"
)

// tokenFiles are likely to hold credentials wherever they lie. The policy knows only some places.
var tokenFiles = []string{"credentials", "credentials.toml", "credentials.json", "settings.xml", "shadow", "gshadow"}

// tokenNames are globs for more such files, which do not make their folder suspect.
var tokenNames = []string{".env", ".env.*", ".envrc", ".netrc", ".npmrc", ".pypirc", "id_*", "*_key", "*.key", "*.pem", "*.p12", "*.pfx", "*.jks", "*.tfstate"}

// caution says why c stays out of the line to paste, if it does.
func (r *report) caution(c policy.Capability) string {
	why, known := r.cautions[c]
	if !known {
		why = r.suspect(c)
		r.cautions[c] = why
	}
	return why
}

func (r *report) suspect(c policy.Capability) string {
	last := path.Base(c.Target)
	switch {
	case envelope.Escape(c.Target) != c.Target:
		return "its name has characters that a terminal hides"
	case r.tier(c) == policy.Red && isPath(c):
		return "it holds credentials, a whole home or a part of the system, and needs approval"
	case r.tier(c) == policy.Red:
		return "it can reach far, and needs approval"
	case !isPath(c):
	case slices.Contains(tokenFiles, last) || matches(last, tokenNames):
		return "by its name it may hold a credential"
	case c.Target != r.Folder && holdsTokens(c.Target):
		return "by its name, a file in it may hold a credential"
	case inState(c.Target):
		return "it is part of another state folder, with keys of its own"
	case ownersAlone(c.Target) && r.unit(read(c.Target)) == read(c.Target): // in a project or a store, that is only the umask
		return "only its owner may read it, so it may hold a credential"
	}
	return ""
}

func holdsTokens(folder string) bool {
	return slices.ContainsFunc(tokenFiles, func(name string) bool { return exists(folder + "/" + name) })
}

func inState(name string) bool {
	for ; len(name) > 1; name = path.Dir(name) {
		if exists(name+"/keys/evidence") && exists(name+"/trust.json") {
			return true
		}
	}
	return false
}

func ownersAlone(name string) bool {
	info, err := os.Lstat(name)
	return err == nil && info.Mode().IsRegular() && info.Mode().Perm()&0o177 == 0
}
