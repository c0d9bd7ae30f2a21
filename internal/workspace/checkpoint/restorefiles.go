package checkpoint

import (
	"cmp"
	"errors"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// This file puts regular files back, from the sources that planfiles.go has chosen. A file is "parked" if the history
// has a hard link to it, so that the original inode can come back.

// restoreFile gives a file its names, its content and its attributes. justSaved has the files that the undo has saved.
func (r *restorer) restoreFile(file *wantedFile, justSaved savedIndex) error {
	// missing has the steps of the names that the file lacks.
	var missing []*step
	for _, s := range file.steps {
		stillWantsFile := s.file != nil // planParents may have turned the step into one that makes a directory.
		if s.isReplaced() && stillWantsFile {
			missing = append(missing, s)
		}
	}

	// The file is first found or put at one path. Its other names then become hard links to that path.
	var path string
	switch {
	case file.kept != nil && (file.kept.action == update || len(missing) > 0):
		path = file.kept.path
	case len(missing) > 0:
		path = missing[0].path
		if err := r.bringBack(file, missing[0], justSaved); err != nil {
			return err
		}
		missing = missing[1:]
	default:
		return nil
	}

	for _, s := range missing {
		if err := r.link(path, s.path); err != nil {
			return err
		}
	}
	have, err := r.tree.stat(path)
	if err != nil {
		return err
	}
	isOriginal := have.ID == file.want.ID
	if isOriginal {
		r.removeParked(file, justSaved)
	}
	if isOriginal && file.needsRewrite {
		if err := r.rewrite(path, file.contentPath); err != nil {
			return err
		}
		have.Mode = 0 // The write may have cleared a setuid bit, so make sure that the mode is set below.
	}
	if have.sameAttributes(file.want) {
		return nil
	}
	return r.setAttributes(path, have, file.want)
}

// bringBack puts a file at the path of a step. It uses the parked original if that still has the wanted content, or is
// needed for the sake of its other hard links. Otherwise it makes a new file.
func (r *restorer) bringBack(file *wantedFile, s *step, justSaved savedIndex) error {
	id := file.want.ID
	_, hasCopy := r.saved.copies[id]
	parked := slices.Concat(r.saved.parked[id], justSaved.parked[id])
	if len(parked) > 0 && (file.isHardLinked || !hasCopy) {
		return r.unpark(parked[0], s)
	}

	if hasCopy {
		return r.create(s, file.contentPath)
	}
	// The original was never written to, so it has the wanted content. Either it keeps another name in a share, or this
	// undo has just copied it into the history and removed it.
	return r.create(s, cmp.Or(r.stayingNames[id], justSaved.copies[id].path))
}

// removeParked removes the history's hard links to a file that is back in a share. They are no longer needed, because
// the file will be saved again before its next change.
func (r *restorer) removeParked(file *wantedFile, justSaved savedIndex) {
	for _, path := range slices.Concat(r.saved.parked[file.want.ID], justSaved.parked[file.want.ID]) {
		if unix.Unlink(path) == nil { // If Unlink fails, the name merely takes up space.
			r.store.head.SavedSize = max(0, r.store.head.SavedSize-file.want.DiskSize)
		}
	}
}

// unpark makes the path of a step a name of a parked file.
func (r *restorer) unpark(parked string, s *step) error {
	dirFD, name, err := r.locateForChange(s.path)
	if err != nil {
		return err
	}
	// Unlike a rename, a link cannot replace a file that the user has just made.
	if err := unix.Linkat(unix.AT_FDCWD, parked, dirFD, name, 0); err != nil {
		return err
	}

	// Build tools rely on the modification time to notice that a path has new content. Leave the time of a hard-linked
	// file alone, because its other names would get the new time too.
	if s.have.isFile() && s.want.Links == 1 {
		now := unix.NsecToTimespec(time.Now().UnixNano())
		_ = unix.UtimesNanoAt(dirFD, name, []unix.Timespec{now, now}, unix.AT_SYMLINK_NOFOLLOW)
	}
	return nil
}

// create makes a new file at the path of a step, as a copy of the file at contentPath.
func (r *restorer) create(s *step, contentPath string) error {
	source, err := r.tree.openContent(contentPath, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer source.Close()

	dirFD, name, err := r.locateForChange(s.path)
	if err != nil {
		return err
	}
	fd, err := unix.Openat(dirFD, r.temporaryName, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	target := os.NewFile(uintptr(fd), s.path)
	fillErr := fill(target, source, s)
	if err := errors.Join(fillErr, target.Close()); err != nil {
		_ = unix.Unlinkat(dirFD, r.temporaryName, 0)
		return err
	}
	r.store.beforeStep()
	return unix.Renameat(dirFD, r.temporaryName, dirFD, name)
}

// fill gives a new file the content of source. A file that was deleted gets its old modification time back too. A file
// that replaces other content keeps the present time, so that build tools notice the change.
func fill(target, source *os.File, s *step) error {
	if err := hostfs.CopyContent(target, source); err != nil {
		return err
	}
	if s.have.isFile() {
		return nil
	}
	return os.Chtimes(fds.PathOf(target), time.Time{}, time.Unix(0, s.want.Modified))
}

// link makes newPath another name of the regular file at path.
func (r *restorer) link(path, newPath string) error {
	file, err := r.tree.open(path)
	if err != nil {
		return err
	}
	defer file.Close()

	dirFD, name, err := r.locateForChange(newPath)
	if err != nil {
		return err
	}
	// The flag makes the call follow only the link in /proc, which leads to the open file.
	return unix.Linkat(unix.AT_FDCWD, fds.PathOf(file), dirFD, name, unix.AT_SYMLINK_FOLLOW)
}

// rewrite replaces the content of the file at path, and so changes the content at all the file's names.
func (r *restorer) rewrite(path, contentPath string) error {
	source, err := r.tree.openContent(contentPath, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer source.Close()

	r.store.beforeStep()
	target, err := r.tree.openContent(path, os.O_WRONLY|os.O_TRUNC)
	if err != nil {
		return err
	}
	r.store.beforeStep()
	copyErr := hostfs.CopyContent(target, source)
	return errors.Join(copyErr, target.Close())
}
