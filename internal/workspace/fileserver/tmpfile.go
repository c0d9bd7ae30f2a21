//go:build linux

package fileserver

import (
	"os"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
)

// This file serves O_TMPFILE. A temporary file has no name, so no rule says whether it is shared, held or hidden until
// the guest links it.

func (fs *fileSystem) Tmpfile(_ <-chan struct{}, in *fuse.CreateIn, out *fuse.CreateOut) fuse.Status {
	return fs.locked(&in.InHeader, func() error {
		parent, d, err := fs.openDirNode(in.NodeId, toWrite)
		if err != nil {
			return err
		}
		defer d.close()

		access, _ := accessOf(in.Flags)
		r, err := d.createTemporary(access, in.Mode)
		if err != nil {
			return err
		}
		// The file has no path, so later requests, such as the link, reach it through the node's pinned descriptor. That must
		// be a second descriptor, because the handle below takes over r's descriptor and closes it on release.
		pinned, err := r.dup()
		if err != nil {
			r.close()
			return err
		}

		parent.export.assignToCreator(r, in.Owner, d)
		n, err := fs.register(parent.export, location{parent: parent}, r, &out.EntryOut)
		if err != nil {
			pinned.close()
			r.close()
			return err
		}
		// register has put the node in byLocation under an empty name, which every temporary file in this directory would
		// share. Remove that entry, or register could mistake the next temporary file for a replacement of this file.
		fs.unindexLocation(n)
		n.pin(pinned)
		n.temporary = true
		fs.addHandle(n, os.NewFile(uintptr(r.fd), ""), access, &out.OpenOut)
		return nil
	})
}

// createTemporary makes a file without a name. The descriptor in the result is open with the given access.
func (d *directory) createTemporary(access int, mode uint32) (*fileRef, error) {
	dir := d.dirForTemporary()
	flags := access | unix.O_TMPFILE | unix.O_CLOEXEC
	fd, err := unix.Openat(dir.fd, ".", flags, allowedMode(dir.layer, pathrule.File, mode))
	if err != nil {
		return nil, err
	}
	return newFileRef(fd, dir.layer)
}

// dirForTemporary returns a directory in the layer that most new names in d belong to,
// so that linking a temporary file seldom has to copy the file.
func (d *directory) dirForTemporary() *fileRef {
	class := d.state.Class()
	switch {
	case class == pathrule.Hidden:
		return d.export.roots[hiddenLayer] // The file has no name, so any directory of the layer will do.
	case class == pathrule.Held || d.refs[hostLayer] == nil:
		return d.export.roots[heldLayer]
	default:
		return d.refs[hostLayer]
	}
}

// linkTemporary gives a temporary file its first name. If that name belongs to another
// layer, the file is copied there, and the guest's open handles then refer to the copy.
func (fs *fileSystem) linkTemporary(n *node, e *entry) error {
	r, err := n.pinned.dup()
	if err != nil {
		return err
	}
	defer r.close()

	err = e.create(pathrule.File, func(target layer, dirFD int) error {
		if target != r.layer {
			return fs.copyTo(n.export, r, target, dirFD, e.name)
		}
		return r.linkAt(dirFD, e.name)
	})
	if err != nil {
		return err
	}

	// Unpin the node, so that it is no longer temporary and the path rules apply to later requests. This cannot be left to
	// the caller's lookup of the new name, because the host may rename the file before that lookup.
	n.pin(nil)
	return nil
}
