//go:build linux

package imagedisk

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"syscall"
	"time"

	"github.com/erofs/go-erofs"
	fusefs "github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// Serve serves the files of a disk to a container through FUSE. device is an open /dev/fuse that is already mounted.
// A container has only one user, so every file belongs to user 0. Serve returns at once, and serving goes on in the
// background until the mount is gone.
func Serve(disk io.ReaderAt, device *os.File) error {
	files, err := erofs.Open(disk)
	if err != nil {
		return err
	}
	// The server gets a duplicate of the descriptor, so that it keeps working after device is closed.
	fd, err := unix.FcntlInt(device.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}

	forever := 365 * 24 * time.Hour // The disk never changes.
	options := &fusefs.Options{
		EntryTimeout:    &forever,
		AttrTimeout:     &forever,
		NegativeTimeout: &forever,
		NullPermissions: true,
		MountOptions:    fuse.MountOptions{DisableXAttrs: true, DisableReadDirPlus: true, EnableSymlinkCaching: true},
	}
	root := &servedFile{disk: disk, files: files, path: "."}
	if err := root.readAttributes(); err != nil {
		return err
	}
	// To go-fuse, a mount point of this form means a device that is already mounted.
	server, err := fuse.NewServer(fusefs.NewNodeFS(root, options), fmt.Sprint("/dev/fd/", fd), &options.MountOptions)
	if err != nil {
		return err
	}
	go server.Serve()
	return nil
}

// A servedFile is a file of any type on the disk.
type servedFile struct {
	fusefs.Inode
	disk  io.ReaderAt
	files fs.FS
	path  string
	attr  fuse.Attr
	// start is where a regular file's content lies on the disk. [Writer] stores each file in one piece.
	start int64
}

func (f *servedFile) readAttributes() error {
	info, err := fs.Lstat(f.files, f.path)
	if err != nil {
		return err
	}
	stat := info.Sys().(*erofs.Stat)
	f.attr = fuse.Attr{
		Ino:    uint64(stat.Ino),
		Size:   uint64(stat.Size),
		Blocks: uint64(stat.Size+511) / 512,
		Mtime:  stat.Mtime,
		Mode:   fileType(stat.Mode) | uint32(stat.Mode.Perm()),
		Nlink:  uint32(stat.Nlink),
	}
	// go-erofs tells where the content lies through a method that [fs.FileInfo] does not have.
	if ranges := info.(interface{ DataRange() []erofs.DataRange }).DataRange(); len(ranges) > 0 {
		f.start = ranges[0].Offset
	}
	return nil
}

// fileType returns the type bits of a mode. A container cannot use the image's device files, so they appear as
// named pipes.
func fileType(mode fs.FileMode) uint32 {
	switch mode.Type() {
	case 0: // a regular file
		return unix.S_IFREG
	case fs.ModeDir:
		return unix.S_IFDIR
	case fs.ModeSymlink:
		return unix.S_IFLNK
	default:
		return unix.S_IFIFO
	}
}

func (f *servedFile) Lookup(ctx context.Context, name string, out *fuse.EntryOut) (*fusefs.Inode, syscall.Errno) {
	child := &servedFile{disk: f.disk, files: f.files, path: path.Join(f.path, name)}
	if err := child.readAttributes(); err != nil {
		return nil, unix.ENOENT
	}
	out.Attr = child.attr
	return f.NewInode(ctx, child, fusefs.StableAttr{Mode: child.attr.Mode & unix.S_IFMT, Ino: child.attr.Ino}), 0
}

func (f *servedFile) Getattr(_ context.Context, _ fusefs.FileHandle, out *fuse.AttrOut) syscall.Errno {
	out.Attr = f.attr
	return 0
}

func (f *servedFile) Readdir(context.Context) (fusefs.DirStream, syscall.Errno) {
	entries, err := fs.ReadDir(f.files, f.path)
	if err != nil {
		return nil, unix.EIO
	}
	listing := make([]fuse.DirEntry, len(entries))
	for i, entry := range entries {
		listing[i] = fuse.DirEntry{Name: entry.Name(), Mode: fileType(entry.Type())}
	}
	return fusefs.NewListDirStream(listing), 0
}

func (f *servedFile) Readlink(context.Context) ([]byte, syscall.Errno) {
	target, err := fs.ReadLink(f.files, f.path)
	if err != nil {
		return nil, unix.EIO
	}
	return []byte(target), 0
}

func (f *servedFile) Open(context.Context, uint32) (fusefs.FileHandle, uint32, syscall.Errno) {
	return nil, fuse.FOPEN_KEEP_CACHE, 0
}

func (f *servedFile) Read(
	_ context.Context, _ fusefs.FileHandle, buffer []byte, offset int64,
) (fuse.ReadResult, syscall.Errno) {
	size, err := io.NewSectionReader(f.disk, f.start, int64(f.attr.Size)).ReadAt(buffer, offset)
	if err != nil && err != io.EOF {
		return nil, unix.EIO
	}
	return fuse.ReadResultData(buffer[:size]), 0
}
