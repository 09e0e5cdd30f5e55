// Package export writes a ref's tree into a folder where a person works, and never overwrites what
// that person did there. It trusts nothing in the folder, and follows no link in it.
package export

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/disk"
	"github.com/talos/talos/layer"
)

// A Copy is a folder that holds a ref's tree, and perhaps a person's edits to it.
type Copy struct {
	Store      layer.Store
	Ref        string
	State, Dir string // real paths; the record is kept in State
}

// A record says what a folder held when talos last wrote or read it.
type record struct {
	Stack    layer.Stack       `json:"stack"`
	Imported []envelope.Digest `json:"imported"` // the edits since, which are the person's own until they merge
	Begun    []layer.Stack     `json:"begun"`    // by exports that did not end
}

func (c Copy) key() string        { return envelope.Sum([]byte(c.Ref + "\x00" + c.Dir)).Hex() }
func (c Copy) recordFile() string { return filepath.Join(c.State, "exports", c.key()+".json") }

func (c Copy) load() (r record, err error) {
	data, err := os.ReadFile(c.recordFile())
	if errors.Is(err, fs.ErrNotExist) {
		return r, nil
	} else if err == nil {
		r, err = envelope.Decode[record](data)
	}
	if err != nil {
		return r, envelope.Refuse(envelope.BadState, "cannot read "+c.recordFile()+": "+err.Error(), "remove it, and each file that differs from the ref counts as yours")
	}
	return r, nil
}

func (c Copy) save(r record) error {
	data, err := envelope.Canonical(r)
	if err != nil {
		return err
	}
	return disk.Replace(c.recordFile(), data, true)
}

// shared returns what the folder and the ref, whose stack is now, last had in common.
func (c Copy) shared(r record, now layer.Stack) (*layer.Tree, error) {
	tree, err := c.Store.Compose(r.Stack)
	for _, id := range now[min(len(r.Stack), len(now)):] {
		if err != nil || len(r.Imported) == 0 {
			continue
		}
		var l *layer.Layer
		if l, err = c.Store.Open(id); err == nil && slices.Contains(r.Imported, l.RebaseOf) {
			l, err = c.Store.Open(l.RebaseOf) // the folder holds what was imported, not what came of it
		}
		if err == nil && slices.Contains(r.Imported, l.ID) && len(tree.Apply(l)) > 0 {
			return c.Store.Compose(r.Stack) // which takes more for the person's own, never less
		}
	}
	return tree, err
}

// Base returns what the folder's edits were made on, given the ref's stack: a stack that the ref has
// had, and its tree with those of the folder's imports that have merged. Without a record it is the ref.
func (c Copy) Base(now layer.Stack) (layer.Stack, *layer.Tree, error) {
	r, err := c.load()
	if err != nil {
		return nil, nil, err
	}
	if len(r.Begun) > 0 {
		return nil, nil, envelope.Refuse(envelope.BadInput, "an export to "+envelope.Quote(c.Dir)+" did not end", "run `talos ref export` again first")
	}
	if len(r.Stack) == 0 {
		r.Stack = now
	}
	tree, err := c.shared(r, now)
	return r.Stack, tree, err
}

// Remember records that the folder holds base, and the edits of an imported layer if it names one.
func (c Copy) Remember(base layer.Stack, imported envelope.Digest) error {
	if imported == "" {
		return c.save(record{Stack: base})
	}
	r, err := c.load()
	if err != nil {
		return err
	}
	return c.save(record{Stack: base, Imported: append(r.Imported, imported)})
}

// CheckRelated refuses a folder that is in use for something else: it has no record, is not empty, and
// holds none of the ref's files. What else is wrong with it is for Export to say.
func (c Copy) CheckRelated(stack layer.Stack) error {
	r, err := c.load()
	if err != nil || len(r.Stack)+len(r.Begun) > 0 {
		return err
	}
	entries, _ := os.ReadDir(c.Dir)
	if !slices.ContainsFunc(entries, func(entry fs.DirEntry) bool { return !inGit(entry.Name()) }) {
		return nil
	}
	tree, err := c.Store.Compose(stack)
	if err != nil || slices.ContainsFunc(tree.Paths(), func(name string) bool {
		_, err := os.Lstat(filepath.Join(c.Dir, name))
		return err == nil && tree.Node(name).HasContent()
	}) {
		return err
	}
	return envelope.Refuse(envelope.BadInput, "nothing was written, since "+envelope.Quote(c.Dir)+" holds other files, and none of ref "+c.Ref, "export to a new or empty folder")
}
