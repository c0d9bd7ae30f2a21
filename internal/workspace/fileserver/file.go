//go:build linux

package fileserver

import (
	"errors"
	"io"
	"os"
	"slices"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
)

// This file answers the requests that open, read, write and close files.

// A handle is a file or directory that the guest has open.
type handle struct {
	node *node
	// file is an [os.File] and not a bare descriptor, because a write runs outside the lock and may race with a release.
	// An os.File keeps its descriptor open until the write ends, so the number cannot be reused for another file.
	file *os.File
	// access is O_RDONLY, O_WRONLY or O_RDWR.
	access int
	// wrote says that the guest has written through this handle, or through a closed handle of the same node.
	wrote bool
	// patch changes the name of an executable's dynamic loader in what the guest reads (loader.go). It is usually empty.
	patch patch
	// listing has the entries of a directory that the guest is reading.
	listing []fuse.DirEntry
}

func (h *handle) isWritable() bool { return h.access != unix.O_RDONLY }

// accessOf returns the access mode in the flags of a guest's open, and the intent that the mode implies.
func accessOf(guestFlags uint32) (int, intent) {
	access := int(guestFlags & unix.O_ACCMODE)
	if access == unix.O_RDONLY {
		return access, toRead
	}
	return access, toWrite
}

// open opens the node's file r, which has been resolved and checked, for reading or writing. The
// guest chooses only the access mode, and pipes and devices are never opened.
func (n *node) open(r *fileRef, access int) (*os.File, error) {
	if n.kind != pathrule.File && n.kind != pathrule.Directory {
		return nil, unix.EINVAL
	}
	if n.export.Public && r.stat.Mode&unix.S_IROTH == 0 {
		return nil, unix.EACCES
	}
	return r.open(access)
}

func (n *node) hasWriter() bool { return slices.ContainsFunc(n.handles, (*handle).isWritable) }

// reopenHandles moves all the node's handles to the file r. If reopenHandles fails, no handle has moved.
func (n *node) reopenHandles(r *fileRef) error {
	files := make([]*os.File, 0, len(n.handles))
	for _, h := range n.handles {
		file, err := r.open(h.access)
		if err != nil {
			for _, opened := range files {
				_ = opened.Close()
			}
			return err
		}
		files = append(files, file)
	}

	for i, h := range n.handles {
		_ = h.file.Close()
		h.file = files[i]
	}
	return nil
}

// addHandle makes a handle for an open file, and tells the guest in out what it may keep cached.
func (fs *fileSystem) addHandle(n *node, file *os.File, access int, out *fuse.OpenOut) {
	h := &handle{node: n, file: file, access: access}
	if loader := n.export.Loader; loader.From != "" && n.kind == pathrule.File {
		h.patch = loaderPatch(file, loader)
	}
	n.handles = append(n.handles, h)
	fs.refreshIfKeptOpen(n)
	fs.lastID++
	fs.handles[fs.lastID] = h
	out.Fh = fs.lastID

	switch {
	case n.hasStalePages: // Set no flag: without FOPEN_KEEP_CACHE, the guest drops its cached pages.
		n.hasStalePages = false
	case n.kind == pathrule.File:
		out.OpenFlags = fuse.FOPEN_KEEP_CACHE
	case !n.export.Live: // a directory that the host does not change
		out.OpenFlags = fuse.FOPEN_KEEP_CACHE | fuse.FOPEN_CACHE_DIR
	default:
		out.OpenFlags = fs.listingFlags(n)
	}
}

func (fs *fileSystem) Open(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	return fs.locked(&in.InHeader, func() error {
		access, want := accessOf(in.Flags)
		n, err := fs.nodeByID(in.NodeId, want)
		if err != nil {
			return err
		}
		if want == toWrite && n.kind != pathrule.File {
			return unix.EINVAL
		}

		r, err := fs.resolveForOpen(in.Pid, n, want)
		if err != nil {
			return err
		}
		defer r.close()

		file, err := n.open(r, access)
		if err != nil {
			return err
		}
		fs.addHandle(n, file, access, out)
		return nil
	})
}

// resolveForOpen is like resolve, but makes sure that an open sees the host's latest edit, although the guest may cache
// attributes for a second. If the file has changed since the guest was last told its attributes, the error is ESTALE,
// which makes the guest look the file up again. The guest retries only once, so its second try skips this check.
func (fs *fileSystem) resolveForOpen(thread uint32, n *node, want intent) (*fileRef, error) {
	if retry := fs.retries.find(thread); retry != nil { // This is the second try.
		defer retry.end()
		return fs.resolve(thread, n, want)
	}
	if n.pinned != nil || !n.export.Live { // The file has no name to look up, or the host does not edit it.
		return fs.resolve(thread, n, want)
	}

	r, err := fs.resolveByPath(n, want)
	if err != nil {
		return nil, err
	}
	hostHasEdited := !n.writtenSinceReport() && n.reported != r.version()
	if n.kind == pathrule.File && hostHasEdited {
		r.close()
		return nil, unix.ESTALE
	}
	return r, nil
}

func (fs *fileSystem) Create(_ <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	return fs.withRequestEntry(&in.InHeader, name, toWrite, func(parent *node, e *entry) error {
		access, _ := accessOf(in.Flags)
		r, err := e.createAndOpen(access, in.Mode)
		if err == unix.EEXIST && in.Flags&unix.O_EXCL == 0 {
			return unix.ESTALE // The host has just made the file, and the guest's retry will open it.
		}
		if err != nil {
			return err
		}

		at := location{parent, name}
		delete(fs.byLocation, at) // The new file must not take over the node of an earlier file with this name.
		parent.export.assignToCreator(r, in.Owner, e.dir)
		n, err := fs.register(parent.export, at, r, &out.EntryOut)
		if err != nil {
			r.close()
			return err
		}
		fs.addHandle(n, os.NewFile(uintptr(r.fd), ""), access, &out.OpenOut)
		n.startLease(r.fd) // The history for undo grants a lease to write with the creation (history.go).
		return nil
	})
}

// createAndOpen makes a regular file at the entry. The descriptor in the result is open with the given access.
func (e *entry) createAndOpen(access int, mode uint32) (*fileRef, error) {
	var r *fileRef
	change := checkpoint.Change{Op: checkpoint.Create, StaysOpen: true}
	err := e.createAs(change, pathrule.File, func(target layer, dirFD int) error {
		// With O_EXCL, the call follows no symbolic link and opens nothing that was there before.
		flags := access | unix.O_CREAT | unix.O_EXCL | unix.O_CLOEXEC
		fd, err := unix.Openat(dirFD, e.name, flags, allowedMode(target, pathrule.File, mode))
		if err != nil {
			return err
		}
		r, err = newFileRef(fd, target)
		return err
	})
	return r, err
}

func (fs *fileSystem) Release(_ <-chan struct{}, in *fuse.ReleaseIn) {
	fs.mu.Lock()
	defer fs.mu.Unlock()

	h := fs.handles[in.Fh]
	if h == nil {
		return
	}
	if fs.watcher != nil && h.isWritable() {
		// Read the pending inotify events while the handle still exists. Without a writable handle, the events from the
		// guest's own writes would be taken for edits by the host.
		fs.drainInotify()
	}

	n := h.node
	isLastHandle := len(n.handles) == 1
	if h.isWritable() || isLastHandle {
		n.endLease(fdOf(h.file)) // From now on, the history for undo counts any change of the file as the host's.
	}
	delete(fs.handles, in.Fh)
	fs.listedEntries -= len(h.listing)
	n.handles = slices.DeleteFunc(n.handles, func(other *handle) bool { return other == h })
	_ = h.file.Close() // The guest's close has already returned, so nobody can be told of an error.

	if !h.wrote {
		return
	}
	if len(n.handles) > 0 {
		// Pass the flag on, so that the last handle to close checks whether a held copy is still needed.
		n.handles[0].wrote = true
		return
	}
	fs.dropCopyIfUnchanged(n)
}

// withOpenFile runs an operation on the file of a handle, outside the file system's lock.
func (fs *fileSystem) withOpenFile(handleID uint64, want intent, operation func(*os.File) error) fuse.Status {
	_, file, done, err := fs.beginIO(handleID, want)
	if err != nil {
		return toStatus(err)
	}
	defer done()
	return toStatus(operation(file))
}

// beginIO checks that a handle may be used as the request intends, and returns the handle and its present file. If
// beginIO succeeds, the caller must call done when the read or write is over.
func (fs *fileSystem) beginIO(handleID uint64, want intent) (h *handle, file *os.File, done func(), err error) {
	fs.mu.Lock()
	defer fs.mu.Unlock()

	h = fs.handles[handleID]
	if h == nil || (want == toWrite && !h.isWritable()) {
		return nil, nil, nil, unix.EBADF
	}
	n, file := h.node, h.file
	if want == toRead {
		n.inFlight.Add(1)
		return h, file, n.inFlight.Done, nil
	}

	// The host may have renamed or linked the file to a protected path since the guest opened the file.
	if err := fs.refreshRules(n.export, want); err != nil {
		return nil, nil, nil, err
	}
	if fs.isProtectedInode(n.Inode) {
		return nil, nil, nil, unix.EPERM
	}
	fd := fdOf(file)
	afterWrite, err := n.beginWrite(fd)
	if err != nil {
		return nil, nil, nil, err
	}
	n.reported = version{} // This makes [node.writtenSinceReport] true.
	h.wrote = true
	n.inFlight.Add(1)
	return h, file, func() {
		afterWrite(fd) // fd is still open: Release ends the node's lease first, which waits for this call.
		n.inFlight.Done()
	}, nil
}

func (fs *fileSystem) Read(_ <-chan struct{}, in *fuse.ReadIn, buffer []byte) (fuse.ReadResult, fuse.Status) {
	h, file, done, err := fs.beginIO(in.Fh, toRead)
	if err != nil {
		return fuse.ReadResultData(nil), toStatus(err)
	}
	defer done()

	size, err := file.ReadAt(buffer, int64(in.Offset))
	if err == io.EOF {
		err = nil
	}
	h.patch.apply(buffer[:size], int64(in.Offset))
	return fuse.ReadResultData(buffer[:size]), toStatus(err)
}

func (fs *fileSystem) Write(_ <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	var size int
	status := fs.withOpenFile(in.Fh, toWrite, func(file *os.File) error {
		var err error
		size, err = file.WriteAt(data, int64(in.Offset))
		if size > 0 {
			return nil // After a short write, the error recurs when the guest writes the rest.
		}
		return err
	})
	return uint32(size), status
}

func (fs *fileSystem) Fsync(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	return fs.withOpenFile(in.Fh, toRead, (*os.File).Sync)
}

func (fs *fileSystem) Lseek(_ <-chan struct{}, in *fuse.LseekIn, out *fuse.LseekOut) fuse.Status {
	return fs.withOpenFile(in.Fh, toRead, func(file *os.File) error {
		offset, err := file.Seek(int64(in.Offset), int(in.Whence))
		out.Offset = uint64(offset)
		return err
	})
}

func (fs *fileSystem) Fallocate(_ <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	return fs.withOpenFile(in.Fh, toWrite, func(file *os.File) error {
		raw, err := file.SyscallConn()
		if err != nil {
			return err
		}
		var fallocateErr error
		err = raw.Control(func(fd uintptr) {
			fallocateErr = unix.Fallocate(int(fd), in.Mode, int64(in.Offset), int64(in.Length))
		})
		return errors.Join(err, fallocateErr)
	})
}

// Flush answers ENOSYS. The guest's kernel then sends no more flushes, which saves a round trip at each close.
func (*fileSystem) Flush(<-chan struct{}, *fuse.FlushIn) fuse.Status { return fuse.ENOSYS }
