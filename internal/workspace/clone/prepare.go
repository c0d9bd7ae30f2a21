package clone

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// This file finds the workspace's repositories and files. It writes only to the clone's own directory.

// plainRepoName is the name, in a clone's directory, of the repository for a workspace that is not a repository.
const plainRepoName = "plain.git"

// Prepare returns a clone of source. If dir already has the record of such a clone, Prepare returns that clone.
// Otherwise it replaces the contents of dir with a new clone, and [Clone.Seed] must then send the files to the guest.
func Prepare(ctx context.Context, dir, source string, rules *pathrule.Rules) (*Clone, error) {
	existing, err := Load(dir)
	if err != nil {
		return nil, err
	}
	if existing != nil && existing.Source == source {
		return existing, nil
	}

	clearErr := Clear(dir)
	mkdirErr := os.MkdirAll(dir, 0o700)
	if err := errors.Join(clearErr, mkdirErr); err != nil {
		return nil, err
	}

	top, isRepo := git.Open(source)
	c := &Clone{ID: "clone-" + rand.Text(), Source: source, Plain: !isRepo || hidesHistory(source, rules), dir: dir}
	if c.Plain {
		err = c.addPlain(ctx, rules)
	} else {
		err = c.addRepo(ctx, &repo{Git: top}, rules)
	}
	if err != nil {
		return nil, fmt.Errorf("reading the workspace: %w", err)
	}
	return c, nil
}

// Clear deletes the clone whose record is in dir. It empties the object directory of [plainRepoName] but does not
// remove that directory, because a file server may be keeping that directory open for the next clone.
func Clear(dir string) error {
	cloneErr := removeAllExcept(dir, plainRepoName)
	repoErr := removeAllExcept(filepath.Join(dir, plainRepoName), "objects")
	objectsErr := removeAllExcept(filepath.Join(dir, plainRepoName, "objects"), "")
	return errors.Join(cloneErr, repoErr, objectsErr)
}

// removeAllExcept removes every entry of dir whose name is not keep. It carries on after an error.
func removeAllExcept(dir, keep string) error {
	entries, _ := os.ReadDir(dir) // the directory may not exist
	var errs []error
	for _, entry := range entries {
		if entry.Name() != keep {
			errs = append(errs, os.RemoveAll(filepath.Join(dir, entry.Name())))
		}
	}
	return errors.Join(errs...)
}

// addRepo takes a snapshot of a repository and adds it to the clone. It then does the same for each repository that is
// nested in r.
func (c *Clone) addRepo(ctx context.Context, r *repo, rules *pathrule.Rules) error {
	r.Borrowed = r.Git.ObjectDirs()
	index := len(c.Repos) // r is about to be appended
	private, err := r.Git.WithObjectDir(c.objectsDir(index), r.ownObjectDir())
	if err != nil {
		return err
	}
	c.Repos = append(c.Repos, r)
	r.Base.Head, err = r.Git.Resolve(ctx, "HEAD")
	if err != nil {
		return err
	}

	tracked, submodules, err := listTracked(ctx, r.Git)
	if err != nil {
		return err
	}
	r.files = tracked
	children := r.openChildren(submodules, rules)
	for _, child := range children {
		child.Submodule = true
	}

	untracked, nestedRepos, err := listUntracked(ctx, r.Git, rules)
	if err != nil {
		return err
	}
	r.nestedRepos = nestedRepos
	children = append(children, r.openChildren(nestedRepos, rules)...)

	if err := c.snapshot(ctx, r, private, untracked); err != nil {
		return err
	}
	for _, child := range children {
		if err := c.addChild(ctx, child, rules); err != nil {
			return err
		}
	}
	return nil
}

// addChild adds a submodule or another nested repository to the clone, after checking where its history is kept.
func (c *Clone) addChild(ctx context.Context, child *repo, rules *pathrule.Rules) error {
	// Skip another worktree of a repository that the clone has already, because both would pull to the same branch.
	isSameRepo := func(other *repo) bool { return other.Git.CommonDir() == child.Git.CommonDir() }
	if slices.ContainsFunc(c.Repos, isSameRepo) {
		return nil
	}

	// The guest gets to read every object directory, so a nested repository could expose any history on the host by
	// pointing at it. Only the top repository is known to be the user's own. A nested repository must therefore keep its
	// objects in the workspace, or in the top repository's git directory or object directories.
	top := c.top()
	trusted := append([]string{c.Source, top.Git.CommonDir()}, top.Borrowed...)
	for _, dir := range child.Git.ObjectDirs() {
		if !slices.ContainsFunc(trusted, func(parent string) bool { return hostfs.Within(dir, parent) }) {
			err := fmt.Errorf("the repository in %s keeps its history in %s, outside the workspace", child.Path, dir)
			return hint.Wrap(err, "ignore or hide it")
		}
	}
	return c.addRepo(ctx, child, rules)
}

// openChildren returns the repositories in the given directories, which are relative to r.
// It skips a directory that has no repository, or whose git directory is hidden.
func (r *repo) openChildren(dirs []string, rules *pathrule.Rules) []*repo {
	var children []*repo
	for _, dir := range dirs {
		child, isRepo := git.Open(filepath.Join(r.Git.WorkTree, dir))
		if isRepo && !hidesHistory(child.WorkTree, rules) {
			children = append(children, &repo{Path: path.Join(r.Path, dir), Git: child})
		}
	}
	return children
}

// listTracked returns every path in a repository's index. It also returns the paths of the submodules as a second list.
func listTracked(ctx context.Context, r git.Repo) (paths, submodules []string, err error) {
	listing, err := r.Run(ctx, "ls-files", "-z", "--stage")
	if err != nil {
		return nil, nil, err
	}

	for _, record := range git.SplitNUL(listing) {
		_, name, _ := strings.Cut(record, "\t")
		if len(paths) > 0 && paths[len(paths)-1] == name {
			continue // a file with a conflict is listed once for each side
		}
		paths = append(paths, name)
		if strings.HasPrefix(record, git.SubmoduleMode) {
			submodules = append(submodules, name)
		}
	}
	return paths, submodules, nil
}

// listUntracked returns a repository's untracked files, and its untracked directories that are repositories.
// It leaves out whatever is ignored or hidden.
func listUntracked(ctx context.Context, r git.Repo, rules *pathrule.Rules) (files, nestedRepos []string, err error) {
	names, err := listVisible(ctx, r, r.WorkTree, rules, "--others")
	if err != nil {
		return nil, nil, err
	}

	for _, name := range names {
		if name == config.LocalFileName {
			continue // the user's local configuration does not belong on any branch
		}
		if dir, ok := strings.CutSuffix(name, "/"); ok {
			nestedRepos = append(nestedRepos, dir)
		} else {
			files = append(files, name)
		}
	}
	return files, nestedRepos, nil
}

// listVisible lists the files below dir that are neither ignored nor hidden, relative to dir. The options are passed to
// git ls-files. A nested repository is listed as its directory, with a final slash.
func listVisible(
	ctx context.Context, r git.Repo, dir string, rules *pathrule.Rules, options ...string,
) ([]string, error) {
	prefix, _ := filepath.Rel(r.WorkTree, dir)
	pathspec := []string{"--", ":(literal)" + prefix}
	listing, err := r.Run(ctx, slices.Concat([]string{"ls-files", "-z", "--exclude-standard"}, options, pathspec)...)
	if err != nil {
		return nil, err
	}

	var names []string
	dirState := rules.At(dir, pathrule.Directory)
	for _, name := range git.SplitNUL(listing) {
		name = strings.TrimPrefix(name, prefix+"/")
		info, err := os.Lstat(filepath.Join(dir, name))
		if err != nil {
			continue
		}
		if dirState.Walk(name, pathrule.KindOf(info.Mode())).Class() != pathrule.Hidden {
			names = append(names, name)
		}
	}
	return names, nil
}

// addPlain handles a workspace that is not a repository. It creates a repository in the clone's directory, and commits
// the workspace's files there, so that the guest's git can tell what changes.
func (c *Clone) addPlain(ctx context.Context, rules *pathrule.Rules) error {
	plain := git.Repo{Dir: filepath.Join(c.dir, plainRepoName)}
	if _, err := plain.Run(ctx, "init", "--bare", "--quiet", "--template="); err != nil {
		return err
	}
	r := &repo{Git: plain, Borrowed: plain.ObjectDirs()}
	c.Repos = []*repo{r}
	// WithObjectDir creates the clone's own object directory, which is not used until later.
	if _, err := plain.WithObjectDir(c.objectsDir(0), r.ownObjectDir()); err != nil {
		return err
	}

	// The patch has to apply to the files exactly as they are, so git must not convert them in any way.
	const noConversions = "* -filter -text -ident -working-tree-encoding\n"
	if err := hostfs.WriteFile(plain.Dir+"/info/attributes", []byte(noConversions)); err != nil {
		return err
	}

	plain.WorkTree = c.Source
	files, err := listPlainFiles(ctx, plain, c.Source, rules)
	if err != nil {
		return err
	}
	if err := c.snapshot(ctx, r, plain, files); err != nil {
		return err
	}

	r.Base.Head, err = commitTree(ctx, plain, config.Git{}, "The workspace as it was copied", r.Base.Tree, "")
	if err != nil {
		return err
	}
	if _, err := plain.Run(ctx, "update-ref", "HEAD", r.Base.Head); err != nil {
		return err
	}
	_, err = plain.Run(ctx, "read-tree", "HEAD")
	return err
}

// listPlainFiles lists the files below dir for a workspace that is not a repository. plainRepo is the repository that
// addPlain created. The list includes the files of nested repositories. Each nested repository's ignore rules apply,
// and if dir is inside a repository, that repository's ignore rules apply too.
func listPlainFiles(ctx context.Context, plainRepo git.Repo, dir string, rules *pathrule.Rules) ([]string, error) {
	names, err := listVisible(ctx, repoForListing(ctx, plainRepo, dir), dir, rules, "--cached", "--others")
	if err != nil {
		return nil, err
	}

	var files []string
	for _, name := range slices.Compact(names) { // a file with a conflict is listed once for each side
		hostPath := filepath.Join(dir, name)
		info, err := os.Lstat(hostPath)
		if err == nil && !info.IsDir() {
			files = append(files, name)
			continue
		}

		if _, isRepo := git.Open(hostPath); !isRepo {
			continue
		}
		nestedFiles, err := listPlainFiles(ctx, plainRepo, hostPath, rules)
		if err != nil {
			return nil, err
		}
		for _, nested := range nestedFiles {
			files = append(files, path.Join(name, nested))
		}
	}
	return files, nil
}

// repoForListing returns the repository whose ignore rules apply in dir. That is normally the repository that contains
// dir. If no repository contains dir, or if that repository ignores dir as a whole, the result is plainRepo with dir as
// its working tree.
func repoForListing(ctx context.Context, plainRepo git.Repo, dir string) git.Repo {
	fallback := git.Repo{Dir: plainRepo.Dir, WorkTree: dir}
	enclosing, ok := git.Enclosing(dir)
	if !ok {
		return fallback
	}
	if enclosing.WorkTree == dir {
		return enclosing
	}

	_, err := enclosing.Run(ctx, "check-ignore", "--quiet", dir)
	if git.IsExitOne(err) { // dir is not ignored
		return enclosing
	}
	return fallback
}
