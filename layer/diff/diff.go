// Package diff shows a layer to a reviewer: as a patch for `git apply`, in colour, or as a page.
// It trusts none of the layer's text. Outside a patch's lines, all of it is escaped.
package diff

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"unicode/utf8"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/progress"
	"github.com/talos/talos/layer"
)

// A Format is a way to show a diff.
type Format string

// The formats.
const (
	Patch Format = "patch"
	Color Format = "color"
	HTML  Format = "html"
)

// A Fact is one line above the diff. Its value is escaped when it is shown.
type Fact struct {
	Label, Value string
	Alarming     bool
}

// A Diff is a layer and what a reviewer is told about it.
type Diff struct {
	Layer  *layer.Layer
	Before func(layer.Change) layer.Node
	Facts  []Fact
	Text   bool // show binary files as lines too

	// Describe may say a file's change in sentences. If they are complete, a person reads them in place
	// of its lines. A patch has them in its header.
	Describe func(name string, before, after layer.Node) (sentences []string, complete bool, err error)
}

// A file is one entry of the diff. A change of type is two, as in Git.
type file struct {
	from, to      string // they differ in a rename
	before, after layer.Node
	binary        bool
	sentences     []string
	said          bool // they stand in for the lines
}

type printer interface {
	begin(facts []Fact)
	file(f file, before, after []byte)
	end()
}

// Write shows the diff. It writes nothing unless all of the content is what the layer's id covers.
func (d Diff) Write(to io.Writer, format Format) error {
	out := bufio.NewWriterSize(to, 64<<10)
	p, known := map[Format]printer{Patch: patch{out}, Color: reading{terminal{out}}, HTML: reading{page{out}}}[format]
	if !known {
		return envelope.Refuse(envelope.BadInput, "there is no format "+envelope.Quote(string(format)), "ask for patch, color or html")
	}
	files := d.files()
	var binaries int
	var told []Fact
	for i, f := range files {
		if d.Describe != nil && f.edited() {
			sentences, complete, err := d.Describe(f.to, f.before, f.after)
			if err != nil {
				return err
			}
			files[i].sentences, files[i].said = sentences, complete && !d.Text
			if format == Patch && len(sentences) > 0 {
				told = append(told, Fact{Label: "in", Value: envelope.Quote(f.to)})
				for _, sentence := range sentences {
					told = append(told, Fact{Value: sentence})
				}
			}
		}
		if err := f.view(func(before, after []byte) error {
			if !d.Text && f.edited() && (isBinary(after) || len(after) == 0 && isBinary(before)) {
				files[i].binary = true
				binaries++
			}
			return nil
		}); err != nil {
			return err
		}
	}
	facts := append(slices.Clone(d.Facts), Fact{Label: "changes", Value: count(len(files), "file")})
	if binaries > 0 {
		facts = append(facts, Fact{"not shown", "the lines of " + count(binaries, "binary file") + "; --text shows them", true})
	}
	p.begin(slices.Concat(facts, d.beyondGit(), told))
	for _, f := range files {
		if err := f.view(func(before, after []byte) error {
			p.file(f, before, after)
			_, err := out.Write(nil) // stop once the reader has gone
			return err
		}); err != nil {
			return err
		}
	}
	p.end()
	return out.Flush()
}

func count(n int, what string) string {
	if n != 1 {
		what += "s"
	}
	return fmt.Sprint(n, " ", what)
}

func (f file) edited() bool { return f.before.Sum != f.after.Sum && f.before.Size+f.after.Size > 0 }

func (f file) view(use func(before, after []byte) error) error {
	progress.Count(progress.PathsRead)
	return f.before.View(func(before []byte) error {
		return f.after.View(func(after []byte) error { return use(before, after) })
	})
}

// files pairs each deleted file with a new one of the same content, as a rename.
func (d Diff) files() (files []file) {
	deleted := map[layer.Entry][]layer.Change{}
	content := func(e layer.Entry) layer.Entry { return layer.Entry{Type: e.Type, Sum: e.Sum} }
	for _, c := range d.Layer.Changes {
		if c.Before.Size > 0 && c.After.Type == layer.Absent {
			deleted[content(c.Before)] = append(deleted[content(c.Before)], c)
		}
	}
	renamed := map[string]bool{}
	for _, c := range d.Layer.Changes {
		f, sources := file{from: c.Path, to: c.Path}, deleted[content(c.After)]
		switch {
		case c.Before.Type == layer.Absent && len(sources) > 0:
			f.from, f.before = sources[0].Path, d.Before(sources[0])
			deleted[content(c.After)], renamed[f.from] = sources[1:], true
		case c.Before.HasContent() && c.Before.Type == c.After.Type:
			f.before = d.Before(c)
		case c.Before.HasContent():
			files = append(files, file{from: c.Path, to: c.Path, before: d.Before(c)})
		}
		if c.After.HasContent() {
			f.after = d.Layer.Node(c)
			files = append(files, f)
		}
	}
	return slices.DeleteFunc(files, func(f file) bool { return renamed[f.to] })
}

// beyondGit states what a patch cannot carry: it knows files and links, and of permissions one bit.
func (d Diff) beyondGit() (facts []Fact) {
	filled, emptied := map[string]bool{}, map[string]bool{}
	for _, c := range d.Layer.Changes {
		filled[path.Dir(c.Path)] = filled[path.Dir(c.Path)] || c.After.Type != layer.Absent
		emptied[path.Dir(c.Path)] = emptied[path.Dir(c.Path)] || c.Before.Type != layer.Absent
	}
	for _, c := range d.Layer.Changes {
		also := func(what string) {
			facts = append(facts, Fact{Label: "also", Value: envelope.Quote(c.Path) + " " + what})
		}
		was, is := c.Before, c.After
		if was.Type != layer.Folder && is.Type == layer.Folder && !filled[c.Path] {
			also("is a new empty folder")
		} else if was.Type == layer.Folder && is.Type != layer.Folder && !emptied[c.Path] {
			also("was an empty folder, and is removed")
		}
		switch {
		case was.Type == is.Type && was.Perm == is.Perm:
		case was.Type == is.Type && (!ordinary(was) || !ordinary(is)):
			also(fmt.Sprintf("goes from permissions %03o to %03o", uint32(was.Perm), uint32(is.Perm)))
		case !ordinary(is):
			also(fmt.Sprintf("has permissions %03o", uint32(is.Perm)))
		}
	}
	return facts
}

func ordinary(e layer.Entry) bool {
	usual := map[layer.Type][]fs.FileMode{layer.File: {0o644, 0o755}, layer.Folder: {0o755}}[e.Type]
	return usual == nil || slices.Contains(usual, e.Perm)
}

// isBinary wants more than Git's one NUL, with which a script could keep its lines from a reviewer.
func isBinary(content []byte) bool {
	if bytes.IndexByte(content, 0) < 0 {
		return false
	}
	var odd int
	for rest := content; len(rest) > 0 && odd <= len(content)/4; {
		r, size := utf8.DecodeRune(rest)
		if r == utf8.RuneError || r < '\t' || '\r' < r && r < ' ' {
			odd++
		}
		rest = rest[size:]
	}
	return odd > len(content)/4
}
