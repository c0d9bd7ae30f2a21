//go:build linux

package share

import (
	"bytes"
	"encoding/binary"
	"maps"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guard"
)

// This file notices the host's edits. virtiofs cannot tell a guest of them, so the
// supervisor is told instead, and raises an event by setting a file's time to
// [wire.WakeTime], which the server answers without doing it.

const (
	nameEvents = unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVED_FROM | unix.IN_MOVED_TO
	// settle lets the several steps of one save, or of one checkout, make one batch.
	settle = 30 * time.Millisecond
	// maxEdits bounds a batch. Beyond it, the guest hears only of folders.
	maxEdits = 4096
)

// A watcher watches the folders that the guest knows, which include all that it watches.
type watcher struct {
	events *os.File
	fd     int
	// folders has several nodes for a folder that several exports hold.
	folders map[int32][]*node
	most    int
	// own are the names that the current request changes. The guest's kernel has raised those events.
	own []string
	// edited holds entries, and with an empty name their folders.
	edited map[place]bool
	wake   chan struct{}
}

// newWatcher returns nil if the user has no inotify instance left.
func newWatcher() *watcher {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil
	}
	// Most of the user's watches are left for the user's editor.
	const smallestDefault, share = 8192, 4
	written, _ := os.ReadFile("/proc/sys/fs/inotify/max_user_watches")
	limit, _ := strconv.Atoi(strings.TrimSpace(string(written)))
	return &watcher{
		events: os.NewFile(uintptr(fd), "inotify"), fd: fd, most: max(limit, smallestDefault) / share,
		folders: map[int32][]*node{}, edited: map[place]bool{}, wake: make(chan struct{}, 1),
	}
}

func (fs *fileSystem) watch(n *node, r *ref) {
	w := fs.watcher
	if w == nil || !n.export.Live || n.export.Objects || n.kind != guard.Folder || r.layer != onHost || len(w.folders) >= w.most {
		return
	}
	if id, err := unix.InotifyAddWatch(w.fd, r.path(), nameEvents|unix.IN_MODIFY|unix.IN_ATTRIB|unix.IN_EXCL_UNLINK|unix.IN_ONLYDIR); err == nil {
		n.watch = int32(id)
		w.folders[n.watch] = append(w.folders[n.watch], n)
	}
}

func (fs *fileSystem) unwatch(n *node) {
	if n.watch == 0 {
		return
	}
	w := fs.watcher
	if w.folders[n.watch] = slices.DeleteFunc(w.folders[n.watch], func(other *node) bool { return other == n }); len(w.folders[n.watch]) == 0 {
		delete(w.folders, n.watch)
		_, _ = unix.InotifyRmWatch(w.fd, uint32(n.watch)) // it went with the folder, if that is gone
	}
	n.watch = 0
}

// ownChange says that the current request may raise events for a name.
func (fs *fileSystem) ownChange(name string) {
	if w := fs.watcher; w != nil {
		if len(w.own) == 0 {
			fs.readEvents() // those before it are the host's
		}
		w.own = append(w.own, name)
	}
}

// endOwnChanges ends every request.
func (fs *fileSystem) endOwnChanges() {
	if w := fs.watcher; w != nil && len(w.own) > 0 {
		fs.readEvents()
		w.own = w.own[:0]
	}
}

func (fs *fileSystem) readEvents() {
	w := fs.watcher
	var buffer [4096]byte
	for {
		size, _ := unix.Read(w.fd, buffer[:])
		if size <= 0 {
			break
		}
		// struct inotify_event: watch, mask, cookie, length, name
		for rest := buffer[:size]; len(rest) > 0; {
			id, mask, end := binary.NativeEndian.Uint32(rest), binary.NativeEndian.Uint32(rest[4:]), unix.SizeofInotifyEvent+binary.NativeEndian.Uint32(rest[12:])
			if name := string(bytes.TrimRight(rest[unix.SizeofInotifyEvent:end], "\x00")); name != "" && !slices.Contains(w.own, name) {
				for _, parent := range w.folders[int32(id)] {
					fs.noteEdit(place{parent, name}, mask)
				}
			}
			rest = rest[end:]
		}
	}
	if len(w.edited) > 0 {
		select {
		case w.wake <- struct{}{}:
		default:
		}
	}
}

func (fs *fileSystem) noteEdit(at place, mask uint32) {
	w := fs.watcher
	if n := fs.byPlace[at]; n != nil && n.hasWriter() && mask&nameEvents == 0 {
		return // writes run outside the lock, and these are most likely the guest's
	}
	if len(w.edited) < maxEdits && mask&(unix.IN_DELETE|unix.IN_MOVED_FROM) == 0 {
		w.edited[at] = true
	}
	if len(w.edited) >= maxEdits || mask&nameEvents != 0 {
		w.edited[place{parent: at.parent}] = true
	}
}

// reportEdits passes on the paths that the host has changed, from the root of the
// device, until report fails.
func (fs *fileSystem) reportEdits(report func([]string) error) {
	w := fs.watcher
	raw, _ := w.events.SyscallConn() // it fails only for a nil file
	go func() {
		_ = raw.Read(func(uintptr) bool {
			fs.mu.Lock()
			defer fs.mu.Unlock()
			fs.readEvents()
			return false
		})
	}()
	for range w.wake {
		time.Sleep(settle)
		if paths := fs.takeEdits(); len(paths) > 0 && report(paths) != nil {
			return
		}
	}
}

func (fs *fileSystem) takeEdits() []string {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	paths := map[string]bool{}
	for at := range fs.watcher.edited {
		names, err := at.parent.path()
		x, inside := at.parent.export, path.Join(append(names, at.name)...)
		// Not even the name of a hidden file is the guest's to know.
		if err == nil && x.state.Walk(inside, guard.Folder).Class() != guard.Hidden && x.state.Walk(inside, guard.File).Class() != guard.Hidden {
			paths[path.Join(x.Name, inside)] = true
		}
	}
	clear(fs.watcher.edited)
	return slices.Sorted(maps.Keys(paths))
}
