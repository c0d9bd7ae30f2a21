//go:build linux

package fileserver

import (
	"slices"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/quarantine"
)

// This file answers the requests that look up, create, link, rename and remove names.

// withRequestEntry runs an operation, under the file system's lock, on a name in the request's directory.
func (fs *fileSystem) withRequestEntry(
	header *fuse.InHeader, name string, want intent, operation func(parent *node, e *entry) error,
) fuse.Status {
	return fs.locked(header, func() error {
		parent, d, err := fs.openDirNode(header.NodeId, want, name)
		if err != nil {
			return err
		}
		defer d.close()

		if want == toWrite {
			fs.expectOwnChange(name)
		}
		return d.withEntry(name, func(e *entry) error { return operation(parent, e) })
	})
}

func (fs *fileSystem) Lookup(_ <-chan struct{}, header *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	if header.NodeId == fuse.FUSE_ROOT_ID {
		return fs.locked(header, func() error { return fs.lookupExport(name, out) })
	}
	return fs.withRequestEntry(header, name, toRead, func(parent *node, e *entry) error {
		if e.visible == nil {
			if parent.export.Live { // The host may make the file at any moment.
				return unix.ENOENT
			}
			// A reply with a timeout and no node lets the guest cache the absence of the file.
			out.SetEntryTimeout(parent.export.cacheTTL())
			return nil
		}

		// If the thread is retrying after ESTALE, keep the file open for its second try (retry.go).
		if retry := fs.retries.find(header.Pid); retry != nil {
			retry.lookedUp.close()
			retry.lookedUp, _ = e.visible.dup()
		}
		return fs.registerVisible(parent, e, out)
	})
}

// lookupExport answers a lookup in the root of the mount, where each name is an export.
func (fs *fileSystem) lookupExport(name string, out *fuse.EntryOut) error {
	index := slices.IndexFunc(fs.exports, func(x *export) bool { return x.Name == name })
	if index < 0 {
		return unix.ENOENT
	}
	x := fs.exports[index]
	if err := fs.refreshRules(x, toRead); err != nil {
		return err
	}

	root, err := x.roots[hostLayer].dup()
	if err != nil {
		return err
	}
	defer root.close()
	_, err = fs.register(x, location{}, root, out) // An export's root has no parent and no name.
	return err
}

// createEntry calls create to make a file, records the file's owner, and describes the file in out. The owner is
// normally the user in the guest who sent the request.
func (fs *fileSystem) createEntry(
	header *fuse.InHeader, name string, out *fuse.EntryOut, create func(*entry) error,
) fuse.Status {
	return fs.withRequestEntry(header, name, toWrite, func(parent *node, e *entry) error {
		if err := create(e); err != nil {
			return err
		}
		at := location{parent, name}
		delete(fs.byLocation, at) // The new file must not take over the node of an earlier file with this name.

		return e.dir.withEntry(name, func(created *entry) error {
			if created.visible == nil {
				return unix.ENOENT
			}
			// The guest may have deleted a protected directory and then made it again. The deletion was only held, so the
			// visible file is the host's own directory, and its owner must not change.
			if created.mayChangeInPlace() {
				parent.export.assignToCreator(created.visible, header.Owner, e.dir)
			}
			_, err := fs.register(parent.export, at, created.visible, out)
			return err
		})
	})
}

func (fs *fileSystem) Mkdir(_ <-chan struct{}, in *fuse.MkdirIn, name string, out *fuse.EntryOut) fuse.Status {
	return fs.createEntry(&in.InHeader, name, out, func(e *entry) error { return e.mkdir(in.Mode) })
}

func (fs *fileSystem) Mknod(_ <-chan struct{}, in *fuse.MknodIn, name string, out *fuse.EntryOut) fuse.Status {
	return fs.createEntry(&in.InHeader, name, out, func(e *entry) error {
		// The guest's pipes and sockets are only names on the host, because their data stays in the guest's kernel.
		fileType := in.Mode & unix.S_IFMT
		if fileType != unix.S_IFREG && fileType != unix.S_IFIFO && fileType != unix.S_IFSOCK {
			return unix.EPERM
		}
		return e.create(kindOf(fileType), func(target layer, dirFD int) error {
			return unix.Mknodat(dirFD, name, fileType|allowedMode(target, pathrule.File, in.Mode), 0)
		})
	})
}

func (fs *fileSystem) Symlink(
	_ <-chan struct{}, header *fuse.InHeader, target, name string, out *fuse.EntryOut,
) fuse.Status {
	return fs.createEntry(header, name, out, func(e *entry) error {
		if quarantine.IsDeletion(target) { // The link would be mistaken for the marker of a held deletion.
			return unix.EPERM
		}
		return e.create(pathrule.Link, func(_ layer, dirFD int) error { return unix.Symlinkat(target, dirFD, name) })
	})
}

func (fs *fileSystem) Link(_ <-chan struct{}, in *fuse.LinkIn, name string, out *fuse.EntryOut) fuse.Status {
	return fs.withRequestEntry(&in.InHeader, name, toWrite, func(parent *node, e *entry) error {
		old, err := fs.nodeByID(in.Oldnodeid, toRead)
		if err != nil {
			return err
		}
		if old.export != e.dir.export {
			return unix.EXDEV
		}

		link := fs.link
		if old.temporary {
			link = fs.linkTemporary
		}
		if err := link(old, e); err != nil {
			return err
		}

		delete(fs.byLocation, location{parent, name}) // The link must not take over the node of an earlier file here.
		return fs.registerEntry(parent, e.dir, name, out)
	})
}

// link makes a hard link to a node's file at an entry. Both names must belong to the same
// layer. Otherwise the error is EXDEV, which applications take as a reason to copy the file.
func (fs *fileSystem) link(old *node, e *entry) error {
	return fs.withNodeEntry(old, func(source *entry) error {
		// If the new name is taken, skip this check, so that createAs fails with EEXIST below.
		if e.visible == nil {
			staysInLayer := source.mayChangeInPlace() && source.visible.layer == e.layerFor(old.kind)
			if !staysInLayer {
				return unix.EXDEV
			}
		}
		r, err := fs.resolveByPath(old, toWrite)
		if err != nil {
			return err
		}
		if r == nil { // The file is a protected directory.
			return unix.EPERM
		}
		defer r.close()

		fs.expectOwnChange(old.name)
		change := checkpoint.Change{Op: checkpoint.Link, Other: source.hostPath()}
		return e.createAs(change, old.kind, func(_ layer, dirFD int) error { return r.linkAt(dirFD, e.name) })
	})
}

// linkAt makes a hard link to r's file in a directory.
func (r *fileRef) linkAt(dirFD int, name string) error {
	// AT_SYMLINK_FOLLOW follows only the magic link in /proc, which leads to r's file. If that file is itself a symbolic
	// link, the call does not go on to its target.
	return unix.Linkat(unix.AT_FDCWD, r.procPath(), dirFD, name, unix.AT_SYMLINK_FOLLOW)
}

func (fs *fileSystem) Unlink(_ <-chan struct{}, header *fuse.InHeader, name string) fuse.Status {
	return fs.removeEntry(header, name, false)
}

func (fs *fileSystem) Rmdir(_ <-chan struct{}, header *fuse.InHeader, name string) fuse.Status {
	return fs.removeEntry(header, name, true)
}

func (fs *fileSystem) removeEntry(header *fuse.InHeader, name string, wantDir bool) fuse.Status {
	return fs.withRequestEntry(header, name, toWrite, func(_ *node, e *entry) error {
		switch {
		case e.visible == nil:
			return unix.ENOENT
		case wantDir && !e.visible.isDir():
			return unix.ENOTDIR
		case !wantDir && e.visible.isDir():
			return unix.EISDIR
		}
		return fs.remove(e)
	})
}

func (fs *fileSystem) Rename(_ <-chan struct{}, in *fuse.RenameIn, oldName, newName string) fuse.Status {
	return fs.withRequestEntry(&in.InHeader, oldName, toWrite, func(oldParent *node, from *entry) error {
		if n := fs.nodes[in.Newdir]; n != nil && n.export != oldParent.export {
			return unix.EXDEV
		}
		newParent, newDir, err := fs.openDirNode(in.Newdir, toWrite, newName)
		if err != nil {
			return err
		}
		defer newDir.close()

		fs.expectOwnChange(newName)
		err = newDir.withEntry(newName, func(to *entry) error { return fs.renameWithFlags(from, to, in.Flags) })
		if err != nil {
			return err
		}

		newLocation := location{newParent, newName}
		fs.updateLocation(location{oldParent, oldName}, from.dir) // After an exchange, the old name has a file too.
		fs.updateLocation(newLocation, newDir)
		fs.dropCopyIfUnchanged(fs.byLocation[newLocation])
		fs.rescanIfNewRepository(newName, newDir)
		return nil
	})
}

// renameWithFlags moves or exchanges two entries, as the flags of renameat2 ask.
func (fs *fileSystem) renameWithFlags(from, to *entry, flags uint32) error {
	switch {
	case flags == unix.RENAME_EXCHANGE:
		return exchange(from, to)
	case flags == unix.RENAME_NOREPLACE && to.visible != nil:
		return unix.EEXIST
	case flags&^unix.RENAME_NOREPLACE != 0:
		return unix.EINVAL // The remaining flag, RENAME_WHITEOUT, would leave a device file behind.
	}
	return fs.move(from, to)
}

// updateLocation finds the file that is now at a location in the directory d. If that file has a node, updateLocation
// records the location in the node.
func (fs *fileSystem) updateLocation(at location, d *directory) {
	_ = d.withEntry(at.name, func(e *entry) error {
		if e.visible == nil {
			return nil
		}
		if n := fs.byInode[e.visible.inode(d.export)]; n != nil {
			fs.setLocation(n, at)
		}
		return nil
	})
}
