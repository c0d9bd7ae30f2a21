package project

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/fileserver"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/layout"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/quarantine"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/scan"
)

// This file undoes a guest's changes to live shares. Each sandbox has an undo history of those changes, and a
// checkpoint is a point in that history to which an undo can return. Nothing here needs a running guest.

// MarkCheckpoint starts a checkpoint before a command runs in a sandbox. A failure is only a warning, because the
// command's changes can still be undone, together with the changes before them.
func (p *Project) MarkCheckpoint(ctx context.Context, dir state.Dir, cause checkpoint.Cause, label string) {
	if err := dir.History().Mark(ctx, cause, label); err != nil {
		p.Progress(fmt.Sprintf("warning: no checkpoint was made for this command: %v", err))
	}
}

// NameCheckpoint starts a checkpoint with a name, and returns the checkpoint's ID.
func (p *Project) NameCheckpoint(ctx context.Context, dir state.Dir, name string) (int64, error) {
	if err := dir.Create(); err != nil {
		return 0, err
	}
	return dir.History().MarkNamed(ctx, name)
}

// ResumeUndo finishes an undo that was killed halfway, if a sandbox has one.
func (p *Project) ResumeUndo(dir state.Dir) {
	outcome, err := dir.History().Resume()
	if err != nil {
		p.Progress(fmt.Sprintf("warning: sandbox %q: %v", dir.Name, err))
	}
	if outcome != "" {
		p.Progress(fmt.Sprintf("An undo of sandbox %q was interrupted, and has now been %s.", dir.Name, outcome))
	}
}

// UndoOptions say what an undo or a redo should do. The fields are as in [checkpoint.Request], but Paths may be
// relative.
type UndoOptions struct {
	To            string
	Paths         []string
	Force, DryRun bool
}

// Undo takes a sandbox's shares back to a checkpoint.
//
// If the guest has deleted a protected file since then, the host still has the file, and the deletion is held for
// review. Undo discards such deletions, so that the guest sees those files again. Other held changes stay held.
func (p *Project) Undo(ctx context.Context, dir state.Dir, opts UndoOptions) (checkpoint.Result, error) {
	request, err := p.undoRequest(ctx, dir, opts)
	if err != nil {
		return checkpoint.Result{}, err
	}
	result, err := dir.History().Undo(ctx, request)
	if err != nil {
		return result, err
	}
	if opts.DryRun {
		return result, nil
	}
	defer auditAndAwaitGuest(dir, "undone", result)

	held := quarantine.Store{Dir: dir.Path(state.HeldDir)}
	isRequested := func(path string) bool {
		return len(request.Paths) == 0 || hostfs.FirstOverlap(path, request.Paths) != ""
	}
	result.HeldDeletions, err = held.DiscardDeletions(result.Target.Time, isRequested)
	return result, err
}

// Redo takes back a sandbox's latest undo.
func (p *Project) Redo(ctx context.Context, dir state.Dir, opts UndoOptions) (checkpoint.Result, error) {
	request, err := p.undoRequest(ctx, dir, opts)
	if err != nil {
		return checkpoint.Result{}, err
	}
	result, err := dir.History().Redo(ctx, request)
	auditAndAwaitGuest(dir, "redone", result)
	return result, err
}

// DiffSince says what the guest has changed since a checkpoint. nameOf gives the name to show for each path.
func (p *Project) DiffSince(
	ctx context.Context, dir state.Dir, opts UndoOptions, nameOf func(path string) string,
) (checkpoint.Diff, error) {
	request, err := p.undoRequest(ctx, dir, opts)
	if err != nil {
		return checkpoint.Diff{}, err
	}
	return dir.History().Diff(ctx, request, nameOf)
}

func (p *Project) undoRequest(ctx context.Context, dir state.Dir, opts UndoOptions) (checkpoint.Request, error) {
	request := checkpoint.Request{To: opts.To, Force: opts.Force, DryRun: opts.DryRun}
	for _, written := range opts.Paths {
		path, err := resolveParent(written)
		if err != nil {
			return request, err
		}
		request.Paths = append(request.Paths, path)
	}

	shares := layout.New(p.sharesOf(dir))
	request.Roots = shares.WritableDirs()
	// Before an undo puts back a version that the guest made, it calls Protection to learn which paths are protected now.
	request.Protection = func(wasShared func(string) bool) checkpoint.Protection {
		scanner := scan.New(shares.Scope, quarantine.FilesDir(dir.Path(state.HeldDir)))
		result, err := scanner.Current(ctx, true /* force */)
		if err != nil { // If the rules are not known, every path counts as protected.
			return func(string, pathrule.Kind) bool { return true }
		}
		return protectionOf(result.WithRepairedRepositories(wasShared), request.Roots)
	}
	return request, nil
}

// resolveParent makes a path absolute, and resolves the symbolic links in its directory. The last element is not
// resolved, because the user may mean the link itself.
func resolveParent(path string) (string, error) {
	absolute, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	if name := filepath.Base(path); name == "." || name == ".." {
		return hostfs.Resolve(absolute), nil
	}
	return filepath.Join(hostfs.Resolve(filepath.Dir(absolute)), filepath.Base(absolute)), nil
}

// protectionOf returns a function that reports whether a path is protected, according to a scan of the shares. The scan
// says nothing about a path outside the shares, so such a path counts as protected.
func protectionOf(scanned scan.Result, shares []string) checkpoint.Protection {
	rules := scanned.Rules()
	// An undo asks about the files of one directory in a row. So the rules are matched once for the directory, and then
	// advanced by one step for each file's name.
	var lastDir string
	var dirState pathrule.State
	return func(path string, kind pathrule.Kind) bool {
		if !slices.ContainsFunc(shares, func(share string) bool { return hostfs.Within(path, share) }) {
			return true
		}
		if dir := filepath.Dir(path); dir != lastDir {
			lastDir = dir
			dirState = rules.At(dir, pathrule.Directory)
		}
		class := dirState.Step(filepath.Base(path), kind).Class()
		isProtectedByRule := class != pathrule.Shared
		return isProtectedByRule || scanned.HoldsFileAt(path) // HoldsFileAt also covers hard links to a protected file.
	}
}

// auditAndAwaitGuest records an undo or a redo in the audit log, and returns once a running guest sees its result.
func auditAndAwaitGuest(dir state.Dir, action string, result checkpoint.Result) {
	if !result.Applied {
		return
	}
	dir.Audit().Add(audit.Event{
		Kind:    audit.Undo,
		Action:  action,
		Subject: fmt.Sprint("checkpoint ", result.Target.ID),
		Detail:  fmt.Sprint(len(result.Changes), " paths"),
	})

	// A guest does not cache the absence of a file, so a file that has come back is visible at once.
	mayBeCached := slices.ContainsFunc(result.Changes, func(c checkpoint.FileChange) bool { return c.Status != git.Added })
	if mayBeCached && hasRunningMachine(dir) {
		time.Sleep(fileserver.CacheTTL)
	}
}

// hasRunningMachine reports whether any machine that uses a sandbox's shares is running, including a temporary one such
// as that of `vivarium run`. It asks the store of held files, which keeps track of those machines.
func hasRunningMachine(dir state.Dir) bool {
	return quarantine.Store{Dir: dir.Path(state.HeldDir)}.InUse()
}

// keepOrDropHistory decides what Destroy does with a sandbox's history, tells the user, and reports whether the
// history's directory must stay.
func (p *Project) keepOrDropHistory(ctx context.Context, dir state.Dir, force bool) (keepDir bool, err error) {
	isInUse := hasRunningMachine(dir) // A temporary machine may still be writing to the history.
	listing, err := dir.History().List(ctx)
	if err != nil && !force {
		return true, nil // Keep an unreadable history, because a later vivarium may be able to read it.
	}
	if len(listing.Checkpoints) == 0 {
		return isInUse, nil
	}

	what := fmt.Sprintf("the undo history of sandbox %q (%s)", dir.Name, listing.Summary())
	if force {
		p.Progress("Dropping " + what + ".")
		return isInUse, dir.History().Clear(ctx)
	}
	p.Progress(fmt.Sprintf("Keeping %s for %d days; `vivarium history --clear` drops it now.",
		what, checkpoint.MaxAge/(24*time.Hour)))
	return true, nil
}

// expireDestroyedHistories removes the old checkpoints of destroyed sandboxes. Otherwise checkpoints expire only while
// their sandbox is in use. This is only housekeeping, so it gives up soon, and leaves any error to `vivarium gc`.
func expireDestroyedHistories(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	dirs, _ := state.AllWithHistories()
	for _, dir := range dirs {
		if dir.HasOnlyHistory() && dir.History().HasExpired() {
			_ = dir.History().Expire(ctx)
		}
	}
}

// hasHistory reports whether a sandbox has changes that can be undone. If it cannot tell, it returns true.
func hasHistory(dir state.Dir) bool {
	const timeout = 5 * time.Second
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	listing, err := dir.History().List(ctx)
	return err != nil || len(listing.Checkpoints) > 0
}
