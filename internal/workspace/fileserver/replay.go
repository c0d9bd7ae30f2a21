//go:build linux

package fileserver

import (
	"encoding/json"
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
)

// A replayer makes the guest's inotify watchers hear of the host's changes. It answers the requests of the replay
// thread, which is a thread of the supervisor in the guest, and passes all other requests to the file system.
//
// virtiofs cannot tell a guest of the host's changes. So the replay thread reads each event from
// [proto.NextEventAttribute], and makes the system call that would cause the event. The replayer shows that
// thread the names as they were before the change, and reports success without touching a file. The
// guest's kernel then raises the inotify events. The guest must not cache anything that the replayer makes up.
type replayer struct {
	*fileSystem
	// thread is the replay thread's ID in the guest, or zero until that thread first asks for an event.
	thread atomic.Uint32

	// The file system's lock guards the fields below.

	// pending has the remaining events of the change that is being replayed.
	pending []event
	// current is the event that the thread was given last.
	current event
	// subject is the node that the thread's lookup of current.at has returned, or nil.
	subject *node
	// replaced is the node that the thread's lookup of current.to has returned, or nil. The current rename replaces it.
	replaced *node
}

// isReplay reports whether a request comes from the replay thread.
func (r *replayer) isReplay(header *fuse.InHeader) bool {
	return header.Pid != 0 && header.Pid == r.thread.Load()
}

// GetXAttr answers a request for the next event. The first thread that sends such a request as the guest's root user
// becomes the replay thread.
func (r *replayer) GetXAttr(
	cancel <-chan struct{}, header *fuse.InHeader, name string, buffer []byte,
) (uint32, fuse.Status) {
	if header.NodeId != fuse.FUSE_ROOT_ID || name != proto.NextEventAttribute || r.watcher == nil {
		return r.fileSystem.GetXAttr(cancel, header, name, buffer)
	}
	if header.Uid == 0 {
		r.thread.CompareAndSwap(0, header.Pid) // FUSE's Pid is the ID of a thread.
	}
	if !r.isReplay(header) {
		return 0, fuse.EPERM
	}

	var size uint32
	status := r.locked(header, func() error {
		message, err := r.nextEvent()
		if err != nil {
			return err
		}
		encoded, err := json.Marshal(message)
		if err != nil {
			return err
		}
		if len(encoded) > len(buffer) {
			return unix.ERANGE
		}
		size = uint32(copy(buffer, encoded))
		return nil
	})
	return size, status
}

// nextEvent makes the oldest event the current event, and returns it. The error is ENODATA if no event is left.
func (r *replayer) nextEvent() (proto.FileEvent, error) {
	r.current = event{}
	r.subject = nil
	r.replaced = nil

	for {
		if len(r.pending) == 0 {
			r.drainInotify() // The events for a change depend on the changes that follow it.
			if message, ok := r.takeCacheEvent(); ok {
				return message, nil
			}
			change := r.watcher.queue.pop()
			if change == nil {
				return proto.FileEvent{}, unix.ENODATA
			}
			// Earlier changes inside a moved directory may have been skipped, because their paths no longer existed. They
			// count as lost, so that the guest drops its caches.
			movesDirectory := change.isDir && change.move.cookie != 0
			if movesDirectory {
				r.longCache.hasLostChanges = true
			}
			r.pending = r.eventsFor(change)
			continue
		}

		next := r.pending[0]
		r.pending = r.pending[1:]
		message, err := next.message()
		if err != nil { // The event's directory no longer has a path.
			continue
		}
		r.current = next
		return message, nil
	}
}

func (r *replayer) Lookup(cancel <-chan struct{}, header *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	if !r.isReplay(header) {
		return r.fileSystem.Lookup(cancel, header, name, out)
	}

	var answered bool
	status := r.locked(header, func() error {
		var err error
		answered, err = r.lookupBeforeChange(location{r.nodes[header.NodeId], name}, out)
		return err
	})
	if answered {
		return status
	}
	return r.fileSystem.Lookup(cancel, header, name, out)
}

// lookupBeforeChange answers a lookup as it would have been answered before the current event.
// It reports false, and does not answer, if the event makes no difference to the lookup.
func (r *replayer) lookupBeforeChange(at location, out *fuse.EntryOut) (answered bool, err error) {
	switch {
	case at.parent == nil:
		return false, nil

	case at == r.current.at && r.current.op == proto.FileCreated: // The file did not exist yet.
		return true, unix.ENOENT

	case at == r.current.at && r.current.onFormer: // The former file was still there.
		r.subject = r.formerNodeOfType(at)
		if r.subject == nil {
			r.subject = r.newPlaceholder()
		}
		r.show(r.subject, out)
		return true, nil

	case at == r.current.to: // The destination of a rename had the file that the rename replaced, or nothing.
		r.replaced = nil
		// If the queue has a later change to this name, the former node may be that change's subject, and is left for it.
		if !r.changesAgain(at) {
			r.replaced = r.formerNodeOfType(at)
		}
		if r.replaced == nil {
			return true, unix.ENOENT
		}
		r.show(r.replaced, out)
		return true, nil
	}

	// After `rm -r`, the path to a deleted file leads through deleted directories.
	if n := r.byLocation[at]; n != nil && r.isGoneDir(n) {
		r.show(n, out)
		return true, nil
	}
	return false, nil
}

// formerNodeOfType is like formerNode, but returns nil if the node and the current event disagree on whether the file
// is a directory. The event's system call would refuse the wrong type.
func (r *replayer) formerNodeOfType(at location) *node {
	n := r.formerNode(at)
	if n == nil || (n.kind == pathrule.Directory) != r.current.isDir {
		return nil
	}
	return n
}

func (r *replayer) isGoneDir(n *node) bool { return n.kind == pathrule.Directory && r.isGone(n) }

// newPlaceholder returns a node for the current event's file, for use when the guest has no suitable node.
// The file system never learns of the placeholder, so any other thread's request for it fails with ESTALE.
func (r *replayer) newPlaceholder() *node {
	kind := pathrule.File
	if r.current.isDir {
		kind = pathrule.Directory
	}
	r.lastID++
	return &node{
		id:       r.lastID,
		guestIno: r.lastID,
		inode:    inode{export: r.current.at.parent.export, kind: kind},
	}
}

// show answers a lookup with a node whose file is not there. The timeouts stay zero, so the guest caches nothing.
func (r *replayer) show(n *node, out *fuse.EntryOut) {
	n.lookups++
	out.NodeId = n.id
	r.describeGone(n, &out.Attr)
}

// describeGone fills in the attributes of a node whose file is gone. It makes the attributes up, unless a process in
// the guest still has the file open and relies on the real attributes.
func (r *replayer) describeGone(n *node, out *fuse.Attr) {
	if n.kind == pathrule.File && len(n.handles) > 0 {
		file, err := r.resolve(r.thread.Load(), n, toRead)
		if err == nil {
			defer file.close()
			n.describe(file, out)
			return
		}
	}

	fileTypes := map[pathrule.Kind]uint32{
		pathrule.File:      unix.S_IFREG,
		pathrule.Directory: unix.S_IFDIR,
		pathrule.Link:      unix.S_IFLNK,
	}
	*out = fuse.Attr{Ino: n.guestIno, Mode: fileTypes[n.kind] | 0o755, Nlink: 1, Owner: n.export.defaultOwner()}
}

// shownNode returns the node with the given ID if its file is gone but the replay thread is being shown it anyway.
// Otherwise it returns nil.
func (r *replayer) shownNode(id uint64) *node {
	for _, n := range []*node{r.subject, r.replaced} {
		if n != nil && n.id == id {
			return n
		}
	}
	if n := r.nodes[id]; n != nil && r.isGoneDir(n) {
		return n
	}
	return nil
}

func (r *replayer) GetAttr(cancel <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	if !r.isReplay(&in.InHeader) {
		return r.fileSystem.GetAttr(cancel, in, out)
	}

	r.mu.Lock()
	n := r.shownNode(in.NodeId)
	if n != nil {
		r.describeGone(n, &out.Attr)
	}
	r.mu.Unlock()

	if n != nil {
		return fuse.OK
	}
	return r.fileSystem.GetAttr(cancel, in, out)
}

func (r *replayer) SetAttr(cancel <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	if !r.isReplay(&in.InHeader) {
		return r.fileSystem.SetAttr(cancel, in, out)
	}
	status := r.locked(&in.InHeader, r.checkSubject)
	if !status.Ok() {
		return status
	}
	status = r.GetAttr(cancel, &fuse.GetAttrIn{InHeader: in.InHeader}, out)

	// The guest's kernel must drop the file's cached content. It does that when it sees the modification time change, but
	// not if it sees the change in a reply to SETATTR, such as this one. So reply with a time that is off by a nanosecond,
	// and forbid caching it. The kernel then asks again with GETATTR, sees the time change, and drops the content.
	out.Mtimensec ^= 1
	out.SetTimeout(0)
	return status
}

// checkSubject makes sure that an event about a former file does not act on a newer file with the same name. That could
// happen if the guest's kernel has taken the name from its cache, without a lookup. checkSubject then fails with
// ESTALE, on which the kernel looks the name up and tries again.
func (r *replayer) checkSubject() error {
	wasLookedUp := r.subject != nil // Only lookupBeforeChange sets the subject.
	if r.current.onFormer && !wasLookedUp {
		return unix.ESTALE
	}
	return nil
}

// checkEvent fails unless a request's operation and name match the current event. If it succeeds for a deletion or a
// rename, r.subject is not nil.
func (r *replayer) checkEvent(op proto.FileOp, parentID uint64, name string) error {
	at := location{r.nodes[parentID], name}
	if r.current.op != op || r.current.at != at {
		return unix.ESTALE
	}
	return r.checkSubject()
}

func (r *replayer) Mknod(cancel <-chan struct{}, in *fuse.MknodIn, name string, out *fuse.EntryOut) fuse.Status {
	if !r.isReplay(&in.InHeader) {
		return r.fileSystem.Mknod(cancel, in, name, out)
	}
	return r.pretendToCreate(&in.InHeader, name, out)
}

func (r *replayer) Mkdir(cancel <-chan struct{}, in *fuse.MkdirIn, name string, out *fuse.EntryOut) fuse.Status {
	if !r.isReplay(&in.InHeader) {
		return r.fileSystem.Mkdir(cancel, in, name, out)
	}
	return r.pretendToCreate(&in.InHeader, name, out)
}

// pretendToCreate answers the replay of a creation. It answers with the real file if possible, because a process in the
// guest may already have entered a new directory, and must keep its path.
func (r *replayer) pretendToCreate(header *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	return r.locked(header, func() error {
		if err := r.checkEvent(proto.FileCreated, header.NodeId, name); err != nil {
			return err
		}

		at := r.current.at
		placeholder := r.newPlaceholder()
		r.withFileAt(at, func(created *fileRef) {
			if created.kind() == placeholder.kind {
				_, _ = r.register(at.parent.export, at, created, out) // If this fails, the placeholder will do.
			}
		})
		if hasRealFile := out.NodeId != 0; !hasRealFile {
			r.show(placeholder, out)
		}
		return nil
	})
}

func (r *replayer) Unlink(cancel <-chan struct{}, header *fuse.InHeader, name string) fuse.Status {
	if !r.isReplay(header) {
		return r.fileSystem.Unlink(cancel, header, name)
	}
	return r.pretendToDelete(header, name)
}

func (r *replayer) Rmdir(cancel <-chan struct{}, header *fuse.InHeader, name string) fuse.Status {
	if !r.isReplay(header) {
		return r.fileSystem.Rmdir(cancel, header, name)
	}
	return r.pretendToDelete(header, name)
}

// pretendToDelete answers the replay of a deletion.
func (r *replayer) pretendToDelete(header *fuse.InHeader, name string) fuse.Status {
	return r.locked(header, func() error {
		if err := r.checkEvent(proto.FileDeleted, header.NodeId, name); err != nil {
			return err
		}
		r.markDeleted(r.subject)
		return nil
	})
}

func (r *replayer) Rename(cancel <-chan struct{}, in *fuse.RenameIn, oldName, newName string) fuse.Status {
	if !r.isReplay(&in.InHeader) {
		return r.fileSystem.Rename(cancel, in, oldName, newName)
	}
	return r.locked(&in.InHeader, func() error {
		if err := r.checkEvent(proto.FileRenamed, in.NodeId, oldName); err != nil {
			return err
		}
		to := location{r.nodes[in.Newdir], newName}
		if r.current.to != to {
			return unix.ESTALE
		}

		if r.replaced != nil {
			r.markDeleted(r.replaced)
		}
		if r.isRegistered(r.subject) { // A placeholder is not registered, and has no location.
			r.setLocation(r.subject, to)
		}
		return nil
	})
}

// markDeleted removes a node from byLocation, because the guest's kernel now believes that the node is deleted. That
// kernel never uses a deleted directory again, but the host may merely have moved the directory. So markDeleted removes
// a directory from byInode too, and the directory's next lookup gets a new node.
func (r *replayer) markDeleted(n *node) {
	r.unindexLocation(n)
	// Keep restorePredecessor from putting n back.
	if successor := r.byLocation[n.location]; successor != nil && successor.predecessor == n {
		successor.predecessor = nil
	}
	if n.kind != pathrule.Directory {
		return
	}
	r.unwatch(n)
	r.unindexInode(n)
}
