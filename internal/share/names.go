package share

import (
	"strconv"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// This file holds the requests that find, make, move and remove names.

// inFolder runs an operation on one entry of the request's folder.
func (fs *fileSystem) inFolder(header *fuse.InHeader, name string, want intent, operation func(parent *node, dir *ref) error) fuse.Status {
	return fs.locked(header, func() error {
		parent, dir, err := fs.folder(header.NodeId, want, name)
		if err != nil {
			return err
		}
		defer dir.close()
		return operation(parent, dir)
	})
}

func (fs *fileSystem) Lookup(_ <-chan struct{}, header *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	if header.NodeId == fuse.FUSE_ROOT_ID {
		return fs.locked(header, func() error { return fs.lookupExport(name, out) })
	}
	return fs.inFolder(header, name, toRead, func(parent *node, dir *ref) error {
		r, err := dir.beneath(name)
		if err == unix.ENOENT && !parent.export.Live {
			out.SetEntryTimeout(parent.export.validity()) // with no node, this lets the guest cache the absence
			return nil
		} else if err != nil {
			return err
		}
		_, err = fs.remember(parent.export, parent, name, r, out)
		if retry := fs.retries.of(header.Pid); retry != nil {
			retry.found, r = r, retry.found
		}
		r.close()
		return err
	})
}

func (fs *fileSystem) lookupExport(name string, out *fuse.EntryOut) error {
	for _, e := range fs.exports {
		if e.Name == name {
			r, err := dupRef(fd(e.root))
			if err != nil {
				return err
			}
			defer r.close()
			_, err = fs.remember(e, nil, "", r, out)
			return err
		}
	}
	return unix.ENOENT
}

// add makes an entry, and tells the guest of it.
func (fs *fileSystem) add(header *fuse.InHeader, name string, out *fuse.EntryOut, create func(parent *node, dirFD int) error) fuse.Status {
	return fs.inFolder(header, name, toWrite, func(parent *node, dir *ref) error {
		if err := create(parent, dir.fd); err != nil {
			return err
		}
		return fs.lookup(parent, dir, name, out)
	})
}

func (fs *fileSystem) Mkdir(_ <-chan struct{}, in *fuse.MkdirIn, name string, out *fuse.EntryOut) fuse.Status {
	return fs.add(&in.InHeader, name, out, func(_ *node, dirFD int) error {
		return unix.Mkdirat(dirFD, name, permissions(unix.S_IFDIR, in.Mode))
	})
}

func (fs *fileSystem) Mknod(_ <-chan struct{}, in *fuse.MknodIn, name string, out *fuse.EntryOut) fuse.Status {
	return fs.add(&in.InHeader, name, out, func(_ *node, dirFD int) error {
		// The guest's pipes and sockets are only names here: their data stays in its kernel.
		kind := in.Mode & unix.S_IFMT
		if kind != unix.S_IFREG && kind != unix.S_IFIFO && kind != unix.S_IFSOCK {
			return unix.EPERM
		}
		return unix.Mknodat(dirFD, name, kind|permissions(uint16(kind), in.Mode), 0)
	})
}

func (fs *fileSystem) Symlink(_ <-chan struct{}, header *fuse.InHeader, target, name string, out *fuse.EntryOut) fuse.Status {
	return fs.add(header, name, out, func(_ *node, dirFD int) error { return unix.Symlinkat(target, dirFD, name) })
}

func (fs *fileSystem) Link(_ <-chan struct{}, in *fuse.LinkIn, name string, out *fuse.EntryOut) fuse.Status {
	return fs.add(&in.InHeader, name, out, func(parent *node, dirFD int) error {
		old, err := fs.node(in.Oldnodeid, toRead)
		if err != nil {
			return err
		}
		if old.export != parent.export {
			return unix.EXDEV
		}
		r, err := old.byName()
		if err != nil {
			return err
		}
		defer r.close()
		// What is followed is the descriptor's entry in /proc, not a link behind it.
		return unix.Linkat(fd(fs.ownFDs), strconv.Itoa(r.fd), dirFD, name, unix.AT_SYMLINK_FOLLOW)
	})
}

func (fs *fileSystem) Unlink(_ <-chan struct{}, header *fuse.InHeader, name string) fuse.Status {
	return fs.remove(header, name, 0)
}

func (fs *fileSystem) Rmdir(_ <-chan struct{}, header *fuse.InHeader, name string) fuse.Status {
	return fs.remove(header, name, unix.AT_REMOVEDIR)
}

func (fs *fileSystem) remove(header *fuse.InHeader, name string, flags int) fuse.Status {
	return fs.inFolder(header, name, toWrite, func(parent *node, dir *ref) error {
		return fs.displacing(parent, dir, name, func() error { return unix.Unlinkat(dir.fd, name, flags) })
	})
}

// displacing runs a change that may take a file's last name. The guest can have
// found that file a moment ago and be about to open it, so the file is pinned.
func (fs *fileSystem) displacing(parent *node, dir *ref, name string, change func() error) error {
	victim, missing := dir.beneath(name)
	err := change()
	if missing != nil {
		return err
	}
	if n := fs.byInode[victim.inode(parent.export)]; err == nil && n != nil && victim.refresh() == nil && victim.stat.Nlink == 0 {
		n.pin(victim)
	} else {
		victim.close()
	}
	return err
}

func (fs *fileSystem) Rename(_ <-chan struct{}, in *fuse.RenameIn, oldName, newName string) fuse.Status {
	return fs.inFolder(&in.InHeader, oldName, toWrite, func(oldParent *node, oldDir *ref) error {
		if in.Flags&^(unix.RENAME_NOREPLACE|unix.RENAME_EXCHANGE) != 0 {
			return unix.EINVAL // the remaining flag leaves a device file behind
		}
		newParent, newDir, err := fs.folder(in.Newdir, toWrite, newName)
		if err != nil {
			return err
		}
		defer newDir.close()
		if newParent.export != oldParent.export {
			return unix.EXDEV
		}
		err = fs.displacing(newParent, newDir, newName, func() error {
			return unix.Renameat2(oldDir.fd, oldName, newDir.fd, newName, uint(in.Flags))
		})
		if err == nil {
			fs.follow(oldParent, oldDir, oldName)
			fs.follow(newParent, newDir, newName)
		}
		return err
	})
}

// follow gives a name to the node of whatever is there now.
func (fs *fileSystem) follow(parent *node, dir *ref, name string) {
	r, err := dir.beneath(name)
	if err != nil {
		return
	}
	defer r.close()
	if n := fs.byInode[r.inode(parent.export)]; n != nil && n.parent != nil {
		n.parent, n.name = parent, name
	}
}
