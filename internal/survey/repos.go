package survey

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/git"
	"github.com/vivarium-sandbox/vivarium/internal/guard"
	"github.com/vivarium-sandbox/vivarium/internal/host"
)

// judgeGitDir reports whether a folder is a repository, or part of one. A guest cannot
// put a HEAD on the host, so a whole one is the user's. Part of one is held entire:
// the guest may have broken it in order to get at the rest.
func (s *Surveyor) judgeGitDir(ctx context.Context, dir string) bool {
	switch {
	case git.IsGitDir(dir):
		s.addRepo(ctx, git.Repo{Dir: dir})
	case git.HasHead(dir) || strings.Contains(git.Peek(dir+"/config"), "\n\trepositoryformatversion = "):
		if !s.known["git\x00"+dir] {
			s.hold(dir, guard.WhyGit, false)
		}
	default:
		return false
	}
	return true
}

// judgeWorkTree looks at a folder that has a .git in it.
func (s *Surveyor) judgeWorkTree(ctx context.Context, dir string) {
	if repo, ok := git.Open(dir); ok {
		s.addRepo(ctx, repo)
	} else if pointer := git.Pointer(dir + "/.git"); pointer != "" {
		s.hold(git.Join(dir, pointer), guard.WhyGit, false)
	}
}

func (s *Surveyor) addRepo(ctx context.Context, repo git.Repo) {
	// The guest's git cannot see a worktree outside its shares, and would prune it.
	if tree := repo.LinkedTree(); tree != "" && !slices.ContainsFunc(s.scope.Folders, func(dir string) bool { return host.Within(tree, dir) || host.Within(dir, tree) }) {
		return
	}
	for _, dir := range []string{repo.Dir, repo.Common()} {
		if s.isNew("git", dir) {
			s.last.Findings.Git = append(s.last.Findings.Git, dir)
		}
	}
	if repo.WorkTree != "" && s.isNew("repo", repo.WorkTree) {
		s.last.Repos = append(s.last.Repos, repo)
		s.follow(git.Join(repo.WorkTree, cmp.Or(git.Pointer(repo.WorkTree+"/.git"), ".git")))
	}
	// Hooks run at the top of the working tree, or in the git folder if there is none.
	if repo.WorkTree == "" && s.known["has tree\x00"+repo.Dir] {
		return
	} else if repo.WorkTree != "" {
		s.known["has tree\x00"+repo.Dir] = true
	}
	version, _ := host.FileKey(repo.Common() + "/config")
	ownVersion, _ := host.FileKey(repo.Dir + "/config.worktree")
	if key := strings.Join([]string{"config", repo.Dir, repo.WorkTree, version, ownVersion}, "\x00"); !s.known[key] {
		s.known[key] = true
		s.holdWhatConfigNames(ctx, repo, 0)
	}
}

const namingKeys = `^(core\.(hookspath|fsmonitor)|include\.path|includeif\..*\.path)$`

// holdWhatConfigNames ignores git's failures. A git that is missing, or cannot read
// its configuration, runs no hook either.
func (s *Surveyor) holdWhatConfigNames(ctx context.Context, repo git.Repo, depth int, options ...string) {
	const deepest = 10 // as in git
	settings, _ := repo.Config(ctx, namingKeys, options...)
	for _, setting := range settings {
		path := setting.Value
		if home, err := os.UserHomeDir(); err == nil && strings.HasPrefix(path, "~/") {
			path = home + path[1:]
		}
		switch {
		case path == "", setting.Key == "core.fsmonitor" && !strings.Contains(path, "/"):
		case strings.HasPrefix(setting.Key, "core."):
			s.hold(git.Join(cmp.Or(repo.WorkTree, repo.Dir), path), guard.WhyHooks, false)
		case setting.File != "" && depth < deepest:
			// An included file is read here whatever its condition, which may hold tomorrow.
			path = git.Join(filepath.Dir(setting.File), path)
			s.hold(path, guard.WhyGit, true)
			s.holdWhatConfigNames(ctx, repo, depth+1, "--file", path)
		}
	}
}
