//go:build linux

package fileserver

import (
	"fmt"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/workspace/scan"
)

// maxTableOwners bounds the memory and the disk space that an ownerTable takes.
const maxTableOwners = 1 << 18

// An ownerTable stores the owners of files that cannot carry [ownerXattr]: symbolic links, sockets and
// pipes, files that the server may not write to, and all files on a file system without user attributes.
//
// The table's directory is a stored format. Each entry is a symbolic link named "INODE-BIRTHTIME", whose target
// is "UID:GID". The directory is read once, so looking an owner up takes no system call.
type ownerTable struct {
	dir    *fileRef
	owners map[fileKey]fuse.Owner
}

// A fileKey identifies a file whatever its names are. The key leaves out the device,
// because device numbers can change when the host reboots.
type fileKey struct {
	inode     uint64
	birthTime int64
}

const fileKeyFormat = "%d-%d"

func keyOf(r *fileRef) fileKey {
	return fileKey{inode: r.stat.Ino, birthTime: scan.Nanoseconds(r.stat.Btime)}
}

func (k fileKey) String() string { return fmt.Sprintf(fileKeyFormat, k.inode, k.birthTime) }

// openOwnerTable reads the table that is stored in a directory. If detach is set, the directory is opened as a detached
// mount; see [openRoot].
func openOwnerTable(path string, detach bool) (*ownerTable, error) {
	const writable = true
	dir, err := openRoot(path, writable, detach)
	if err != nil {
		return nil, err
	}
	entries, err := dir.list()
	if err != nil {
		dir.close()
		return nil, fmt.Errorf("reading the owners of shared files: %w", err)
	}

	t := &ownerTable{dir: dir, owners: map[fileKey]fuse.Owner{}}
	target := make([]byte, unix.NAME_MAX)
	for _, entry := range entries {
		var key fileKey
		if _, err := fmt.Sscanf(entry.Name, fileKeyFormat, &key.inode, &key.birthTime); err != nil {
			continue
		}
		size, err := unix.Readlinkat(dir.fd, entry.Name, target)
		if err != nil { // The file server of another guest of the same sandbox has just removed the entry.
			continue
		}
		owner, err := parseOwner(string(target[:size]))
		if err != nil {
			continue
		}
		t.owners[key] = owner
	}
	return t, nil
}

func (t *ownerTable) get(r *fileRef) (fuse.Owner, bool) {
	owner, ok := t.owners[keyOf(r)]
	return owner, ok
}

func (t *ownerTable) set(r *fileRef, owner fuse.Owner) error {
	key := keyOf(r)
	if _, ok := t.owners[key]; !ok && len(t.owners) >= maxTableOwners {
		return unix.ENOSPC
	}

	_ = unix.Unlinkat(t.dir.fd, key.String(), 0) // The file may have an entry for an earlier owner.
	if err := unix.Symlinkat(formatOwner(owner), t.dir.fd, key.String()); err != nil {
		return err
	}
	t.owners[key] = owner
	return nil
}

func (t *ownerTable) remove(r *fileRef) {
	key := keyOf(r)
	if _, ok := t.owners[key]; !ok {
		return
	}
	delete(t.owners, key)
	_ = unix.Unlinkat(t.dir.fd, key.String(), 0) // If this fails, the entry merely takes up space.
}
