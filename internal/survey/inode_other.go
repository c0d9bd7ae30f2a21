//go:build !linux

package survey

// inodeAt is only for a file server, which runs on Linux.
func inodeAt(string) (Inode, bool) { return Inode{}, false }
