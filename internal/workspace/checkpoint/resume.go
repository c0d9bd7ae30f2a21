package checkpoint

import (
	"errors"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// This file finishes or drops an undo that was killed.

// Resume deals with an undo that was killed halfway. It returns "finished" or "rolled back", or "" if there was no such
// undo. If another process has the store's lock, Resume leaves the undo to that process, and returns "".
func (s Store) Resume() (outcome string, err error) {
	if !s.Exists() {
		return "", nil
	}
	store, err := s.open()
	if err != nil {
		return "", err
	}
	defer store.file.Close()
	h, _, err := readHead(store.file)
	if err != nil || h.Undo == noUndo {
		return "", err
	}

	// Taking the lock does the work, because lock finishes or drops an undo that was killed.
	switch err := store.lock(unix.LOCK_NB); {
	case err == unix.EWOULDBLOCK:
		return "", nil
	case err != nil:
		return "", err
	case h.Undo == undoSaving:
		return "rolled back", nil
	default:
		return "finished", nil
	}
}

// resumeUndo makes a new plan for the undo that the current checkpoint records, and carries out the steps that are
// left. The undo's journal names its paths. Whatever was at those paths has been saved, and the user has agreed to
// replace it.
func (s *openStore) resumeUndo() error {
	if s.head.Undo == undoSaving {
		return s.dropUndo()
	}
	h, err := s.load()
	if err != nil {
		return err
	}
	undo := h.checkpoints[len(h.checkpoints)-1] // The undo is the current checkpoint.
	target := h.indexOf(undo.Target)
	if target == none { // Somebody has removed files from the store.
		return s.endUndo()
	}

	var t tree
	defer func() { _ = t.close() }() // Unless planning fails, the restorer has closed the tree already.
	within := scope{isProtected: nothingIsProtected, untouchable: map[string]bool{}}
	wasSelected := h.selection(undo.description, target)
	within.selects = func(path string) bool {
		return wasSelected(path) && undo.names[path] != nil && !within.untouchable[path]
	}
	removeTemporaryFiles(&t, undo)
	p, err := s.newPlan(h, target, &t, within)
	if err != nil {
		return errors.Join(err, s.markUndoFailed(), s.endUndo())
	}

	// The user may have edited files since the undo was killed. Those edits have not been saved, so they are left alone.
	for _, step := range p.activeSteps() {
		var saved state
		if name := undo.names[step.path]; name != nil {
			saved = name.before
		}
		if wasEditedSinceKill(&t, step, saved) {
			within.untouchable[step.path] = true
		}
	}
	if len(within.untouchable) > 0 { // Plan again. within.selects now leaves those paths out.
		p, err = s.newPlan(h, target, &t, within)
		if err != nil {
			return errors.Join(err, s.markUndoFailed(), s.endUndo())
		}
	}

	r := newRestorer(s, p, undo.description)
	defer r.close()
	if err := r.catchUp(); err != nil {
		return err
	}
	return r.finish()
}

// wasEditedSinceKill reports whether a step would destroy an edit that the user made after the undo was killed. saved
// is the state in which the undo found the step's path.
func wasEditedSinceKill(t *tree, s *step, saved state) bool {
	if s.action == update && s.file != nil && s.file.needsRewrite {
		isHalfWritten := t.startsWith(s.file.contentPath, s.path) // The undo was killed while it rewrote the file.
		return !isHalfWritten && saved.ID == s.have.ID && !saved.sameVersion(s.have)
	}
	if s.action != replace || !s.have.exists() || s.have.isDir() {
		return false
	}
	isPipeOrSocket := !s.have.isFile() && !s.have.isSymlink()
	if isPipeOrSocket && s.have.fileType() == s.want.fileType() { // The undo made it, but had yet to set its mode.
		return false
	}
	wasReplaced := !saved.sameName(s.have)
	wasEditedInPlace := s.have.isFile() && !saved.sameVersion(s.have)
	return wasReplaced || wasEditedInPlace
}

// removeTemporaryFiles removes the temporary file that the undo may have been writing. That file can be in the
// directory of any of the undo's paths.
func removeTemporaryFiles(t *tree, undo *checkpoint) {
	isDone := map[string]bool{}
	for path := range undo.names {
		dir := filepath.Dir(path)
		if isDone[dir] {
			continue
		}
		isDone[dir] = true
		if dirFD, name, err := t.locate(filepath.Join(dir, undo.temporaryName())); err == nil {
			_ = unix.Unlinkat(dirFD, name, 0) // Most directories have no such file.
		}
	}
}
