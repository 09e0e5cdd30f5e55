package layer

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/talos/talos/envelope/progress"
)

// A Scan turns the edits in a folder into changes of a ref.
type Scan struct {
	Had     *Tree             // what the folder held before its edits
	Onto    *Tree             // what the ref holds now
	Skip    func(string) bool // paths that stay as the ref has them, like .git and special files
	Replace bool              // where both have changed a path, the folder wins

	Dropped, Conflicts []string

	into    *Builder
	found   map[string]Type
	skipped map[string]bool
}

// Read adds the folder's edits to b. It follows no link, even one that appears meanwhile.
func (s *Scan) Read(folder *os.File, b *Builder) error {
	s.into, s.found, s.skipped = b, map[string]Type{".": Folder}, map[string]bool{}
	if err := s.folder(folder, ""); err != nil {
		return err
	}
	var gone []string
	for name := range s.Had.nodes {
		if s.found[name] == Absent {
			gone = append(gone, name)
		}
	}
	slices.Sort(gone)
	for _, name := range gone {
		switch parent := path.Dir(name); {
		case s.skipped[name], s.skipped[parent], s.found[parent] == Folder && s.Skip(name):
			s.skipped[name] = true
		default:
			if err := s.add(name, Entry{}, nil); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *Scan) folder(folder *os.File, prefix string) error {
	entries, err := folder.ReadDir(-1)
	slices.SortFunc(entries, func(a, b fs.DirEntry) int { return cmp.Compare(a.Name(), b.Name()) })
	for _, entry := range entries {
		name := prefix + entry.Name()
		switch {
		case err != nil:
		case IsGit(entry.Name()) || s.Skip(name) || entry.Type()&^(fs.ModeDir|fs.ModeSymlink) != 0:
			s.skipped[name], s.Dropped = true, append(s.Dropped, name)
		case entry.Type() == fs.ModeSymlink:
			err = s.link(folder, name)
		default:
			err = s.open(folder, name)
		}
	}
	return err
}

func (s *Scan) link(folder *os.File, name string) error {
	var target [unix.PathMax]byte
	n, err := unix.Readlinkat(int(folder.Fd()), path.Base(name), target[:])
	if err != nil {
		return &fs.PathError{Op: "read", Path: name, Err: err}
	}
	return s.add(name, Entry{Type: Link, Size: int64(n)}, func(w io.Writer) error {
		_, err := w.Write(target[:n])
		return err
	})
}

func (s *Scan) open(folder *os.File, name string) error {
	fd, err := unix.Openat(int(folder.Fd()), path.Base(name), unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
	if err != nil {
		return &fs.PathError{Op: "open", Path: name, Err: err}
	}
	var stat unix.Stat_t
	err = unix.Fstat(fd, &stat)
	perm, kind := fs.FileMode(stat.Mode).Perm(), stat.Mode&unix.S_IFMT
	if err == nil && kind == unix.S_IFDIR {
		inner := os.NewFile(uintptr(fd), name)
		defer inner.Close()
		if err := s.add(name, Entry{Type: Folder, Perm: perm}, nil); err != nil {
			return err
		}
		return s.folder(inner, name+"/")
	}
	defer descriptor(fd).Close()
	if err != nil {
		return &fs.PathError{Op: "stat", Path: name, Err: err}
	} else if kind != unix.S_IFREG {
		return fmt.Errorf("%s was replaced while it was read", name)
	}
	return s.add(name, Entry{Type: File, Perm: perm, Size: stat.Size}, func(w io.Writer) error {
		if _, err := copyBuffered(w, io.NewSectionReader(descriptor(fd), 0, stat.Size)); err != nil {
			return &fs.PathError{Op: "copy", Path: name, Err: err}
		}
		return nil
	})
}

// add takes an entry without its sum, which it needs only where that decides.
func (s *Scan) add(name string, now Entry, write func(io.Writer) error) error {
	progress.Count(progress.PathsRead)
	s.found[name] = now.Type
	had, onto := s.Had.Node(name).Entry, s.Onto.Node(name).Entry
	if now.HasContent() && (had != onto || had.HasContent() && had.Size == now.Size) {
		sum := sha256.New()
		if err := write(sum); err != nil {
			return err
		}
		now.Sum = sumOf(sum)
	}
	switch {
	case now == had || now == onto:
		return nil
	case had != onto && !s.Replace:
		s.Conflicts = append(s.Conflicts, name)
		return nil
	}
	return s.into.Add(name, onto, now.Type, now.Perm, write)
}
