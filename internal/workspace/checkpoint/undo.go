package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// A Request asks for an undo, a redo or a diff.
type Request struct {
	// To is the ID or the name of the checkpoint to go back to. If it is "", an undo takes back the latest change set.
	To string
	// Paths are the absolute paths of the files and directories to restore. If there are none, every path is restored.
	Paths []string
	// Force replaces files that the user has changed. DryRun changes nothing.
	Force, DryRun bool

	// Roots are the shared directories.
	Roots []string
	// Protection returns the function that reports whether a path is protected. It is called at most once, and only if an
	// undo would put back a version that the guest made.
	//
	// wasShared reports whether the guest could once write to a path without review. The history shows that, because it
	// records only such writes.
	Protection func(wasShared func(path string) bool) Protection
}

// A Result says what an undo or a redo has done, or would do.
type Result struct {
	// Target is the checkpoint that the paths go back to.
	Target Checkpoint `json:"checkpoint"`
	// Changes says what happens to each path: a file that comes back is added, and one that the guest made is deleted.
	Changes []FileChange `json:"changes"`
	// Conflicts are the paths at which the user's own work is replaced. Without Force, any conflict stops the undo.
	Conflicts []Problem `json:"conflicts"`
	// Skipped are the paths that cannot be restored.
	Skipped []Problem `json:"skipped"`
	// HeldDeletions is the number of held deletions that were discarded. The caller of [Store.Undo] sets it.
	HeldDeletions int `json:"held_deletions"`
	// Applied is true if the files have been changed.
	Applied bool `json:"applied"`
}

// A FileChange is the change of one path.
type FileChange struct {
	Path      string     `json:"path"`
	Status    git.Status `json:"status"`
	Directory bool       `json:"directory,omitempty"`
}

// A Problem is a path with the reason why it is not simply restored.
type Problem struct {
	Path string `json:"path"`
	Why  string `json:"why"`
}

var (
	// ErrConflict is returned, together with a [Result], if an undo would replace the user's own work.
	ErrConflict = errkind.NewerWork.Mark(errors.New("nothing was changed, because that would replace newer work"))
	// ErrNothingToUndo is returned if no change of the guest is still in effect.
	ErrNothingToUndo = errkind.WrongState.Mark(errors.New("there is nothing to undo"))
	// ErrNothingToRedo is returned if every undo has been redone.
	ErrNothingToRedo = errkind.WrongState.Mark(errors.New("there is nothing to redo"))
)

// Undo takes paths back to a checkpoint. A running guest's changes wait until Undo returns.
func (s Store) Undo(ctx context.Context, request Request) (Result, error) {
	return s.withHistory(ctx, func(store *openStore, h *history, t *tree) (Result, error) {
		p, err := store.planUndo(h, t, request)
		if err != nil {
			return Result{}, err
		}
		return store.carryOut(p, request.description(), request, p.whyConflict)
	})
}

// Redo takes back the latest undo that has not been redone. It ignores request.To and request.Paths.
func (s Store) Redo(ctx context.Context, request Request) (Result, error) {
	return s.withHistory(ctx, func(store *openStore, h *history, t *tree) (Result, error) {
		undos := h.position().undos
		if len(undos) == 0 {
			return Result{}, ErrNothingToRedo
		}
		target := undos[len(undos)-1]
		d := description{Cause: Redo}
		within := h.scopeOf(request)
		within.selects = h.selection(d, target)
		p, err := store.newPlan(h, target, t, within)
		if err != nil {
			return Result{}, err
		}
		return store.carryOut(p, d, request, p.whyRedoConflict)
	})
}

// withHistory calls use with the locked store, its content, and a tree that is closed afterwards.
func (s Store) withHistory(
	ctx context.Context, use func(*openStore, *history, *tree) (Result, error),
) (result Result, err error) {
	if !s.Exists() {
		return Result{}, hint.Wrap(errkind.WrongState.Mark(errors.New("the sandbox has no history")),
			"a history starts when a guest first runs with a read-write share")
	}
	err = s.withLock(ctx, func(store *openStore) error {
		h, err := store.load()
		if err != nil {
			return err
		}
		var t tree
		result, err = use(store, h, &t)
		return errors.Join(err, t.close())
	})
	return result, err
}

func (r Request) description() description {
	d := description{Cause: Undo}
	for _, path := range r.Paths {
		d.Paths = append(d.Paths, []byte(path))
	}
	return d
}

// selection returns a function that reports whether an undo or a redo covers a path. An undo covers the paths at and
// below d.Paths, and ignores target. A redo covers the paths that were changed by the undo at the index target.
func (h *history) selection(d description, target int) func(path string) bool {
	if d.Cause == Redo {
		return func(path string) bool { return h.checkpoints[target].names[path] != nil }
	}
	return func(path string) bool {
		contains := func(dir []byte) bool { return hostfs.Within(path, string(dir)) }
		return len(d.Paths) == 0 || slices.ContainsFunc(d.Paths, contains)
	}
}

// scopeOf returns the scope of the undo that a request asks for.
func (h *history) scopeOf(request Request) scope {
	var isProtected Protection
	return scope{
		roots:   request.Roots,
		selects: h.selection(request.description(), none), // Only a redo needs the target.
		isProtected: func(path string, kind pathrule.Kind) bool {
			if isProtected == nil {
				isProtected = request.Protection(func(path string) bool { return len(h.names[path]) > 0 })
			}
			return isProtected(path, kind)
		},
	}
}

// planUndo plans the undo that a request asks for. Without a checkpoint to go to, it takes the latest change set that
// still makes a difference to the request's paths.
func (s *openStore) planUndo(h *history, t *tree, request Request) (*plan, error) {
	if err := h.checkPaths(request.Paths); err != nil {
		return nil, err
	}
	within := h.scopeOf(request)
	if request.To != "" {
		target, err := h.find(request.To)
		if err != nil {
			return nil, err
		}
		return s.newPlan(h, target, t, within)
	}

	position := h.position()
	now := len(h.checkpoints) // This is the index that the next checkpoint would get.
	for target := position.undoTargetAt(now); target != none; target = position.undoTargetAt(target) {
		p, err := s.newPlan(h, target, t, within)
		if err != nil {
			return p, err
		}
		makesDifference := len(p.activeSteps()) > 0 || len(p.skipped) > 0 || p.startsWithHeldDeletion()
		if makesDifference {
			return p, nil
		}
	}
	return nil, ErrNothingToUndo
}

// startsWithHeldDeletion reports whether the guest deleted a selected path, and that deletion was held for review. It
// looks only at the target checkpoint and the [HostEdit] checkpoints that directly follow it. Such a deletion needs no
// step, because the host still has the file, but it is something to undo.
func (p *plan) startsWithHeldDeletion() bool {
	for i, c := range p.history.checkpoints[p.target:] {
		if i > 0 && c.Cause != HostEdit {
			break
		}
		if slices.ContainsFunc(slices.Collect(maps.Keys(c.held)), p.scope.selects) {
			return true
		}
	}
	return false
}

// checkPaths returns an error if the guest has changed nothing at or below one of paths. Such a path is most likely a
// mistake.
func (h *history) checkPaths(paths []string) error {
	if len(paths) == 0 {
		return nil
	}
	known := slices.Collect(maps.Keys(h.names))
	for _, c := range h.checkpoints {
		known = slices.AppendSeq(known, maps.Keys(c.held))
	}
	for _, wanted := range paths {
		if !slices.ContainsFunc(known, func(path string) bool { return hostfs.Within(path, wanted) }) {
			return hint.Wrap(fmt.Errorf("the history has no change of %s", wanted),
				"`vivarium diff --since ID` lists what the guest has changed")
		}
	}
	return nil
}

// whyRedoConflict is like whyConflict, but also protects what the guest has done since the undo.
func (p *plan) whyRedoConflict(s *step) string {
	for _, e := range s.events {
		if c := p.history.checkpoints[e.index]; !c.isRestore() && c.changesPath(s.path) {
			return "the guest has changed it since the undo"
		}
	}
	return p.whyConflict(s)
}

// carryOut describes a plan, and carries it out unless the request or a conflict forbids that.
func (s *openStore) carryOut(p *plan, d description, request Request, whyConflict func(*step) string) (Result, error) {
	target := p.history.checkpoints[p.target]
	result := Result{
		Target:    target.summary(),
		Changes:   []FileChange{},
		Conflicts: []Problem{},
		Skipped:   append([]Problem{}, p.skipped...),
	}
	for _, step := range p.activeSteps() {
		result.Changes = append(result.Changes, changeBetween(step.path, step.have, step.want))
		if why := whyConflict(step); why != "" {
			result.Conflicts = append(result.Conflicts, Problem{Path: step.path, Why: why})
		}
	}

	hasNoSteps := len(result.Changes) == 0 && len(result.Skipped) == 0
	isEmptyUndo := d.Cause == Undo && hasNoSteps && !p.startsWithHeldDeletion()
	switch {
	case len(result.Conflicts) > 0 && !request.Force:
		return result, ErrConflict
	case request.DryRun || isEmptyUndo:
		return result, nil
	}
	d.Target = target.id
	err := s.restore(p, d, request.Force)
	result.Applied = err == nil
	return result, err
}

func changeBetween(path string, from, to state) FileChange {
	switch {
	case !from.exists():
		return FileChange{Path: path, Status: git.Added, Directory: to.isDir()}
	case !to.exists():
		return FileChange{Path: path, Status: git.Deleted, Directory: from.isDir()}
	default:
		return FileChange{Path: path, Status: git.Modified, Directory: from.isDir() && to.isDir()}
	}
}
