package hostfs

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// FirstOverlap returns the first of dirs that contains path or lies inside path, or "" if no directory overlaps path.
func FirstOverlap(path string, dirs []string) string {
	for _, dir := range dirs {
		if Within(dir, path) || Within(path, dir) {
			return dir
		}
	}
	return ""
}

// InodeID returns the device and inode numbers of the file at path, as a string. Comparing two IDs shows whether a path
// still leads to the same file. If path does not exist, InodeID returns "0:0", which is not the ID of any file.
func InodeID(path string) string {
	var stat unix.Stat_t
	_ = unix.Stat(path, &stat)
	return fmt.Sprint(stat.Dev, ":", stat.Ino)
}
