package fileops

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// changeNames has the name of each inotify event that is watched for.
var changeNames = map[uint32]string{
	unix.IN_CREATE:     "create",
	unix.IN_MOVED_TO:   "create",
	unix.IN_MODIFY:     "write",
	unix.IN_DELETE:     "remove",
	unix.IN_MOVED_FROM: "rename",
	unix.IN_ATTRIB:     "chmod",
}

// A watcher carries out a [proto.WatchDir] request. It reads inotify directly and not through a library, because it
// must be able to tell the host that it has reported every event so far.
type watcher struct {
	*session
	fd int
	// dirs has the path of each watched directory, by its watch descriptor.
	dirs map[int32]string
}

func (s *session) watch() error {
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	w := &watcher{session: s, fd: fd, dirs: map[int32]string{}}
	const isNew = false
	if err := w.add(s.Path, isNew); err != nil {
		return err
	}
	s.reply(proto.FileReply{}) // This empty reply tells the host that the watch has begun.

	for {
		if err := s.stdout.Flush(); err != nil {
			return err
		}
		polled := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}, {Fd: int32(s.stdin.Fd()), Events: unix.POLLIN}}
		if _, err := unix.Poll(polled, -1); err != nil && !errors.Is(err, unix.EINTR) {
			return err
		}
		if err := w.reportEvents(); err != nil {
			return err
		}
		stdinIsReady := polled[1].Revents != 0
		if !stdinIsReady {
			continue
		}
		// With each byte of input, the host asks for an empty reply, which confirms that all events so far have been
		// reported. The end of the input ends the watch.
		if _, err := s.stdin.Read(make([]byte, 1)); err != nil {
			return nil
		}
		s.reply(proto.FileReply{})
	}
}

// add watches a directory and, if the watch is recursive, its subdirectories. If the directory is new, add also reports
// what was created in it before it could be watched.
func (w *watcher) add(dir string, isNew bool) error {
	mask := uint32(unix.IN_ONLYDIR)
	for event := range changeNames {
		mask |= event
	}
	descriptor, err := unix.InotifyAddWatch(w.fd, dir, mask)
	if err != nil {
		return &fs.PathError{Op: "watch", Path: dir, Err: err}
	}
	w.dirs[int32(descriptor)] = dir
	if !w.Recursive {
		return nil
	}

	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		if isNew {
			w.report("create", path)
		}
		if !entry.IsDir() {
			continue
		}
		if err := w.add(path, isNew); errors.Is(err, unix.ENOSPC) {
			// ENOSPC means that inotify has no watches left. Any other error affects only that subdirectory, and is ignored.
			return errors.New("the directory has more subdirectories than the guest can watch")
		}
	}
	return nil
}

// reportEvents reports the events that inotify has queued.
func (w *watcher) reportEvents() error {
	queued, err := unix.IoctlGetInt(w.fd, unix.TIOCINQ) // TIOCINQ is FIONREAD: the number of bytes that are waiting.
	if err != nil {
		return err
	}
	buffer := make([]byte, queued)
	size, _ := unix.Read(w.fd, buffer) // size is -1 if no event is waiting
	// Each event is a header, followed by a file name that is padded with zeros to event.Len bytes.
	for rest := buffer[:max(0, size)]; len(rest) > 0; {
		var event unix.InotifyEvent
		headerSize, err := binary.Decode(rest, binary.NativeEndian, &event)
		if err != nil {
			return err
		}
		if event.Mask&unix.IN_Q_OVERFLOW != 0 {
			return errors.New("files have changed faster than the changes could be reported")
		}
		name := bytes.TrimRight(rest[headerSize:headerSize+int(event.Len)], "\x00")
		rest = rest[headerSize+int(event.Len):]
		w.handle(event, string(name))
	}
	return nil
}

func (w *watcher) handle(event unix.InotifyEvent, name string) {
	if event.Mask&unix.IN_IGNORED != 0 { // The kernel has removed the watch.
		delete(w.dirs, event.Wd)
	}
	change := changeNames[event.Mask&^unix.IN_ISDIR]
	concernsDirItself := name == ""
	if change == "" || concernsDirItself {
		return
	}
	path := filepath.Join(w.dirs[event.Wd], name)
	w.report(change, path)
	if w.Recursive && change == "create" && event.Mask&unix.IN_ISDIR != 0 {
		const isNew = true
		_ = w.add(path, isNew) // The directory may be gone again.
	}
}

func (w *watcher) report(change, path string) {
	entry, _ := describe(path) // A file that is gone has no entry.
	name := strings.TrimPrefix(strings.TrimPrefix(path, w.Path), "/")
	w.reply(proto.FileReply{Change: change, Name: name, Entry: entry})
}
