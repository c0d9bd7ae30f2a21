//go:build linux

package fileserver

import (
	"slices"
	"sync"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/scan"
)

// This file keeps the table of nodes: the files that the guest has looked up and not yet forgotten.

// maxNodes bounds the memory that a guest can make the server use.
const maxNodes = 1 << 22

// A node is a file that the guest knows. A node holds a name rather than a
// descriptor, so the guest can know more files than a process may have open.
type node struct {
	id uint64
	inode
	location // The parent is nil at the root of an export.
	// guestIno is the inode number that the guest sees. It stays the same when the file moves to another layer.
	guestIno uint64
	// lookups counts the lookups that the guest has not yet forgotten.
	lookups uint64
	// children counts the nodes whose parent is this node.
	children int
	// predecessor is the previous node that had this node's location. The guest may still be watching that node.
	predecessor *node
	// reported is the version in the last attributes that were sent to the guest. A write by the guest resets it to zero.
	reported version
	// cachedOwner is the owner that the file had when its change time was ownerCtime.
	cachedOwner fuse.Owner
	ownerCtime  int64
	// pinned, if it is not nil, is a descriptor of a file that the guest cannot reach by any name. It stays open until the
	// guest forgets the node.
	pinned  *fileRef
	handles []*handle
	// inFlight counts the reads and writes that are running outside the file system's lock.
	inFlight sync.WaitGroup
	// lease, if it is not nil, lets the server write to the file without recording each write for undo (history.go).
	lease *lease
	// watchID is the inotify watch on the directory, or zero.
	watchID int32
	layer   layer
	// hardLinked says that the file has several names.
	hardLinked bool
	// hasStalePages says that the guest's page cache for the node holds the content of an earlier file.
	hasStalePages bool
	// temporary says that the file was made with O_TMPFILE, and has never had a name.
	temporary bool
}

// A location is a name in a directory that the guest knows.
type location struct {
	parent *node
	name   string
}

// An inode identifies a file in one export.
type inode struct {
	export *export
	scan.Inode
	kind pathrule.Kind
}

// A version is a file's modification time and size. If the version differs, the content has changed.
type version struct {
	mtime int64
	size  uint64
}

// path returns the names that lead from the root of the export to the node.
func (n *node) path() ([]string, error) {
	const maxDepth = 8192 // Renames on the host can leave the parents in a cycle.
	var names []string
	for current := n; current.parent != nil; current = current.parent {
		names = append(names, current.name)
		if len(names) > maxDepth {
			return nil, unix.ESTALE
		}
	}
	slices.Reverse(names)
	return names, nil
}

// writtenSinceReport reports whether the guest has written to the file since it was last sent the file's attributes.
func (n *node) writtenSinceReport() bool { return n.reported == (version{}) }

// isRegistered reports whether n is in the table of nodes. A node leaves the table after the guest has forgotten it.
func (fs *fileSystem) isRegistered(n *node) bool { return fs.nodes[n.id] == n }

// pin makes r the node's pinned file, and closes the file that was pinned before. A nil r unpins the node.
func (n *node) pin(r *fileRef) {
	n.pinned.close()
	n.pinned = r
	n.temporary = false
}

// register finds or makes the node for the file r at a location, describes the node in out, and counts one lookup.
func (fs *fileSystem) register(x *export, at location, r *fileRef, out *fuse.EntryOut) (*node, error) {
	n := fs.reuseNode(x, at, r)
	if n == nil {
		if len(fs.nodes) >= maxNodes {
			return nil, unix.ENOMEM
		}
		n = fs.addNode(x, at, r)
	}
	n.pin(nil) // The file has a name again, so it needs no pinned descriptor.
	fs.setLocation(n, at)
	n.lookups++

	out.NodeId = n.id
	out.SetEntryTimeout(x.cacheTTL())
	n.describe(r, &out.Attr)
	out.SetAttrTimeout(fs.grantAttrTTL(n, r))
	return n, nil
}

// registerEntry calls register for the file that the guest sees under a name in an open directory.
func (fs *fileSystem) registerEntry(parent *node, d *directory, name string, out *fuse.EntryOut) error {
	return d.withEntry(name, func(e *entry) error {
		if e.visible == nil {
			return unix.ENOENT
		}
		return fs.registerVisible(parent, e, out)
	})
}

// registerVisible calls register for the file that the guest sees at an entry of the directory parent.
func (fs *fileSystem) registerVisible(parent *node, e *entry, out *fuse.EntryOut) error {
	n, err := fs.register(parent.export, location{parent, e.name}, e.visible, out)
	if err != nil {
		return err
	}
	fs.offerLongCache(n, e, out)
	return nil
}

// reuseNode returns an existing node that stands for the file r, or nil. If r has no node, the node that was last seen
// at the location may be made to stand for r.
func (fs *fileSystem) reuseNode(x *export, at location, r *fileRef) *node {
	if n := fs.byInode[r.inode(x)]; n != nil {
		return n
	}
	previous := fs.byLocation[at]
	if previous == nil {
		return nil
	}
	if fs.reconcile(previous, r) {
		return previous
	}
	if fs.adoptReplacement(previous, r) {
		return previous
	}
	return nil
}

func (fs *fileSystem) addNode(x *export, at location, r *fileRef) *node {
	fs.lastID++
	n := &node{id: fs.lastID, inode: r.inode(x), location: at, layer: r.layer}
	n.guestIno = fs.guestInodeNumber(n.Device, n.Number)
	fs.nodes[n.id] = n
	fs.byInode[n.inode] = n
	if at.parent != nil {
		at.parent.children++
	}
	fs.watch(n, r)
	return n
}

// reconcile reports whether r, which was found at the node's path, is the node's file. A directory can change layers,
// for example when the host makes or removes it. So if the node is a directory and r is a directory in another layer, r
// counts as the same directory, and the node is rebound to r.
func (fs *fileSystem) reconcile(n *node, r *fileRef) bool {
	if r == nil {
		return false
	}
	changedLayer := r.isDir() && n.kind == pathrule.Directory && r.layer != n.layer
	if changedLayer && n.pinned == nil && !fs.hasNode(n.export, r) {
		fs.rebind(n, r)
	}
	return r.inode(n.export) == n.inode
}

// hasNode reports whether some node of the export x stands for the file r.
func (fs *fileSystem) hasNode(x *export, r *fileRef) bool { return fs.byInode[r.inode(x)] != nil }

// adoptReplacement rebinds a node to r, after the host has replaced the node's file with r, as an editor does when it
// saves. That way the guest's watch on the node outlasts the save. adoptReplacement reports false, and does nothing,
// unless both files are regular files and the old file is neither open nor hard-linked.
func (fs *fileSystem) adoptReplacement(n *node, r *fileRef) bool {
	if n.kind != pathrule.File || r.kind() != pathrule.File || n.hardLinked || len(n.handles) > 0 {
		return false
	}
	fs.rebind(n, r)
	n.guestIno = fs.guestInodeNumber(n.Device, n.Number)
	n.hasStalePages = true
	return true
}

// rebind makes a node stand for another file.
func (fs *fileSystem) rebind(n *node, r *fileRef) {
	fs.unindexInode(n)
	fs.unwatch(n)

	n.inode = r.inode(n.export)
	n.layer = r.layer
	n.ownerCtime = 0 // This invalidates cachedOwner.
	n.lease = nil

	fs.byInode[n.inode] = n
	fs.watch(n, r)
}

// setLocation records that a node is now at a location.
func (fs *fileSystem) setLocation(n *node, at location) {
	if n.parent == nil { // A bind mount can show an export's root below itself, and the root must stay the root.
		return
	}
	fs.unindexLocation(n)
	fs.moveLongCached(n, at.parent)

	oldParent := n.parent
	n.location = at
	if at.parent != nil {
		at.parent.children++
	}
	oldParent.children--
	fs.dropIfUnused(oldParent)

	if !n.export.Live { // byLocation serves to follow the host's changes, and this export has none.
		return
	}
	if previous := fs.byLocation[at]; previous != nil {
		n.predecessor = previous
		previous.predecessor = nil // Only one predecessor is remembered.
	}
	fs.byLocation[at] = n
}

// unindexLocation removes a node from byLocation, unless another node has taken its location.
func (fs *fileSystem) unindexLocation(n *node) {
	if fs.byLocation[n.location] == n {
		delete(fs.byLocation, n.location)
	}
}

// unindexInode removes a node from byInode, unless another node has taken its inode.
func (fs *fileSystem) unindexInode(n *node) {
	if fs.byInode[n.inode] == n {
		delete(fs.byInode, n.inode)
	}
}

// restorePredecessor removes n from byLocation, and puts n's predecessor back if the guest still knows it. The guest
// may be watching the predecessor, and has yet to hear that its file was replaced.
func (fs *fileSystem) restorePredecessor(n *node) {
	previous := n.predecessor
	n.predecessor = nil

	stillKnown := previous != nil && fs.isRegistered(previous)
	if stillKnown && fs.byLocation[n.location] == n && previous.location == n.location {
		fs.byLocation[n.location] = previous
		return
	}
	fs.unindexLocation(n)
}

func (fs *fileSystem) Forget(id, lookups uint64) {
	fs.mu.Lock()
	defer fs.mu.Unlock()

	n := fs.nodes[id]
	if n == nil {
		return
	}
	n.lookups -= min(lookups, n.lookups)
	fs.dropIfUnused(n)
}

// dropIfUnused drops a node if the guest has forgotten it, and then does the same for the node's parents. A directory
// stays while the guest knows a file in it, because a watch on that file depends on the server's watch on the
// directory.
func (fs *fileSystem) dropIfUnused(n *node) {
	for n != nil && n.lookups == 0 && n.children == 0 && fs.isRegistered(n) {
		isDeleted := n.pinned != nil && n.pinned.stat.Nlink == 0
		if isDeleted && n.export.owners != nil { // The owner that was stored for the file is no longer needed.
			n.export.owners.remove(n.pinned)
		}
		n.pin(nil)
		fs.restorePredecessor(n)
		fs.unwatch(n)
		fs.moveLongCached(n, nil)
		delete(fs.longCache.dirs, n)
		delete(fs.longCache.toRefresh, n)
		delete(fs.nodes, n.id)
		fs.unindexInode(n)

		n = n.parent
		if n != nil {
			n.children--
		}
	}
}
