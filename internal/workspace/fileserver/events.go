//go:build linux

package fileserver

import (
	"path"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
)

// This file turns each of the host's changes into the events that are replayed in the guest, for its file watchers
// (replay.go). The events are chosen as late as possible, because the guest may have changed the same paths in the
// meantime.

// An event is one system call for the supervisor to make.
type event struct {
	op    proto.FileOp
	isDir bool
	at    location
	// to is the new location in a rename.
	to location
	// onFormer says that the system call acts on the former file: the file that was at the location before the host's
	// change. Another file, or no file, may be there now.
	onFormer bool
}

// eventsFor returns the events for a change that has just left the queue.
func (fs *fileSystem) eventsFor(change *hostChange) []event {
	isModification := change.modified.parent != nil
	if !isModification {
		return fs.eventsForNameChange(change)
	}
	exists, _ := fs.exists(change.modified)
	if exists && fs.mayReveal(change.modified) {
		return []event{{op: proto.FileModified, at: change.modified}}
	}
	return nil
}

// eventsForNameChange returns the events for a creation, a deletion or a rename.
func (fs *fileSystem) eventsForNameChange(change *hostChange) []event {
	removed := fs.mayReveal(change.from) && fs.removalApplies(change.from)
	arrived := fs.mayReveal(change.to) && fs.arrivalApplies(change.to)
	var replaced *node // the guest's node for the file that the arrival has replaced, if any
	if arrived && !fs.changesAgain(change.to) {
		replaced = fs.formerNode(change.to)
	}

	var events []event
	if replaced != nil && replaced.kind == pathrule.File {
		// The guest's watches on the replaced file are about to end. A watch that asks only for IN_MODIFY would hear nothing
		// of the replacement, so report a modification first.
		events = append(events, event{op: proto.FileModified, at: change.to, onFormer: true})
	}
	if removed && arrived {
		return append(events, event{
			op:       proto.FileRenamed,
			isDir:    change.isDir,
			at:       change.from,
			to:       change.to,
			onFormer: true,
		})
	}
	if removed {
		return append(events, event{op: proto.FileDeleted, isDir: change.isDir, at: change.from, onFormer: true})
	}
	if replaced != nil {
		wasDir := replaced.kind == pathrule.Directory
		events = append(events, event{op: proto.FileDeleted, isDir: wasDir, at: change.to, onFormer: true})
	}
	if arrived {
		events = append(events, event{op: proto.FileCreated, isDir: change.isDir, at: change.to})
	}
	return events
}

// changesAgain reports whether the queue has a later creation, deletion or rename at a location.
func (fs *fileSystem) changesAgain(at location) bool { return fs.watcher.queue.nameChanges[at] > 0 }

// removalApplies reports whether the guest should hear that the host removed a name.
func (fs *fileSystem) removalApplies(at location) bool {
	exists, _ := fs.exists(at)
	if !exists {
		return true
	}
	// The guest still sees a file there. If a later change in the queue may have put the file there, the removal was real.
	// Otherwise the file is, for example, the guest's own held copy, and its watchers must not think that it is gone.
	return fs.changesAgain(at)
}

// arrivalApplies reports whether the guest should hear that the host added a name. It reports false if the file's
// directory is no longer at its path. It also reports false if the file is missing and no later change in the queue
// explains that, because then the guest itself has deleted the file.
func (fs *fileSystem) arrivalApplies(at location) bool {
	exists, err := fs.exists(at)
	if err != nil {
		return false
	}
	return exists || fs.changesAgain(at)
}

// mayReveal reports whether the guest may hear of a location. The guest must not learn even the name of a hidden file,
// so the path must not be hidden either as a directory or as a file. For the zero location, mayReveal reports false.
func (fs *fileSystem) mayReveal(at location) bool {
	if at.parent == nil {
		return false
	}
	parent, err := fs.nodeByID(at.parent.id, toRead)
	if err != nil {
		return false
	}
	relative, err := at.relativePath()
	if err != nil {
		return false
	}

	state := parent.export.state
	return state.Walk(relative, pathrule.Directory).Class() != pathrule.Hidden &&
		state.Walk(relative, pathrule.File).Class() != pathrule.Hidden
}

// exists reports whether the guest sees a file at a location now. A location with an empty name stands for the
// directory itself. exists fails if the directory has gone or moved.
func (fs *fileSystem) exists(at location) (bool, error) {
	_, d, err := fs.openDirNode(at.parent.id, toRead)
	if err != nil {
		return false, err
	}
	defer d.close()
	if at.name == "" {
		return true, nil
	}

	e, err := d.openEntry(at.name)
	if err != nil {
		return false, err
	}
	defer e.close()
	return e.visible != nil, nil
}

// withFileAt calls use with the file that the guest sees at a location, if there is such a file.
// A file that cannot be opened counts as absent.
func (fs *fileSystem) withFileAt(at location, use func(*fileRef)) {
	_, d, err := fs.openDirNode(at.parent.id, toRead, at.name)
	if err != nil {
		return
	}
	defer d.close()

	_ = d.withEntry(at.name, func(e *entry) error {
		if e.visible != nil {
			use(e.visible)
		}
		return nil
	})
}

// formerNode returns the node that the guest knew at a location before the host deleted, renamed or replaced the file
// there. It returns nil if there is no such node, or if the node now stands for the file's replacement.
func (fs *fileSystem) formerNode(at location) *node {
	latest := fs.byLocation[at]
	if latest == nil {
		return nil
	}
	// If the file that is there now has no node yet, let the latest node stand for it, as a lookup would.
	fs.withFileAt(at, func(current *fileRef) {
		if !fs.hasNode(latest.export, current) {
			fs.adoptReplacement(latest, current)
		}
	})

	for _, n := range []*node{latest, latest.predecessor} {
		// Skip special files. A node does not record whether it is a pipe, a socket or a device, so the attributes of such a
		// file cannot be made up once it is gone.
		if n != nil && n.location == at && n.kind != pathrule.Special && fs.isGone(n) {
			return n
		}
	}
	return nil
}

// isGone reports whether a node's file is no longer at the node's path. It reports false if the guest has forgotten the
// node.
func (fs *fileSystem) isGone(n *node) bool {
	if !fs.isRegistered(n) {
		return false
	}
	r, err := fs.resolveByPath(n, toRead)
	r.close()
	return err == unix.ESTALE
}

// relativePath returns the path of a location from the root of its export.
func (at location) relativePath() (string, error) {
	names, err := at.parent.path()
	if err != nil {
		return "", err
	}
	return path.Join(append(names, at.name)...), nil
}

// message returns the event in the form that the supervisor reads.
func (e event) message() (proto.FileEvent, error) {
	exportName := e.at.parent.export.Name
	relative, err := e.at.relativePath()
	if err != nil {
		return proto.FileEvent{}, err
	}
	message := proto.FileEvent{Op: e.op, IsDir: e.isDir, Path: []byte(path.Join(exportName, relative))}
	if e.op != proto.FileRenamed {
		return message, nil
	}

	relative, err = e.to.relativePath()
	if err != nil {
		return proto.FileEvent{}, err
	}
	message.NewPath = []byte(path.Join(exportName, relative))
	return message, nil
}
