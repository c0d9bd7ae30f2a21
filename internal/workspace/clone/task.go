package clone

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
)

// This file has the operations that only a task's clone needs. A task may wait in a queue for a long time,
// so its copy is checked out from commits, and not copied from the user's files.

// Freeze turns a new clone into a task's clone. Any uncommitted work becomes a separate commit with the given author,
// so that the user's work does not mix with the task's work.
func (c *Clone) Freeze(ctx context.Context, author config.Git) error {
	c.ForTask = true
	for i, r := range c.Repos {
		private := c.privateRepo(i)
		committedTree, err := private.Resolve(ctx, r.Base.Head+"^{tree}")
		if err != nil {
			return err
		}
		r.Dirty = r.Base.Head == "" || committedTree != r.Base.Tree
		if !r.Dirty {
			continue
		}

		const message = "Uncommitted work from before the task"
		r.Base.Head, err = commitTree(ctx, private, author, message, r.Base.Tree, r.Base.Head)
		if err != nil {
			return err
		}
	}
	return c.save()
}

// Paths returns the set of paths that the copy starts with: the user's files, and each repository's .git directory.
// The paths are relative to the workspace.
func (c *Clone) Paths(ctx context.Context) (map[string]bool, error) {
	paths := map[string]bool{}
	for i, r := range c.Repos {
		listing, err := c.privateRepo(i).Run(ctx, "ls-tree", "-r", "-z", r.Base.Tree)
		if err != nil {
			return nil, err
		}
		for _, record := range git.SplitNUL(listing) {
			if strings.HasPrefix(record, git.SubmoduleMode) {
				continue
			}
			_, name, _ := strings.Cut(record, "\t")
			paths[path.Join(r.Path, name)] = true
		}
		paths[path.Join(r.Path, ".git")] = true
	}
	return paths, nil
}

// StartFrom makes the next [Clone.CheckOut] continue from the current tip of a branch, including any commits that the
// user has added. If the branch is gone, the checkout continues from the commit that was last pulled to it.
func (c *Clone) StartFrom(ctx context.Context, branch string) error {
	for _, r := range c.Repos {
		r.Start = r.resultOn(branch)
		if r.Start == "" { // the task has no work in this repository
			continue
		}

		tip, err := r.Git.Resolve(ctx, "refs/heads/"+branch)
		if err != nil {
			return err
		}
		if tip != "" {
			r.Start = tip
			r.recordPull(branch, pullRecord{Commit: tip}) // so that the next pull may move the branch from there
		}
	}
	return c.save()
}

// SetAside renames the branches that have the work of a task's earlier run: branch becomes newName, and each side
// branch "branch.SIDE" becomes "newName.SIDE". It reports whether it found any branch to rename.
func (c *Clone) SetAside(ctx context.Context, branch, newName string) (bool, error) {
	found := false
	for _, r := range c.Repos {
		for _, old := range slices.Sorted(maps.Keys(r.Pulled)) {
			isSideBranch := strings.HasPrefix(old, branch+".")
			if old != branch && !isSideBranch {
				continue
			}
			tip, err := r.Git.Resolve(ctx, "refs/heads/"+old)
			if err != nil {
				return found, err
			}

			hasWork := tip != "" && tip != r.startCommit() && r.Pulled[old].Commit != ""
			if hasWork {
				found = true
				renamed := newName + strings.TrimPrefix(old, branch)
				if _, err := r.Git.WithEnv(ownIdentity...).Run(ctx, "branch", "--move", "--", old, renamed); err != nil {
					return found, err
				}
			}
			if isSideBranch {
				delete(r.Pulled, old)
			}
		}
	}
	return found, nil
}

// checkOutScript unpacks git directories into the directory $1, and fills the working trees whose paths follow $1.
//
// Files that were in the directory already come from the sandbox's setup, and are not the task's own work, so the
// script makes git ignore them. The script lists those files one by one. If there are so many that git would become
// slow, it lists whole directories instead. The final sync makes the checkout survive a crash.
const checkOutScript = `cd "$1"; shift
inherits=$(ls -A)
tar -xpf -
for top; do
	git -C "./$top" read-tree --reset -u HEAD
	if [ -n "$inherits" ]; then
		whole=
		if [ "$(git -C "./$top" ls-files --others --exclude-standard | wc -l)" -gt 5000 ]; then
			whole='--directory --no-empty-directory'
		fi
		git -C "./$top" ls-files -z --others --exclude-standard $whole |
			sed -z 's/[][*?\\ ]/\\&/g; s/\n/?/g; s|^|/|' |
			tr '\0' '\n' >>"./$top/.git/info/exclude"
	fi
done
sync -f .`

// CheckOut gives a task its files, in the guest's directory dir and on the named branch. The guest's git ignores any
// path that matches a pattern in hide.
//
// history has the host's object directories that the guest can read, keyed by their paths in the guest.
// If a repository needs an object directory that is not listed, CheckOut sends the repository's history as a pack.
func (c *Clone) CheckOut(
	ctx context.Context, guest transfer.ExecFunc, dir, branch string, hide []string, history map[string]string,
) error {
	if err := c.sendCheckout(ctx, guest, dir, branch, hide, history); err != nil {
		return err
	}
	return c.save()
}

func (c *Clone) sendCheckout(
	ctx context.Context, guest transfer.ExecFunc, dir, branch string, hide []string, history map[string]string,
) error {
	if err := c.detectGuestLFS(ctx, guest); err != nil {
		return err
	}

	args := []string{dir}
	for _, r := range c.Repos {
		args = append(args, r.Path)
	}
	fill := func(archive transfer.Archive) error {
		for i, r := range c.Repos {
			options := gitDirOptions{hide: hide, borrows: r.canBorrowFrom(history), skipOwnBranches: true}
			if err := c.sendTaskRepo(ctx, archive, i, branch, options); err != nil {
				return err
			}
		}
		return nil
	}
	if err := guest.Send(ctx, fill, checkOutScript, args...); err != nil {
		return fmt.Errorf("checking the workspace out: %w", err)
	}
	return nil
}

// canBorrowFrom reports whether history, which is keyed by paths in the guest, has every object directory of r.
func (r *repo) canBorrowFrom(history map[string]string) bool {
	for _, dir := range r.Borrowed {
		if history[guestHistoryPath(dir)] == "" {
			return false
		}
	}
	return true
}

// sendTaskRepo sends the git directory of repository i, with HEAD on a new branch at the task's start commit.
func (c *Clone) sendTaskRepo(
	ctx context.Context, archive transfer.Archive, i int, branch string, options gitDirOptions,
) error {
	r := c.Repos[i]
	start := r.startCommit()
	refIDs, err := c.sendGitDir(ctx, archive, r, options)
	if err != nil {
		return err
	}

	gitDir := path.Join(r.Path, ".git")
	if err := archive.Text(gitDir+"/HEAD", "ref: refs/heads/"+branch+"\n"); err != nil {
		return err
	}
	if err := archive.Text(gitDir+"/refs/heads/"+branch, start+"\n"); err != nil {
		return err
	}
	commits := []string{start}
	if r.Earlier != "" {
		commits = append(commits, r.Earlier)
	}
	r.Tips = append(r.Tips, commits...)

	if !options.borrows {
		if err := c.sendPack(ctx, archive, i, append(refIDs, commits...)); err != nil {
			return err
		}
	}
	if r.Dirty { // the commit of the user's uncommitted work is only in the clone's own object directory
		if err := sendObjectDir(archive, gitDir+"/objects", c.objectsDir(i)); err != nil {
			return err
		}
	}
	return c.sendLFS(ctx, archive, i, commits...)
}

// Delivered returns the work that was last pulled to a branch. It needs no guest. The caller must close the result.
func (c *Clone) Delivered(ctx context.Context, branch string) (*Work, error) {
	return c.newWork(func(i int, quarantineDir string) (*report, error) {
		r := c.Repos[i]
		sideRefs := r.pulledSideRefs(ctx, branch)
		quarantine, err := c.withObjectDir(i, quarantineDir)
		if err != nil {
			return nil, err
		}

		head := cmp.Or(r.Pulled[branch].Commit, r.Base.Head)
		tree, err := quarantine.Resolve(ctx, head+"^{tree}")
		if err != nil {
			return nil, err
		}
		if tree == "" {
			return nil, fmt.Errorf("commit %s is no longer in %s", head, filepath.Dir(r.Git.Dir))
		}
		current := repoState{Head: head, Tree: tree}
		return &report{repo: r, current: current, sideRefs: sideRefs, quarantine: quarantine}, nil
	})
}

// pulledSideRefs finds the side branches, named "branch.SIDE", that were pulled along with branch. It maps each SIDE
// to the commit that was pulled. It leaves out a commit that the user has since deleted.
func (r *repo) pulledSideRefs(ctx context.Context, branch string) map[string]string {
	sideRefs := map[string]string{}
	for name, pulled := range r.Pulled {
		side, isSide := strings.CutPrefix(name, branch+".")
		if !isSide {
			continue
		}
		id, _ := r.Git.Resolve(ctx, pulled.Commit+"^{commit}")
		if id != "" {
			sideRefs[side] = id
		}
	}
	return sideRefs
}
