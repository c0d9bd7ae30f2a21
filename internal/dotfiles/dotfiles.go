// Package dotfiles finds what an agent's `files` name in the user's home folder. People keep
// such files behind links, so each link is followed, and what it leads to needs approval too.
package dotfiles

import (
	"io/fs"
	"os"
	"path/filepath"

	"github.com/vivarium-sandbox/vivarium/internal/host"
)

// A Tree is a file or folder, without the links in it.
type Tree struct {
	// Name is its path below the home folder, and Source is where that leads.
	Name, Source string
}

// Find returns a tree for each name, whether it exists or not, and one for each link below them.
func Find(names []string) (trees []Tree) {
	const mostTrees = 1000 // links can lead to one another in many ways
	home, err := os.UserHomeDir()
	if err != nil {
		return nil
	}
	for _, name := range names {
		trees = append(trees, Tree{name, host.Resolve(filepath.Join(home, name))})
	}
	for i := 0; i < len(trees); i++ {
		tree := trees[i]
		_ = filepath.WalkDir(tree.Source, func(path string, entry fs.DirEntry, _ error) error { // copying reports what cannot be read
			if entry != nil && entry.Type() == fs.ModeSymlink && len(trees) < mostTrees {
				if target, err := filepath.EvalSymlinks(path); err == nil && !host.Within(path, target) {
					trees = append(trees, Tree{tree.Name + path[len(tree.Source):], target})
				}
			}
			return nil
		})
	}
	return trees
}
