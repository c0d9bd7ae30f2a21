//go:build linux

package fileserver

import (
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/scan"
)

// This file turns the node ID in a request into a checked descriptor.

// An intent is what a request means to do with a node.
type intent bool

const (
	toRead  intent = false
	toWrite intent = true
)

// nodeByID returns the node that a request names, and refreshes the path rules if the request needs them. It fails for
// the root of the mount, which only contains the exports and has no node.
func (fs *fileSystem) nodeByID(id uint64, want intent) (*node, error) {
	n := fs.nodes[id]
	switch {
	case n == nil && id != fuse.FUSE_ROOT_ID:
		return nil, unix.ESTALE
	case want == toWrite && (n == nil || !n.export.Writable):
		return nil, unix.EROFS
	case n == nil:
		return nil, unix.EISDIR
	}
	return n, fs.refreshRules(n.export, want)
}

// openDirNode opens the directory with a node ID, after checking the names that the request uses in it.
func (fs *fileSystem) openDirNode(id uint64, want intent, names ...string) (*node, *directory, error) {
	n, err := fs.nodeByID(id, want)
	if err != nil {
		return nil, nil, err
	}
	for _, name := range names {
		if err := checkName(name); err != nil {
			return nil, nil, err
		}
	}
	if n.kind != pathrule.Directory {
		return nil, nil, unix.ENOTDIR
	}

	path, err := n.path()
	if err != nil {
		return nil, nil, err
	}
	d, err := n.export.openDir(path)
	if err != nil {
		return nil, nil, err
	}

	if !fs.reconcile(n, d.visible()) { // The host has put another directory at the path.
		d.close()
		return nil, nil, unix.ESTALE
	}
	anyoneMayEnter := d.visible().stat.Mode&unix.S_IXOTH != 0
	if n.export.Public && !anyoneMayEnter {
		d.close()
		return nil, nil, unix.EACCES
	}
	return n, d, nil
}

// withNodeEntry calls use with the entry at a node's path. If the host has put another file there, the
// error is ESTALE, on which the guest's kernel looks the path up again.
func (fs *fileSystem) withNodeEntry(n *node, use func(*entry) error) error {
	names, err := n.path()
	if err != nil {
		return err
	}
	if len(names) == 0 { // The root of an export is not an entry of any directory.
		return unix.EBUSY
	}

	d, err := n.export.openDir(names[:len(names)-1])
	if err != nil {
		return err
	}
	defer d.close()

	return d.withEntry(n.name, func(e *entry) error {
		if !fs.reconcile(n, e.visible) {
			return unix.ESTALE
		}
		return use(e)
	})
}

// resolveByPath returns the file at a node's path, which the caller must close. If the request is a write and the guest
// may not change the host's file, resolveByPath returns a copy in the held layer. If that file is a directory, it
// returns nil and no error, because directories are never copied.
func (fs *fileSystem) resolveByPath(n *node, want intent) (*fileRef, error) {
	if n.parent == nil { // n is the root of the export.
		if want == toWrite && n.export.state.Class() != pathrule.Shared {
			return nil, nil
		}
		return n.export.roots[hostLayer].dup()
	}

	var r *fileRef
	err := fs.withNodeEntry(n, func(e *entry) error {
		var err error
		if want == toWrite {
			r, err = fs.writableFile(e)
		} else {
			r, err = e.visible.dup()
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return fs.refuseProtectedInode(r, want)
}

// isProtectedInode reports whether the last scan found the inode at a protected path of the host.
func (fs *fileSystem) isProtectedInode(id scan.Inode) bool { return fs.lastScan.Inodes[id] }

// refuseProtectedInode keeps the guest from changing a protected file of the host through an unprotected name, such as
// a hard link. If the request would make such a change, refuseProtectedInode closes r and fails. Otherwise it returns
// r.
func (fs *fileSystem) refuseProtectedInode(r *fileRef, want intent) (*fileRef, error) {
	if r == nil || want != toWrite || r.layer != hostLayer {
		return r, nil
	}
	if r.redacted || fs.isProtectedInode(scan.InodeOf(&r.stat)) {
		r.close()
		return nil, unix.EPERM
	}
	return r, nil
}

// resolve is like resolveByPath, but if the node's path no longer leads to its file, resolve falls back on a descriptor
// that the server still has. That descriptor is the node's pinned file, an open handle, or the file that the guest's
// thread has just looked up while retrying after ESTALE.
func (fs *fileSystem) resolve(thread uint32, n *node, want intent) (*fileRef, error) {
	r, err := fs.resolveByPath(n, want)
	isPathLost := err == unix.ESTALE || err == unix.EACCES
	if !isPathLost {
		return r, err
	}

	var source *fileRef
	retry := fs.retries.find(thread)
	switch {
	case n.pinned != nil:
		source = n.pinned
	case len(n.handles) > 0:
		source = &fileRef{fd: fdOf(n.handles[0].file), layer: n.layer}
	case retry != nil && retry.lookedUp != nil && retry.lookedUp.inode(n.export) == n.inode:
		source = retry.lookedUp
	default:
		return nil, err
	}
	r, err = source.dup()
	if err != nil {
		return nil, err
	}

	// If the host's file still has a name, the host has moved it to a path that the server does not know, and that path
	// may be held or hidden. So the write is refused, unless the guest already has the file open for writing.
	movedOnHost := r.layer == hostLayer && r.stat.Nlink > 0
	if want == toWrite && movedOnHost && !n.hasWriter() {
		r.close()
		return nil, unix.ESTALE
	}
	return fs.refuseProtectedInode(r, want)
}
