package clone

import (
	"cmp"
	"context"
	"errors"
	"os"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
)

// This file changes the commits that a task's copy starts from: to check the task's result, to follow another task, or
// to rebase the task.

// CheckOutPulled is like [Clone.CheckOut], but checks out what was last pulled to a branch. It does not change c.
func (c *Clone) CheckOutPulled(
	ctx context.Context, guest transfer.ExecFunc, dir, branch string, hide []string, history map[string]string,
) error {
	pulled := c.withCopiedRepos()
	for _, r := range pulled.Repos {
		r.Start = r.resultOn(branch)
	}
	return pulled.sendCheckout(ctx, guest, dir, branch, hide, history)
}

// resultOn returns the commit that was last pulled to a branch of r, or r.Start if nothing was pulled to that branch.
func (r *repo) resultOn(branch string) string { return cmp.Or(r.Pulled[branch].Commit, r.Start) }

// withCopiedRepos returns a copy of c whose repos can be changed without affecting c. Their maps are still shared.
func (c *Clone) withCopiedRepos() *Clone {
	copied := *c
	copied.Repos = nil
	for _, r := range c.Repos {
		own := *r
		own.Tips = slices.Clone(r.Tips)
		copied.Repos = append(copied.Repos, &own)
	}
	return &copied
}

// CopyBase creates a clone in dir for another task, which starts from the same files as c's task did. The new clone has
// none of the work of c's task. c.Plain must be false.
func (c *Clone) CopyBase(dir string) error {
	copied := c.withCopiedRepos()
	copied.dir = dir
	for i, r := range copied.Repos {
		r.Start = ""
		r.Earlier = ""
		r.Pulled = nil
		if err := os.CopyFS(copied.objectsDir(i), os.DirFS(c.objectsDir(i))); err != nil {
			return err
		}
	}
	return copied.save()
}

// Follow makes the next [Clone.CheckOut] start from the work that parent has on a branch. c must have been created by
// parent's [Clone.CopyBase].
func (c *Clone) Follow(parent *Clone, branch string) error {
	for i, r := range c.Repos {
		// The parent may have been rebased since c was made.
		r.Base = parent.Repos[i].Base
		r.Dirty = parent.Repos[i].Dirty
		r.Start = parent.Repos[i].resultOn(branch)
	}
	return c.save()
}

// ErrNestedWork means that a task has changed a submodule or another nested repository.
var ErrNestedWork = errors.New("the task has changed a nested repository")

// HasNestedWork reports whether a branch has work in any repository but the top one.
func (c *Clone) HasNestedWork(branch string) bool {
	nested := c.Repos[1:] // the top repository always comes first
	return slices.ContainsFunc(nested, func(r *repo) bool {
		return r.Pulled[branch].Commit != "" && r.Pulled[branch].Commit != r.Base.Head
	})
}

// Rebase makes the next [Clone.CheckOut] start from the commit onto, as if the task had been created at that commit.
// The guest also gets earlierWork, the commit that has the task's work so far. The branch with that work is kept under
// newName.
func (c *Clone) Rebase(ctx context.Context, branch, newName, onto, earlierWork string) error {
	top := c.top()
	tree, err := top.Git.Resolve(ctx, onto+"^{tree}")
	if err != nil {
		return err
	}
	if tree == "" {
		return errors.New("commit " + onto + " is no longer in the repository")
	}

	top.Start = ""
	if _, err := c.SetAside(ctx, branch, newName); err != nil {
		return err
	}
	top.Base = repoState{Head: onto, Tree: tree}
	top.Dirty = false
	top.Earlier = earlierWork
	return c.save()
}

// SameFiles reports whether two clones were made from the same files.
func (c *Clone) SameFiles(other *Clone) bool {
	return slices.EqualFunc(c.Repos, other.Repos, func(a, b *repo) bool { return a.Base.Tree == b.Base.Tree })
}
