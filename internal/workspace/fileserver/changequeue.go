//go:build linux

package fileserver

// maxChanges is the length at which a changeQueue is full. From then on, a change to a file is reported only as a
// modification of the file's directory. The value is Linux's default limit for an inotify queue.
const maxChanges = 16384

// A hostChange is one change that the host has made. A deletion sets only from, a creation sets
// only to, and a rename sets both. A modification sets only modified.
type hostChange struct {
	from, to location
	// modified has an empty name if the parent directory itself was modified.
	modified location
	isDir    bool
	move     moveID
}

// A moveID pairs the two inotify events of a rename. Both events have the same cookie. If the directory is part of two
// exports, the rename is queued once for each export, so the ID includes the export.
type moveID struct {
	cookie uint32
	export *export
}

// A changeQueue holds, in order, the host's changes that the guest has not heard of yet.
type changeQueue struct {
	changes []*hostChange
	// nameChanges counts the queued creations, deletions and renames at each location.
	nameChanges map[location]int
	// modified has the locations that already have a modification queued, so that a second modification can be dropped.
	modified map[location]bool
	// unpaired has the queued deletions that may turn out to be the first half of a rename.
	unpaired map[moveID]*hostChange
}

func newChangeQueue() changeQueue {
	return changeQueue{
		nameChanges: map[location]int{},
		modified:    map[location]bool{},
		unpaired:    map[moveID]*hostChange{},
	}
}

func (q *changeQueue) isFull() bool { return len(q.changes) >= maxChanges }

// addModification queues a change to the content or the attributes of a file.
func (q *changeQueue) addModification(at location) {
	if q.isFull() {
		at.name = "" // Report the parent directory instead.
	}
	// A full queue still takes one modification for each directory node. A guest can make any number of nodes for one
	// directory, so those modifications need a bound too.
	const hardLimit = 2 * maxChanges
	if q.modified[at] || len(q.changes) >= hardLimit {
		return
	}
	q.modified[at] = true
	q.changes = append(q.changes, &hostChange{modified: at})
}

// addRemoval queues a deletion, or the first half of a rename. The cookie comes from inotify, and is zero unless the
// file was renamed.
func (q *changeQueue) addRemoval(at location, isDir bool, cookie uint32) {
	if !q.isFull() {
		change := &hostChange{from: at, isDir: isDir, move: moveID{cookie, at.parent.export}}
		q.changes = append(q.changes, change)
		q.nameChanges[at]++
		if cookie != 0 {
			q.unpaired[change.move] = change
		}
	}
	q.addModification(location{parent: at.parent}) // The directory's listing has changed.
}

// addArrival queues a creation. If a queued removal has the same cookie, the two become one rename instead.
func (q *changeQueue) addArrival(at location, isDir bool, cookie uint32) {
	move := moveID{cookie, at.parent.export}
	removal := q.unpaired[move]
	switch {
	case removal != nil:
		delete(q.unpaired, move)
		removal.to = at
		q.nameChanges[at]++
	case !q.isFull():
		q.changes = append(q.changes, &hostChange{to: at, isDir: isDir})
		q.nameChanges[at]++
	}

	// The guest may be watching the file that had this name before, and that watcher must hear of the new content after
	// the arrival. So forget any earlier modification in the queue, which would make addModification drop this one.
	delete(q.modified, at)
	q.addModification(at)
	q.addModification(location{parent: at.parent})
}

// pop removes and returns the oldest change. It returns nil if the queue is empty.
func (q *changeQueue) pop() *hostChange {
	if len(q.changes) == 0 {
		return nil
	}
	change := q.changes[0]
	q.changes[0] = nil
	q.changes = q.changes[1:]

	// A change sets only some of these fields. The others are zero, and no map keeps an entry for a zero key.
	delete(q.modified, change.modified)
	delete(q.unpaired, change.move)
	for _, at := range []location{change.from, change.to} {
		q.nameChanges[at]--
		if q.nameChanges[at] <= 0 {
			delete(q.nameChanges, at)
		}
	}
	return change
}
