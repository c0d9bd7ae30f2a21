//go:build linux

package fileserver

import (
	"bytes"
	"encoding/binary"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
)

// This file notices the host's changes, and queues them for the [replayer].

const (
	watchMask = unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVED_FROM | unix.IN_MOVED_TO |
		unix.IN_MODIFY | unix.IN_ATTRIB | unix.IN_EXCL_UNLINK | unix.IN_ONLYDIR
	// batchDelay lets the several steps of one save, or of one checkout, be reported as one batch.
	batchDelay = 30 * time.Millisecond
)

// A watcher watches each directory of the host that the guest has looked up. The server cannot see the guest's own
// watches, but the guest can watch only what it has looked up.
type watcher struct {
	inotify   *os.File
	inotifyFD int
	// dirs maps the ID of an inotify watch to the nodes of the watched directory. A directory that is part of several
	// exports has several nodes.
	dirs       map[int32][]*node
	maxWatches int
	// ownNames are the names that the guest's current request changes. The host's inotify events for these names are
	// ignored, because the guest's kernel has already raised the same events.
	ownNames []string
	queue    changeQueue
	// wake is signalled when the queue has changes.
	wake chan struct{}
}

// newWatcher returns a watcher with no watches, or nil if the user has no inotify instance left.
func newWatcher() *watcher {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil
	}
	return &watcher{
		inotify:    os.NewFile(uintptr(fd), "inotify"),
		inotifyFD:  fd,
		dirs:       map[int32][]*node{},
		maxWatches: watchBudget(),
		queue:      newChangeQueue(),
		wake:       make(chan struct{}, 1),
	}
}

// watchBudget returns a quarter of the user's limit on inotify watches. The rest is left for the user's editor.
func watchBudget() int {
	const minLimit = 8192 // This is the smallest default that Linux uses.
	setting, _ := os.ReadFile("/proc/sys/fs/inotify/max_user_watches")
	limit, _ := strconv.Atoi(strings.TrimSpace(string(setting)))
	return max(limit, minLimit) / 4
}

// watch adds an inotify watch for the node n, which is open as r. It watches only the host's directories in live
// exports, skips exports of git objects, and does nothing if all watches are in use.
func (fs *fileSystem) watch(n *node, r *fileRef) {
	w := fs.watcher
	if w == nil || !n.export.Live || n.export.Objects {
		return
	}
	if n.kind != pathrule.Directory || r.layer != hostLayer || len(w.dirs) >= w.maxWatches {
		return
	}

	id, err := unix.InotifyAddWatch(w.inotifyFD, r.procPath(), watchMask)
	if err != nil {
		return
	}
	n.watchID = int32(id)
	w.dirs[n.watchID] = append(w.dirs[n.watchID], n)
}

// unwatch stops watching a node's directory, and removes the inotify watch if no other node uses it.
func (fs *fileSystem) unwatch(n *node) {
	id := n.watchID
	if id == 0 {
		return
	}
	n.watchID = 0

	w := fs.watcher
	w.dirs[id] = slices.DeleteFunc(w.dirs[id], func(other *node) bool { return other == n })
	if len(w.dirs[id]) == 0 {
		delete(w.dirs, id)
		_, _ = unix.InotifyRmWatch(w.inotifyFD, uint32(id)) // If the directory is gone, the watch went with it.
	}
}

// expectOwnChange records that the current request may cause inotify events for a name.
func (fs *fileSystem) expectOwnChange(name string) {
	w := fs.watcher
	if w == nil {
		return
	}
	if len(w.ownNames) == 0 {
		fs.drainInotify() // The events from before this request are the host's.
	}
	w.ownNames = append(w.ownNames, name)
}

// endOwnChanges discards the inotify events that the current request has caused. It runs at the end of every request.
func (fs *fileSystem) endOwnChanges() {
	w := fs.watcher
	if w == nil || len(w.ownNames) == 0 {
		return
	}
	fs.drainInotify() // While ownNames is set, this drops the events for those names, and queues the rest.
	w.ownNames = w.ownNames[:0]
}

// drainInotify moves all waiting inotify events to the queue of changes, without blocking.
func (fs *fileSystem) drainInotify() {
	w := fs.watcher
	var buffer [4096]byte
	for {
		size, _ := unix.Read(w.inotifyFD, buffer[:])
		if size <= 0 {
			break
		}
		fs.queueEvents(buffer[:size])
	}
	if len(w.queue.changes) > 0 {
		w.wakeUp()
	}
}

// wakeUp makes reportEdits announce to the guest that events are waiting.
func (w *watcher) wakeUp() {
	select {
	case w.wake <- struct{}{}:
	default:
	}
}

// queueEvents parses a sequence of struct inotify_event, and queues the changes that the host made.
func (fs *fileSystem) queueEvents(events []byte) {
	w := fs.watcher
	for len(events) > 0 {
		// The fields are wd, mask, cookie and len, of four bytes each. A name of len bytes follows, padded with NULs.
		watchID := int32(binary.NativeEndian.Uint32(events))
		mask := binary.NativeEndian.Uint32(events[4:])
		cookie := binary.NativeEndian.Uint32(events[8:])
		end := unix.SizeofInotifyEvent + binary.NativeEndian.Uint32(events[12:])
		name := string(bytes.TrimRight(events[unix.SizeofInotifyEvent:end], "\x00"))
		events = events[end:]

		if mask&unix.IN_Q_OVERFLOW != 0 {
			fs.longCache.hasLostChanges = true // The guest must now drop everything that it has cached.
			w.wakeUp()
		}
		if name == "" { // The event is not about an entry of a directory.
			continue
		}
		isOwnChange := slices.Contains(w.ownNames, name)
		for _, parent := range w.dirs[watchID] {
			switch {
			case !isOwnChange:
				fs.queueChange(location{parent, name}, mask, cookie)
			case len(w.dirs[watchID]) > 1: // The guest made the change through one export, but another export shows it too.
				fs.queueRefresh(fs.byLocation[location{parent, name}])
			}
		}
	}
}

// queueChange queues the change that one inotify event describes.
func (fs *fileSystem) queueChange(at location, mask, cookie uint32) {
	queue := &fs.watcher.queue
	isDir := mask&unix.IN_ISDIR != 0
	n := fs.byLocation[at]
	switch {
	case mask&(unix.IN_DELETE|unix.IN_MOVED_FROM) != 0:
		queue.addRemoval(at, isDir, cookie)
	case mask&(unix.IN_CREATE|unix.IN_MOVED_TO) != 0:
		queue.addArrival(at, isDir, cookie)
	case n != nil && n.hasWriter():
		// The guest has the file open for writing, so this event most likely comes from the guest's own write, and is not
		// queued. ownNames cannot filter such events, because writes run outside the lock.
		//
		// The host may have written too, so the guest must fetch the file's attributes again. After a write of its own, the
		// guest does that without being told.
		if !n.writtenSinceReport() {
			fs.queueRefresh(n)
		}
	default:
		queue.addModification(at)
	}
}

// reportEdits calls report whenever changes are waiting for the guest, until report fails.
func (fs *fileSystem) reportEdits(report func() error) {
	w := fs.watcher
	raw, _ := w.inotify.SyscallConn() // SyscallConn fails only for a nil file.
	go func() {
		// Because the function returns false, Read calls it again each time that events arrive.
		_ = raw.Read(func(uintptr) bool {
			fs.mu.Lock()
			defer fs.mu.Unlock()
			fs.drainInotify()
			return false
		})
	}()

	for range w.wake {
		time.Sleep(batchDelay)
		if err := report(); err != nil {
			return
		}
	}
}
