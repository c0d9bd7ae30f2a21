package trust

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// A Dotfile is a file or directory tree in the user's home directory that an agent gets a copy of, such as
// ~/.claude/skills. A symlink in the tree is a Dotfile of its own, because it may lead anywhere, and so needs its own
// approval.
type Dotfile struct {
	// Name is the path relative to the home directory, and Source is the path that Name resolves to.
	Name, Source string
}

// FindDotfiles returns a Dotfile for each name, whether or not the file exists, and a Dotfile for each symlink that can
// be reached below those names. The names are relative to the home directory.
func FindDotfiles(names []string) []Dotfile {
	const maxDotfiles = 1000 // The limit is needed because symlinks that lead to one another can produce very many paths.

	home, err := os.UserHomeDir()
	if err != nil {
		return nil
	}
	var dotfiles []Dotfile
	for _, name := range names {
		dotfiles = append(dotfiles, Dotfile{Name: name, Source: hostfs.Resolve(filepath.Join(home, name))})
	}

	// The list grows during the loop, so the targets of symlinks are searched too.
	for i := 0; i < len(dotfiles); i++ {
		dotfiles = append(dotfiles, symlinksIn(dotfiles[i], maxDotfiles-len(dotfiles))...)
	}
	return dotfiles
}

// symlinksIn returns a Dotfile for each of up to limit symlinks in a tree. It skips a symlink that is broken or that
// leads to one of its own parent directories.
func symlinksIn(tree Dotfile, limit int) []Dotfile {
	var links []Dotfile
	// Errors are ignored here, because an unreadable file is reported later, when the files are copied.
	_ = filepath.WalkDir(tree.Source, func(path string, entry fs.DirEntry, _ error) error {
		if entry == nil || entry.Type() != fs.ModeSymlink || len(links) >= limit {
			return nil
		}
		target, err := filepath.EvalSymlinks(path)
		if err == nil && !hostfs.Within(path, target) {
			links = append(links, Dotfile{Name: tree.Name + strings.TrimPrefix(path, tree.Source), Source: target})
		}
		return nil
	})
	return links
}
