package scan

import (
	"cmp"
	"context"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// inspectGitDir reports whether dir is a git directory, complete or broken, and records dir if so.
//
// A complete git directory is known to be the user's own. A guest cannot create one on the host, because it needs a
// HEAD, and any new HEAD that a guest writes is held for review. A broken git directory is held as a whole, because the
// guest may have broken it so that its hooks and settings would lose their protection.
func (s *Scanner) inspectGitDir(ctx context.Context, dir string) bool {
	if git.IsGitDir(dir) {
		s.addRepo(ctx, git.Repo{Dir: dir})
		return true
	}
	if !git.HasHead(dir) && !hasRepoConfig(dir) {
		return false
	}

	wasComplete := s.seen[findingKey("git", dir)] // If so, it is still protected as a git directory.
	if !wasComplete {
		s.hold(dir, pathrule.WhyGit)
	}
	return true
}

// hasRepoConfig reports whether a directory has the configuration file that git writes for a repository.
func hasRepoConfig(dir string) bool {
	return strings.Contains(hostfs.ReadHead(dir+"/config"), "\n\trepositoryformatversion = ")
}

// inspectWorkTree records the repository of a directory that contains a .git. The settings of a broken
// repository count too, because the guest may have broken the repository and may repair it later.
func (s *Scanner) inspectWorkTree(ctx context.Context, dir string) {
	repo, ok := git.Open(dir)
	if ok {
		s.addRepo(ctx, repo)
		return
	}

	s.holdConfiguredFiles(ctx, repo)
	if git.ReadPointer(dir+"/.git") != "" { // .git is a file that points at a broken or missing git directory.
		s.hold(repo.Dir, pathrule.WhyGit)
	}
}

// addRepo records a repository's git directories and working tree, and holds the files that its settings name.
func (s *Scanner) addRepo(ctx context.Context, repo git.Repo) {
	linkedTree := repo.LinkedTree()
	isLinkedWorktree := linkedTree != ""
	// The guest's git cannot see a worktree outside the shares, and would prune it by deleting its git directory. So do
	// not add that directory to Findings.Git. A git directory that is not in that list is held as a whole, so the guest's
	// deletion does not reach the host.
	if isLinkedWorktree && !s.overlapsScope(linkedTree) {
		return
	}

	commonDir := repo.CommonDir()
	mainWorktree := filepath.Dir(commonDir)
	if isLinkedWorktree && !s.isInScope(mainWorktree) {
		// These two files belong to the main worktree, which is not shared.
		s.hold(commonDir+"/HEAD", pathrule.WhyGit)
		s.hold(commonDir+"/index", pathrule.WhyGit)
	}

	for _, dir := range []string{repo.Dir, commonDir} {
		isNew := s.markSeen("git", dir)
		if isNew {
			s.result.Findings.Git = append(s.result.Findings.Git, dir)
		}
	}
	if repo.WorkTree != "" {
		s.addWorkTree(repo)
	}
	s.holdConfiguredFiles(ctx, repo)
}

// addWorkTree lists a repository in the result, and records each step of the path from its working tree to its git
// directory, so that the guest cannot redirect that path with a symbolic link.
func (s *Scanner) addWorkTree(repo git.Repo) {
	isNew := s.markSeen("repo", repo.WorkTree)
	if !isNew {
		return
	}
	s.result.Repos = append(s.result.Repos, repo)
	gitDir := cmp.Or(git.ReadPointer(repo.WorkTree+"/.git"), ".git")
	s.followLinks(git.Join(repo.WorkTree, gitDir))
}

// isInScope reports whether a path is at or below one of the scope's directories.
func (s *Scanner) isInScope(path string) bool {
	return slices.ContainsFunc(s.scope.Dirs, func(dir string) bool { return hostfs.Within(path, dir) })
}

// overlapsScope reports whether a tree is inside one of the scope's directories, or contains such a directory.
func (s *Scanner) overlapsScope(tree string) bool {
	return slices.ContainsFunc(s.scope.Dirs, func(dir string) bool {
		return hostfs.Within(tree, dir) || hostfs.Within(dir, tree)
	})
}
