//go:build linux

package fileserver

import (
	"bytes"
	"crypto/rand"
	"os"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/quarantine"
)

// This file copies files from one layer to another, and drops held copies that are no longer needed. A held copy is the
// guest's version of a protected file, which waits in the held layer for the user's review.

// writableFile returns the entry's file in a layer where the guest may change it. If the guest sees the host's file but
// may not change it, writableFile makes a copy in the held layer. For a directory that the guest may not change, it
// returns nil and no error, because directories are never copied.
func (fs *fileSystem) writableFile(e *entry) (*fileRef, error) {
	if e.mayChangeInPlace() {
		return e.visible.dup()
	}
	if e.visible.isDir() {
		return nil, nil
	}

	dirFD, err := e.prepareFor(heldLayer)
	if err != nil {
		return nil, err
	}
	if err := fs.copyTo(e.dir.export, e.visible, heldLayer, dirFD, e.name); err != nil {
		return nil, err
	}
	return e.dir.refs[heldLayer].openBeneath(e.name)
}

// copyTo atomically puts a copy of a file, which must not be a directory, at a name in the target layer.
// The guest's node and open handles for the original then refer to the copy.
func (fs *fileSystem) copyTo(x *export, from *fileRef, target layer, dirFD int, name string) (err error) {
	n := fs.byInode[from.inode(x)] // n is nil if the guest has not looked the file up.
	if n != nil {
		n.inFlight.Wait() // Let the running reads and writes of the original finish.
	}

	tempName := ".vivarium-" + rand.Text()
	fs.expectOwnChange(tempName) // The watcher must not take the temporary file for a change by the host.
	defer func() {
		if err != nil {
			_ = unix.Unlinkat(dirFD, tempName, 0)
		}
	}()

	if err := copyFile(from, dirFD, tempName); err != nil {
		return err
	}
	dir := &fileRef{fd: dirFD, layer: target}
	copied, err := dir.openBeneath(tempName)
	if err != nil {
		return err
	}
	defer copied.close()

	if n != nil {
		if err := n.reopenHandles(copied); err != nil {
			return err
		}
	}
	if err := x.copyMetadata(from, copied); err != nil {
		return err
	}
	if err := unix.Renameat(dirFD, tempName, dirFD, name); err != nil {
		return err
	}
	if n != nil {
		fs.rebind(n, copied)
	}
	return nil
}

// copyFile makes a file with the type and the content of from. It refuses directories and devices.
func copyFile(from *fileRef, dirFD int, name string) error {
	fileType := uint32(from.stat.Mode) & unix.S_IFMT
	switch fileType {
	case unix.S_IFREG:
		return copyRegularFile(from, dirFD, name)
	case unix.S_IFLNK:
		return copySymlink(from, dirFD, name)
	case unix.S_IFIFO, unix.S_IFSOCK:
		return unix.Mknodat(dirFD, name, fileType|0o600, 0)
	default:
		return unix.EPERM
	}
}

func copySymlink(from *fileRef, dirFD int, name string) error {
	target, err := from.readLink()
	if err != nil {
		return err
	}
	if quarantine.IsDeletion(target) { // The copy would be mistaken for the marker of a held deletion.
		return unix.EPERM
	}
	return unix.Symlinkat(target, dirFD, name)
}

func copyRegularFile(from *fileRef, dirFD int, name string) error {
	source, err := from.open(unix.O_RDONLY)
	if err != nil {
		return err
	}
	defer source.Close()

	fd, err := unix.Openat(dirFD, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	target := os.NewFile(uintptr(fd), "")
	if err := hostfs.CopyContent(target, source); err != nil {
		_ = target.Close()
		return err
	}
	return target.Close()
}

// copyMetadata gives a new file the extended attributes, mode, owner and times of another file.
func (x *export) copyMetadata(from, to *fileRef) error {
	if to.kind() != pathrule.Link {
		copyXattrs(from, to)
		mode := allowedMode(to.layer, to.kind(), uint32(from.stat.Mode))
		if err := unix.Chmod(to.procPath(), mode); err != nil {
			return err
		}
	}

	if err := to.refresh(); err != nil { // Where the owner is stored depends on the new mode.
		return err
	}
	x.initOwner(to, x.ownerOf(from))

	return unix.UtimesNano(to.procPath(), []unix.Timespec{
		{Sec: from.stat.Atime.Sec, Nsec: int64(from.stat.Atime.Nsec)},
		{Sec: from.stat.Mtime.Sec, Nsec: int64(from.stat.Mtime.Nsec)},
	})
}

// dropCopyIfUnchanged removes a node's held copy if the guest has made the copy the same as the host's file again, for
// example by switching to another branch and back. If the copy stayed, it would hide the user's later edits from the
// guest.
func (fs *fileSystem) dropCopyIfUnchanged(n *node) {
	if n == nil || n.layer != heldLayer || n.kind != pathrule.File || len(n.handles) > 0 {
		return
	}
	// If anything fails, the file stays held.
	_ = fs.withNodeEntry(n, func(e *entry) error {
		held := e.visible
		host := e.hostFile()
		if !mayBeIdentical(held, host) {
			return nil
		}
		// The guest saw a git configuration file without its credentials, so compare with that version.
		if e.stateAs(pathrule.File).Redacted() {
			if err := host.redact(); err != nil {
				return err
			}
		}
		if !sameContent(held, host) {
			return nil
		}

		fs.rebind(n, host)
		return e.clear(heldLayer)
	})
}

// mayBeIdentical reports whether it is worth comparing the content of a held file with the content of the host's file.
// The host's file must be a regular file with the same executable bit, the held file must have no other hard link, and
// both files must be small.
func mayBeIdentical(held, host *fileRef) bool {
	const maxSize = 1 << 20
	if host == nil || host.kind() != pathrule.File {
		return false
	}
	if held.stat.Nlink > 1 || max(held.stat.Size, host.stat.Size) > maxSize {
		return false
	}
	return (held.stat.Mode & unix.S_IXUSR) == (host.stat.Mode & unix.S_IXUSR)
}

// sameContent reports whether two files can both be read, and have the same content.
func sameContent(a, b *fileRef) bool {
	contentA, errA := os.ReadFile(a.procPath())
	contentB, errB := os.ReadFile(b.procPath())
	return errA == nil && errB == nil && bytes.Equal(contentA, contentB)
}
