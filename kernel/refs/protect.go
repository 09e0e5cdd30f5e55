package refs

import (
	"path"
	"slices"
	"strings"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/layer"
	"github.com/talos/talos/policy"
)

// protected returns the changed paths that need review: those that the rules list, and the files that a
// check's command names, since a layer could pass a check by rewriting it.
func protected(rules policy.Ref, changes []layer.Change) (paths []string) {
	var names []string
	for _, check := range rules.Checks {
		names = append(names, namedBy(check.Argv)...)
	}
	for _, c := range changes {
		link := c.Before.Type == layer.Link || c.After.Type == layer.Link
		isNamed := func(name string) bool { return name == c.Path || link && strings.HasPrefix(name, c.Path+"/") }
		if rules.Protects(c.Path, link) || (c.Before.HasContent() || c.After.HasContent()) && slices.ContainsFunc(names, isNamed) {
			paths = append(paths, c.Path)
		}
	}
	return paths
}

// namedBy returns each argument, and each word of one that may be a shell's script, as a path in the ref.
func namedBy(argv []string) (names []string) {
	if isTalosCheck(argv) {
		argv = argv[:len(argv)-1] // the model is what it judges
	}
	for _, argument := range argv {
		words := strings.FieldsFunc(argument, func(r rune) bool { return strings.ContainsRune(" \t\n;&|()<>=`'\"", r) })
		for _, word := range append(words, argument) {
			if names = append(names, strings.TrimPrefix(path.Clean(word), envelope.RefRoot+"/")); path.Base(word) == "make" {
				names = append(names, "GNUmakefile", "makefile", "Makefile")
			}
		}
	}
	return names
}

func isTalosCheck(argv []string) bool {
	return len(argv) > 1 && argv[0] == "talos" && argv[1] == "check"
}
