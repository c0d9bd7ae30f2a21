package checkpoint

import (
	"golang.org/x/sys/unix"
)

// A fileID identifies a regular file, whatever its names are. A later file that reuses the inode number has another ID.
type fileID uint64

// A state describes what is at a path. The zero value means that nothing is there.
type state struct {
	fixedState
	// data is the target of a symbolic link, or else the encoded extended attributes.
	data string
}

// fixedState is the part of a [state] that has a fixed size in the journal.
type fixedState struct {
	ID fileID
	// Mode has the file's type and its permissions.
	Mode  uint32
	Links uint32
	Size  int64
	// DiskSize is the space that the file takes, which is less than Size if the file has holes.
	DiskSize int64
	// Modified and Changed are the file's mtime and ctime, in nanoseconds since the Unix epoch.
	Modified, Changed int64
}

// defaultDir is the state of a directory that must exist, and whose real state the history does not know.
var defaultDir = state{fixedState: fixedState{Mode: unix.S_IFDIR | 0o755}}

func (s state) fileType() uint32    { return s.Mode & unix.S_IFMT }
func (s state) permissions() uint32 { return s.Mode &^ unix.S_IFMT }
func (s state) exists() bool        { return s.Mode != 0 }
func (s state) isFile() bool        { return s.fileType() == unix.S_IFREG }
func (s state) isDir() bool         { return s.fileType() == unix.S_IFDIR }
func (s state) isSymlink() bool     { return s.fileType() == unix.S_IFLNK }

// sameAttributes reports whether two states have the same type, permissions, and link target or extended attributes.
func (s state) sameAttributes(other state) bool { return s.Mode == other.Mode && s.data == other.data }

// sameName reports whether two states of one path show no sign that the host has replaced what is there. It does not
// look into a regular file. It ignores extended attributes, which desktop programs set without being asked.
func (s state) sameName(other state) bool {
	switch {
	case s.isFile() && other.isFile():
		return s.ID == other.ID
	case s.isSymlink():
		return s.sameAttributes(other)
	default:
		return s.Mode == other.Mode
	}
}

// sameVersion reports whether two states of one regular file show no sign that the host has edited the file. It ignores
// the ctime, because a rename or a new hard link updates the ctime too.
func (s state) sameVersion(other state) bool {
	return s.Mode == other.Mode && s.Size == other.Size && s.Modified == other.Modified
}
