// Package share serves folders of the host to a guest, as the subfolders of one
// virtiofs device.
//
// Requests come from a hostile kernel, so none is trusted to be well formed or
// to respect a mount option. Every access resolves from the root of its export
// without following a link, and the server runs in a process that the host's
// kernel shuts out of everything else.
package share

import (
	"io"
	"log"
	"os"
	"sync"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// An Export is a folder, or a single read-only file, that the guest may see.
type Export struct {
	// Name is the export's name at the root of the device.
	Name string `json:"name"`
	// Path is absolute, and has no symbolic links in it.
	Path     string `json:"path"`
	Writable bool   `json:"writable,omitempty"`
	// Owner is the user and group that own every file, as the guest sees it.
	Owner uint32 `json:"owner"`
	// Live says that the host edits these files while the guest runs.
	Live bool `json:"live,omitempty"`
	// Public serves only what any user of the host could read.
	Public bool `json:"public,omitempty"`
}

type export struct {
	Export
	root *os.File // an O_PATH descriptor
}

// validity is how long the guest may trust what it has learnt about a file.
func (e *export) validity() time.Duration {
	if e.Live {
		return time.Second
	}
	return time.Hour
}

const (
	maxWrite = 1 << 20
	// maxMessage leaves room for the headers around the largest read or write.
	maxMessage = maxWrite + 8192
)

// fileSystem answers FUSE requests. What it leaves out is answered with ENOSYS,
// which makes the guest's kernel do without: locks, for one, stay in the guest.
type fileSystem struct {
	fuse.RawFileSystem
	exports []*export
	// ownFDs is /proc/self/fd, by which a checked descriptor is opened for use.
	ownFDs *os.File

	// mu guards all below, and keeps a rename from running between the building
	// of a path and its use. Reads, writes and syncs run outside it.
	mu      sync.Mutex
	nodes   map[uint64]*node
	byInode map[inode]*node
	handles map[uint64]*handle
	lastID  uint64
	devices map[uint64]uint64 // a small number for each device seen
	retries retries
}

func newFileSystem(exports []*export, ownFDs *os.File) *fileSystem {
	return &fileSystem{
		RawFileSystem: fuse.NewDefaultRawFileSystem(),
		exports:       exports,
		ownFDs:        ownFDs,
		nodes:         map[uint64]*node{},
		byInode:       map[inode]*node{},
		handles:       map[uint64]*handle{},
		devices:       map[uint64]uint64{},
		lastID:        fuse.FUSE_ROOT_ID,
	}
}

// handler returns the function that answers one raw FUSE request.
func (fs *fileSystem) handler() func(request, reply []byte) int {
	server := fuse.NewProtocolServer(fs, &fuse.MountOptions{
		MaxWrite:             maxWrite,
		MaxBackground:        64,
		DisableXAttrs:        true,
		EnableSymlinkCaching: true,
		ExtraCapabilities:    fuse.CAP_READDIRPLUS_AUTO,
		DisabledCapabilities: fuse.CAP_PASSTHROUGH | fuse.CAP_ALLOW_IDMAP,
		// What it logs is the guest's mistakes, as often as the guest likes.
		Logger: log.New(io.Discard, "", 0),
	})
	return func(request, reply []byte) int {
		written, _ := server.HandleRequest([][]byte{request}, [][]byte{reply})
		return written
	}
}

// locked runs an operation under the lock, and turns its error into a reply.
func (fs *fileSystem) locked(header *fuse.InHeader, operation func() error) fuse.Status {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	status := fuse.ToStatus(operation())
	if status == fuse.Status(unix.ESTALE) {
		fs.retries.expect(header.Pid)
	}
	return status
}

func (fs *fileSystem) StatFs(_ <-chan struct{}, header *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	return fs.locked(header, func() error {
		out.Bsize, out.NameLen = 4096, unix.NAME_MAX
		n := fs.nodes[header.NodeId]
		if n == nil {
			return nil
		}
		var stat unix.Statfs_t
		err := unix.Fstatfs(fd(n.export.root), &stat)
		out.Blocks, out.Bfree, out.Bavail, out.Files, out.Ffree = stat.Blocks, stat.Bfree, stat.Bavail, stat.Files, stat.Ffree
		out.Bsize, out.Frsize = uint32(stat.Bsize), uint32(stat.Frsize)
		return err
	})
}

func fd(file *os.File) int { return int(file.Fd()) }
