package checkpoint

import (
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// This file carries out the plan of an undo or a redo. Whatever the plan would destroy is saved first, so an undo can
// be stopped at any point, and then be finished by planning it again. The calls of beforeStep do nothing outside tests,
// which use them to kill the undo at each of those points.

// A restorer carries out one plan, and records that in the store's current checkpoint.
type restorer struct {
	*plan
	writer
	// active has the plan's steps that do something, in the order of their paths.
	active []*step
	// stayingNames maps a file to one of its names that the undo does not remove. A file with such a name needs no saving.
	stayingNames map[fileID]string
	// writableDir is the directory that was last made writable.
	writableDir string
	// temporaryName is the name of a new file until the file is complete.
	temporaryName string
	// mayDrop lets the undo go on if there is no room to save a version that the guest wrote.
	mayDrop bool
}

func newRestorer(store *openStore, p *plan, d description) *restorer {
	stayingNames := map[fileID]string{}
	for _, s := range p.steps {
		if s.have.isFile() && s.action != replace {
			stayingNames[s.have.ID] = s.path
		}
	}
	return &restorer{
		plan:          p,
		writer:        writer{store: store},
		active:        p.activeSteps(),
		stayingNames:  stayingNames,
		temporaryName: d.temporaryName(),
	}
}

// temporaryName returns a file name that belongs to one undo, and that a guest cannot have taken beforehand.
func (d description) temporaryName() string { return ".vivarium-" + d.Token }

// restore starts a checkpoint with the description d, and carries out a plan in it. If force is true, restore goes on
// even if there is no room to save a version that the guest wrote.
func (s *openStore) restore(p *plan, d description, force bool) error {
	d.Token = rand.Text()
	s.head.Undo = undoSaving
	if err := s.startCheckpoint(d); err != nil {
		return err
	}
	r := newRestorer(s, p, d)
	r.mayDrop = force
	defer r.close()

	if err := r.saveCurrentState(); err != nil {
		return errors.Join(err, s.dropUndo())
	}
	s.beforeStep()
	s.head.Undo = undoChanging
	if err := s.writeHead(); err != nil {
		return err
	}
	return r.finish()
}

// dropUndo removes the current checkpoint, which is an undo that has changed no file.
func (s *openStore) dropUndo() error {
	if err := os.RemoveAll(s.path(s.head.Current, "")); err != nil {
		return err
	}
	return errors.Join(s.endUndo(), s.measure())
}

func (s *openStore) endUndo() error {
	s.head.Undo = noUndo
	return s.startCheckpoint(description{Cause: Background})
}

// saveCurrentState records the state of every path that the plan changes, and saves the content that it destroys. The
// limit on the history's size does not apply, so that a full history cannot block an undo.
func (r *restorer) saveCurrentState() error {
	if err := r.catchUp(); err != nil {
		return err
	}
	var records []record
	until := leaseEnd()
	for _, s := range r.active {
		records = append(records, record{path: s.path, state: s.have, until: until})
		removesFile := s.action == replace && s.have.isFile()
		if removesFile && r.stayingNames[s.have.ID] == "" {
			r.store.beforeStep()
			if err := r.saveRemoved(s); err != nil {
				return fmt.Errorf("saving %s: %w", s.path, err)
			}
		}
	}

	for _, file := range r.files {
		// The kept path does not change, but other paths become hard links to it. Record it too, because an undo that is
		// resumed after a crash knows only the paths in its journal.
		if file.kept != nil && file.kept.action == leave && slices.ContainsFunc(file.steps, (*step).isReplaced) {
			records = append(records, record{path: file.kept.path, state: file.kept.have, until: until})
		}
		if !file.needsRewrite {
			continue
		}
		original, err := r.saveOriginal(file)
		if err != nil {
			return err
		}
		// Record the original's state, and that this checkpoint writes to the file.
		records = append(records, record{state: original}, record{flags: isAfter | isWritten, state: original})
	}
	return r.append(records...)
}

// saveRemoved saves the regular file that a step removes. A guest must not be able to block an undo by writing more
// than the history's disk can take, so the user may choose to drop such a file.
func (r *restorer) saveRemoved(s *step) error {
	err := r.saveBeforeRemoval(r.tree, s.path, s.have)
	if !isNoSpace(err) {
		return err
	}
	guestWroteIt := slices.ContainsFunc(r.history.files[s.have.ID].since(r.target), r.isGuestWrite)
	if !guestWroteIt || !r.isFileAsTheGuestLeftIt(s.have) {
		return err
	}
	if !r.mayDrop {
		return hint.Wrap(err, "free some space, or pass --force, after which redo cannot bring the guest's file back")
	}
	return markDropped(r.savedPath(s.have.ID, copySuffix))
}

func (s *step) isReplaced() bool { return s.action == replace }

// saveOriginal saves the content of a hard-linked file that is about to be rewritten, and returns the file's state.
func (r *restorer) saveOriginal(file *wantedFile) (state, error) {
	original, err := r.tree.stat(file.originalPath)
	if err != nil {
		return original, err
	}
	r.store.beforeStep()
	return original, r.copyPath(r.tree, file.originalPath, original)
}

// finish changes the files, records the result, and ends the undo's checkpoint. It ends that checkpoint even if a step
// fails, so that the failure does not block every later command.
func (r *restorer) finish() error {
	changeErr := r.changeFiles()
	recordErr := r.recordResult()
	r.store.beforeStep()
	err := errors.Join(changeErr, recordErr, r.tree.close())
	if err != nil {
		err = errors.Join(err, r.store.markUndoFailed())
		err = hint.Wrap(err, "some files may have been restored; remove the cause, and run the command again")
	}

	r.store.beforeStep()
	return errors.Join(err, r.store.endUndo())
}

func (s *openStore) markUndoFailed() error {
	d, err := s.readDescription(s.head.Current)
	if err != nil {
		return err
	}
	d.Failed = true
	return s.describe(s.head.Current, d)
}

// changeFiles carries out the steps. It first removes what must go, deepest path first. It then restores everything but
// the regular files, parents first, and finally the regular files.
func (r *restorer) changeFiles() error {
	// The files that have just been saved may be needed at other paths.
	current := &checkpoint{id: r.store.head.Current} // indexSaved needs only the ID.
	justSaved, err := r.store.indexSaved([]*checkpoint{current})
	if err != nil {
		return err
	}

	for _, s := range slices.Backward(r.active) {
		if s.action == replace && s.have.exists() {
			if err := r.remove(s); err != nil {
				return fmt.Errorf("removing %s: %w", s.path, err)
			}
		}
	}
	for _, s := range r.active {
		wantsNonRegular := s.file == nil && s.want.exists()
		if wantsNonRegular && (s.action == replace || s.want.isDir()) {
			if err := r.restoreNonRegular(s); err != nil {
				return fmt.Errorf("restoring %s: %w", s.path, err)
			}
		}
	}
	for _, file := range r.files {
		if err := r.restoreFile(file, justSaved); err != nil {
			return fmt.Errorf("restoring %s: %w", file.steps[0].path, err)
		}
	}
	return nil
}

// locateForChange is like [tree.locate], but first makes sure that the directory can be changed.
func (r *restorer) locateForChange(path string) (dirFD int, name string, err error) {
	r.store.beforeStep()
	if dir := filepath.Dir(path); dir != r.writableDir {
		r.tree.unlockDir(dir, 0o700)
		r.writableDir = dir
	}
	return r.tree.locate(path)
}

func (r *restorer) remove(s *step) error {
	dirFD, name, err := r.locateForChange(s.path)
	if err != nil {
		return err
	}
	if !s.have.isDir() {
		return unix.Unlinkat(dirFD, name, 0)
	}
	delete(r.tree.realPermissions, s.path) // A removed directory must not get its permissions back when the tree closes.
	return unix.Unlinkat(dirFD, name, unix.AT_REMOVEDIR)
}

// restoreNonRegular restores a directory, a symbolic link, a pipe or a socket.
func (r *restorer) restoreNonRegular(s *step) error {
	have := s.have
	if s.action == replace {
		if err := r.makeNonRegular(s); err != nil {
			return err
		}
		have = state{}
	}
	switch {
	case s.want.isSymlink():
		return nil
	case !s.want.isDir():
		return r.tree.chmod(s.path, s.want.permissions())
	}

	// A directory must stay writable until it has been filled.
	r.tree.setPermissionsLater(s.path, s.want.permissions())
	writable := s.want
	writable.Mode |= 0o700
	return r.setAttributes(s.path, have, writable)
}

func (r *restorer) makeNonRegular(s *step) error {
	dirFD, name, err := r.locateForChange(s.path)
	switch {
	case err != nil:
		return err
	case s.want.isDir():
		return unix.Mkdirat(dirFD, name, s.want.permissions()|0o700)
	case s.want.isSymlink():
		return unix.Symlinkat(s.want.data, dirFD, name)
	default:
		return makeSpecial(dirFD, name, s.want.Mode)
	}
}

// setAttributes changes the permissions and the extended attributes of a regular file or a directory.
func (r *restorer) setAttributes(path string, have, want state) error {
	r.store.beforeStep()
	xattrsDiffer := have.data != want.data
	if xattrsDiffer {
		// Changing a file's extended attributes needs permission to write to the file.
		if err := r.tree.chmod(path, 0o700); err != nil {
			return err
		}
		file, err := r.tree.open(path)
		if err != nil {
			return err
		}
		defer file.Close()
		have, _ = statFile(file) // Read the attributes again, in case the file was unreadable before the chmod.
		replaceXattrs(file, have.data, want.data)
	}
	return r.tree.chmod(path, want.permissions())
}

// recordResult records the state of each path in the undo's journal, except the paths that the user edited after the
// undo was killed.
func (r *restorer) recordResult() error {
	r.tree.forgetDir()
	var records []record
	for _, path := range slices.Sorted(maps.Keys(r.set.names)) {
		if r.scope.untouchable[path] {
			continue
		}
		s, err := r.tree.stat(path)
		if err != nil {
			return err
		}
		records = append(records, record{flags: isAfter, path: path, state: s})
	}
	r.store.beforeStep()
	return r.append(records...)
}
