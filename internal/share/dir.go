package share

import (
	"io"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

func (fs *fileSystem) OpenDir(cancel <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	if in.NodeId == fuse.FUSE_ROOT_ID {
		return fuse.EACCES // the guest is told the names of its exports
	}
	return fs.Open(cancel, in, out)
}

func (fs *fileSystem) ReleaseDir(in *fuse.ReleaseIn) { fs.Release(nil, in) }

func (fs *fileSystem) FsyncDir(cancel <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	return fs.Fsync(cancel, in)
}

func (fs *fileSystem) ReadDir(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return fs.list(in, func(_ *node, _ *ref, entry fuse.DirEntry) bool { return out.AddDirEntry(entry) })
}

func (fs *fileSystem) ReadDirPlus(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return fs.list(in, func(parent *node, dir *ref, entry fuse.DirEntry) bool {
		found := out.AddDirLookupEntry(entry)
		if found != nil && checkName(entry.Name) == nil {
			// An entry without attributes is valid, and the guest then asks for them.
			_ = fs.lookup(parent, dir, entry.Name, found)
		}
		return found != nil
	})
}

// list passes a folder's entries to add, from the request's offset, until one
// does not fit.
func (fs *fileSystem) list(in *fuse.ReadIn, add func(parent *node, dir *ref, entry fuse.DirEntry) bool) fuse.Status {
	return fs.locked(&in.InHeader, func() error {
		h := fs.handles[in.Fh]
		if h == nil {
			return unix.EBADF
		}
		// A folder that the host has moved out of the export is listed no further.
		parent, dir, err := fs.folder(h.node.id, toRead)
		if err != nil {
			return err
		}
		defer dir.close()
		if _, err := unix.Seek(fd(h.file), int64(in.Offset), io.SeekStart); err != nil {
			return err
		}
		buffer := make([]byte, in.Size) // the kernel's entries are smaller than FUSE's
		size, err := unix.Getdents(fd(h.file), buffer)
		if err != nil {
			return err
		}
		for rest := buffer[:size]; len(rest) > 0; {
			var entry fuse.DirEntry
			rest = rest[entry.Parse(rest):]
			entry.Ino = fs.guestNumber(parent.device, entry.Ino)
			if !add(parent, dir, entry) {
				break
			}
		}
		return nil
	})
}
