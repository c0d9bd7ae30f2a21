//go:build linux

package fileserver

import (
	"io"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/scan"
)

// A layer is one of the directory trees that make up an export.
type layer uint8

const (
	hostLayer   layer = iota // the user's own directory
	heldLayer                // the guest's changes that wait for review
	hiddenLayer              // the guest's files at hidden paths
	numLayers
)

// A fileRef is a descriptor of one file in one layer, together with the attributes that the file had when it was opened
// or last refreshed. The descriptor is normally opened with O_PATH, so it identifies the file but cannot read or write
// it.
type fileRef struct {
	fd    int
	layer layer
	stat  unix.Statx_t
	// redacted says that [fileRef.redact] has pointed fd at a copy of the file without its credentials. stat still
	// describes the original, except that its size is the copy's.
	redacted bool
}

// newFileRef returns a fileRef that owns fd, a descriptor of a file in the layer l. If the file's attributes cannot be
// read, newFileRef closes fd and returns the error.
func newFileRef(fd int, l layer) (*fileRef, error) {
	r := &fileRef{fd: fd, layer: l}
	if err := r.refresh(); err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

// dup returns a second reference to the file, with its own descriptor. It reads the attributes again, unless r is
// redacted.
func (r *fileRef) dup() (*fileRef, error) {
	fd, err := unix.FcntlInt(uintptr(r.fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if r.redacted {
		return &fileRef{fd: fd, layer: r.layer, stat: r.stat, redacted: true}, nil
	}
	return newFileRef(fd, r.layer)
}

// refresh reads the file's attributes again. It does nothing if r is redacted, because it would get the copy's
// attributes.
func (r *fileRef) refresh() error {
	if r.redacted {
		return nil
	}
	const flags = unix.AT_EMPTY_PATH | unix.AT_SYMLINK_NOFOLLOW
	return unix.Statx(r.fd, "", flags, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &r.stat)
}

// close closes the descriptor. It does nothing if r is nil.
func (r *fileRef) close() {
	if r != nil {
		_ = unix.Close(r.fd)
	}
}

func (r *fileRef) kind() pathrule.Kind { return kindOf(uint32(r.stat.Mode)) }

// isDir reports whether r refers to a directory. It reports false if r is nil.
func (r *fileRef) isDir() bool { return r != nil && r.kind() == pathrule.Directory }

func kindOf(mode uint32) pathrule.Kind {
	switch mode & unix.S_IFMT {
	case unix.S_IFREG:
		return pathrule.File
	case unix.S_IFDIR:
		return pathrule.Directory
	case unix.S_IFLNK:
		return pathrule.Link
	}
	return pathrule.Special
}

// inode returns the identity of r's file in the export x, which is the key of the file's node in fileSystem.byInode.
func (r *fileRef) inode(x *export) inode {
	return inode{export: x, Inode: scan.InodeOf(&r.stat), kind: r.kind()}
}

// version returns the file's modification time and size, by which the server notices that the content has changed.
func (r *fileRef) version() version {
	return version{mtime: scan.Nanoseconds(r.stat.Mtime), size: r.stat.Size}
}

// ctime returns the file's change time, in nanoseconds since the Unix epoch.
func (r *fileRef) ctime() int64 { return scan.Nanoseconds(r.stat.Ctime) }

// openBeneath opens a path below the directory r. names are the path's components, and with no names it opens r itself.
// It neither follows a symbolic link nor leaves r, so the server uses it for every lookup of a name. If r is nil, the
// error is ENOENT.
func (r *fileRef) openBeneath(names ...string) (*fileRef, error) {
	if r == nil {
		return nil, unix.ENOENT
	}
	if len(names) == 0 {
		return r.dup()
	}

	// The whole path may be longer than one system call accepts, so open it a few names at a time.
	const maxNamesPerCall = unix.PathMax / (unix.NAME_MAX + 1)
	current := r.fd
	for chunk := range slices.Chunk(names, maxNamesPerCall) {
		next, err := unix.Openat2(current, strings.Join(chunk, "/"), &unix.OpenHow{
			Flags:   unix.O_PATH | unix.O_NOFOLLOW | unix.O_CLOEXEC,
			Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS,
		})
		if current != r.fd { // Close the directory that the previous round opened.
			_ = unix.Close(current)
		}
		if err != nil {
			return nil, err
		}
		current = next
	}
	return newFileRef(current, r.layer)
}

// openChild is like openBeneath for one name, but returns nil and no error if no file has that name.
func (r *fileRef) openChild(name string) (*fileRef, error) {
	child, err := r.openBeneath(name)
	if err == unix.ENOENT {
		return nil, nil
	}
	return child, err
}

func (r *fileRef) readLink() (string, error) {
	buffer := make([]byte, unix.PathMax)
	size, err := unix.Readlinkat(r.fd, "", buffer)
	return string(buffer[:max(0, size)]), err
}

// procFDDir is the directory that lists this process's descriptors. Many system calls reject an O_PATH descriptor, so
// the server passes them the descriptor's entry in this directory instead. A confined server cannot reach /proc by its
// path, so [confine] makes /proc/self/fd the working directory, and sets procFDDir to "./".
var procFDDir = "/proc/self/fd/"

// procPath returns a path that leads to r's file whatever has happened to the file's name.
func (r *fileRef) procPath() string { return procFDDir + strconv.Itoa(r.fd) }

// open opens r's file for reading or writing.
func (r *fileRef) open(access int) (*os.File, error) {
	fd, err := unix.Open(r.procPath(), access|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), ""), nil
}

// redact points r's descriptor at an in-memory copy of the file, which must be a git configuration file, with the
// credentials removed. Later edits of the original do not reach the copy.
func (r *fileRef) redact() error {
	const maxSize = 16 << 20
	original, err := r.open(unix.O_RDONLY)
	if err != nil {
		return err
	}
	defer original.Close()

	content, err := io.ReadAll(io.LimitReader(original, maxSize))
	if err != nil {
		return err
	}
	if len(content) == maxSize {
		return unix.EFBIG
	}

	copied, err := fds.MemoryFile("config")
	if err != nil {
		return err
	}
	defer copied.Close()
	size, err := copied.WriteString(pathrule.Redact(string(content)))
	if err != nil {
		return err
	}

	r.redacted = true
	r.stat.Size = uint64(size)
	return unix.Dup3(fdOf(copied), r.fd, unix.O_CLOEXEC)
}

func fdOf(file *os.File) int { return int(file.Fd()) }
