package hostcmd

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// Find returns the absolute path of a binary. It searches PATH and then the sbin directories, which an ordinary
// user's PATH often lacks. If the binary is missing, the error's hint says how to install it.
func Find(binary string) (string, error) {
	dirs := append(filepath.SplitList(os.Getenv("PATH")), "/usr/local/sbin", "/usr/sbin", "/sbin")
	for _, dir := range dirs {
		// A relative entry of PATH is searched from the working directory, where a guest may have planted a binary.
		if !filepath.IsAbs(dir) {
			continue
		}
		path := filepath.Join(dir, binary)
		if IsExecutable(path) {
			return path, nil
		}
	}
	return "", hint.Wrap(fmt.Errorf("%s is not installed", binary), InstallHint(binary))
}

// FindCompanion returns the path of one of vivarium's other binaries. It looks beside the running binary first, and
// then on PATH.
func FindCompanion(name string) (string, error) {
	if self, err := os.Executable(); err == nil {
		sibling := filepath.Join(filepath.Dir(self), name)
		if IsExecutable(sibling) {
			return sibling, nil
		}
	}

	path, err := Find(name)
	if err != nil {
		return "", hint.Wrap(err, "it belongs beside vivarium: run `make install` or `go install ./cmd/...` in the checkout")
	}
	return path, nil
}

// DropFromPath removes from this process's PATH every entry that is relative or lies in the project directory. The host
// must not run binaries from there: a virtual environment or node_modules/.bin in the project contains whatever came
// with the repository, or whatever a guest has written.
func DropFromPath(project string) error {
	entries := filepath.SplitList(os.Getenv("PATH"))
	kept := slices.DeleteFunc(entries, func(dir string) bool {
		return !filepath.IsAbs(dir) || passesThrough(dir, project)
	})
	return os.Setenv("PATH", strings.Join(kept, string(filepath.ListSeparator)))
}

// passesThrough reports whether the absolute path dir, or any of its parents, resolves to a path within project. The
// parents matter because PROJECT/link/bin may resolve to a path outside the project, yet a guest can change the link.
func passesThrough(dir, project string) bool {
	for current := filepath.Clean(dir); current != "/"; current = filepath.Dir(current) {
		if hostfs.Within(hostfs.Resolve(current), project) {
			return true
		}
	}
	return false
}

// IsExecutable reports whether path leads to a regular file that has an execute bit set.
func IsExecutable(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0
}
