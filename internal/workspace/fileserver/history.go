//go:build linux

package fileserver

import (
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
)

// This file makes sure that each change to the host layer is recorded before the change is made, so that the user can
// undo it. If a change cannot be recorded, the guest's request fails. The held and the hidden layer are not the user's
// files, so their changes are not recorded. Unless a comment says otherwise, the functions here need the file system's
// lock.

// A history sends changes to package checkpoint for recording. All the recorded exports share one history.
type history struct {
	client *checkpoint.Client
	fs     *fileSystem
}

// A lease lets the server write to one file for a short time, without recording each write. It ends early if a new
// checkpoint starts, or if the host edits the file.
type lease struct {
	// generation identifies the checkpoint in which the lease was granted.
	generation int64
	end        time.Time
	// writing counts the writes that are running outside the file system's lock. There is at most one.
	writing sync.WaitGroup
	// expected is the file's version after the server's last change. Any other version means an edit by the host.
	expected version
}

// recordChanges gives a history to each export that asks for one.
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

const noFile = -1

// record calls apply to make a change in a layer. If the layer is recorded, it first records the change. fd is the
// descriptor for [checkpoint.Change.File], or noFile.
func (x *export) record(l layer, change checkpoint.Change, fd int, apply func() error) error {
	if !x.isRecorded(l) {
		return apply()
	}
	return x.history.client.Record(change, fd, apply)
}

// record is like [export.record], for a change at the entry's name. It fills in change.Path and
// change.ReplacesOpenFile.
func (e *entry) record(l layer, change checkpoint.Change, apply func() error) error {
	x := e.dir.export
	if !x.isRecorded(l) {
		return apply()
	}
	change.Path = e.hostPath()
	if replaced := e.refs[hostLayer]; replaced != nil {
		if n := x.history.fs.byInode[replaced.inode(x)]; n != nil {
			n.endLease(replaced.fd)
			change.ReplacesOpenFile = len(n.handles) > 0
		}
	}
	return x.record(l, change, noFile, apply)
}

func (e *entry) hostPath() string { return e.dir.export.hostPath(e.path()) }

// lastKnownPath returns the host's path at which the guest last saw the node. The file may have left that path.
func (n *node) lastKnownPath() string {
	names, _ := n.path() // After an error the result is the export's root, and the recorder then searches for the file.
	return n.export.hostPath(names)
}

// startLease gives the node a lease. Call it right after recording a change that comes with one: a Write, or a Create
// with StaysOpen. fd is any descriptor of the file.
func (n *node) startLease(fd int) {
	if !n.export.isRecorded(n.layer) {
		return
	}
	generation, end := n.export.history.client.Lease()
	n.lease = &lease{generation: generation, end: end, expected: versionOf(fd)}
}

func versionOf(fd int) version {
	var stat unix.Stat_t
	_ = unix.Fstat(fd, &stat) // After an error, the version is zero, which counts as an edit by the host.
	return version{mtime: stat.Mtim.Nano(), size: uint64(stat.Size)}
}

// isUnedited reports whether the leased file is as the server's last change left it.
func (l *lease) isUnedited(fd int) bool {
	l.writing.Wait()
	return l.expected == versionOf(fd)
}

func (n *node) hasValidLease(fd int) bool {
	l := n.lease
	if l == nil || !time.Now().Before(l.end) {
		return false
	}
	inSameCheckpoint := l.generation == n.export.history.client.Generation()
	return inSameCheckpoint && l.isUnedited(fd)
}

// beginWrite makes sure that the node has a valid lease, and must succeed before the content of the node's file
// changes. The caller must call done after the change, with a descriptor of the file. done does not need the file
// system's lock.
func (n *node) beginWrite(fd int) (done func(fd int), err error) {
	if !n.export.isRecorded(n.layer) {
		return func(int) {}, nil
	}
	if !n.hasValidLease(fd) {
		n.endLease(fd)
		change := checkpoint.Change{Op: checkpoint.Write, Path: n.lastKnownPath()}
		applyNothing := func() error { return nil } // The request only gets the lease, and the caller does the writing.
		if err := n.export.record(n.layer, change, fd, applyNothing); err != nil {
			return nil, err
		}
		n.startLease(fd)
	}

	l := n.lease
	l.writing.Add(1)
	return func(fd int) {
		l.expected = versionOf(fd)
		l.writing.Done()
	}, nil
}

// endLease gives up the node's lease, so that any later change of the file counts as the host's.
func (n *node) endLease(fd int) {
	l := n.lease
	if l == nil {
		return
	}
	n.lease = nil
	// The changes up to change.Time count as the guest's. If the host has edited the file during the lease, the time is
	// the Unix epoch, so that the file's present state counts as the host's. The recorder finds the file by fd, and only
	// checks that Path is in a share.
	change := checkpoint.Change{Op: checkpoint.EndWrites, Path: n.export.Path, Time: time.Unix(0, 0)}
	if l.isUnedited(fd) {
		change.Time = time.Now()
	}
	_ = n.export.history.client.Send(change, fd) // If this fails, the lease runs out by itself.
}

// changeAttributes calls apply to change the mode, the times or the extended attributes of the node's file r.
func (n *node) changeAttributes(r *fileRef, apply func() error) error {
	if n.hasValidLease(r.fd) { // The history gets the file's state when the lease ends.
		err := apply()
		n.lease.expected = versionOf(r.fd)
		return err
	}
	n.endLease(r.fd)
	return n.export.record(r.layer, checkpoint.Change{Op: checkpoint.SetAttributes, Path: n.lastKnownPath()}, r.fd, apply)
}
