package secret

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// A secret's source can be a command that runs on the host. This file finds the files that such a command uses, because
// a guest that can change those files can run code on the host.

// CommandFiles returns the paths of the files that a source's command names. The host runs or reads those files at
// each boot. A name that starts with "./" counts even if the file does not exist yet.
func CommandFiles(sandbox *config.Sandbox, source config.Source) []string {
	var paths []string
	for _, arg := range source.Command {
		for _, word := range wordsOf(arg) {
			path, _ := sandbox.HostPath(word)
			info, err := os.Stat(path)
			isFile := err == nil && !info.IsDir()
			if isFile || strings.HasPrefix(word, "./") {
				paths = append(paths, path)
			}
		}
	}
	return paths
}

// wordsOf returns the words that a shell might find in an argument, followed by the whole argument.
func wordsOf(arg string) []string {
	isSeparator := func(r rune) bool { return strings.ContainsRune(" \t\n'\"|&;<>()=", r) }
	return append(strings.FieldsFunc(arg, isSeparator), arg)
}

// CheckUnattended checks that a source's command is safe to run while the user is not involved, as when a guest's model
// call makes the host renew a key. It returns an error if the command's binary, or an absolute path in its arguments,
// is in the project or in a writable share. It would not be enough to have the user review changes to that file,
// because a script can load modules from its own directory, where the guest can write.
//
// A relative path in the arguments does not start from the project, because the caller runs the command in "/".
func CheckUnattended(sandbox *config.Sandbox, source config.Source) error {
	if len(source.Command) == 0 {
		return nil
	}
	binary, err := BinaryOf(sandbox, source)
	if err != nil {
		return err
	}

	paths := append([]string{binary}, absolutePathsIn(sandbox, source.Command[1:])...)
	writable := writableDirs(sandbox)
	for _, path := range paths {
		if hostfs.LeadsThrough(path, writable) {
			return fmt.Errorf("its command is not run unattended, as it uses %s, which lies where the guest can write", path)
		}
	}
	return nil
}

// absolutePathsIn returns the host paths for the words in args that start at the root or at the home directory.
func absolutePathsIn(sandbox *config.Sandbox, args []string) []string {
	homeToTilde := strings.NewReplacer("$HOME/", "~/", "${HOME}/", "~/")

	var paths []string
	for _, arg := range args {
		for _, word := range wordsOf(homeToTilde.Replace(arg)) {
			if !filepath.IsAbs(word) && !strings.HasPrefix(word, "~/") {
				continue
			}
			path, err := sandbox.HostPath(word)
			if err != nil {
				continue
			}
			paths = append(paths, path)
		}
	}
	return paths
}

// writableDirs returns the resolved paths of the project directory and of every writable share.
func writableDirs(sandbox *config.Sandbox) []string {
	dirs := []string{hostfs.Resolve(sandbox.Dir)}
	for _, share := range sandbox.Mounts() {
		path, err := sandbox.HostPath(share.Source)
		if err == nil && share.Mode == config.ReadWrite {
			dirs = append(dirs, hostfs.Resolve(path))
		}
	}
	return dirs
}
