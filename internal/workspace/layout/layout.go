// Package layout works out how a sandbox's shares are set up on this host: which extra directories git needs, where
// each share is mounted, what must be scanned for files to hold or hide, and which settings cannot work.
package layout

import (
	"context"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/scan"
)

// A Layout describes a sandbox's shares on this host.
type Layout struct {
	// Shares are the declared shares, with their source paths resolved.
	Shares []config.Share
	// Git is set if the workspace's git directory lies outside the workspace, for example because the workspace is a
	// linked worktree or a submodule.
	Git *OutsideGit
	// Scope says where on the host to look for files that must be held or hidden.
	Scope scan.Scope
	// Cloned says that the guest gets clones of the workspace, either as its own workspace or for tasks.
	Cloned bool
	// ClonedForSetup says that a separate guest gets a clone of the workspace, in which it runs a cached setup.
	ClonedForSetup bool
	// SetupInputs lists files, relative to the workspace, that the workspace's clone gets even if git ignores them.
	SetupInputs []string
}

// An OutsideGit is a git directory outside the workspace, which the guest gets at the same path as on the host.
type OutsideGit struct {
	Share config.Share
	// WorkTree is the host's path of the workspace.
	WorkTree string
	// Relative says that the git directory and the working tree name each other by relative paths.
	Relative bool
}

// New returns the layout of a sandbox's shares, whose source paths must already be resolved.
func New(sandbox *config.Sandbox, shares []config.Share) Layout {
	l := Layout{
		Shares:         shares,
		Cloned:         sandbox.Workspace.Mode == config.Clone || len(sandbox.Agents) > 0,
		ClonedForSetup: sandbox.Setup != nil && len(sandbox.Setup.Inputs) > 0,
	}

	served := slices.Clone(shares)
	for _, share := range shares {
		if outside := findOutsideGit(share); outside != nil {
			l.Git = outside
			served = append(served, outside.Share)
		}
	}

	l.Scope = scan.Scope{
		Roots: ruleRoots(sandbox, served),
		Dirs:  dirsToScan(sandbox, served),
		Files: obeyedFiles(sandbox),
	}
	return l
}

// isWorkspace reports whether a share is the workspace, which is the only share without a name.
func isWorkspace(share config.Share) bool { return share.Name == "" }

// Workspace returns the share that is the workspace, and false if the sandbox has no workspace.
func (l Layout) Workspace() (config.Share, bool) {
	index := slices.IndexFunc(l.Shares, isWorkspace)
	if index < 0 {
		return config.Share{}, false
	}
	return l.Shares[index], true
}

// findOutsideGit returns nil unless the share is a mounted workspace whose git directory lies outside it.
func findOutsideGit(share config.Share) *OutsideGit {
	if !isWorkspace(share) || share.Mode == config.Clone {
		return nil
	}
	repo, ok := git.Open(share.Source)
	if !ok || hostfs.Within(repo.CommonDir(), share.Source) {
		return nil
	}
	return &OutsideGit{
		Share:    config.Share{Source: repo.CommonDir(), Mode: share.Mode, NoUndo: share.NoUndo},
		WorkTree: share.Source,
		Relative: !filepath.IsAbs(git.ReadPointer(share.Source + "/.git")),
	}
}

// ruleRoots returns the roots of the path rules: the sandbox's own directory, and then each share.
func ruleRoots(sandbox *config.Sandbox, shares []config.Share) []pathrule.Root {
	project := pathrule.Root{Path: sandbox.Dir, Fresh: true}
	if sandbox.DevshellFiles() != nil {
		project.Protect = []string{"*.nix"} // The host builds whatever the flake imports.
	}

	roots := []pathrule.Root{project}
	for _, share := range shares {
		roots = append(roots, pathrule.Root{Path: share.Source, Hide: share.Hide, Protect: share.Protect})
	}
	return roots
}

// dirsToScan returns, sorted, the directories in which to search for files to hold or hide.
func dirsToScan(sandbox *config.Sandbox, shares []config.Share) []string {
	var dirs []string
	for _, share := range shares {
		if share.Mode == config.ReadOnly && len(share.Hide) == 0 { // The share has no writes to hold and nothing to hide.
			continue
		}
		dirs = append(dirs, share.Source)
		// A setting or a link elsewhere in the project may make the host run a file in this share, so scan the project too.
		if hostfs.Within(share.Source, sandbox.Dir) {
			dirs = append(dirs, sandbox.Dir)
		}
	}
	slices.Sort(dirs)
	return slices.Compact(dirs)
}

// obeyedFiles returns the files that configure the sandbox, and the files that the host runs or reads for its secrets.
func obeyedFiles(sandbox *config.Sandbox) []string {
	files := sandbox.Files()
	for _, source := range sandbox.Sources() {
		files = append(files, secret.CommandFiles(sandbox, source)...)
		if source.File == "" {
			continue
		}
		// Use the path as it is written, unresolved. A symbolic link there must keep leading to the file that the user
		// approved.
		path, err := sandbox.HostPath(source.File)
		if err == nil {
			files = append(files, path)
		}
	}
	return files
}

// SecretPatterns returns a hide pattern for each file below dir that supplies one of the sandbox's secrets.
func SecretPatterns(sandbox *config.Sandbox, dir string) []string {
	var paths []string
	for _, source := range sandbox.Sources() {
		paths = append(paths, secret.Path(sandbox, source)) // This is "", and so not below dir, unless source is a file.
	}
	// If a .env file is a symbolic link, the link is hidden too, so that the guest's version can take its place.
	for _, dotenv := range sandbox.Dotenvs {
		path := filepath.Join(sandbox.Dir, dotenv.Path)
		paths = append(paths, filepath.Join(hostfs.Resolve(filepath.Dir(path)), filepath.Base(path)))
	}

	var patterns []string
	for _, path := range slices.Compact(paths) {
		if path != dir && hostfs.Within(path, dir) {
			patterns = append(patterns, pathrule.Literal(strings.TrimPrefix(path, dir)))
		}
	}
	return patterns
}

// Link returns the workspace's path in the guest, and whether that path must be a symbolic link instead of a mount.
//
// A link is needed if the workspace and its outside git directory name each other by relative paths. Those paths work
// only if the guest mounts the workspace at its host path, so target becomes a link to that mount.
func (l Layout) Link() (target string, linked bool) {
	workspace, _ := l.Workspace()
	return workspace.Target, l.Git != nil && l.Git.Relative && workspace.Target != workspace.Source
}

// Targets returns the paths at which the guest mounts a share. A workspace with an outside git directory
// is also mounted at its path on the host, because git prunes a worktree that it cannot find there.
func (l Layout) Targets(share config.Share) []string {
	if !isWorkspace(share) || l.Git == nil || share.Target == share.Source {
		return []string{share.Target}
	}
	_, linked := l.Link()
	if linked { // share.Target is a symbolic link to this mount.
		return []string{share.Source}
	}
	return []string{share.Target, share.Source}
}

// HasWritable reports whether the guest can write to any directory of the host.
func (l Layout) HasWritable() bool {
	return slices.ContainsFunc(l.Shares, func(share config.Share) bool { return share.Mode == config.ReadWrite })
}

// WritableDirs returns the directories of the host that the guest can write to.
func (l Layout) WritableDirs() []string {
	shares := l.Shares
	if l.Git != nil {
		shares = append(slices.Clip(shares), l.Git.Share)
	}
	var dirs []string
	for _, share := range shares {
		if share.Mode == config.ReadWrite {
			dirs = append(dirs, share.Source)
		}
	}
	return dirs
}

// WritableRepos returns the repositories among repos in which the guest can commit.
func (l Layout) WritableRepos(repos []git.Repo) []git.Repo {
	return slices.DeleteFunc(slices.Clone(repos), func(repo git.Repo) bool {
		return !l.isWritable(repo.WorkTree) && !l.isWritable(repo.Dir)
	})
}

// isWritable reports whether a path of the host is in a read-write share.
func (l Layout) isWritable(path string) bool {
	return slices.ContainsFunc(l.Shares, func(share config.Share) bool {
		return share.Mode == config.ReadWrite && hostfs.Within(path, share.Source)
	})
}

// UnverifiedGitDirs returns the git directories and object directories that the user must approve. The guest would get
// each of these directories only because a file in the workspace names it, and anyone may have written that file.
func (l Layout) UnverifiedGitDirs(ctx context.Context) []config.Share {
	var unverified []config.Share
	for _, share := range l.Shares {
		if !isWorkspace(share) {
			continue
		}
		repo, ok := git.Open(share.Source)
		if !ok {
			continue
		}

		commonDir := repo.CommonDir()
		isOutside := !hostfs.Within(commonDir, share.Source)
		// A git directory that contains the workspace contains other checkouts too, so it never counts as verified.
		containsWorkspace := hostfs.Within(share.Source, commonDir)
		isVerified := isOutside && !containsWorkspace && repo.OwnsWorkTree(ctx)
		if isVerified {
			continue
		}

		if isOutside {
			unverified = append(unverified, config.Share{Source: commonDir, Mode: share.Mode})
		}
		if l.Cloned || l.ClonedForSetup { // A clone reads every object directory that the repository names.
			for _, dir := range repo.ObjectDirs() {
				unverified = append(unverified, config.Share{Source: dir, Mode: config.ReadOnly})
			}
		}
	}
	return unverified
}
