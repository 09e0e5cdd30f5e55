package policy

import (
	"path"
	"slices"
	"strings"
)

// A tokenFile holds a credential in a folder that builds read, and that therefore is not sensitive.
type tokenFile struct {
	name  string // below a home
	blank string // content without settings that its tool accepts
}

const hiddenNotice = "talos hides this file, since it may hold a credential. Only a grant of the file itself shows it."

const (
	blankText = "# " + hiddenNotice + "\n"
	blankXML  = "<!-- " + hiddenNotice + " -->\n"
)

var tokenFiles = [...]tokenFile{
	{"/.cache/huggingface/stored_tokens", blankText}, {"/.cache/huggingface/token", ""},
	{"/.cargo/credentials", blankText}, {"/.cargo/credentials.toml", blankText},
	{"/.composer/auth.json", "{}\n"}, {"/.config/composer/auth.json", "{}\n"},
	{"/.gem/credentials", blankText + "{}\n"},
	{"/.gradle/gradle.properties", blankText},
	{"/.m2/settings.xml", blankXML + "<settings/>\n"}, {"/.m2/settings-security.xml", blankXML + "<settingsSecurity/>\n"},
}

// mayBeToken reports whether name is a token file, if the folder that it starts with is a home.
func mayBeToken(name string) bool {
	return slices.ContainsFunc(tokenFiles[:], func(f tokenFile) bool { return strings.HasSuffix(name, f.name) })
}

func isToken(belowHome string) bool {
	return slices.ContainsFunc(tokenFiles[:], func(f tokenFile) bool { return belowHome == f.name })
}

// TokenFiles maps the paths of token files to what a worker shows in their place: those of the
// executing user's home, and of each home that a granted path lies in.
func TokenFiles(home string, granted []string) map[string]string {
	home = path.Clean("/" + home)
	folders := []string{home}
	for _, name := range granted {
		for _, h := range homes(home) {
			if below, ok := meet(name, h); ok {
				folders = append(folders, strings.TrimSuffix(name, below))
			}
		}
	}
	files := map[string]string{}
	for _, folder := range asSet(folders) {
		for _, f := range tokenFiles {
			files[path.Join(folder, f.name)] = f.blank
		}
	}
	return files
}
