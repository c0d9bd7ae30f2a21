package share

import (
	"strconv"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// describe fills in what the guest sees of a file.
func (fs *fileSystem) describe(n *node, r *ref, out *fuse.Attr) {
	s := &r.stat
	n.told = r.version()
	*out = fuse.Attr{
		Ino: fs.guestNumber(n.device, n.number), Size: s.Size, Blocks: s.Blocks, Blksize: s.Blksize,
		Mode: uint32(s.Mode), Nlink: s.Nlink,
		Atime: uint64(s.Atime.Sec), Atimensec: s.Atime.Nsec,
		Mtime: uint64(s.Mtime.Sec), Mtimensec: s.Mtime.Nsec,
		Ctime: uint64(s.Ctime.Sec), Ctimensec: s.Ctime.Nsec,
		Owner: fuse.Owner{Uid: n.export.Owner, Gid: n.export.Owner},
	}
}

// guestNumber keeps inode numbers distinct in the guest, where all the host's
// devices appear as one.
func (fs *fileSystem) guestNumber(device, number uint64) uint64 {
	index, seen := fs.devices[device]
	if !seen {
		index = uint64(len(fs.devices))
		fs.devices[device] = index
	}
	return number ^ index<<48
}

// permissions returns the bits of a mode that may land on the host: no file
// there runs as its owner or group on the guest's word.
func permissions(kind uint16, mode uint32) uint32 {
	if kind == unix.S_IFDIR {
		return mode & (0o777 | unix.S_ISVTX | unix.S_ISGID)
	}
	return mode & 0o777
}

func (fs *fileSystem) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	if in.NodeId == fuse.FUSE_ROOT_ID {
		out.Attr = fuse.Attr{Ino: fuse.FUSE_ROOT_ID, Mode: unix.S_IFDIR | 0o555, Nlink: 1}
		out.SetTimeout(time.Hour)
		return fuse.OK
	}
	return fs.withAttributes(&in.InHeader, toRead, out, func(*node, *ref) error { return nil })
}

func (fs *fileSystem) SetAttr(_ <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	// A change of owner succeeds and does nothing: the owner is a fiction, and
	// tar and cp fail without it.
	return fs.withAttributes(&in.InHeader, toWrite, out, func(n *node, r *ref) error {
		self := strconv.Itoa(r.fd)
		if mode, set := in.GetMode(); set {
			if n.kind == unix.S_IFLNK {
				return unix.EOPNOTSUPP
			}
			if err := unix.Fchmodat(fd(fs.ownFDs), self, permissions(n.kind, mode), 0); err != nil {
				return err
			}
		}
		if size, set := in.GetSize(); set {
			if err := fs.truncate(n, r, in, int64(size)); err != nil {
				return err
			}
		}
		if in.Valid&(fuse.FATTR_ATIME|fuse.FATTR_MTIME) != 0 {
			times := []unix.Timespec{
				timeToSet(in.Valid, fuse.FATTR_ATIME, fuse.FATTR_ATIME_NOW, in.Atime, in.Atimensec),
				timeToSet(in.Valid, fuse.FATTR_MTIME, fuse.FATTR_MTIME_NOW, in.Mtime, in.Mtimensec),
			}
			if err := unix.UtimesNanoAt(fd(fs.ownFDs), self, times, 0); err != nil {
				return err
			}
		}
		return r.refresh()
	})
}

// withAttributes applies change to a node, and replies with its attributes.
func (fs *fileSystem) withAttributes(header *fuse.InHeader, want intent, out *fuse.AttrOut, change func(*node, *ref) error) fuse.Status {
	return fs.locked(header, func() error {
		n, err := fs.node(header.NodeId, want)
		if err != nil {
			return err
		}
		r, err := fs.findFor(header.Pid, n)
		if err != nil {
			return err
		}
		defer r.close()
		if err := change(n, r); err != nil {
			return err
		}
		fs.describe(n, r, &out.Attr)
		out.SetTimeout(n.export.validity())
		return nil
	})
}

// findFor finds a node for a thread, which may be on its second try.
func (fs *fileSystem) findFor(thread uint32, n *node) (*ref, error) {
	r, err := n.find()
	if retry := fs.retries.of(thread); err != nil && retry != nil && retry.found != nil && retry.found.inode(n.export) == n.inode {
		return dupRef(retry.found.fd)
	}
	return r, err
}

func (fs *fileSystem) truncate(n *node, r *ref, in *fuse.SetAttrIn, size int64) error {
	// An open file can be truncated whatever its mode is by now.
	if id, set := in.GetFh(); set {
		if h := fs.handles[id]; h != nil && h.node == n {
			return unix.Ftruncate(fd(h.file), size)
		}
	}
	file, err := fs.reopen(n, r, unix.O_WRONLY)
	if err != nil {
		return err
	}
	defer file.Close()
	return unix.Ftruncate(fd(file), size)
}

func timeToSet(valid, given, now uint32, seconds uint64, nanoseconds uint32) unix.Timespec {
	switch {
	case valid&given == 0:
		return unix.Timespec{Nsec: unix.UTIME_OMIT}
	case valid&now != 0:
		return unix.Timespec{Nsec: unix.UTIME_NOW}
	}
	return unix.Timespec{Sec: int64(seconds), Nsec: int64(nanoseconds)}
}

func (fs *fileSystem) Readlink(_ <-chan struct{}, header *fuse.InHeader) (target []byte, status fuse.Status) {
	status = fs.withAttributes(header, toRead, &fuse.AttrOut{}, func(_ *node, r *ref) error {
		buffer := make([]byte, unix.PathMax)
		size, err := unix.Readlinkat(r.fd, "", buffer)
		target = buffer[:max(0, size)]
		return err
	})
	return target, status
}
