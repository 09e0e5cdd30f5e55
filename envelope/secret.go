package envelope

import (
	"regexp"
	"strings"
	"sync"
)

// A secretPattern is matched against text with A to Z in lower case. Each match holds the clue, so
// the expression is compiled and run only for text that does.
type secretPattern struct {
	clue       string
	characters uint64 // of the clue
	expression func() *regexp.Regexp
}

func pattern(clue, expression string) secretPattern {
	return secretPattern{clue, characterSet(clue), sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(expression) })}
}

// characterSet has a bit for each byte of text, the same for both cases of a letter. Text that lacks
// one of a clue's bits cannot hold the clue, and most text lacks one of every clue's.
func characterSet(text string) (set uint64) {
	for i := range len(text) {
		set |= 1 << (text[i]&0x40>>1 | text[i]&0x1f)
	}
	return set
}

// secretPatterns is version 1 of the list. It decides the request digest, so it changes only with
// the envelope's version.
var secretPatterns = []secretPattern{
	pattern("private key-----", `-----begin [a-z ]*private key-----`),
	pattern("akia", `\bakia[0-9a-z]{16}\b`),
	pattern("gh", `\bgh[pousr]_[0-9a-z]{20}`),
	pattern("github_pat_", `\bgithub_pat_[0-9a-z_]{20}`),
	pattern("glpat-", `\bglpat-[0-9a-z_-]{20}`),
	pattern("xox", `\bxox[abprs]-[0-9a-z-]{10}`),
	pattern("sk-", `\bsk-(ant-|proj-)[0-9a-z_-]{20}|\bsk-[0-9a-z]{20}`),
	pattern("k_live_", `\b[sr]k_live_[0-9a-z]{16}`),
	pattern("aiza", `\baiza[0-9a-z_-]{35}`),
	pattern(".eyj", `\beyj[0-9a-z_-]{8,}\.eyj[0-9a-z_-]{8,}\.`),
	pattern("://", `://[^/:@ ]*:[^/@ ]+@`),
	pattern("authorization:", `authorization: *(bearer|basic|token) +[^ $]`),
	pattern("passw", `passw(or)?d=[^ $]`),
	pattern("secret", `secret(_access)?(_key)?=[^ $]`),
	pattern("token=", `token=[^ $]`),
	pattern("key", `api[_-]?key(=|: *)[^ $]`),
}

// secretFlags take a credential as the next argument.
var secretFlags = []string{"--password", "--token", "--secret", "--api-key"}

// LooksSecret reports whether text holds something shaped like a credential.
func LooksSecret(text string) bool {
	characters := characterSet(text)
	var lower string
	for _, p := range secretPatterns {
		if p.characters&^characters != 0 {
			continue
		}
		if lower == "" {
			lower = strings.Map(lowerASCII, text)
		}
		if strings.Contains(lower, p.clue) && p.expression().MatchString(lower) {
			return true
		}
	}
	return false
}

func lowerASCII(r rune) rune {
	if 'A' <= r && r <= 'Z' {
		return r + 'a' - 'A'
	}
	return r
}
