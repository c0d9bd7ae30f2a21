package scan

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// This file finds the files that git's configuration names, which the user's git would run or obey. It marks them as
// held, so that a guest's changes to them wait for review.

const (
	excludesKey = "core.excludesfile"
	// fileNamingKeys matches the keys of the settings that can name a file.
	fileNamingKeys = `^(core\.(hookspath|excludesfile)|include\.path|includeif\..*\.path|` + git.CommandKeys + `)$`
	// globalConfig stands, in place of a path, for the user's and the system's configuration files together.
	globalConfig = ""
)

// holdConfiguredFiles marks as held the files that a repository's configuration names. It has git read each
// configuration file by name, so the answer does not depend on anything that the guest can write.
func (s *Scanner) holdConfiguredFiles(ctx context.Context, repo git.Repo) {
	// The walk also comes across each git directory by itself, where it looks like a bare repository. Skip it if it is
	// known to have a working tree, because relative paths in its settings would start from the wrong directory.
	if repo.WorkTree == "" && s.hasWorkTree[repo.Dir] {
		return
	}
	if repo.WorkTree != "" {
		s.hasWorkTree[repo.Dir] = true
	}
	runDir := cmp.Or(repo.WorkTree, repo.Dir) // Git runs hooks here, and relative paths start from here.
	home, _ := os.UserHomeDir()

	const maxFiles = 100 // Includes can form a cycle.
	files := []string{globalConfig, repo.CommonDir() + "/config", repo.Dir + "/config.worktree"}
	for i := 0; i < min(len(files), maxFiles); i++ { // files grows during the loop.
		for _, setting := range s.readConfig(ctx, files[i], home) {
			included := s.holdFilesOfSetting(setting, runDir, home)
			if included != "" {
				files = append(files, included)
			}
		}
	}
}

// holdFilesOfSetting holds the files that one setting names, given the directory in which git runs commands.
// If the setting includes another configuration file, holdFilesOfSetting returns that file's path.
func (s *Scanner) holdFilesOfSetting(setting git.Setting, runDir, home string) (included string) {
	path := setting.Value
	if strings.HasPrefix(path, "~/") {
		path = home + path[1:]
	}
	if path == "" || setting.Key == excludesKey { // holdIgnoreFile deals with excludesKey.
		return ""
	}

	isInclude := strings.HasPrefix(setting.Key, "include")
	switch {
	case setting.Key == "core.hookspath":
		s.hold(git.Join(runDir, path), pathrule.WhyHooks)
	case !isInclude: // The setting is a command.
		for _, file := range git.FilesOfCommand(setting.Value, runDir) {
			s.hold(file, pathrule.WhyGitProgram)
		}
	case setting.File != "": // The setting is an include, whose path is relative to the file that has the setting.
		// An include counts whatever its condition is, because the condition may become true later.
		included = git.Join(filepath.Dir(setting.File), path)
		s.addHeld(pathrule.Finding{Path: included, Why: pathrule.WhyGit, GitConfig: true})
	}
	return included
}

// holdIgnoreFile holds the user's global ignore file, which may lie in a shared repository of dotfiles. Every guest
// gets a copy of that file's content, so if a guest replaced the file with a symbolic link, it could read any of the
// user's files at the next boot.
func (s *Scanner) holdIgnoreFile(ctx context.Context) {
	home, _ := os.UserHomeDir()
	var configured string
	for _, setting := range s.readConfig(ctx, globalConfig, home) {
		if setting.Key == excludesKey {
			configured = setting.Value
		}
	}
	if path := git.IgnoreFile(configured); path != "" {
		s.hold(path, pathrule.WhyGitConfig)
	}
}

// A cachedConfig is what readConfig found in one version of a git configuration file.
type cachedConfig struct {
	version  string
	settings []git.Setting
}

// readConfig returns the settings that match fileNamingKeys. file is the path of a configuration file, or
// [globalConfig]. It reports no error: if git is missing or cannot read its configuration, git runs no hook either.
func (s *Scanner) readConfig(ctx context.Context, file, home string) []git.Setting {
	version := configVersion(file, home)
	cached, isCached := s.configCache[file]
	isUnchanged := isCached && cached.version == version
	isMissing := version == "" && file != globalConfig
	if isUnchanged || isMissing { // A missing file keeps the settings that it last had, if any.
		return cached.settings
	}

	var options []string
	if file != globalConfig {
		options = []string{"--file", file}
	}
	settings, err := git.Repo{}.Config(ctx, fileNamingKeys, options...)
	if err == nil {
		s.configCache[file] = cachedConfig{version: version, settings: settings}
	}
	return settings
}

// configVersion returns a string that changes when a configuration file changes, or "" if the file is missing.
func configVersion(file, home string) string {
	paths := []string{file}
	if file == globalConfig {
		paths = []string{
			"/etc/gitconfig",
			home + "/.gitconfig",
			cmp.Or(os.Getenv("XDG_CONFIG_HOME"), home+"/.config") + "/git/config",
			os.Getenv("GIT_CONFIG_GLOBAL"),
		}
	}

	var version string
	for _, path := range paths {
		key, _ := hostfs.FileKey(path)
		version += key
	}
	return version
}
