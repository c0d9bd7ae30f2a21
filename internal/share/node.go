package share

import (
	"cmp"
	"slices"
	"strings"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// maxNodes bounds the memory that a guest can make the server use.
const maxNodes = 1 << 22

// A node is a file that the guest knows. It holds a name rather than a
// descriptor, so the guest can know more files than a process may have open.
type node struct {
	id uint64
	inode
	parent  *node // nil at the root of an export
	name    string
	lookups uint64
	// told is the content that the guest last heard of. It is zero after the
	// guest's own writes.
	told version
	// pinned keeps a file that the guest has deleted, until the guest forgets it.
	pinned  *ref
	handles []*handle
}

// An inode identifies a file. Birth time and type tell apart two files that had
// the same number one after the other.
type inode struct {
	export         *export
	device, number uint64
	born           int64
	kind           uint16
}

type version struct {
	modified int64
	size     uint64
}

// A ref is an O_PATH descriptor, with what it led to when it was opened.
type ref struct {
	fd   int
	stat unix.Statx_t
}

// newRef takes the result of a call that opens a descriptor.
func newRef(fd int, err error) (*ref, error) {
	if err != nil {
		return nil, err
	}
	r := &ref{fd: fd}
	if err := r.refresh(); err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

func dupRef(fd int) (*ref, error) { return newRef(unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)) }

func (r *ref) refresh() error {
	return unix.Statx(r.fd, "", unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &r.stat)
}

func (r *ref) close() {
	if r != nil {
		_ = unix.Close(r.fd)
	}
}

func (r *ref) inode(e *export) inode {
	s := &r.stat
	return inode{e, unix.Mkdev(s.Dev_major, s.Dev_minor), s.Ino, nanoseconds(s.Btime), s.Mode & unix.S_IFMT}
}

func (r *ref) version() version { return version{nanoseconds(r.stat.Mtime), r.stat.Size} }

func nanoseconds(t unix.StatxTimestamp) int64 { return t.Sec*1e9 + int64(t.Nsec) }

// beneath opens a path below r. It is the only way that a name becomes a
// descriptor: it neither follows a link nor leaves r.
func (r *ref) beneath(path string) (*ref, error) {
	return newRef(unix.Openat2(r.fd, path, &unix.OpenHow{
		Flags:   unix.O_PATH | unix.O_NOFOLLOW | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS,
	}))
}

// checkName refuses all but the name of one entry in a folder.
func checkName(name string) error {
	switch {
	case name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\x00"):
		return unix.EINVAL
	case len(name) > unix.NAME_MAX:
		return unix.ENAMETOOLONG
	}
	return nil
}

// segments returns the node's path within its export, in pieces that the kernel
// takes in one call. The host's renames can leave parents in a circle.
func (n *node) segments() ([]string, error) {
	const deepest = 8192
	var names []string
	for at := n; at.parent != nil; at = at.parent {
		if names = append(names, at.name); len(names) > deepest {
			return nil, unix.ESTALE
		}
	}
	slices.Reverse(names)
	var segments []string
	for chunk := range slices.Chunk(names, unix.PathMax/(unix.NAME_MAX+1)) {
		segments = append(segments, strings.Join(chunk, "/"))
	}
	return segments, nil
}

// byName finds the node at its path. If the host has put something else there,
// the error is ESTALE, on which the guest's kernel looks the path up afresh.
func (n *node) byName() (*ref, error) {
	segments, err := n.segments()
	if err != nil {
		return nil, err
	}
	root := &ref{fd: fd(n.export.root)}
	if len(segments) == 0 {
		return dupRef(root.fd)
	}
	at := root
	for _, segment := range segments {
		next, err := at.beneath(segment)
		if at != root {
			at.close()
		}
		switch err {
		case nil:
			at = next
		case unix.ENOENT, unix.ENOTDIR, unix.ELOOP, unix.EXDEV:
			return nil, unix.ESTALE
		default:
			return nil, err
		}
	}
	if at.inode(n.export) != n.inode {
		at.close()
		return nil, unix.ESTALE
	}
	return at, nil
}

// find is like byName, but also finds a file that has outlived its name.
func (n *node) find() (*ref, error) {
	r, err := n.byName()
	switch {
	case err == nil:
		return r, nil
	case n.pinned != nil:
		return dupRef(n.pinned.fd)
	case len(n.handles) > 0:
		return dupRef(fd(n.handles[0].file))
	}
	return nil, err
}

func (n *node) pin(r *ref) {
	n.pinned.close()
	n.pinned = r
}

// An intent is what a request means to do with a node.
type intent bool

const (
	toRead  intent = false
	toWrite intent = true
)

func (fs *fileSystem) node(id uint64, want intent) (*node, error) {
	n := fs.nodes[id]
	switch {
	case n == nil && id != fuse.FUSE_ROOT_ID:
		return nil, unix.ESTALE
	case want == toWrite && (n == nil || !n.export.Writable):
		return nil, unix.EROFS
	case n == nil:
		return nil, unix.EISDIR
	}
	return n, nil
}

// folder opens a folder in which a request names entries.
func (fs *fileSystem) folder(id uint64, want intent, names ...string) (*node, *ref, error) {
	n, err := fs.node(id, want)
	for _, name := range names {
		err = cmp.Or(err, checkName(name))
	}
	if err != nil {
		return nil, nil, err
	}
	dir, err := n.byName()
	if err != nil {
		return nil, nil, err
	}
	if n.kind != unix.S_IFDIR {
		err = unix.ENOTDIR
	} else if n.export.Public && dir.stat.Mode&unix.S_IXOTH == 0 {
		err = unix.EACCES
	}
	if err != nil {
		dir.close()
		return nil, nil, err
	}
	return n, dir, nil
}

// remember tells the guest of a file, and counts that as one lookup.
func (fs *fileSystem) remember(e *export, parent *node, name string, r *ref, out *fuse.EntryOut) (*node, error) {
	n := fs.byInode[r.inode(e)]
	if n == nil {
		if len(fs.nodes) >= maxNodes {
			return nil, unix.ENOMEM
		}
		fs.lastID++
		n = &node{id: fs.lastID, inode: r.inode(e), parent: parent}
		fs.nodes[n.id], fs.byInode[n.inode] = n, n
	}
	if n.parent != nil { // a bind mount can show an export's root below itself
		n.parent, n.name = parent, name
	}
	n.lookups++
	out.NodeId = n.id
	out.SetEntryTimeout(e.validity())
	out.SetAttrTimeout(e.validity())
	fs.describe(n, r, &out.Attr)
	return n, nil
}

// lookup is remember for an entry of an open folder.
func (fs *fileSystem) lookup(parent *node, dir *ref, name string, out *fuse.EntryOut) error {
	r, err := dir.beneath(name)
	if err != nil {
		return err
	}
	defer r.close()
	_, err = fs.remember(parent.export, parent, name, r, out)
	return err
}

func (fs *fileSystem) Forget(id, lookups uint64) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	n := fs.nodes[id]
	if n == nil {
		return
	}
	if n.lookups -= min(lookups, n.lookups); n.lookups == 0 {
		n.pin(nil)
		delete(fs.nodes, id)
		delete(fs.byInode, n.inode)
	}
}

// retries are the guest's threads that were just told ESTALE. The guest's kernel
// tries once more and no further, so that second try must not go stale, however
// fast the host is replacing the file.
type retries struct {
	threads [16]retry
	next    int
}

type retry struct {
	active bool
	thread uint32
	// found is the file that the thread looked up last.
	found *ref
}

func (rs *retries) of(thread uint32) *retry {
	for i := range rs.threads {
		if r := &rs.threads[i]; r.active && r.thread == thread {
			return r
		}
	}
	return nil
}

func (rs *retries) expect(thread uint32) {
	if rs.of(thread) == nil {
		rs.next = (rs.next + 1) % len(rs.threads)
		rs.threads[rs.next].found.close()
		rs.threads[rs.next] = retry{active: true, thread: thread}
	}
}

func (r *retry) end() {
	r.found.close()
	*r = retry{}
}
