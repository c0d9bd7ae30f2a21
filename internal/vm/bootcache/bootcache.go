// Package bootcache caches snapshots of booted guests. Each snapshot is one file, named by a key that covers everything
// on which the snapshot depends. The checksum of the whole file is verified before a guest is restored from it.
package bootcache

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// CacheName is the name of the directory, in vivarium's cache, that holds the snapshots.
const CacheName = "snapshots"

const (
	// maxAge limits how long a snapshot is used. The limit is needed because a kernel randomises its memory layout only
	// when it boots, so all guests that are restored from one snapshot have the same layout.
	maxAge = 24 * time.Hour
	// maxCacheSize limits the total size of the snapshots, in bytes. The newest snapshot is kept even if it is larger.
	maxCacheSize = 1 << 30
)

// ErrUnusable is the error that [Entry.Open] returns after [Entry.MarkUnusable].
var ErrUnusable = errors.New("snapshots do not work here")

// An Entry is the place in the cache for one snapshot, which need not exist yet.
type Entry struct{ key, path string }

// For returns the entry for a key.
func For(key string) (Entry, error) {
	path, err := hostfs.CacheDir(CacheName, key)
	return Entry{key: key, path: path}, err
}

// A BootFunc boots a guest whose memory is the given file, stops the guest, and returns the state of its devices.
type BootFunc func(memory *os.File) (state []byte, err error)

// Open opens the snapshot of a guest with size bytes of memory. If the snapshot is missing or expired, Open first calls
// boot to create it. made reports whether it called boot.
func (e Entry) Open(ctx context.Context, size int64, boot BootFunc) (snapshot *Snapshot, made bool, err error) {
	if e.isExpired() {
		e.Drop()
	}
	err = hostfs.MakeOnce(ctx, e.path, func(scratch string) error {
		made = true
		return e.create(scratch, size, boot)
	})
	if err != nil {
		return nil, made, err
	}
	if made {
		e.evictOthers()
	}

	snapshot, err = e.openFile()
	return snapshot, made, err
}

func (e Entry) isExpired() bool {
	info, err := os.Stat(e.path)
	return err == nil && time.Since(info.ModTime()).Abs() > maxAge
}

// Drop removes the snapshot, so that the next [Entry.Open] creates it again.
func (e Entry) Drop() {
	_ = os.Remove(e.path) // Another process may have removed the file already.
}

// MarkUnusable makes [Entry.Open] fail with [ErrUnusable] until the entry expires, which it does after maxAge.
func (e Entry) MarkUnusable() {
	_ = hostfs.WriteFile(e.path, []byte(unusableMarker)) // If this fails, the snapshot is merely tried again.
}

// create boots a guest with size bytes of memory, and writes its snapshot to path.
func (e Entry) create(path string, size int64, boot BootFunc) error {
	memory, err := fds.GuestMemory(size)
	if err != nil {
		return err
	}
	defer memory.Close()

	state, err := boot(memory)
	if err != nil {
		return err
	}
	return e.write(path, memory, state)
}

// evictOthers removes the expired files from the cache, and then the oldest snapshots until the rest fit in
// maxCacheSize. It never removes e's own snapshot. It ignores errors, which only leave the cache larger.
func (e Entry) evictOthers() {
	dir := filepath.Dir(e.path)
	var totalSize int64
	for _, file := range listNewestFirst(dir) {
		totalSize += file.Size()
		if file.Name() == e.key {
			continue
		}

		// A file with an extension may be the lock or the scratch file of a snapshot that is being created, so such a file is
		// removed only if it has expired.
		isSnapshot := filepath.Ext(file.Name()) == ""
		hasExpired := time.Since(file.ModTime()) > maxAge
		if hasExpired || (isSnapshot && totalSize > maxCacheSize) {
			_ = os.Remove(filepath.Join(dir, file.Name()))
		}
	}
}

// listNewestFirst returns the files in dir that can be examined, with the most recently modified first.
func listNewestFirst(dir string) []fs.FileInfo {
	entries, _ := os.ReadDir(dir)
	var files []fs.FileInfo
	for _, entry := range entries {
		info, err := entry.Info()
		if err != nil {
			continue
		}
		files = append(files, info)
	}
	slices.SortFunc(files, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	return files
}
