package refs

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"

	"golang.org/x/crypto/ssh"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/disk"
	"github.com/talos/talos/kernel"
	"github.com/talos/talos/layer"
	"github.com/talos/talos/policy"
)

// Each ref's stack is also kept outside the ledger. No decision rests on that: it is the way back for
// the state's owner when the log is lost.
const (
	stacksFolder = "stacks"
	lostFolder   = "stacks.lost"
)

// moved does what follows a merge, and that the merge does not depend on.
func (r Refs) moved(ctx context.Context, ref string) {
	var kept position
	for {
		p, err := r.position(ref)
		if err != nil || p.tip == kept.tip { // else a racing merge's file may just have been replaced
			break
		}
		data, _ := envelope.Canonical(p.stack)
		_, kept = disk.Replace(r.Dir.Path(stacksFolder, ref), data, true), p
	}
	if p, err := r.Dir.Policy(); err == nil && kept.tip.Height > 0 {
		if head, err := kernel.SiteOf(r.Dir, r.Log, p).Head(ctx, ref, kept.tip); err == nil { // so that the next run finds it ready
			head.Close()
		}
	}
}

func readStack(file string) (layer.Stack, error) {
	data, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	return envelope.Decode[layer.Stack](data)
}

// A Loss is a stack that a ref had, and that the log no longer knows.
type Loss struct {
	Ref  string `json:"ref"`
	Had  int    `json:"had"` // layers
	Has  int    `json:"has"`
	File string `json:"file"` // for Restore
}

// Losses finds what a recovery of the ledger has cost the refs, and puts each lost stack aside.
func (r Refs) Losses() (losses []Loss, err error) {
	files, err := os.ReadDir(r.Dir.Path(stacksFolder))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, file := range files {
		ref, name := file.Name(), r.Dir.Path(stacksFolder, file.Name())
		if policy.CheckRefName(ref) != nil {
			continue
		}
		had, readErr := readStack(name)
		has, err := r.position(ref)
		if envelope.ReasonOf(err) == envelope.UnknownRef {
			err = nil
		}
		if err := cmp.Or(readErr, err); err != nil {
			return losses, err
		}
		if len(had) <= len(has.stack) && slices.Equal(had, has.stack[:len(had)]) {
			continue
		}
		loss := Loss{ref, len(had), len(has.stack), r.Dir.Path(lostFolder, ref+"-"+Short(had.Hash()))}
		if err := cmp.Or(os.MkdirAll(r.Dir.Path(lostFolder), 0o700), os.Rename(name, loss.File)); err != nil {
			return losses, err
		}
		losses = append(losses, loss)
	}
	return losses, nil
}

// Restore makes a person's layer that gives a ref the content of a lost stack. It creates the ref if
// there is none, and says so; otherwise the layer has yet to be merged, and is nil if nothing differs.
func (r Refs) Restore(ctx context.Context, ref, file string, key ssh.Signer) (l *layer.Layer, created bool, err error) {
	stack, err := readStack(file)
	if err != nil {
		return nil, false, envelope.Refuse(envelope.BadInput, "cannot read the stack: "+err.Error(), "name a file in "+r.Dir.Path(lostFolder))
	}
	wanted, err := r.Store().Compose(stack)
	if err != nil {
		return nil, false, err
	}
	intent, fill := "Restore the stack "+string(stack.Hash()), func(w *work) error { return w.Restore(wanted, w.tree) }
	if l, err = r.create(ctx, ref, intent, key, fill); envelope.ReasonOf(err) != envelope.RefExists {
		return l, true, err
	}
	l, err = r.author(ref, false, intent, key, fill)
	return l, false, err
}
