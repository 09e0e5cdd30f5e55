package gitguard

import (
	"fmt"
	"slices"
	"strings"
)

// A setting is one assignment in a config file.
type setting struct {
	section string // with its subsection after a dot, as "git config --list" prints it
	name    string
	value   string
	bare    bool // there is no "=", which means true
}

// key returns the setting's name with "*" for a subsection.
func (s setting) key() string {
	if section, _, ok := strings.Cut(s.section, "."); ok {
		return section + ".*." + s.name
	}
	return s.section + "." + s.name
}

// allowed reports whether a workload may make this setting: it names no program, and no file to read or write.
func (s setting) allowed() bool {
	switch s.key() {
	case "core.repositoryformatversion", "core.filemode", "core.bare", "core.logallrefupdates", "core.ignorecase",
		"core.symlinks", "core.precomposeunicode", "core.autocrlf", "core.eol", "core.safecrlf", "core.quotepath",
		"core.longpaths", "core.sparsecheckout", "core.sparsecheckoutcone", "core.untrackedcache", "index.sparse",
		"extensions.objectformat", "extensions.worktreeconfig", "extensions.relativeworktrees",
		"user.name", "user.email", "init.defaultbranch", "color.ui", "advice.detachedhead", "gc.auto", "maintenance.auto",
		"pull.rebase", "pull.ff", "push.default", "push.autosetupremote", "fetch.prune", "merge.conflictstyle",
		"commit.gpgsign", "tag.gpgsign", "lfs.repositoryformatversion", "lfs.*.access",
		"remote.*.fetch", "remote.*.push", "remote.*.tagopt", "remote.*.mirror", "remote.*.prune", "remote.*.promisor",
		"remote.*.partialclonefilter", "remote.*.gh-resolved", "branch.*.merge", "branch.*.rebase", "branch.*.description",
		"submodule.active", "submodule.*.active", "submodule.*.branch":
		// A remote's name serves as its URL when it has none.
		_, sub, _ := strings.Cut(s.section, ".")
		return !strings.HasPrefix(s.section, "remote.") || plainURL(sub)
	case "remote.*.url", "remote.*.pushurl", "submodule.*.url", "branch.*.remote", "branch.*.pushremote", "remote.pushdefault":
		return plainURL(s.value)
	case "submodule.*.update":
		return slices.Contains([]string{"checkout", "rebase", "merge", "none"}, s.value)
	case "extensions.refstorage":
		return s.value == "files" || s.value == "reftable"
	}
	return false
}

// plainURL refuses options, and "NAME::" and "NAME://", for which Git runs git-remote-NAME.
func plainURL(url string) bool {
	rest := strings.TrimLeft(url, nameBytes+"+.")
	builtIn := slices.Contains([]string{"https", "http", "ssh", "git", "file"}, url[:len(url)-len(rest)])
	return !strings.HasPrefix(url, "-") && !strings.HasPrefix(rest, "::") && (builtIn || !strings.HasPrefix(rest, "://"))
}

const (
	nameBytes = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-"
	blanks    = " \t\r"
)

// parseConfig reads text as Git does. At anything doubtful it returns the settings so far, and false.
func parseConfig(text string) (all []setting, ok bool) {
	text, _, nul := strings.Cut(strings.TrimPrefix(text, "\ufeff"), "\x00")
	text = strings.ReplaceAll(text, "\r\n", "\n") + "\n"
	word := func(set string) string {
		all := text
		text = strings.TrimLeft(text, set)
		return strings.ToLower(all[:len(all)-len(text)])
	}
	for section := ""; ; {
		switch word(blanks + "\n"); {
		case text == "":
			return all, !nul
		case text[0] == '#' || text[0] == ';':
			_, text, _ = strings.Cut(text, "\n")
		case text[0] == '[':
			text = text[1:]
			if section = word(nameBytes + "."); word(blanks) != "" {
				var sub string
				if sub, text, ok = parseSubsection(text); !ok {
					return all, false
				}
				section += "." + sub
			}
			if text, ok = strings.CutPrefix(text, "]"); !ok || section == "" || section[0] == '.' || len(section) > 1024 {
				return all, false
			}
		default:
			s := setting{section: section, name: word(nameBytes)}
			word(" \t")
			if s.bare = text[0] == '\n'; section == "" || s.name < "a" || !s.bare && text[0] != '=' {
				return all, false
			}
			if !s.bare {
				if s.value, text, ok = parseValue(text[1:]); !ok {
					return all, false
				}
			}
			all = append(all, s)
		}
	}
}

// parseSubsection reads a quoted name from text, which ends in a newline.
func parseSubsection(text string) (name, rest string, ok bool) {
	var out []byte
	for i := 1; text[0] == '"' && text[i] != '\n'; i++ {
		if text[i] == '"' {
			return string(out), text[i+1:], true
		}
		if text[i] == '\\' && text[i+1] != '\n' {
			i++
		}
		out = append(out, text[i])
	}
	return "", "", false
}

// parseValue reads a value, up to the end of its last line, from text, which ends in a newline.
func parseValue(text string) (value, rest string, ok bool) {
	var out []byte
	quoted, end := false, 0 // out[end:] is trailing space
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '\n' || !quoted && (c == '#' || c == ';'):
			_, rest, _ = strings.Cut(text[i:], "\n")
			return string(out[:end]), rest, !quoted
		case !quoted && strings.IndexByte(blanks, c) >= 0:
			if len(out) > 0 {
				out = append(out, c)
			}
			continue
		case c == '"':
			quoted = !quoted
		case c == '\\':
			i++
			if k := strings.IndexByte(`ntb"\`, text[i]); k >= 0 {
				out = append(out, "\n\t\b\"\\"[k])
			} else if text[i] != '\n' {
				return "", "", false
			}
		default:
			out = append(out, c)
		}
		end = len(out)
	}
	return "", "", false
}

// formatConfig writes settings in a form that every version of Git reads alike.
func formatConfig(all []setting) []byte {
	escape := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`).Replace
	out := []byte("# talos removed settings that could run code. The original is beside this file, as *" + suffix + ".\n")
	for i, s := range all {
		if i == 0 || s.section != all[i-1].section {
			if section, sub, ok := strings.Cut(s.section, "."); ok {
				out = fmt.Appendf(out, "[%s \"%s\"]\n", section, escape(sub))
			} else {
				out = fmt.Appendf(out, "[%s]\n", section)
			}
		}
		if s.bare {
			out = fmt.Appendf(out, "\t%s\n", s.name)
		} else {
			out = fmt.Appendf(out, "\t%s = \"%s\"\n", s.name, escape(s.value))
		}
	}
	return out
}
