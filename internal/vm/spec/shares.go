package spec

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/layout"
)

// resolveShares returns the shares that can be mounted, with their paths resolved, and a problem for each share that
// cannot. private lists the directories that no guest may see; see [privateDirs].
func resolveShares(sandbox *config.Sandbox, private []string) ([]config.Share, []config.Problem) {
	var shares []config.Share
	var problems []config.Problem
	for _, declared := range sandbox.Mounts() {
		share, problem := resolveShare(sandbox, declared, private)
		if problem != nil && strings.HasPrefix(declared.Name, config.DevcontainerMountPrefix) {
			// A devcontainer often mounts a directory that exists only on its author's computer. So the mount is skipped, and
			// [mountWarnings] reports it as a warning.
			continue
		}
		if problem != nil {
			problem.Setting = declared.Setting() + ".source"
			problems = append(problems, *problem)
			continue
		}
		shares = append(shares, share)
	}

	// A directory is mounted before any directory that lies inside it.
	slices.SortStableFunc(shares, func(a, b config.Share) int { return strings.Compare(a.Target, b.Target) })
	return shares, append(problems, config.CheckTargets(shares)...)
}

func resolveShare(sandbox *config.Sandbox, share config.Share, private []string) (config.Share, *config.Problem) {
	path, err := sandbox.HostPath(share.Source)
	if err != nil {
		return share, newProblem("No home directory", "%v. Set HOME, or write the full path.", err)
	}
	if share.Target == config.SameTarget {
		share.Target = path
	}
	if sandbox.Devcontainer != nil {
		share.Target = strings.ReplaceAll(share.Target, config.DirNameVariable, filepath.Base(sandbox.Dir))
	}
	share.Source = hostfs.Resolve(path)
	if problem := checkShareSource(share.Source, private); problem != nil {
		return share, problem
	}
	share.Hide = slices.Concat(share.Hide, layout.SecretPatterns(sandbox, share.Source))
	return share, nil
}

func checkShareSource(source string, private []string) *config.Problem {
	info, err := os.Stat(source)
	if errors.Is(err, fs.ErrNotExist) {
		return newProblem("No such directory", "%s does not exist. Create it, or correct the path.", source)
	}
	if err != nil {
		return newProblem("Cannot share this", "%v. Check its permissions.", err)
	}
	// A single file cannot be shared: an editor saves by putting a new file in place of the old one, and the guest would
	// keep seeing the old file.
	if !info.IsDir() {
		return newProblem("Not a directory",
			"%s is not a directory. Move it into a directory of its own, and share that directory.", source)
	}
	if !utf8.ValidString(source) {
		return newProblem("Cannot share this", "%s has a name that is not UTF-8. Rename it.", source)
	}
	if dir := hostfs.FirstOverlap(source, private); dir != "" {
		return newProblem("Share holds vivarium's own files",
			"%s overlaps %s, where approvals and guest images are kept. Share a narrower directory.", source, dir)
	}
	return nil
}

// gitDirProblems refuses a git directory if sharing it would expose a private directory. gitDirs are the directories
// that the workspace's .git file leads to.
func gitDirProblems(gitDirs []config.Share, private []string) []config.Problem {
	var problems []config.Problem
	for _, gitDir := range gitDirs {
		if hostfs.FirstOverlap(gitDir.Source, private) == "" {
			continue
		}
		problem := newProblem("Git directory holds vivarium's own files",
			"The workspace's .git leads to %s. Correct it.", gitDir.Source)
		problem.Setting = "workspace.source"
		problems = append(problems, *problem)
	}
	return problems
}

// newProblem returns a problem whose detail is safe to print, whatever the arguments contain.
func newProblem(summary, format string, args ...any) *config.Problem {
	return &config.Problem{Summary: summary, Detail: termtext.Line(fmt.Sprintf(format, args...))}
}
