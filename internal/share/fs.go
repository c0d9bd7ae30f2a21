// Package share serves folders of the host to a guest, as the subfolders of one
// virtiofs device, or for a container of one FUSE mount.
//
// Requests come from a hostile kernel, so none is trusted to be well formed or
// to respect a mount option. Every access resolves from the root of its export
// without following a link, and the server runs in a process that the host's
// kernel shuts out of everything else.
//
// A live export has two private layers beside the host's folder, which take the
// guest's writes to held and to hidden paths.
package share

import (
	"errors"
	"io"
	"log"
	"sync"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guard"
	"github.com/vivarium-sandbox/vivarium/internal/survey"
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
	// Live says that these are the user's files: the host edits them while the guest
	// runs, and each path is classed.
	Live bool `json:"live,omitempty"`
	// Objects says that it is a folder of git's objects, to which no rule of a share applies.
	Objects bool `json:"objects,omitempty"`
	// Held and Hidden are the folders of the private layers. A writable export has both, and Bases.
	Held   string `json:"held,omitempty"`
	Hidden string `json:"hidden,omitempty"`
	// Bases is where the server notes which version of a file of the host's each held one parted from.
	Bases string `json:"bases,omitempty"`
	// Only, if not nil, lists the only entries of its top folder that are served.
	Only []string `json:"only,omitempty"`
	// Public serves only what any user of the host could read.
	Public bool `json:"public,omitempty"`
	// ForAll lets every user of the guest read what the owner can, whatever the host's umask.
	ForAll bool `json:"for_all,omitempty"`
}

type export struct {
	Export
	roots [layers]*ref
	bases *ref
	state guard.State
	hides bool // whether anything can be hidden
	// made counts the folders that were made to put something in.
	made int
	// holding is told of each path at which something is about to be held.
	holding func(path string)
}

// Lag is how long a guest may go on believing what it has learnt of a live file.
const Lag = time.Second

// validity is how long the guest may trust what it has learnt about a file.
func (e *export) validity() time.Duration {
	if e.Live {
		return Lag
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
	// survey waits for the runner's look at the live exports.
	survey func(atOnce bool) (survey.Result, error)

	// mu guards all below, and keeps a rename from running between the building
	// of a path and its use. Reads, writes and syncs run outside it.
	mu      sync.Mutex
	nodes   map[uint64]*node
	byInode map[inode]*node
	byPlace map[place]*node
	handles map[uint64]*handle
	listed  int // entries that the handles hold
	lastID  uint64
	devices map[uint64]uint64 // a small number for each device seen
	retries retries
	watcher *watcher // nil if there is none

	surveyed               survey.Result
	rulesExpire            time.Time
	hasRules, surveyAtOnce bool
}

func newFileSystem() *fileSystem {
	return &fileSystem{
		RawFileSystem: fuse.NewDefaultRawFileSystem(),
		nodes:         map[uint64]*node{},
		byInode:       map[inode]*node{},
		byPlace:       map[place]*node{},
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
	defer fs.endOwnChanges()
	status := toStatus(operation())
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
		err := unix.Fstatfs(n.export.roots[onHost].fd, &stat)
		out.Blocks, out.Bfree, out.Bavail, out.Files, out.Ffree = stat.Blocks, stat.Bfree, stat.Bavail, stat.Files, stat.Ffree
		out.Bsize, out.Frsize = uint32(stat.Bsize), uint32(stat.Frsize)
		return err
	})
}

func toStatus(err error) fuse.Status {
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return fuse.Status(errno)
	} else if err != nil {
		return fuse.EINVAL
	}
	return fuse.OK
}
