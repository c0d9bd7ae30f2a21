//go:build linux

package fileserver

import (
	"path/filepath"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
)

// This file has each change to the host layer recorded before the change is made, so that the user can undo it. If a
// change cannot be recorded, the guest's request fails. The held and the hidden layer are not the user's files, so
// their changes are not recorded.

// A history records the changes to the exports that have one. All its methods need the file system's lock.
type history struct {
	client *checkpoint.Client
	fs     *fileSystem
	// lastLease is the lease that came with the last change, if that change was of a kind that has a lease.
	lastLease lease
}

// A lease lets the server write to a file without asking again.
type lease struct {
	generation int64
	end        time.Time
}

// recordChanges gives the exports that ask for it a history.
func (fs *fileSystem) recordChanges(client *checkpoint.Client) {
	h := &history{client: client, fs: fs}
	for _, x := range fs.exports {
		if x.Recorded {
			x.history = h
		}
	}
}

// hostPath returns the host's path of some names below the export's root.
func (x *export) hostPath(names []string) string {
	return filepath.Join(x.Path, filepath.Join(names...))
}

func (x *export) isRecorded(l layer) bool { return x.history != nil && l == hostLayer }

// record calls apply to make a change in a layer. fd is the descriptor for [checkpoint.Change.File], or noFile.
func (x *export) record(l layer, change checkpoint.Change, fd int, apply func() error) error {
	if !x.isRecorded(l) {
		return apply()
	}
	return x.history.client.Record(change, fd, func(generation int64) error {
		x.history.lastLease = lease{generation: generation, end: time.Now().Add(checkpoint.WriteLease)}
		return apply()
	})
}

const noFile = -1

// record calls apply to make a change at the entry's name in a layer. It fills in what the entry knows of the change.
func (e *entry) record(l layer, change checkpoint.Change, apply func() error) error {
	x := e.dir.export
	if !x.isRecorded(l) {
		return apply()
	}
	change.Path = e.hostPath()
	if replaced := e.refs[hostLayer]; replaced != nil {
		n := x.history.fs.byInode[replaced.inode(x)]
		change.ReplacesOpenFile = n != nil && n.hasWriter()
	}
	return x.record(l, change, noFile, apply)
}

func (e *entry) hostPath() string { return e.dir.export.hostPath(e.path()) }

// lastKnownPath returns the host's path at which the guest last saw the node. The file may have left that path.
func (n *node) lastKnownPath() string {
	names, _ := n.path() // Without the names, the history searches for the file.
	return n.export.hostPath(names)
}

// takeLastLease gives the node the lease that came with the last change, which has made or written the node's file.
func (n *node) takeLastLease() {
	if n.export.isRecorded(n.layer) {
		n.lease = new(n.export.history.lastLease)
		n.noteWrite()
	}
}

func (n *node) hasValidLease() bool {
	return n.lease != nil && time.Now().Before(n.lease.end) && n.lease.generation == n.export.history.client.Generation()
}

// noteWrite records that the server has just changed the node's file. It does not need the file system's lock.
func (n *node) noteWrite() { n.lastWrite.Store(time.Now().UnixNano()) }

// beginWrites must succeed before the content of the node's file changes. fd is any descriptor of that file.
func (n *node) beginWrites(fd int) error {
	if !n.export.isRecorded(n.layer) || n.hasValidLease() {
		return nil
	}
	n.endWrites(fd)
	change := checkpoint.Change{Op: checkpoint.Write, Path: n.lastKnownPath()}
	return n.export.record(n.layer, change, fd, func() error {
		n.takeLastLease()
		return nil
	})
}

// endWrites gives up the node's lease, so that any later change of the file counts as the host's.
func (n *node) endWrites(fd int) {
	if n.lease == nil {
		return
	}
	n.lease = nil
	n.inFlight.Wait()
	change := checkpoint.Change{Op: checkpoint.EndWrites, Path: n.export.Path, Time: time.Unix(0, n.lastWrite.Load())}
	_ = n.export.history.client.Send(change, fd) // If this fails, the lease runs out by itself.
}

// changeAttributes calls apply to change the mode, the times or the extended attributes of the node's file r.
func (n *node) changeAttributes(r *fileRef, apply func() error) error {
	if n.hasValidLease() { // The history gets the file's state when the lease ends.
		defer n.noteWrite()
		return apply()
	}
	n.endWrites(r.fd)
	return n.export.record(r.layer, checkpoint.Change{Op: checkpoint.SetAttributes, Path: n.lastKnownPath()}, r.fd, apply)
}
