//go:build linux

package fileserver

import (
	"errors"
	"io"
	"log"
	"sync"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/workspace/scan"
)

const (
	maxWrite = 1 << 20
	// maxMessage leaves room for the headers around the largest read or write.
	maxMessage = maxWrite + 8192
)

// A fileSystem answers FUSE requests. If it has no method for a request, the answer is ENOSYS, and the guest's kernel
// then manages without that request. File locks, for example, stay inside the guest.
type fileSystem struct {
	fuse.RawFileSystem
	exports []*export
	owners  *ownerTable // nil if no export has an owner table
	// requestScan asks the parent process to scan the live exports for their path rules, and waits for the result.
	requestScan func(force bool) (scan.Result, error)

	// mu guards all the fields below. It also keeps a rename from running between the building
	// of a path and the use of that path. Reads, writes and syncs run without holding mu.
	mu         sync.Mutex
	nodes      map[uint64]*node
	byInode    map[inode]*node
	byLocation map[location]*node
	handles    map[uint64]*handle
	// listedEntries counts the directory entries in the listings of all handles.
	listedEntries int
	// lastID is the ID that was last given to a node or a handle.
	lastID uint64
	// deviceIndexes has a small number for each device of the host that the server has seen.
	deviceIndexes map[uint64]uint64
	retries       retryTable
	watcher       *watcher // nil if the host's changes are not watched
	longCache     longCache

	// These fields belong to [fileSystem.refreshRules].
	lastScan      scan.Result
	rulesExpiry   time.Time
	hasRules      bool
	forceNextScan bool
}

func newFileSystem() *fileSystem {
	return &fileSystem{
		RawFileSystem: fuse.NewDefaultRawFileSystem(),
		nodes:         map[uint64]*node{},
		byInode:       map[inode]*node{},
		byLocation:    map[location]*node{},
		handles:       map[uint64]*handle{},
		deviceIndexes: map[uint64]uint64{},
		longCache:     newLongCache(),
		lastID:        fuse.FUSE_ROOT_ID,
	}
}

// handler returns a function that answers one raw FUSE request, and returns the size of the reply.
func (fs *fileSystem) handler() func(request, reply []byte) int {
	server := fuse.NewProtocolServer(&replayer{fileSystem: fs}, &fuse.MountOptions{
		MaxWrite:             maxWrite,
		MaxBackground:        64,
		EnableSymlinkCaching: true,
		// The host's kernel clears setuid bits when this unprivileged process writes. KILLPRIV_V2 tells the guest that the
		// server takes care of those bits, which saves a request for security.capability before every write.
		ExtraCapabilities:    fuse.CAP_READDIRPLUS_AUTO | fuse.CAP_HANDLE_KILLPRIV_V2,
		DisabledCapabilities: fuse.CAP_PASSTHROUGH | fuse.CAP_ALLOW_IDMAP,
		// go-fuse logs malformed requests, and the guest could send any number of them.
		Logger: log.New(io.Discard, "", 0),
	})
	return func(request, reply []byte) int {
		written, _ := server.HandleRequest([][]byte{request}, [][]byte{reply})
		return written
	}
}

// locked runs an operation under the file system's lock, and turns the operation's error into a FUSE status. The
// guest's kernel retries a request that fails with ESTALE, so locked also notes the thread that is about to retry.
func (fs *fileSystem) locked(header *fuse.InHeader, operation func() error) fuse.Status {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	defer fs.endOwnChanges()

	status := toStatus(operation())
	if status == fuse.Status(unix.ESTALE) {
		fs.retries.expect(header.Pid)
	}
	return status
}

func (fs *fileSystem) StatFs(_ <-chan struct{}, header *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	return fs.locked(header, func() error {
		out.Bsize = 4096
		out.NameLen = unix.NAME_MAX
		n := fs.nodes[header.NodeId]
		if n == nil { // The root of the mount has no node, and no file system of the host behind it.
			return nil
		}

		var stat unix.Statfs_t
		err := unix.Fstatfs(n.export.roots[hostLayer].fd, &stat)
		out.Blocks = stat.Blocks
		out.Bfree = stat.Bfree
		out.Bavail = stat.Bavail
		out.Files = stat.Files
		out.Ffree = stat.Ffree
		out.Bsize = uint32(stat.Bsize)
		out.Frsize = uint32(stat.Frsize)
		return err
	})
}

// toStatus returns the first errno that err wraps as a FUSE status, or EINVAL if err wraps no errno.
func toStatus(err error) fuse.Status {
	if err == nil {
		return fuse.OK
	}
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return fuse.Status(errno)
	}
	return fuse.EINVAL
}
