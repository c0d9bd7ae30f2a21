//go:build linux

package fileserver

import (
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
)

// describe fills in the attributes that the guest sees for the node's file r, and records what the guest was told.
func (n *node) describe(r *fileRef, out *fuse.Attr) {
	stat := &r.stat
	n.reported = r.version()
	n.hardLinked = stat.Nlink > 1

	*out = fuse.Attr{
		Ino:       n.guestIno,
		Size:      stat.Size,
		Blocks:    stat.Blocks,
		Blksize:   stat.Blksize,
		Mode:      uint32(stat.Mode),
		Nlink:     stat.Nlink,
		Atime:     uint64(stat.Atime.Sec),
		Atimensec: stat.Atime.Nsec,
		Mtime:     uint64(stat.Mtime.Sec),
		Mtimensec: stat.Mtime.Nsec,
		Ctime:     uint64(stat.Ctime.Sec),
		Ctimensec: stat.Ctime.Nsec,
		Owner:     n.owner(r),
	}
	if n.export.ForAll {
		ownerBits := out.Mode & (unix.S_IRUSR | unix.S_IXUSR)
		out.Mode |= ownerBits>>3 | ownerBits>>6 // Copy the bits to the group and to others.
	}
}

// guestInodeNumber returns the inode number that the guest sees for a file of the host. The guest sees all the host's
// devices as one device, so an index for the device is mixed into the high bits to keep the numbers distinct.
func (fs *fileSystem) guestInodeNumber(device, number uint64) uint64 {
	index, seen := fs.deviceIndexes[device]
	if !seen {
		index = uint64(len(fs.deviceIndexes))
		fs.deviceIndexes[device] = index
	}
	return number ^ (index << 48)
}

func (fs *fileSystem) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	if in.NodeId == fuse.FUSE_ROOT_ID {
		out.Attr = fuse.Attr{Ino: fuse.FUSE_ROOT_ID, Mode: unix.S_IFDIR | 0o555, Nlink: 1}
		out.SetTimeout(time.Hour)
		return fuse.OK
	}
	return fs.replyWithAttr(&in.InHeader, toRead, out, func(*node, *fileRef) error { return nil })
}

func (fs *fileSystem) SetAttr(_ <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	changesOwner := in.Valid&(fuse.FATTR_UID|fuse.FATTR_GID) != 0
	changesFile := in.Valid&(fuse.FATTR_MODE|fuse.FATTR_SIZE|fuse.FATTR_ATIME|fuse.FATTR_MTIME) != 0
	if changesOwner {
		status := fs.locked(&in.InHeader, func() error { return fs.chown(in) })
		if !status.Ok() {
			return status
		}
	}

	// Resolving a protected file for a write makes a copy that is held for review. A request that changes only the owner
	// must not make that copy.
	if !changesFile {
		return fs.GetAttr(nil, &fuse.GetAttrIn{InHeader: in.InHeader}, out)
	}
	return fs.replyWithAttr(&in.InHeader, toWrite, out, func(n *node, r *fileRef) error {
		fs.expectOwnChange(n.name)
		truncates := in.Valid&fuse.FATTR_SIZE != 0 && n.kind == pathrule.File
		if !truncates {
			return n.changeAttributes(r, func() error { return fs.applyAttr(n, r, in) })
		}

		// A truncation changes the content, so the history for undo (history.go) records it as a write. That takes a lease,
		// which is the right to write to the file for a short time.
		afterWrite, err := n.beginWrite(r.fd)
		if err != nil {
			return err
		}
		err = fs.applyAttr(n, r, in)
		afterWrite(r.fd)
		if !n.hasWriter() { // Otherwise the lease ends when the writer closes the file.
			n.endLease(r.fd)
		}
		return err
	})
}

// replyWithAttr runs an operation on the file of the request's node, and replies with the file's attributes.
func (fs *fileSystem) replyWithAttr(
	header *fuse.InHeader, want intent, out *fuse.AttrOut, operation func(*node, *fileRef) error,
) fuse.Status {
	return fs.locked(header, func() error {
		n, err := fs.nodeByID(header.NodeId, want)
		if err != nil {
			return err
		}
		r, err := fs.resolve(header.Pid, n, want)
		if err != nil {
			return err
		}

		if r == nil {
			// resolve returns nil for a write to a protected directory of the host, which must not change. Skip the operation,
			// and report success with the directory's present attributes.
			r, err = fs.resolve(header.Pid, n, toRead)
		} else {
			err = operation(n, r)
		}
		defer r.close()
		if err != nil {
			return err
		}

		n.describe(r, &out.Attr)
		out.SetTimeout(fs.grantAttrTTL(n, r))
		return nil
	})
}

// applyAttr sets the mode, the size and the times that a request asks for.
func (fs *fileSystem) applyAttr(n *node, r *fileRef, in *fuse.SetAttrIn) error {
	if mode, ok := in.GetMode(); ok {
		if err := n.chmod(r, mode); err != nil {
			return err
		}
	}
	if size, ok := in.GetSize(); ok {
		if err := fs.truncate(n, r, in, int64(size)); err != nil {
			return err
		}
	}
	if in.Valid&(fuse.FATTR_ATIME|fuse.FATTR_MTIME) != 0 {
		times := []unix.Timespec{
			timeToSet(in.Valid, fuse.FATTR_ATIME, fuse.FATTR_ATIME_NOW, in.Atime, in.Atimensec),
			timeToSet(in.Valid, fuse.FATTR_MTIME, fuse.FATTR_MTIME_NOW, in.Mtime, in.Mtimensec),
		}
		if err := unix.UtimesNano(r.procPath(), times); err != nil {
			return err
		}
	}
	return r.refresh()
}

func (n *node) chmod(r *fileRef, mode uint32) error {
	if n.kind == pathrule.Link {
		return unix.EOPNOTSUPP
	}
	if err := n.keepOwnerReadable(r, mode); err != nil {
		return err
	}
	return unix.Chmod(r.procPath(), allowedMode(r.layer, n.kind, mode))
}

func (fs *fileSystem) truncate(n *node, r *fileRef, in *fuse.SetAttrIn, size int64) error {
	// A file that is open for writing can be truncated even if it has been made read-only since it was opened.
	if id, ok := in.GetFh(); ok {
		h := fs.handles[id]
		if h != nil && h.node == n && h.isWritable() {
			return unix.Ftruncate(fdOf(h.file), size)
		}
	}

	file, err := n.open(r, unix.O_WRONLY)
	if err != nil {
		return err
	}
	defer file.Close()
	return unix.Ftruncate(fdOf(file), size)
}

// timeToSet returns the access time or the modification time to pass to utimensat. valid has the request's flags.
// Unless valid has setFlag, the time stays unchanged. If valid also has nowFlag, the time is set to the current time.
func timeToSet(valid, setFlag, nowFlag uint32, seconds uint64, nanoseconds uint32) unix.Timespec {
	switch {
	case valid&setFlag == 0:
		return unix.Timespec{Nsec: unix.UTIME_OMIT}
	case valid&nowFlag != 0:
		return unix.Timespec{Nsec: unix.UTIME_NOW}
	}
	return unix.Timespec{Sec: int64(seconds), Nsec: int64(nanoseconds)}
}

func (fs *fileSystem) Readlink(_ <-chan struct{}, header *fuse.InHeader) ([]byte, fuse.Status) {
	var target []byte
	status := fs.replyWithAttr(header, toRead, &fuse.AttrOut{}, func(_ *node, r *fileRef) error {
		link, err := r.readLink()
		target = []byte(link)
		return err
	})
	return target, status
}
