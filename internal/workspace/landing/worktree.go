package landing

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// This file moves the user's branch, index and files to the result of a plan, and keeps the user's uncommitted changes.

// A CollisionError lists the files in which a task's changes collide with the user's uncommitted changes.
type CollisionError struct{ Paths []string }

func (e CollisionError) Error() string {
	return "its changes collide with what you have not committed in:\n" + strings.Join(e.Paths, "\n")
}

// A mergedFile is a file that both the task and the user's uncommitted work have changed, in different lines.
type mergedFile struct {
	path    string
	content []byte
	mode    fs.FileMode
	// before and after are the file's versions in HEAD and in the plan's result.
	before, after version
}

// Land creates the plan's commits on the current branch, and returns them. The branch must be at the commit that the
// plan was made for, and the plan must not be empty. If a change collides with the user's uncommitted work, Land
// changes nothing.
func (p *Plan) Land(ctx context.Context) ([]string, error) {
	scratch, err := hostfs.NewScratch()
	if err != nil {
		return nil, err
	}
	defer scratch.Close()
	m := merger{repo: p.work.Repo, scratch: scratch.Dir}

	tree := p.steps[len(p.steps)-1].tree
	// Check for collisions before any commit is created.
	if _, err := m.mergeUncommitted(ctx, p.onto, tree); err != nil {
		return nil, err
	}
	commits, err := p.Commit(ctx)
	if err != nil {
		return nil, err
	}
	// Check again, because signing the commits can wait for a passphrase, and the user may have edited files meanwhile.
	merged, err := m.mergeUncommitted(ctx, p.onto, tree)
	if err != nil {
		return nil, err
	}

	// From here on, an interruption would leave the branch and the files out of step.
	ctx = context.WithoutCancel(ctx)
	tip := commits[len(commits)-1]
	if err := m.moveHead(ctx, p.onto, tip); err != nil {
		return nil, err
	}
	if err := m.checkOut(ctx, p.onto, tree, merged); err != nil {
		return nil, errors.Join(err, m.moveHead(ctx, tip, p.onto))
	}
	return commits, nil
}

// moveHead moves the current branch from one commit to another. It fails if the branch is not at the first commit.
func (m merger) moveHead(ctx context.Context, from, to string) error {
	_, err := m.repo.Run(ctx, "update-ref", "-m", "vivarium task land", "HEAD", to, from)
	return err
}

// mergeUncommitted checks each file that differs between head and tree against the user's index and working tree. It
// returns the files that need a merge, or a [CollisionError]. It writes no file of the working tree.
func (m merger) mergeUncommitted(ctx context.Context, head, tree string) ([]mergedFile, error) {
	// The refresh fails if any file has changed. The error is ignored, because the purpose is only to update the times
	// that the index has for the unchanged files.
	_, _ = m.repo.Run(ctx, "update-index", "-q", "--ignore-submodules", "--refresh")
	staged, stagedErr := m.repo.Run(ctx, "diff-index", "-z", "--name-only", "--no-renames", head)
	unstaged, unstagedErr := m.repo.Run(ctx, "diff-files", "-z", "--name-only", "--no-renames")
	raw, rawErr := m.repo.Run(ctx, "diff-tree", "-r", "-z", "--raw", "--no-renames", "--no-abbrev", head, tree)
	if err := errors.Join(stagedErr, unstagedErr, rawErr); err != nil {
		return nil, err
	}
	isStaged := setOf(git.SplitNUL(staged))
	isUnstaged := setOf(git.SplitNUL(unstaged))
	isDeleted := map[string]bool{}
	for _, change := range git.ParseRaw(raw) {
		isDeleted[change.Path] = change.Status == git.Deleted
	}

	var merged []mergedFile
	var collisions []string
	for record := range slices.Chunk(git.SplitNUL(raw), 2) { // Git prints a header of five fields, and then a path.
		header := strings.Fields(strings.TrimPrefix(record[0], ":"))
		oldMode, newMode, oldID, newID, status := header[0], header[1], header[2], header[3], header[4]
		file := mergedFile{path: record[1], before: version{oldMode, oldID}, after: version{newMode, newID}}
		// If a file takes a submodule's place, git deletes the submodule's directory with all that is in it.
		if file.before.mode == git.SubmoduleMode || file.after.mode == git.SubmoduleMode {
			return nil, hint.Wrap(fmt.Errorf("%w, %q", clone.ErrNestedWork, file.path), "merge its branch with git")
		}

		isNew := status == "A"
		collides := isStaged[file.path] || (isNew && m.isInTheWay(file.path, isDeleted))
		if isUnstaged[file.path] && !collides {
			isClean, err := m.mergeIntoWorkTree(ctx, &file)
			if err != nil {
				return nil, err
			}
			collides = !isClean
			merged = append(merged, file)
		}
		if collides {
			collisions = append(collisions, file.path)
		}
	}
	if len(collisions) > 0 {
		return nil, CollisionError{Paths: collisions}
	}
	return merged, nil
}

func setOf(paths []string) map[string]bool {
	set := map[string]bool{}
	for _, path := range paths {
		set[path] = true
	}
	return set
}

// isInTheWay reports whether creating a new file at path would destroy a file of the working tree. That file may be at
// path, below it, or in place of one of its parent directories. A file that the task deletes does not count. Git's own
// check is not enough, because git overwrites ignored files.
func (m merger) isInTheWay(path string, isDeleted map[string]bool) bool {
	for name := path; name != "."; name = filepath.Dir(name) {
		info, err := os.Lstat(filepath.Join(m.repo.WorkTree, name))
		switch {
		case errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR):
			// Nothing is here, so go on to the parent.
		case err != nil:
			return true
		case !info.IsDir() && !isDeleted[name]:
			return true
		case info.IsDir() && name == path && m.keepsFiles(path, isDeleted):
			return true
		}
	}
	return false
}

// keepsFiles reports whether a directory of the working tree has a file that the task does not delete.
func (m merger) keepsFiles(dir string, isDeleted map[string]bool) bool {
	err := fs.WalkDir(os.DirFS(m.repo.WorkTree), dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && !isDeleted[path] {
			return fs.ErrExist // Any error ends the walk, and makes the answer true.
		}
		return err
	})
	return err != nil
}

// mergeIntoWorkTree merges the task's change of a file with the user's version in the working tree. It sets
// file.content and file.mode, and does not write the file. It returns false if the changes collide.
func (m merger) mergeIntoWorkTree(ctx context.Context, file *mergedFile) (bool, error) {
	path := filepath.Join(m.repo.WorkTree, file.path)
	info, err := os.Lstat(path)
	isPlainFile := err == nil && info.Mode().IsRegular() && hostfs.Resolve(path) == path
	taskChangedOnlyContent := file.before.isRegular() && file.before.mode == file.after.mode
	if !isPlainFile || !taskChangedOnlyContent {
		return false, nil
	}
	usersVersion, readErr := os.ReadFile(path)
	before, beforeErr := m.readBlob(ctx, file.before.id)
	after, afterErr := m.readBlob(ctx, file.after.id)
	if err := errors.Join(readErr, beforeErr, afterErr); err != nil {
		return false, err
	}

	content, isClean, err := m.mergeText(ctx, before, usersVersion, after)
	file.content = content
	file.mode = info.Mode().Perm()
	return isClean, err
}

// checkOut updates the index and the working tree from head to tree. Git updates every file except the merged ones, and
// checks once more that it overwrites no change. checkOut then writes the merged files itself.
func (m merger) checkOut(ctx context.Context, head, tree string, merged []mergedFile) error {
	var before, after strings.Builder
	for _, file := range merged {
		before.WriteString(file.before.mode + " " + file.before.id + "\t" + file.path + "\x00")
		after.WriteString(file.after.mode + " " + file.after.id + "\t" + file.path + "\x00")
	}
	// In this tree, the merged files have their versions from head, so git leaves them alone.
	withoutMerged, err := m.editTree(ctx, tree, before.String())
	if err != nil {
		return err
	}
	if _, err := m.repo.Run(ctx, "read-tree", "-m", "-u", head, withoutMerged); err != nil {
		return err
	}

	for _, file := range merged {
		if err := m.writeMerged(file); err != nil {
			return hint.Wrap(err, "nothing is committed, but your files have part of the task's work; see `git status`")
		}
	}
	// The index gets the task's versions, so the user's own changes to the merged files stay unstaged.
	_, err = m.repo.RunWithInput(ctx, after.String(), "update-index", "-z", "--index-info")
	return err
}

// editTree returns a tree with some entries replaced. entries is input for `git update-index -z --index-info`.
func (m merger) editTree(ctx context.Context, tree, entries string) (string, error) {
	repo := m.repo.WithEnv("GIT_INDEX_FILE=" + filepath.Join(m.scratch, "edited-index"))
	if _, err := repo.Run(ctx, "read-tree", tree); err != nil {
		return "", err
	}
	if _, err := repo.RunWithInput(ctx, entries, "update-index", "-z", "--index-info"); err != nil {
		return "", err
	}
	return repo.Run(ctx, "write-tree")
}

func (m merger) writeMerged(file mergedFile) error {
	dir, err := hostfs.OpenDir(filepath.Dir(filepath.Join(m.repo.WorkTree, file.path)))
	if err != nil {
		return err
	}
	defer dir.Close()
	return hostfs.Replace(dir, filepath.Base(file.path), file.mode, bytes.NewReader(file.content))
}

// Filtered returns the changed files that have a git filter, as the files of Git LFS do. [Plan.Land] runs no filter, so
// the working tree gets those files as git stores them.
func (p *Plan) Filtered(ctx context.Context) []string {
	var paths strings.Builder
	for _, change := range p.Changes {
		if change.Status != git.Deleted {
			paths.WriteString(change.Path + "\x00")
		}
	}
	listing, _ := p.work.Repo.RunWithInput(ctx, paths.String(), "check-attr", "-z", "--stdin", "filter")

	var filtered []string
	// For each file, git prints three fields: the path, "filter", and the filter's name, which may be empty.
	noFilter := []string{"", "unspecified", "unset"}
	for record := range slices.Chunk(strings.Split(listing, "\x00"), 3) {
		if len(record) == 3 && !slices.Contains(noFilter, record[2]) {
			filtered = append(filtered, record[0])
		}
	}
	return filtered
}
