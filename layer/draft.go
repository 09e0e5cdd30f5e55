package layer

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/ledger"
	"golang.org/x/sys/unix"
)

// How long a draft that nobody holds is kept. The next call that opens another draft removes it.
const (
	DraftLife = 7 * 24 * time.Hour // a lasting one, since its last use, unless it has unpublished edits
	freshLife = 5 * time.Second    // that of a run that was killed
)

// Why a lasting draft cannot be opened.
var (
	ErrDraftBound = errors.New("the draft was begun on other terms")
	ErrDraftLost  = errors.New("the workload's uid has changed since the draft was begun")
)

// A Draft holds changes to a head that are not a layer yet, as the upper folder of an overlay.
// One caller has it at a time, for one worker.
type Draft struct {
	Base *Head

	lock  *lock
	owner owner
	keep  bool
}

// Fresh returns an empty draft on a tip. Closing it removes it.
func (s Site) Fresh(ctx context.Context, ref string, tip ledger.Tip) (*Draft, error) {
	return s.draft(ctx, s.drafts()+"/fresh-"+rand.Text(), ref, tip, "")
}

// Lasting returns the draft that key names, when its turn comes. If there is none it begins one on tip.
// The draft stays on that tip, and opens only with the same ref and binding.
func (s Site) Lasting(ctx context.Context, ref string, tip ledger.Tip, key, binding string) (*Draft, error) {
	d, err := s.draft(ctx, s.lastingFolder(key), ref, tip, binding)
	if err == nil {
		d.keep = true
	}
	return d, err
}

// Remove removes the lasting draft that key names, when its turn comes, even if it no longer opens.
func (s Site) Remove(ctx context.Context, key string) error {
	l, err := await(ctx, s.lastingFolder(key))
	if err == nil {
		l.remove()
		l.release()
	}
	return err
}

func (s Site) drafts() string { return filepath.Join(string(s.Store), "drafts") }

func (s Site) lastingFolder(key string) string {
	return s.drafts() + "/lasting-" + envelope.Sum([]byte(key)).Hex()
}

func (s Site) draft(ctx context.Context, folder, ref string, tip ledger.Tip, binding string) (*Draft, error) {
	era, err := s.era()
	if err != nil {
		return nil, err
	}
	sweep(s.drafts(), "fresh-", freshLife)
	l, err := await(ctx, folder)
	if err != nil {
		return nil, err
	}
	sweep(s.drafts(), "lasting-", DraftLife) // after the lock, which spares the one that is asked for
	d := &Draft{lock: l, owner: s.owner()}
	if err := d.open(ctx, s, ref, marker{era, tip, envelope.Sum([]byte(ref + "\x00" + binding))}); err != nil {
		l.release()
		return nil, err
	}
	return d, nil
}

func (d *Draft) open(ctx context.Context, s Site, ref string, want marker) (err error) {
	folder := d.lock.folder
	switch found := readMarker(folder); {
	case found == marker{}:
		err = d.lock.clear()
		if err == nil {
			err = want.write(folder)
		}
	case found.binding != want.binding:
		err = ErrDraftBound
	case found.account() != want.account(): // Sync lets it outlive its boot
		err = ErrDraftLost
	default:
		// A volatile overlay leaves a mark there, which refuses the next mount.
		if want.tip, err = found.tip, empty(folder+"/work"); os.IsNotExist(err) {
			err = nil
		}
	}
	if err != nil {
		return err
	}
	if err := cmp.Or(d.owner.makeFolder(d.upper()), d.owner.makeFolder(folder+"/work")); err != nil {
		return err
	}
	d.Base, err = s.Head(ctx, ref, want.tip)
	return err
}

func sweep(drafts, prefix string, life time.Duration) {
	for _, name := range folders(drafts, prefix) {
		if info, err := os.Stat(name); err != nil || time.Since(info.ModTime()) < life {
			continue
		}
		if l, err := tryLock(name, unix.LOCK_EX); err == nil {
			if unpublished(name) {
				l.touch() // so that it is not read at every call
			} else if time.Since(l.used) >= life {
				l.remove()
			}
			l.release()
		}
	}
}

func (d *Draft) upper() string { return d.lock.folder + "/upper" }

// Notes is the name of a file for the caller's own use, which no workload sees and which goes with the draft.
func (d *Draft) Notes() string { return d.lock.folder + "/notes" }

// A View is what a worker needs to mount a draft. It converts to a worker.Overlay.
type View struct {
	Lower, Upper, Work string
	Locate             func(name string) string
}

// View returns the draft's folders.
func (d *Draft) View() *View {
	return &View{d.Base.lock.folder + "/tree", d.upper(), d.lock.folder + "/work", d.locate}
}

// locate returns the host file that the overlay shows at a path whose folders are folders. It returns ""
// if there is none, or if a mode keeps it from knowing.
func (d *Draft) locate(name string) string {
	upper, lower := d.upper(), source{shows: true}
	var stat unix.Stat_t
	var missing error
	for part := range strings.SplitSeq(name, "/") {
		upper += "/" + part
		if missing = unix.Lstat(upper, &stat); errors.Is(missing, unix.ENOENT) {
			lower = lower.child(part)
		} else if folder, err := openFolder(unix.AT_FDCWD, upper); err != nil {
			lower = source{}
		} else {
			lower, _ = lower.behind(folder, part)
			_ = folder.Close()
		}
	}
	switch {
	case missing == nil && !isWhiteout(&stat):
		return upper
	case lower.shows:
		return filepath.Join(d.View().Lower, lower.folder)
	}
	return ""
}

// Open opens the regular file that the draft shows at a path, and follows no link on the way. The
// draft must have no worker.
func (d *Draft) Open(name string) (*os.File, error) {
	top, located := d.upper(), d.locate(name)
	if !strings.HasPrefix(located, top+"/") {
		top = filepath.Clean(d.View().Lower)
	}
	below, found := strings.CutPrefix(located, top+"/")
	if !found {
		return nil, fs.ErrNotExist
	}
	folder, err := openFolder(unix.AT_FDCWD, top)
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	fd, err := unix.Openat2(int(folder.Fd()), below, &unix.OpenHow{
		Flags: unix.O_RDONLY | unix.O_NONBLOCK | unix.O_NOCTTY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS,
	})
	if err != nil {
		return nil, fs.ErrNotExist // whatever the cause, which could tell of what lies behind a link
	}
	file := os.NewFile(uintptr(fd), envelope.Escape(name))
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		_ = file.Close()
		return nil, fs.ErrNotExist
	}
	return file, nil
}

// Apply puts the changes of l in an empty draft, so that it shows what merging l would give. The
// caller has seen that they do not conflict.
func (d *Draft) Apply(l *Layer) error {
	changes, err := d.Base.index.pending(l)
	if err != nil {
		return err
	}
	w := treeWriter{owner: d.owner, modified: lagging(), below: d.Base}
	return w.write(context.Background(), d.upper(), l, changes)
}

// Discard has Close remove a lasting draft.
func (d *Draft) Discard() { d.keep = false }

// Close ends the caller's turn. The draft's worker must have ended.
func (d *Draft) Close() {
	d.Base.Close()
	if d.keep {
		_ = empty(d.lock.folder + "/work") // the kernel's folder there has a mode that stops du and tar
		d.lock.touch()
	} else {
		d.lock.remove()
	}
	d.lock.release()
}
