package supervisor

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// This file tells file watchers in the guest about the changes that the host makes to the shares. The guest's kernel
// raises inotify events only for system calls that are made in the guest. So the supervisor repeats each change as a
// system call, and the file server reports success without touching the host's files. See [proto.NextEventAttribute].

// replayRequests returns the queue of the thread that replays events, and starts that thread on first use. Each request
// is a channel that receives the result.
var replayRequests = sync.OnceValue(func() chan<- chan error {
	requests := make(chan chan error)
	go func() {
		// The file server recognizes this thread by its ID, and ignores the thread's changes. So the thread must run nothing
		// else. It must also never end, or its ID could be reused by another process, and that process's changes would be
		// lost.
		runtime.LockOSThread()
		for result := range requests {
			result <- replayWaitingEvents()
		}
	}()
	return requests
})

// replayEvents replays the host's changes, and returns once the file server has no more events.
func replayEvents() error {
	result := make(chan error)
	replayRequests() <- result
	return <-result
}

func replayWaitingEvents() error {
	buffer := make([]byte, 4*unix.PathMax) // An event has up to two paths, in base64.
	for {
		size, err := unix.Getxattr(proto.FilesDir, proto.NextEventAttribute, buffer)
		switch {
		case errors.Is(err, unix.ENODATA):
			return nil
		case errors.Is(err, unix.ERANGE), errors.Is(err, unix.EINTR):
			// ERANGE means that the event does not fit in the buffer. Its path is then too long to open, so it is skipped.
			continue
		case err != nil:
			return fmt.Errorf("reading the next file event: %w", err)
		}

		var event proto.FileEvent
		if err := json.Unmarshal(buffer[:size], &event); err != nil {
			return fmt.Errorf("decoding a file event: %w", err)
		}
		_ = replay(event) // Replaying fails if the path has changed again, and a later event covers that change.
	}
}

// replay makes the system call that raises the inotify event for one change.
func replay(event proto.FileEvent) error {
	if event.Op == proto.DropCaches {
		const namesAndAttributes = "2"
		return os.WriteFile("/proc/sys/vm/drop_caches", []byte(namesAndAttributes), 0)
	}
	dir, name, err := openParent(event.Path)
	if err != nil {
		return err
	}
	defer unix.Close(dir)

	switch {
	case event.Op == proto.FileRefresh:
		const flags = unix.AT_STATX_FORCE_SYNC | unix.AT_SYMLINK_NOFOLLOW
		return unix.Statx(dir, name, flags, unix.STATX_BASIC_STATS, &unix.Statx_t{})
	case event.Op == proto.FileCreated && event.IsDir:
		return unix.Mkdirat(dir, name, 0o700)
	case event.Op == proto.FileCreated:
		return unix.Mknodat(dir, name, unix.S_IFREG|0o600, 0)
	case event.Op == proto.FileDeleted && event.IsDir:
		return unix.Unlinkat(dir, name, unix.AT_REMOVEDIR)
	case event.Op == proto.FileDeleted:
		return unix.Unlinkat(dir, name, 0)
	case event.Op == proto.FileRenamed:
		newDir, newName, err := openParent(event.NewPath)
		if err != nil {
			return err
		}
		defer unix.Close(newDir)
		return unix.Renameat(dir, name, newDir, newName)
	}

	// The event is FileModified. Setting the modification time alone raises IN_MODIFY. Setting both times would raise
	// IN_ATTRIB.
	times := []unix.Timespec{{Nsec: unix.UTIME_OMIT}, {Nsec: unix.UTIME_NOW}}
	return unix.UtimesNanoAt(dir, name, times, unix.AT_SYMLINK_NOFOLLOW)
}

// openParent opens the parent directory of a path in the shares, and also returns the path's last element. It follows
// no link and crosses no mount, so that the replayed call is sure to reach the file server. Any other file system would
// really make the change.
func openParent(path []byte) (dir int, name string, err error) {
	root, err := unix.Open(proto.FilesDir, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, "", err
	}
	defer unix.Close(root)

	dir, err = unix.Openat2(root, filepath.Dir(string(path)), &unix.OpenHow{
		Flags:   unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
	})
	return dir, filepath.Base(string(path)), err
}
