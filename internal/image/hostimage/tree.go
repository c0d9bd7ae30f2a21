package hostimage

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// FromTree returns the files of a container whose root is a tree that Nix built. A regular file becomes a symbolic link
// to its own path in the Nix store, and a link keeps its target. The guest must therefore have the Nix store.
func FromTree(root string) ([]proto.File, error) {
	var files []proto.File
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		file := proto.File{Path: strings.TrimPrefix(path, root), Link: path}
		if entry.Type() == fs.ModeSymlink {
			file.Link, err = os.Readlink(path)
		}
		files = append(files, file)
		return err
	})
	return append(files, baseFiles()...), err
}
