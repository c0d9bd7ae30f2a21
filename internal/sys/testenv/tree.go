package testenv

import (
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// A Tree is a full copy of a directory. It describes each path, relative to that directory.
type Tree map[string]TreeEntry

// A TreeEntry describes one path of a [Tree].
type TreeEntry struct {
	Mode fs.FileMode
	// Content is the content of a regular file, or the target of a symbolic link.
	Content string
	// Note is the value of the extended attribute user.note.
	Note string
	// SameAs is set if the file is a hard link to a file that comes earlier in the tree. It is that earlier file's path.
	SameAs string
}

// ReadTree copies the directory top into memory.
func ReadTree(t Failer, top string) Tree {
	tree := Tree{}
	firstPathByInode := map[uint64]string{}
	Must(t, filepath.Walk(top, func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		name, _ := filepath.Rel(top, path)
		entry := TreeEntry{Mode: info.Mode()}
		note := make([]byte, 100)
		size, _ := unix.Lgetxattr(path, "user.note", note)
		entry.Note = string(note[:max(size, 0)]) // size is -1 if the file has no such attribute.

		switch info.Mode().Type() {
		case fs.ModeSymlink:
			entry.Content, err = os.Readlink(path)
		case 0: // a regular file
			var content []byte
			content, err = os.ReadFile(path)
			entry.Content = string(content)
			inode := info.Sys().(*syscall.Stat_t).Ino
			entry.SameAs = firstPathByInode[inode]
			if entry.SameAs == "" {
				firstPathByInode[inode] = name
			}
		}
		tree[name] = entry
		return err
	}))
	return tree
}

// RequireSameTree ends the test, and shows the paths that differ, unless two trees are equal.
func RequireSameTree(t Failer, what string, want, got Tree) {
	t.Helper()
	all := maps.Clone(want)
	maps.Copy(all, got)

	var differences []string
	for _, path := range slices.Sorted(maps.Keys(all)) {
		wantEntry, inWant := want[path]
		gotEntry, inGot := got[path]
		if inWant != inGot || wantEntry != gotEntry {
			differences = append(differences, fmt.Sprintf("%s: want %v %.200q, got %v %.200q",
				path, inWant, fmt.Sprint(wantEntry), inGot, fmt.Sprint(gotEntry)))
		}
	}
	if len(differences) > 0 {
		t.Fatal(what + ":\n" + strings.Join(differences, "\n"))
	}
}
