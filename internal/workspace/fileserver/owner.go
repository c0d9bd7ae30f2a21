//go:build linux

package fileserver

import (
	"fmt"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
)

// This file keeps the owners that the guest sees. On the host, every file still belongs to the user.
//
// An owner other than the export's default is stored in an extended attribute, which follows the file through
// renames and hard links, and is deleted with the file. A file that cannot have the attribute gets an entry
// in an [ownerTable].

// ownerXattr is the extended attribute that holds "UID:GID". It is a stored format,
// and [checkXattrName] keeps the guest from reading or writing it.
const ownerXattr = "user.vivarium.owner"

func formatOwner(owner fuse.Owner) string { return fmt.Sprintf("%d:%d", owner.Uid, owner.Gid) }

func parseOwner(text string) (fuse.Owner, error) {
	var owner fuse.Owner
	_, err := fmt.Sscanf(text, "%d:%d", &owner.Uid, &owner.Gid)
	return owner, err
}

// defaultOwner returns the owner that the guest sees for a file that has no recorded owner.
func (x *export) defaultOwner() fuse.Owner { return fuse.Owner{Uid: x.Owner, Gid: x.Owner} }

// ownerOf returns the owner that the guest sees for a file.
func (x *export) ownerOf(r *fileRef) fuse.Owner {
	if x.owners == nil {
		return x.defaultOwner()
	}
	if owner, ok := x.owners.get(r); ok {
		return owner
	}

	var value [len("4294967295:4294967295")]byte
	size, err := unix.Getxattr(r.procPath(), ownerXattr, value[:])
	if err != nil {
		return x.defaultOwner()
	}
	owner, err := parseOwner(string(value[:size]))
	if err != nil {
		return x.defaultOwner()
	}
	return owner
}

// owner returns the owner that the guest sees for the node's file r. To save a system
// call, it caches the answer for as long as the file's change time stays the same.
func (n *node) owner(r *fileRef) fuse.Owner {
	ctime := r.ctime()
	if n.ownerCtime == 0 || n.ownerCtime != ctime {
		n.cachedOwner = n.export.ownerOf(r)
		n.ownerCtime = ctime
	}
	return n.cachedOwner
}

// setOwner records the owner of a file that the guest may change.
func (x *export) setOwner(r *fileRef, owner fuse.Owner) error {
	if err := x.writeOwnerXattr(r, owner); err != nil {
		return x.owners.set(r, owner) // Fall back on the table.
	}
	x.owners.remove(r) // An entry in the table would take precedence over the attribute.
	return r.refresh()
}

func (x *export) writeOwnerXattr(r *fileRef, owner fuse.Owner) error {
	if r.stat.Mode&unix.S_IRUSR == 0 { // The server could not read the attribute back.
		return unix.EACCES
	}
	if owner == x.defaultOwner() {
		return unix.Removexattr(r.procPath(), ownerXattr)
	}
	return unix.Setxattr(r.procPath(), ownerXattr, []byte(formatOwner(owner)), 0)
}

// initOwner records the owner of a file that the server has just made. If that fails, the file has the default owner.
func (x *export) initOwner(r *fileRef, owner fuse.Owner) {
	if x.owners == nil {
		return
	}
	// The table may have a stale entry from a deleted file that had the same inode number.
	x.owners.remove(r)
	if owner != x.defaultOwner() {
		_ = x.setOwner(r, owner)
	}
}

// assignToCreator makes creator, a user in the guest, the owner of a new file in the directory d. If creator is root,
// the file gets the export's default owner instead, so that a build under sudo or Docker leaves files that the agent
// can edit.
func (x *export) assignToCreator(r *fileRef, creator fuse.Owner, d *directory) {
	owner := creator
	if creator.Uid == 0 {
		owner = x.defaultOwner()
	}
	// A new file in a setgid directory inherits the directory's group.
	if parent := d.visible(); parent.stat.Mode&unix.S_ISGID != 0 {
		owner.Gid = x.ownerOf(parent).Gid
	}
	x.initOwner(r, owner)
}

// chown changes the owner that the guest sees. The guest's own kernel decides who may change an owner.
func (fs *fileSystem) chown(in *fuse.SetAttrIn) error {
	n, err := fs.nodeByID(in.NodeId, toWrite)
	if err != nil {
		return err
	}
	if n.export.owners == nil { // The export keeps no owners, so the request succeeds and changes nothing.
		return nil
	}
	r, err := fs.resolve(in.Pid, n, toRead)
	if err != nil {
		return err
	}
	defer r.close()

	oldOwner := n.export.ownerOf(r)
	owner := oldOwner
	if uid, ok := in.GetUID(); ok {
		owner.Uid = uid
	}
	if gid, ok := in.GetGID(); ok {
		owner.Gid = gid
	}
	if owner == oldOwner {
		return nil
	}

	n.ownerCtime = 0 // This invalidates n.cachedOwner.
	if fs.isGuardedOnHost(n, r) {
		// The host's file must not change, and a new owner is not worth a held copy that the user must review. So the owner
		// goes into the table.
		return n.export.owners.set(r, owner)
	}
	fs.expectOwnChange(n.name)
	return n.changeAttributes(r, func() error { return n.export.setOwner(r, owner) })
}

// isGuardedOnHost reports whether a node's file r is a file of the host that the guest may not change in place.
func (fs *fileSystem) isGuardedOnHost(n *node, r *fileRef) bool {
	switch {
	case r.layer != hostLayer || r.stat.Nlink == 0:
		return false
	case fs.isProtectedInode(n.Inode):
		return true
	case n.parent == nil: // n is the root of the export.
		return n.export.state.Class() != pathrule.Shared
	}

	// If the file has left the node's path, the callback does not run. The file may be guarded under its new name, so
	// assume that it is.
	guarded := true
	_ = fs.withNodeEntry(n, func(e *entry) error {
		guarded = !e.mayChangeHost()
		return nil
	})
	return guarded
}

// keepOwnerReadable copies a file's owner to the owner table if a chmod to newMode would keep the server from reading
// the file's extended attributes. An export without a table has only the default owner, which needs no entry.
func (n *node) keepOwnerReadable(r *fileRef, newMode uint32) error {
	owner := n.owner(r)
	if newMode&unix.S_IRUSR != 0 || owner == n.export.defaultOwner() {
		return nil
	}
	return n.export.owners.set(r, owner)
}
