package scan

import (
	"os"
	"path/filepath"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// This file finds the files that an .envrc loads, and marks them as held, so that a guest's changes to them wait for
// review. direnv asks for approval only when the .envrc itself changes, so it would run a changed flake or a changed
// sourced file at the user's next shell prompt.

const envrcName = ".envrc"

var (
	shellComment = lazy.Regexp(`(?m)(^|\s)#.*$`)
	// nixCommand matches a command that makes direnv evaluate Nix files.
	nixCommand = lazy.Regexp(`\buse[ \t_]+["']?(flake|nix|devenv)|\b(lorri|devenv) direnv|\bnix print-dev-env`)
	// workDirPrefix matches the ways in which a path can start with the working directory.
	workDirPrefix = lazy.Regexp(`^\$(PWD|\{PWD\}|\(pwd\))/`)
	// loadCommand matches a command that loads a file, and captures the argument that names the file.
	loadCommand = lazy.Regexp(`(?m)(?:^|[\s;&|(])` +
		`(?:source|\.|source_env|source_env_if_exists|dotenv|dotenv_if_exists|use[ \t_]+nix)` +
		`[ \t]+("[^"]+"|'[^']+'|[^\s;&|)-][^\s;&|)]*)`)
)

// A scriptRun is a script together with the directory in which it runs. Both paths are resolved.
type scriptRun struct {
	path, workDir string
}

// readEnvrcsAbove reads the .envrc of each directory above dir, because direnv loads an .envrc in subdirectories too.
func (s *Scanner) readEnvrcsAbove(dir string) {
	for dir != "/" {
		dir = filepath.Dir(dir)
		s.readEnvrc(dir)
	}
}

// readEnvrc marks as held the files that the .envrc in dir loads, directly or through other files.
func (s *Scanner) readEnvrc(dir string) {
	s.readScript(filepath.Join(dir, envrcName), dir, map[scriptRun]bool{})
}

// readScript marks as held the files that a script loads when direnv runs it in workDir, and then reads those files
// too.
func (s *Scanner) readScript(path, workDir string, visited map[scriptRun]bool) {
	run := scriptRun{path: hostfs.Resolve(path), workDir: hostfs.Resolve(workDir)}
	if visited[run] {
		return
	}
	visited[run] = true

	script := shellComment().ReplaceAllString(hostfs.ReadHead(run.path), "")
	if nixCommand().MatchString(script) {
		s.markSeen("direnv uses nix") // If the walk is the first to find this, another pass uses the new rules.
		s.result.Findings.DirenvUsesNix = true
	}

	for _, match := range loadCommand().FindAllStringSubmatch(script, -1) {
		command, argument := match[0], match[1]
		loaded, ok := loadedFile(argument, workDir)
		if !ok {
			continue
		}
		s.hold(loaded, pathrule.WhyDirenv)

		// Unlike the shell's source command, source_env first enters the directory of the file.
		if strings.Contains(command, "source_env") {
			s.readScript(loaded, filepath.Dir(loaded), visited)
		} else {
			s.readScript(loaded, workDir, visited)
		}
	}
}

// loadedFile returns the file that the argument of a loading command names.
// It reports false if only a shell could tell which file that is.
func loadedFile(argument, workDir string) (string, bool) {
	name := workDirPrefix().ReplaceAllString(strings.Trim(argument, `"'`), "")
	if strings.ContainsAny(name, "$~") {
		return "", false
	}

	path := git.Join(workDir, name)
	info, err := os.Stat(path)
	if err == nil && info.IsDir() {
		path += "/" + envrcName // Given a directory, source_env loads its .envrc.
	}
	return path, true
}
