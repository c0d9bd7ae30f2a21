//go:build linux

package fileserver

import (
	"slices"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
)

// This file lets a VM cache the names and attributes of the host's files for much longer than [CacheTTL], so that a
// command such as `git status` need not ask about every file again. The guest still sees a change in time:
//
//   - inotify reports the change, and replaying it (replay.go) makes the guest's kernel forget the file.
//   - If there are too many changes to replay within CacheTTL, the guest first drops all of its caches.
//   - inotify misses some changes, such as a write through mmap. But a directory is cached only for CacheTTL, so to
//     reach a file the guest must soon ask about its directory again. The server then checks the cached files in it.

const (
	longCacheTTL = 10 * time.Minute
	// maxCachedPerDir bounds the time that the check of one directory takes.
	maxCachedPerDir = 2000
	// maxTimelyChanges is how many changes even an emulated guest can replay in much less than CacheTTL.
	maxTimelyChanges = 128
)

// A longCache remembers which files the guest may cache for longCacheTTL.
type longCache struct {
	dirs map[*node]*cachedDir
	// mayHaveFiles means that the guest has been allowed to cache a file since it last dropped its caches.
	mayHaveFiles bool
	// hasLostChanges means that some change will not be replayed, so the guest must drop its caches.
	hasLostChanges bool
	// toRefresh has the files whose attributes the guest must ask for again.
	toRefresh map[*node]bool
	// justOpened has the cached files that the guest has just opened. See [fileSystem.refreshIfKeptOpen].
	justOpened map[*node]bool
}

func newLongCache() longCache {
	return longCache{dirs: map[*node]*cachedDir{}, toRefresh: map[*node]bool{}, justOpened: map[*node]bool{}}
}

// A cachedDir records what the guest may have cached of one directory: its files, its listing, or both.
type cachedDir struct {
	// isLocal means that only this host's kernel can change the directory's file system, so inotify is reliable.
	isLocal   bool
	files     map[*node]fingerprint
	checkedAt time.Time
	// listed is the directory's own fingerprint at the time that the guest last cached its listing.
	listed fingerprint
}

// A fingerprint differs after any change to a file. It is zero for a file that is missing.
type fingerprint struct {
	inode uint64
	ctime int64
}

func (r *fileRef) fingerprint() fingerprint { return fingerprint{inode: r.stat.Ino, ctime: r.ctime()} }

// isLocalFileSystem reports whether dir is on one of the usual file systems for a local disk.
func isLocalFileSystem(dir *fileRef) bool {
	const zfsMagic = 0x2fc12fc1
	local := []uint32{
		unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.F2FS_SUPER_MAGIC,
		unix.BCACHEFS_SUPER_MAGIC, unix.TMPFS_MAGIC, unix.OVERLAYFS_SUPER_MAGIC, zfsMagic,
	}
	var stat unix.Statfs_t
	return unix.Fstatfs(dir.fd, &stat) == nil && slices.Contains(local, uint32(stat.Type))
}

// offerLongCache lengthens the timeouts of a reply that describes the node n at the entry e, if that is safe.
func (fs *fileSystem) offerLongCache(n *node, e *entry, out *fuse.EntryOut) {
	if !n.export.LongCache || n.kind != pathrule.File || !e.mayChangeHost() {
		return
	}
	// The watch on the file's directory must see every change. It would miss a change through another hard link, or to a
	// file that is mounted there from another device.
	isWatched := n.parent.watchID != 0 && !n.hardLinked && n.parent.Device == n.Device
	if !isWatched || fs.hasBacklog() {
		return
	}
	// If a directory with this name would be hidden, the file's changes are never replayed. See [fileSystem.mayReveal].
	if n.export.mayHide && e.stateAs(pathrule.Directory).Class() == pathrule.Hidden {
		return
	}
	dir := fs.cachedDirOf(n.parent, e.dir.refs[hostLayer])
	_, isCached := dir.files[n]
	hasRoom := isCached || len(dir.files) < maxCachedPerDir
	if !dir.isLocal || !hasRoom {
		return
	}

	dir.files[n] = e.visible.fingerprint()
	fs.longCache.mayHaveFiles = true
	out.SetEntryTimeout(longCacheTTL)
	out.SetAttrTimeout(fs.grantAttrTTL(n, e.visible))
}

// cachedDirOf returns the record of the directory node n, and creates the record if there is none. host is the
// directory in the host layer.
func (fs *fileSystem) cachedDirOf(n *node, host *fileRef) *cachedDir {
	dir := fs.longCache.dirs[n]
	if dir == nil {
		dir = &cachedDir{isLocal: isLocalFileSystem(host), files: map[*node]fingerprint{}, checkedAt: time.Now()}
		fs.longCache.dirs[n] = dir
	}
	return dir
}

// hasBacklog reports whether more events are waiting than the guest is sure to replay within [CacheTTL].
func (fs *fileSystem) hasBacklog() bool {
	return len(fs.watcher.queue.changes)+len(fs.longCache.toRefresh) > maxTimelyChanges
}

// isLongCached reports whether the guest may have cached a node for longCacheTTL.
func (fs *fileSystem) isLongCached(n *node) bool {
	dir := fs.longCache.dirs[n.parent]
	if dir == nil {
		return false
	}
	_, isCached := dir.files[n]
	return isCached
}

// grantAttrTTL returns how long the guest may cache the attributes of the node's file r, and records them as sent. For
// a directory, it also checks the cached files inside.
func (fs *fileSystem) grantAttrTTL(n *node, r *fileRef) time.Duration {
	if n.kind == pathrule.Directory {
		fs.checkCachedFiles(n, r)
	}
	if !fs.isLongCached(n) {
		return n.export.cacheTTL()
	}
	fs.longCache.dirs[n.parent].files[n] = r.fingerprint()

	// A process can use an open file without touching its directory, and then checkCachedFiles would never run.
	isOpen := len(n.handles) > 0
	isWatched := !n.hardLinked && r.layer == hostLayer && n.parent.watchID != 0
	if isOpen || !isWatched || fs.hasBacklog() {
		return n.export.cacheTTL()
	}
	fs.longCache.mayHaveFiles = true
	return longCacheTTL
}

// checkCachedFiles compares the cached files of the directory node n, which is open as r, with their fingerprints. It
// refreshes each file that differs.
func (fs *fileSystem) checkCachedFiles(n *node, r *fileRef) {
	dir := fs.longCache.dirs[n]
	if dir == nil || time.Since(dir.checkedAt) < CacheTTL/2 { // No file is cached, or the last check is recent enough.
		return
	}
	dir.checkedAt = time.Now()

	for file, known := range dir.files {
		// The guest may have renamed the file to a hidden path, and must not learn of the host's file at that path.
		if file.layer != hostLayer {
			delete(dir.files, file)
			continue
		}
		var current fingerprint
		var stat unix.Stat_t
		if unix.Fstatat(r.fd, file.name, &stat, unix.AT_SYMLINK_NOFOLLOW) == nil {
			current = fingerprint{inode: stat.Ino, ctime: stat.Ctim.Nano()}
		}
		if current == known {
			continue
		}
		dir.files[file] = current
		// The guest's own write needs no refresh, because its kernel then asks for the attributes anyway.
		isOwnWrite := file.writtenSinceReport() && current.inode == known.inode
		if !isOwnWrite {
			fs.queueRefresh(file)
		}
		if !fs.mayReveal(file.location) { // The rules have changed since the guest got the file.
			delete(dir.files, file)
		}
	}
}

// listingFlags returns the flags for an open of the directory node n. They let the guest reuse its cached listing if
// the directory has not changed since. A change of the hidden paths is handled by [longCache.forgetListings].
func (fs *fileSystem) listingFlags(n *node) uint32 {
	if !n.export.LongCache {
		return 0
	}
	_, d, err := fs.openDirNode(n.id, toRead)
	if err != nil {
		return 0
	}
	defer d.close()
	host := d.refs[hostLayer]
	if host == nil {
		return 0
	}

	dir := fs.cachedDirOf(n, host)
	hasPrivateLayer := d.refs[heldLayer] != nil || d.refs[hiddenLayer] != nil
	// After a recent change, a second change could fall in the same tick of the clock, and leave the fingerprint as it is.
	changedRecently := time.Since(time.Unix(0, host.ctime())) < CacheTTL
	// Two handles could fill the guest's cache with parts of two different listings.
	hasOtherHandles := len(n.handles) > 1
	if !dir.isLocal || hasPrivateLayer || changedRecently || hasOtherHandles {
		dir.listed = fingerprint{}
		return 0
	}

	if dir.listed != host.fingerprint() {
		dir.listed = host.fingerprint()
		return fuse.FOPEN_CACHE_DIR // The guest drops its old listing, and caches the new one.
	}
	return fuse.FOPEN_CACHE_DIR | fuse.FOPEN_KEEP_CACHE
}

// forgetListings makes the guest read each directory again when it next opens that directory. It is for a change of
// the hidden paths, which alters listings but no directory's fingerprint.
func (c *longCache) forgetListings() {
	for _, dir := range c.dirs {
		dir.listed = fingerprint{}
	}
}

// queueRefresh makes the guest ask for a file's attributes again, if it may have cached them for longCacheTTL. n may be
// nil.
func (fs *fileSystem) queueRefresh(n *node) {
	if n != nil && n.layer == hostLayer && fs.isLongCached(n) {
		fs.longCache.toRefresh[n] = true
		fs.watcher.wakeUp()
	}
}

// refreshIfKeptOpen shortens the caching of a file that the guest has just opened, if the file is still open a moment
// later. Neither the check of its directory nor dropping the caches would reach an open file. So the guest is made to
// ask for the attributes again, and this time may cache them for only [CacheTTL].
func (fs *fileSystem) refreshIfKeptOpen(n *node) {
	if !fs.isLongCached(n) {
		return
	}
	if len(fs.longCache.justOpened) == 0 { // Otherwise the timer is already running.
		time.AfterFunc(CacheTTL/2, func() {
			fs.mu.Lock()
			defer fs.mu.Unlock()
			for file := range fs.longCache.justOpened {
				if len(file.handles) > 0 {
					fs.queueRefresh(file)
				}
			}
			clear(fs.longCache.justOpened)
		})
	}
	fs.longCache.justOpened[n] = true
}

// moveLongCached keeps track of a cached file that is about to get another parent directory. newParent is nil if the
// guest has forgotten the file.
func (fs *fileSystem) moveLongCached(n, newParent *node) {
	if newParent == n.parent || !fs.isLongCached(n) {
		return
	}
	known := fs.longCache.dirs[n.parent].files[n]
	delete(fs.longCache.dirs[n.parent].files, n)
	if newParent == nil {
		return
	}
	if fs.longCache.dirs[newParent] == nil { // A file can be renamed only within its own file system, which is local.
		fs.longCache.dirs[newParent] = &cachedDir{isLocal: true, files: map[*node]fingerprint{}}
	}
	// If the directory has too many cached files, only inotify will notice this file's changes.
	if files := fs.longCache.dirs[newParent].files; len(files) < maxCachedPerDir {
		files[n] = known
	}
}

// takeCacheEvent removes and returns the next event that keeps the guest's cache up to date, if there is one. Those
// events go ahead of the replay of changes.
func (fs *fileSystem) takeCacheEvent() (proto.FileEvent, bool) {
	cache := &fs.longCache
	mustDrop := cache.mayHaveFiles && (cache.hasLostChanges || fs.hasBacklog())
	cache.hasLostChanges = false
	if mustDrop {
		cache.mayHaveFiles = false
		return proto.FileEvent{Op: proto.DropCaches}, true
	}

	for n := range cache.toRefresh {
		delete(cache.toRefresh, n)
		message, err := event{op: proto.FileRefresh, at: n.location}.message()
		if err == nil && fs.isRegistered(n) {
			return message, true
		}
	}
	return proto.FileEvent{}, false
}
