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
	expression func() *regexp.Regexp
}

func pattern(clue, expression string) secretPattern {
	return secretPattern{clue, sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(expression) })}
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
	lower := strings.Map(func(r rune) rune {
		if 'A' <= r && r <= 'Z' {
			return r + 'a' - 'A'
		}
		return r
	}, text)
	for _, p := range secretPatterns {
		if strings.Contains(lower, p.clue) && p.expression().MatchString(lower) {
			return true
		}
	}
	return false
}
