package quarantine

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// This file accepts and rejects held files, and remembers which versions of them the user has seen.

// shownDigests records what `vivarium diff` last printed. It maps a change's shownKey to its guestDigest.
type shownDigests map[string]string

// Stored implements [hostfs.Stored].
func (shownDigests) Stored() {}

func (s Store) shownFile() string { return filepath.Join(s.Dir, "shown.json") }

// shownKey returns the change's key in shownDigests.
func (c Change) shownKey() string { return hostfs.Key(c.Path) }

// guestDigest returns a text that identifies the guest's version of the file, even if the guest deleted the file.
func (c Change) guestDigest() string {
	if c.guest == nil {
		return string(git.Deleted)
	}
	return c.guest.digest
}

// MarkShown records that the user has seen these changes, and no others.
func (s Store) MarkShown(changes []Change) error {
	if _, err := os.Stat(s.Dir); err != nil {
		return nil // the store does not exist until a guest has had a writable share
	}

	shown := shownDigests{}
	for _, change := range changes {
		shown[change.shownKey()] = change.guestDigest()
	}
	return hostfs.Save(s.shownFile(), formatVersion, shown)
}

// Accept applies changes to the host's files. If any change differs from what `vivarium diff` last showed, or would
// replace the user's later work, Accept applies none of the changes. force turns off those two checks.
func (s Store) Accept(changes []Change, force bool) error {
	shown, err := hostfs.Load[shownDigests](s.shownFile(), formatVersion)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return s.accept(changes, shown, force)
}

// AcceptSeen is like [Store.Accept], for a caller that has used [Fingerprint] to check that the user has seen exactly
// these changes.
func (s Store) AcceptSeen(changes []Change, force bool) error { return s.accept(changes, nil, force) }

// accept checks all the changes, and then applies them. shown may be nil, as for [checkAcceptable].
func (s Store) accept(changes []Change, shown shownDigests, force bool) error {
	for _, change := range changes {
		if err := checkAcceptable(change, shown, force); err != nil {
			return err
		}
	}
	return s.resolve(headsLast(changes), true)
}

// checkAcceptable returns an error if a change must not be applied. If shown is nil, as it is until the user first runs
// diff, the change is not compared with what the user has seen.
func checkAcceptable(c Change, shown shownDigests, force bool) error {
	if c.guest != nil && pathrule.KindOf(c.guest.mode) == pathrule.Special {
		return hint.Wrap(fmt.Errorf("%s is a pipe or a socket", c.Path), "reject it")
	}
	if c.host != nil && c.host.mode.IsDir() {
		err := fmt.Errorf("%s is a directory on the host, but a file in the guest", c.Path)
		return hint.Wrap(err, "move the directory away first")
	}
	if force {
		return nil
	}

	// The user may accept a file that diff did not show, but only by giving its exact path.
	shownDigest := shown[c.shownKey()]
	differsFromShown := shown != nil && shownDigest != c.guestDigest()
	isUnseenButNamed := shownDigest == "" && c.named
	if differsFromShown && !isUnseenButNamed {
		err := fmt.Errorf("the guest has changed %s since you last looked", c.Path)
		return hint.Wrap(err, "read `vivarium diff` again")
	}
	if c.Overtaken {
		err := fmt.Errorf("%s has changed on the host since the guest wrote its own version", c.Path)
		return hint.Wrap(errkind.NewerWork.Mark(err), "read `vivarium diff`; --force replaces your version")
	}
	return nil
}

// headsLast returns the changes with every file named HEAD moved to the end. A HEAD file is what turns a directory
// into a git repository, so it must not appear until the rest of the repository is in place.
func headsLast(changes []Change) []Change {
	var others, heads []Change
	for _, change := range changes {
		if filepath.Base(change.Path) == "HEAD" {
			heads = append(heads, change)
		} else {
			others = append(others, change)
		}
	}
	return append(others, heads...)
}

// inFilesDir turns an absolute path of the host into a path relative to the store's [FilesDir].
func inFilesDir(hostPath string) string { return strings.TrimPrefix(hostPath, "/") }

// Reject discards changes. The guest then sees the host's files again.
func (s Store) Reject(changes []Change) error { return s.resolve(changes, false) }

// DiscardDeletions discards the held deletions that the guest has made since a time, at the paths for which selects
// returns true. That loses nothing: the host still has the files, and the guest sees them again.
func (s Store) DiscardDeletions(since time.Time, selects func(path string) bool) (count int, err error) {
	const clockTick = 10 * time.Millisecond // A file's time comes from a clock that lags by up to this much.
	files, err := os.OpenRoot(FilesDir(s.Dir))
	if errors.Is(err, fs.ErrNotExist) {
		return 0, nil
	}
	if err != nil {
		return 0, err
	}
	defer files.Close()

	err = walk(files, "", func(dir *os.Root, path string, entry fs.DirEntry) error {
		target, _ := dir.Readlink(entry.Name()) // Anything but a link has no target.
		if !IsDeletion(target) || !selects(path) {
			return nil
		}
		info, err := dir.Lstat(entry.Name())
		if err != nil {
			return err
		}
		if info.ModTime().Before(since.Add(-clockTick)) {
			return nil
		}
		count++
		return dir.Remove(entry.Name())
	})
	return count, err
}

// resolve removes changes from the store. If accept is true, it applies each change to the host before removing it.
func (s Store) resolve(changes []Change, accept bool) error {
	if len(changes) == 0 {
		return nil
	}
	files, err := os.OpenRoot(FilesDir(s.Dir))
	if err != nil {
		return err
	}
	defer files.Close()

	shown, _ := hostfs.Load[shownDigests](s.shownFile(), formatVersion)
	newDirs := map[string]bool{}
	for _, change := range changes {
		if err := s.resolveFile(files, change, accept); err != nil {
			return fmt.Errorf("%s: %w", change.Path, err)
		}
		if change.Status != git.Deleted && change.Group != "" {
			newDirs[change.Group] = true
		}
		delete(shown, change.shownKey())
	}

	var errs []error
	for dir := range newDirs {
		errs = append(errs, resolveNewDir(files, dir, accept))
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}

	if shown == nil {
		return nil
	}
	return hostfs.Save(s.shownFile(), formatVersion, shown)
}

// resolveFile removes one change from files, the store's [FilesDir]. If accept is true, it applies the change first.
func (s Store) resolveFile(files *os.Root, c Change, accept bool) error {
	if accept {
		if err := s.apply(files, c); err != nil {
			return err
		}
	}

	heldPath := c.Path
	if c.Status == git.Deleted && c.Group != "" {
		heldPath = c.Group // one marker stands for all the files of a deleted directory
	}
	return files.RemoveAll(inFilesDir(heldPath))
}

// resolveNewDir removes the directory newDir, which the guest added, from the store. It does nothing if a file in that
// directory still waits for review. If accept is true, it creates the empty subdirectories on the host, because a git
// repository needs them.
func resolveNewDir(files *os.Root, newDir string, accept bool) error {
	top, err := files.OpenRoot(inFilesDir(newDir))
	if err != nil {
		return nil // the directory may be gone already
	}
	defer top.Close()

	var subdirs []string
	err = walk(top, newDir, func(_ *os.Root, path string, entry fs.DirEntry) error {
		if !entry.IsDir() {
			return fs.SkipAll // unlike fs.WalkDir, walk stops and returns this as an error
		}
		subdirs = append(subdirs, path)
		return nil
	})
	if err != nil {
		return nil // some files in the directory are still waiting for review
	}

	for _, path := range append(subdirs, newDir) {
		if accept {
			created, err := hostfs.MakeDir(path)
			if err != nil {
				return err
			}
			_ = created.Close()
		}
		_ = files.Remove(inFilesDir(path)) // this fails if the guest has just put something in the directory
	}
	return nil
}

// apply makes one change on the host, atomically. files is the store's [FilesDir].
func (s Store) apply(files *os.Root, c Change) error {
	if c.guest == nil {
		return applyDeletion(c)
	}

	// The guest may still be writing. So the content is read only once, and must match the version that was checked.
	var buffer strings.Builder
	current, err := readVersion(files, inFilesDir(c.Path), &buffer)
	if err != nil {
		return err
	}
	if current == nil || current.digest != c.guest.digest {
		return errors.New("the guest is still changing the file")
	}

	dir, err := hostfs.MakeDir(filepath.Dir(c.Path))
	if err != nil {
		return err
	}
	defer dir.Close()

	name := filepath.Base(c.Path)
	mode := c.guest.mode &^ 0o022 // only the owner may write
	if !mode.IsRegular() {
		return hostfs.Replace(dir, name, mode, strings.NewReader(c.guest.text)) // the text is a symlink's target
	}

	// A file that the host already has keeps its permissions, except for the executable bits.
	// It also gets back the secrets that were redacted from the guest's view.
	content := buffer.String()
	old, _ := readVersion(dir, name, nil)
	if old != nil && old.mode.IsRegular() {
		const executableBits = 0o111
		mode = (old.mode.Perm() &^ executableBits) | (mode & executableBits)
		if s.Rules().At(c.Path, pathrule.File).Redacted() {
			content = pathrule.Unredact(content, old.text)
		}
	}
	return hostfs.Replace(dir, name, mode, strings.NewReader(content))
}

// applyDeletion deletes a file from the host, and then each parent directory that has become empty, up to and including
// c.Group.
func applyDeletion(c Change) error {
	top := cmp.Or(c.Group, c.Path)
	for path := c.Path; hostfs.Within(path, top); path = filepath.Dir(path) {
		err := removeFromHost(path)
		if err != nil && path == c.Path { // for a parent directory, an error is expected unless the directory is empty
			return err
		}
	}
	return nil
}

// removeFromHost removes a file or an empty directory, without following a symlink on the way to it.
func removeFromHost(path string) error {
	dir, err := hostfs.OpenDir(filepath.Dir(path))
	if err != nil {
		return err
	}
	removeErr := dir.Remove(filepath.Base(path))
	return errors.Join(removeErr, dir.Close())
}

// removeUnchanged removes every held file that is not among changes, which must be the whole result of [Store.Changes].
// Such a file is the same as the host's file, and would only hide the user's later edits from the next guest.
func (s Store) removeUnchanged(changes []Change) error {
	files, err := os.OpenRoot(FilesDir(s.Dir))
	if err != nil {
		return nil
	}
	defer files.Close()

	pending := map[string]bool{}
	for _, change := range changes {
		pending[change.Path] = true
		pending[change.Group] = true // the marker of a deleted directory is at this path
	}
	return walk(files, "", func(dir *os.Root, path string, entry fs.DirEntry) error {
		if entry.IsDir() || pending[path] {
			return nil
		}
		return dir.Remove(entry.Name())
	})
}
