package checkpoint

import (
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
)

// This file works out the steps that take paths back to a checkpoint. planfiles.go does the part for regular files.

// A plan has the steps that take the selected paths back to the checkpoint with the index target.
type plan struct {
	history *history
	target  int
	tree    *tree
	saved   savedIndex
	scope   scope

	// steps has an entry for each path that has been touched since the target, and for their missing parents.
	steps map[string]*step
	// files has the regular files that the selected paths must lead to.
	files []*wantedFile
	// skipped has the selected paths that cannot be restored.
	skipped []Problem
}

// A scope limits a plan.
type scope struct {
	// selects reports whether a path should be restored.
	selects     func(path string) bool
	isProtected Protection
	// untouchable is set only when an undo that was killed is resumed. It has the paths that the user has edited since the
	// kill. They must not be replaced, even to make a directory for a selected path.
	untouchable map[string]bool
	// roots are the directories in which to search for the other names of a hard-linked file.
	roots []string
}

// A Protection reports whether the guest's writes to a path would now be held or hidden.
type Protection func(path string, kind pathrule.Kind) bool

func nothingIsProtected(string, pathrule.Kind) bool { return false }

// A step takes one path from the state that it has to the state that it had at the target.
type step struct {
	path       string
	have, want state
	// events are the path's changes since the target.
	events timeline
	action action
	// file is set if want is a regular file that can be restored.
	file *wantedFile
}

// An action is what a step does at its path.
type action uint8

const (
	// leave does nothing.
	leave action = iota
	// update keeps what is at the path, and changes its attributes or its content.
	update
	// replace removes what is at the path, if anything, and puts what is wanted there, if anything.
	replace
)

// newPlan works out a plan. Its only side effect is that directories which the guest has made unreadable become
// readable until t is closed.
func (s *openStore) newPlan(h *history, target int, t *tree, within scope) (*plan, error) {
	saved, err := s.indexSaved(h.checkpoints[target:])
	if err != nil {
		return nil, err
	}
	p := &plan{history: h, target: target, tree: t, saved: saved, scope: within, steps: map[string]*step{}}
	p.unlockDirs()
	steps, err := p.readTouchedPaths()
	if err != nil {
		return nil, err
	}

	var fileSteps []*step
	for _, s := range steps {
		switch {
		case !within.selects(s.path) || p.changesCancelOut(s):
			// Leave the path as it is.
		case p.wouldBypassReview(s.path, s.want):
			p.skip(s, whyProtected)
		case s.want.isFile():
			fileSteps = append(fileSteps, s)
		case s.want.isDir() && s.have.isDir() && !s.want.sameAttributes(s.have):
			s.action = update
		case !s.want.sameAttributes(s.have):
			s.action = replace
		}
	}
	if err := p.planFiles(fileSteps, steps); err != nil {
		return nil, err
	}
	p.keepObjectsInUse(steps)

	for _, s := range steps {
		if err := p.planParents(s); err != nil {
			return nil, err
		}
	}
	return p, p.keepOccupiedDirs(steps)
}

// The reasons for skipping a path.
const (
	whyProtected = "the path is protected now, and the guest wrote that version"
	whyDropped   = "that version is no longer in the history"
	whyOccupied  = "the directory there has files that the guest did not make"
	whyNoParent  = "its directory was a file at that checkpoint"
)

func (p *plan) skip(s *step, why string) {
	s.action = leave
	p.skipped = append(p.skipped, Problem{Path: s.path, Why: why})
}

// unlockDirs temporarily restores the permissions to list and enter the directories from which the guest has removed
// them.
func (p *plan) unlockDirs() {
	var locked []string
	for path, events := range p.history.names {
		last := events.last()
		mayBeLocked := last.after.permissions()&canList != canList || last.wasInterrupted()
		if last.after.isDir() && mayBeLocked {
			locked = append(locked, path)
		}
	}
	slices.Sort(locked)
	for _, dir := range locked {
		p.tree.unlockDir(dir, canList)
	}
}

// readTouchedPaths adds a step that does nothing for each path that was touched since the target. It returns those
// steps in the order of their paths, so that a directory comes before its content.
func (p *plan) readTouchedPaths() ([]*step, error) {
	var steps []*step
	for _, path := range slices.Sorted(maps.Keys(p.history.names)) {
		events := p.history.names[path].since(p.target)
		if len(events) == 0 {
			continue
		}
		have, err := p.tree.stat(path)
		if err != nil {
			return nil, err
		}
		s := &step{path: path, have: have, want: p.withFirstAttributes(events[0].before), events: events}
		p.steps[path] = s
		steps = append(steps, s)
	}
	return steps, nil
}

// withFirstAttributes takes the first state that was recorded for a path since the target, and returns the first state
// of the regular file at that path. The two differ if the guest had already changed the file through another name.
func (p *plan) withFirstAttributes(s state) state {
	if !s.isFile() {
		return s
	}
	for _, e := range p.history.files[s.ID].since(p.target) {
		if e.before.exists() {
			return e.before
		}
	}
	return s
}

// changesCancelOut reports whether the guest's changes to a path cancel out, as when it creates and deletes a lock
// file. If such a path is different now, the user has changed it.
func (p *plan) changesCancelOut(s *step) bool {
	last := s.events.last()
	if last.wasInterrupted() || !last.after.sameName(s.want) || p.lastHostEdit(s) != none {
		return false
	}
	if !s.want.isFile() {
		return last.after.sameAttributes(s.want)
	}
	events := p.history.files[s.want.ID].since(p.target)
	wasWritten := slices.ContainsFunc(events, func(e event) bool { return e.written })
	return !wasWritten && events.last().after.sameAttributes(s.want)
}

// wouldBypassReview reports whether putting the wanted state at a path would put the guest's work at a protected path.
// That can happen if the path was not protected when the guest wrote there.
func (p *plan) wouldBypassReview(path string, want state) bool {
	if !want.exists() || want.isDir() || !p.wasMadeByGuest(path, want, p.target) {
		return false
	}
	kind := pathrule.Special
	if want.isFile() {
		kind = pathrule.File
	} else if want.isSymlink() {
		kind = pathrule.Link
	}
	return p.scope.isProtected(path, kind)
}

// isGuestWrite reports whether the guest, and not an undo or a redo, created or wrote to a file in an event.
func (p *plan) isGuestWrite(e event) bool {
	return e.written && !p.history.checkpoints[e.index].isRestore()
}

// wasMadeByGuest reports whether the guest may have produced the state s, which a path had at the checkpoint with the
// given index.
func (p *plan) wasMadeByGuest(path string, s state, index int) bool {
	if s.isFile() {
		events := p.history.files[s.ID] // s comes from the history, so the file has at least one event.
		guestWroteEarlier := slices.ContainsFunc(events.before(index), p.isGuestWrite)
		guestCreated := p.isGuestWrite(events[0]) && !events[0].before.exists()
		if guestWroteEarlier || guestCreated {
			return true
		}
	}

	earlier := p.history.names[path].before(index)
	if len(earlier) == 0 {
		return false
	}
	c := p.history.checkpoints[earlier.last().index]
	restored := p.history.indexOf(c.Target)
	if !c.isRestore() || restored == none {
		return true
	}
	// The last change was an undo, which put back the path's state from an earlier checkpoint. Check that state instead.
	eventsSince := p.history.names[path].since(restored) // These include at least the undo itself.
	return p.wasMadeByGuest(path, eventsSince[0].before, restored)
}

// planParents makes sure that the directories above a step's path will exist, if the step puts anything there.
func (p *plan) planParents(s *step) error {
	if s.action != replace || !s.want.exists() {
		return nil
	}
	path := filepath.Dir(s.path)
	parent := p.steps[path]
	if parent == nil {
		have, err := p.tree.stat(path)
		if err != nil {
			return err
		}
		parent = &step{path: path, have: have}
		p.steps[path] = parent
	}

	willBeReplaced := parent.action == replace
	planned := parent.have
	if willBeReplaced {
		planned = parent.want
	}
	switch {
	case planned.isDir():
		return nil
	case willBeReplaced && planned.exists(), p.scope.untouchable[path]:
		p.skip(s, whyNoParent)
		return nil
	case parent.have.isDir(): // The guest made the directory, but the user's file belongs in it, so cancel its removal.
		parent.action = leave
		return nil
	}

	// Nothing else would put a directory at the parent's path, so make one.
	if !parent.want.isDir() {
		parent.want = defaultDir
	}
	parent.action = replace
	parent.file = nil
	return p.planParents(parent)
}

// keepOccupiedDirs cancels the removal of each directory that will not be empty. steps are sorted by path.
func (p *plan) keepOccupiedDirs(steps []*step) error {
	for _, s := range slices.Backward(steps) {
		if s.action != replace || !s.have.isDir() {
			continue
		}
		entries, err := p.tree.list(s.path)
		if err != nil {
			return err
		}
		isOccupied := false
		for _, entry := range entries {
			child := p.steps[filepath.Join(s.path, entry.Name())]
			willBeRemoved := child != nil && child.action == replace && !child.want.exists()
			if !willBeRemoved {
				isOccupied = true
			}
		}

		switch {
		case isOccupied && s.want.exists():
			p.skip(s, whyOccupied)
		case isOccupied:
			s.action = leave
		}
	}
	return nil
}

// activeSteps returns the steps that do something, in the order of their paths.
func (p *plan) activeSteps() []*step {
	var active []*step
	for _, path := range slices.Sorted(maps.Keys(p.steps)) {
		if s := p.steps[path]; s.action != leave {
			active = append(active, s)
		}
	}
	return active
}

// lastHostEdit looks for an edit of the user's that came between two changes of a path since the target. It returns
// the index of the checkpoint that saved the last such edit, or none.
func (p *plan) lastHostEdit(s *step) int {
	last := none
	for i, e := range s.events {
		// The host has replaced what is at the path if this change starts from another state than the previous change left.
		if i > 0 && !s.events[i-1].matchesGuestName(e.before) {
			last = e.index
		}
		if !e.before.isFile() {
			continue
		}
		// The same test on the file itself finds an edit in place.
		previous := p.history.files[e.before.ID].since(p.target).lastBefore(e.index)
		startState := p.history.checkpoints[e.index].files[e.before.ID].before
		if previous != nil && startState.exists() && !previous.matchesGuestFile(startState) {
			last = e.index
		}
	}
	return last
}

// isAsTheGuestLeftIt reports whether the last of a path's events accounts for the state s that the path has now.
func (p *plan) isAsTheGuestLeftIt(events timeline, s state) bool {
	return events.last().matchesGuestName(s) && p.isFileAsTheGuestLeftIt(s)
}

// isFileAsTheGuestLeftIt returns false only for a regular file that the host has edited since the guest's last change.
func (p *plan) isFileAsTheGuestLeftIt(s state) bool {
	events := p.history.files[s.ID]
	return !s.isFile() || len(events) == 0 || events.last().matchesGuestFile(s)
}

// whyConflict returns the reason why a step would replace the user's own work, or "" if it would not.
func (p *plan) whyConflict(s *step) string {
	if len(s.events) == 0 {
		if s.action == replace { // The step makes a parent directory that the guest never touched.
			return "you have removed or replaced this directory"
		}
		return ""
	}
	if !p.isAsTheGuestLeftIt(s.events, s.have) {
		return "you have changed it since the guest did"
	}
	if s.file != nil && s.file.isEditedElsewhere {
		return "the guest moved it, and you have changed it since"
	}
	if edit := p.lastHostEdit(s); edit != none {
		return fmt.Sprintf("you changed it in between, and checkpoint %d has your version", p.history.checkpoints[edit].id)
	}
	return ""
}
