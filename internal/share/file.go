package share

import (
	"errors"
	"io"
	"os"
	"slices"
	"strconv"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// A handle is a file or folder that the guest has open. An [os.File] counts its
// users, so a release that races a write cannot divert it to another file.
type handle struct {
	node *node
	file *os.File
}

// reopen opens for use a file that was found and checked. Only the access mode
// is the guest's to choose, and pipes and devices are never opened.
func (fs *fileSystem) reopen(n *node, r *ref, guestFlags uint32) (*os.File, error) {
	access := int(guestFlags & unix.O_ACCMODE)
	switch {
	case access != unix.O_RDONLY && !n.export.Writable:
		return nil, unix.EROFS
	case n.kind != unix.S_IFREG && n.kind != unix.S_IFDIR:
		return nil, unix.EINVAL
	case n.export.Public && r.stat.Mode&unix.S_IROTH == 0:
		return nil, unix.EACCES
	}
	opened, err := unix.Openat(fd(fs.ownFDs), strconv.Itoa(r.fd), access|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(opened), ""), nil
}

func (fs *fileSystem) addHandle(n *node, file *os.File, out *fuse.OpenOut) {
	h := &handle{n, file}
	n.handles = append(n.handles, h)
	fs.lastID++
	fs.handles[fs.lastID] = h
	out.Fh = fs.lastID
	if n.kind == unix.S_IFREG {
		out.OpenFlags = fuse.FOPEN_KEEP_CACHE
	} else if !n.export.Live {
		out.OpenFlags = fuse.FOPEN_KEEP_CACHE | fuse.FOPEN_CACHE_DIR
	}
}

func (fs *fileSystem) Open(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	return fs.locked(&in.InHeader, func() error {
		n, err := fs.node(in.NodeId, toRead)
		if err != nil {
			return err
		}
		r, err := fs.findToOpen(in.Pid, n)
		if err != nil {
			return err
		}
		defer r.close()
		file, err := fs.reopen(n, r, in.Flags)
		if err == nil {
			fs.addHandle(n, file, out)
		}
		return err
	})
}

// findToOpen makes an open see the host's latest edit at once, where a cache
// would take a second: if the file is not as the guest believes, the guest is
// sent back to look it up again.
func (fs *fileSystem) findToOpen(thread uint32, n *node) (*ref, error) {
	if retry := fs.retries.of(thread); retry != nil {
		defer retry.end()
		return fs.findFor(thread, n)
	}
	if n.pinned != nil || !n.export.Live {
		return n.find()
	}
	r, err := n.byName()
	if err == nil && n.kind == unix.S_IFREG && n.told != (version{}) && n.told != r.version() {
		r.close()
		return nil, unix.ESTALE
	}
	return r, err
}

func (fs *fileSystem) Create(_ <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	return fs.inFolder(&in.InHeader, name, toWrite, func(parent *node, dir *ref) error {
		// O_EXCL follows no link, and opens nothing that was there before.
		flags := int(in.Flags&unix.O_ACCMODE) | unix.O_CREAT | unix.O_EXCL | unix.O_CLOEXEC
		r, err := newRef(unix.Openat(dir.fd, name, flags, permissions(unix.S_IFREG, in.Mode)))
		if err == unix.EEXIST && in.Flags&unix.O_EXCL == 0 {
			return unix.ESTALE // the host made it just now: the guest's retry will open it
		} else if err != nil {
			return err
		}
		n, err := fs.remember(parent.export, parent, name, r, &out.EntryOut)
		if err != nil {
			r.close()
			return err
		}
		fs.addHandle(n, os.NewFile(uintptr(r.fd), ""), &out.OpenOut)
		return nil
	})
}

func (fs *fileSystem) Release(_ <-chan struct{}, in *fuse.ReleaseIn) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	if h := fs.handles[in.Fh]; h != nil {
		delete(fs.handles, in.Fh)
		h.node.handles = slices.DeleteFunc(h.node.handles, func(other *handle) bool { return other == h })
		_ = h.file.Close() // the guest's close has returned already
	}
}

// withFile runs an operation on an open file, outside the lock.
func (fs *fileSystem) withFile(id uint64, want intent, operation func(*os.File) error) fuse.Status {
	fs.mu.Lock()
	h := fs.handles[id]
	if h != nil && want == toWrite {
		h.node.told = version{}
	}
	fs.mu.Unlock()
	if h == nil {
		return fuse.EBADF
	}
	err := operation(h.file)
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return fuse.Status(errno)
	} else if err != nil {
		return fuse.EINVAL
	}
	return fuse.OK
}

func (fs *fileSystem) Read(_ <-chan struct{}, in *fuse.ReadIn, buffer []byte) (fuse.ReadResult, fuse.Status) {
	var size int
	status := fs.withFile(in.Fh, toRead, func(file *os.File) (err error) {
		if size, err = file.ReadAt(buffer, int64(in.Offset)); err == io.EOF {
			return nil
		}
		return err
	})
	return fuse.ReadResultData(buffer[:size]), status
}

func (fs *fileSystem) Write(_ <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	var size int
	status := fs.withFile(in.Fh, toWrite, func(file *os.File) (err error) {
		if size, err = file.WriteAt(data, int64(in.Offset)); size > 0 {
			return nil // a short write: the error will recur for the rest
		}
		return err
	})
	return uint32(size), status
}

func (fs *fileSystem) Fsync(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	return fs.withFile(in.Fh, toRead, (*os.File).Sync)
}

func (fs *fileSystem) Lseek(_ <-chan struct{}, in *fuse.LseekIn, out *fuse.LseekOut) fuse.Status {
	return fs.withFile(in.Fh, toRead, func(file *os.File) error {
		offset, err := file.Seek(int64(in.Offset), int(in.Whence))
		out.Offset = uint64(offset)
		return err
	})
}

func (fs *fileSystem) Fallocate(_ <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	return fs.withFile(in.Fh, toWrite, func(file *os.File) error {
		raw, err := file.SyscallConn()
		if err != nil {
			return err
		}
		var failed error
		err = raw.Control(func(fd uintptr) { failed = unix.Fallocate(int(fd), in.Mode, int64(in.Offset), int64(in.Length)) })
		return errors.Join(err, failed)
	})
}

// Flush is declined, after which the guest's kernel saves itself the round trip.
func (*fileSystem) Flush(<-chan struct{}, *fuse.FlushIn) fuse.Status { return fuse.ENOSYS }
