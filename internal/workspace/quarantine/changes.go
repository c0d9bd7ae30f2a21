package quarantine

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// This file lists the held files by comparing the guest's versions with the host's.

// A Change is one held file that differs between the guest and the host.
type Change struct {
	// Path is the file's absolute path on the host.
	Path   string     `json:"path"`
	Status git.Status `json:"status"`
	// Why is the reason that the path is held.
	Why string `json:"why"`
	// Group is set if the guest added or deleted a whole directory that contains the file. It is that directory's path.
	Group string `json:"group,omitempty"`
	// Overtaken is true if the host's file has changed since the guest wrote its own version.
	Overtaken bool `json:"overtaken,omitempty"`

	// host and guest are the two versions of the file. Each is nil if that side has no such file.
	host, guest *version
	// named is true if the user gave exactly this path to [Select], and not just a directory above it.
	named bool
}

// Changes lists the held files, ordered by path. It is safe to call while a guest is changing the files.
func (s Store) Changes() ([]Change, error) {
	root, err := os.OpenRoot(FilesDir(s.Dir))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	defer root.Close()

	var changes []Change
	err = walk(root, "", func(dir *os.Root, path string, entry fs.DirEntry) error {
		if entry.IsDir() {
			return nil
		}
		found, err := s.changesAt(dir, path, entry)
		changes = append(changes, found...)
		return err
	})
	return changes, err
}

// changesAt compares one held file with the host's file at path. The held file is the given entry of dir, a directory
// in the store. The result is usually one change. It is empty if the two files are the same, and it may have many
// changes if the held file marks the deletion of a directory.
func (s Store) changesAt(dir *os.Root, path string, entry fs.DirEntry) ([]Change, error) {
	state := s.Rules().At(path, pathrule.KindOf(entry.Type()))
	guest, err := readVersion(dir, entry.Name(), nil)
	if err != nil {
		return nil, err
	}
	if guest == nil { // the guest has just removed the file
		return nil, nil
	}
	if guest.mode.Type() == fs.ModeSymlink && IsDeletion(guest.text) {
		return s.deletions(path, guest)
	}

	host, err := readHost(path, state)
	if err != nil {
		return nil, err
	}
	change := Change{Path: path, Why: heldReason(state), host: host, guest: guest}
	if host == nil {
		change.Status = git.Added
		change.Group = outermostNewDir(path)
		return []Change{change}, nil
	}
	if host.digest == guest.digest {
		return nil, nil
	}

	// This link has the change time that the host's file had when the guest made its own version.
	baseCtime, _ := os.Readlink(filepath.Join(BasesDir(s.Dir), BaseName(path)))
	change.Status = git.Modified
	change.Overtaken = baseCtime != strconv.FormatInt(host.ctime, 10)
	return []Change{change}, nil
}

// heldReason returns the text that tells the user why a path with this state is held.
func heldReason(state pathrule.State) string {
	if state.Reason() == "" {
		return "in the place of a protected path"
	}
	return state.Reason()
}

// outermostNewDir returns the outermost parent directory of path that the host lacks, or "" if the host has them all.
func outermostNewDir(path string) string {
	var outermost string
	for dir := filepath.Dir(path); dir != "/"; dir = filepath.Dir(dir) {
		info, err := os.Lstat(dir)
		if err != nil || !info.IsDir() {
			outermost = dir
		}
	}
	return outermost
}

// deletions lists the host's files that the deletion marker for topPath would delete.
// The list never includes a hidden file, or a file that has changed since the guest made the marker.
func (s Store) deletions(topPath string, marker *version) ([]Change, error) {
	top, err := readHost(topPath, pathrule.State{}) // only the type and the change time matter, so nothing is redacted
	if err != nil {
		return nil, err
	}
	isObsolete := top == nil || marker.text != DeletionMarker(top.ctime) // The host has removed or changed topPath since.
	if isObsolete {
		return nil, nil
	}
	group := ""
	if top.mode.IsDir() {
		group = topPath
	}

	var changes []Change
	err = filepath.WalkDir(topPath, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		state := s.Rules().At(path, pathrule.KindOf(entry.Type()))
		hidden := state.Class() == pathrule.Hidden
		if hidden && entry.IsDir() {
			return fs.SkipDir
		}
		if hidden || entry.IsDir() {
			return nil
		}

		host, err := readHost(path, state)
		if err != nil {
			return err
		}
		if host != nil && host.ctime <= marker.ctime {
			change := Change{Path: path, Status: git.Deleted, Why: heldReason(state), Group: group, host: host}
			changes = append(changes, change)
		}
		return nil
	})
	return changes, err
}

// Select returns the changes that are at or below any of the given absolute paths.
func Select(changes []Change, paths []string) []Change {
	var selected []Change
	for _, change := range changes {
		containsChange := func(path string) bool { return hostfs.Within(change.Path, path) }
		if slices.ContainsFunc(paths, containsChange) {
			change.named = slices.Contains(paths, change.Path)
			selected = append(selected, change)
		}
	}
	return selected
}

// A visitFunc is called by walk with an entry, the directory that contains the entry, and the entry's whole path.
type visitFunc func(dir *os.Root, path string, entry fs.DirEntry) error

// walk visits everything below dir, whose own path is dirPath. It visits a directory after the directory's contents.
// Unlike [fs.WalkDir], it accepts any name at any depth, and it skips an entry that disappears during the walk.
func walk(dir *os.Root, dirPath string, visit visitFunc) error {
	entries, err := fs.ReadDir(dir.FS(), ".")
	if err != nil {
		return err
	}
	for _, entry := range entries {
		err := walkEntry(dir, dirPath+"/"+entry.Name(), entry, visit)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// walkEntry visits everything below one entry of dir, and then the entry itself.
func walkEntry(dir *os.Root, path string, entry fs.DirEntry, visit visitFunc) error {
	if entry.IsDir() {
		subdir, err := dir.OpenRoot(entry.Name())
		if err != nil {
			return err
		}
		walkErr := walk(subdir, path, visit)
		if err := errors.Join(walkErr, subdir.Close()); err != nil {
			return err
		}
	}
	return visit(dir, path, entry)
}
