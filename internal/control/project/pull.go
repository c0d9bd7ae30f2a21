package project

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
)

// This file brings the work in a clone to the user's repository.

// PullOptions say where a guest's work goes.
type PullOptions struct {
	// Branch is the name of the branch.
	Branch string
	// Unique adds a number to the name if that name is taken.
	Unique bool
	// Patch is a file to write the work to, instead of making a branch. The work in a workspace that is not a
	// repository always becomes a patch, by default in vivarium's state directory.
	Patch string
}

// Pulled says where a guest's work went. Its fields appear in --json.
type Pulled struct {
	Branches []clone.Branch `json:"branches"`
	Patch    string         `json:"patch,omitempty"`
	// Guarded are the changes to protected files, which the host could run once they are checked out.
	Guarded []clone.Change `json:"guarded"`
	// WithYours means that the user had uncommitted changes when the clone was made, and that the branch includes them.
	WithYours bool `json:"with_yours,omitempty"`
	// Stray are the directories whose work could not be pulled.
	Stray []string `json:"stray,omitempty"`
}

// BranchOf returns the default branch for the work in a sandbox's clone.
func BranchOf(dir state.Dir) string { return clone.BranchPrefix + dir.Name }

// Pull brings the work in a sandbox's clone to the host. It boots the sandbox if necessary.
func (p *Project) Pull(ctx context.Context, dir state.Dir, opts PullOptions) (Pulled, error) {
	opts.Branch = cmp.Or(opts.Branch, BranchOf(dir))
	var pulled Pulled
	err := p.WithWork(ctx, dir, func(work *clone.Work) (err error) {
		pulled, err = PullWork(ctx, work, p.Rules(ctx, dir), opts)
		return err
	})
	return pulled, err
}

// PullSaved pulls the saved work whose ID starts with id. Saved work is a guest's work that is stored on the host, but
// is not yet in the user's repository.
//
// If the work goes on a branch, PullSaved then calls afterPull with the branch of the workspace's top-level repository.
// afterPull must be nil unless the work is a task's, because only a task's saved work is sure to get that branch.
func (p *Project) PullSaved(
	ctx context.Context, id string, opts PullOptions, afterPull func(*clone.Work, clone.Branch) error,
) (Pulled, error) {
	var pulled Pulled
	err := WithSavedWork(id, func(saved *clone.Saved, work *clone.Work) (err error) {
		if opts.Branch == "" {
			opts.Branch = saved.Branch
			opts.Unique = true
		}
		pulled, err = PullWork(ctx, work, p.RulesOfSaved(ctx, saved), opts)
		if err != nil {
			return err
		}
		if opts.Patch != "" {
			// A patch lacks the commits and the other branches, so the saved work is not marked as pulled.
			return nil
		}
		if afterPull != nil {
			topBranch := pulled.Branches[0] // The top-level repository's branch is listed first.
			err = afterPull(work, topBranch)
		}
		return errors.Join(err, saved.MarkPulled()) // the branch exists, even if afterPull has failed
	})
	return pulled, err
}

// PullWork puts collected work on a branch, or into a patch. rules say which files are protected.
func PullWork(ctx context.Context, work *clone.Work, rules *pathrule.Rules, opts PullOptions) (Pulled, error) {
	changes, err := work.Changes(ctx, rules)
	if err != nil {
		return Pulled{}, err
	}
	pulled := Pulled{Branches: []clone.Branch{}, Guarded: ProtectedChanges(changes), Stray: work.UnpullableDirs()}
	if work.Plain() || opts.Patch != "" { // A plain workspace is not a repository, so it has no branches.
		pulled.Patch, err = savePatch(ctx, work, opts)
		return pulled, err
	}

	branches, err := pullBranches(ctx, work, opts)
	pulled.Branches = append(pulled.Branches, branches...)
	pulled.WithYours = len(branches) > 0 && work.StartedDirty(ctx)
	return pulled, err
}

// ProtectedChanges returns the changes to protected files. The result is never nil.
func ProtectedChanges(changes []clone.Change) []clone.Change {
	protected := []clone.Change{}
	for _, change := range changes {
		if change.Why != "" { // Why is the reason that the file is protected
			protected = append(protected, change)
		}
	}
	return protected
}

func pullBranches(ctx context.Context, work *clone.Work, opts PullOptions) ([]clone.Branch, error) {
	if opts.Unique {
		branches, _, err := work.PullToUnique(ctx, opts.Branch)
		return branches, err
	}
	branches, err := work.Pull(ctx, opts.Branch)
	if _, taken := errors.AsType[clone.BranchTakenError](err); taken {
		err = hint.Wrap(err, "pull to another branch with --branch NAME")
	}
	return branches, err
}

// savePatch writes the work as a patch, and returns the path. It returns "" if the guest has changed nothing.
func savePatch(ctx context.Context, work *clone.Work, opts PullOptions) (string, error) {
	patch, err := work.Patch(ctx, true /* binary */)
	if err != nil {
		return "", err
	}
	path, err := writePatch(patch, opts)
	if err != nil {
		return path, err
	}
	if work.Plain() { // A patch is the only form in which such work comes back.
		return path, work.MarkPatchSaved()
	}
	return path, nil
}

// writePatch writes a patch to the new file opts.Patch, or by default to vivarium's state directory, and returns the
// path. If the patch is empty, it writes nothing and returns "".
func writePatch(patch string, opts PullOptions) (string, error) {
	if patch == "" {
		return "", nil
	}
	if opts.Patch == "" {
		return clone.KeepPatch(filepath.Base(opts.Branch), patch)
	}

	file, err := os.OpenFile(opts.Patch, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return "", hint.Wrap(err, "name a file that does not exist yet")
	}
	_, writeErr := file.WriteString(patch)
	if err := errors.Join(writeErr, file.Close()); err != nil {
		return "", errors.Join(err, os.Remove(opts.Patch)) // a truncated patch could be mistaken for a complete one
	}
	return opts.Patch, nil
}
