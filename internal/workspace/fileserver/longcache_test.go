//go:build linux

package fileserver

import (
	"fmt"
	"os"
	"path"
	"slices"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

func newLongCacheThread(t *testing.T) replayThread {
	r := newReplayThread(t)
	r.exports[0].LongCache = true
	return r
}

// timeouts looks a file up, and returns how long the guest may cache its name and its attributes.
func (r replayThread) timeouts(file string) string {
	var out fuse.EntryOut
	r.must(r.Lookup(nil, new(on(r.walk(path.Dir(file)).NodeId)), path.Base(file), &out))
	return fmt.Sprint(out.EntryTimeout(), " ", out.AttrTimeout())
}

func TestOnlyPlainSharedFilesAreCachedForLong(t *testing.T) {
	r := newLongCacheThread(t)
	r.runOnHost("ln d/d/a linked")
	for file, want := range map[string]string{
		"rw/a": "10m0s 10m0s", "rw/d": "1s 1s", "rw/up": "1s 1s", "rw/linked": "1s 1s", "rw/d/.envrc": "1s 1s",
	} {
		testenv.Equal(t, file+" "+r.timeouts(file), file+" "+want)
	}

	r.must(r.Open(nil, &fuse.OpenIn{InHeader: on(r.walk("rw/a").NodeId)}, &fuse.OpenOut{}))
	testenv.Equal(t, r.timeouts("rw/a"), "10m0s 1s")
	r.exports[0].LongCache = false
	testenv.Equal(t, r.timeouts("rw/d/a"), "1s 1s")
}

func TestAChangeThatInotifyMissesIsFoundWithItsDirectory(t *testing.T) {
	r := newLongCacheThread(t)
	r.timeouts("rw/a")
	r.timeouts("rw/d/a")
	askAboutDirs := func() {
		for dir, cached := range r.longCache.dirs {
			cached.checkedAt = time.Time{}
			r.must(r.GetAttr(nil, &fuse.GetAttrIn{InHeader: on(dir.id)}, &fuse.AttrOut{}))
		}
	}
	askAboutDirs()
	if event, ok := r.next(); ok {
		t.Fatalf("got %s of %s before any change", event.Op, event.Path)
	}

	r.runOnHost("sleep 0.02; ln d/a ../outside/link; echo more >> ../outside/link")
	askAboutDirs()
	event, _ := r.next()
	testenv.Equal(t, fmt.Sprintf("%s %s", event.Op, event.Path), "refresh rw/d/a")
	askAboutDirs()
	if event, ok := r.next(); ok {
		t.Errorf("got %s of %s for the same change", event.Op, event.Path)
	}
}

func TestABacklogOfChangesDropsTheGuestsCachesOnce(t *testing.T) {
	r := newLongCacheThread(t)
	r.timeouts("rw/a")
	for i := range 2 * maxTimelyChanges {
		testenv.Must(t, os.WriteFile(fmt.Sprint(r.dir, "/rw/new", i), nil, 0o644))
	}
	first, _ := r.next()
	testenv.Equal(t, string(first.Op), string(proto.DropCaches))
	testenv.Equal(t, r.timeouts("rw/a"), "1s 1s")
	second, _ := r.next()
	testenv.Equal(t, string(second.Op), string(proto.FileCreated))
}

func TestAnEditOfAFileThatTheGuestHasOpenForWritingIsRefreshed(t *testing.T) {
	r := newLongCacheThread(t)
	r.must(r.Open(nil, &fuse.OpenIn{InHeader: on(r.walk("rw/a").NodeId), Flags: unix.O_RDWR}, &fuse.OpenOut{}))
	r.runOnHost("echo more >> a")
	event, _ := r.next()
	testenv.Equal(t, fmt.Sprintf("%s %s", event.Op, event.Path), "refresh rw/a")
}

func TestAForgottenFileIsNoLongerChecked(t *testing.T) {
	r := newLongCacheThread(t)
	file := r.nodes[r.walk("rw/d/a").NodeId]
	dir := file.parent
	r.Forget(file.id, file.lookups)
	testenv.Equal(t, fmt.Sprint(len(r.longCache.dirs[dir].files)), "0")
	r.Forget(dir.id, dir.lookups)
	testenv.Equal(t, fmt.Sprint(len(r.longCache.dirs)), "0")
}

func TestAnEditInADirectoryThatThenMovesDropsTheGuestsCaches(t *testing.T) {
	r := newLongCacheThread(t)
	r.walk("rw/d/d/a")
	r.runOnHost("echo more >> d/d/a; mv d/d d/e")
	var operations []proto.FileOp
	for event, ok := r.next(); ok; event, ok = r.next() {
		operations = append(operations, event.Op)
	}
	if !slices.Contains(operations, proto.DropCaches) {
		t.Errorf("the events are %q", operations)
	}
}

func TestACachedFileRevealsNothingOfAHiddenFile(t *testing.T) {
	r := newLongCacheThread(t)
	top := r.walk("rw").NodeId
	r.walk("rw/a")
	r.must(r.Rename(nil, &fuse.RenameIn{InHeader: on(top), Newdir: top}, "a", ".env"))
	r.runOnHost("echo more >> .env")
	r.longCache.dirs[r.nodes[top]].checkedAt = time.Time{}
	r.must(r.GetAttr(nil, &fuse.GetAttrIn{InHeader: on(top)}, &fuse.AttrOut{}))
	if event, ok := r.next(); ok {
		t.Errorf("got %s of %s", event.Op, event.Path)
	}
}

func TestAFileThatStaysOpenIsRefreshed(t *testing.T) {
	r := newLongCacheThread(t)
	r.must(r.Open(nil, &fuse.OpenIn{InHeader: on(r.walk("rw/a").NodeId)}, &fuse.OpenOut{}))
	testenv.Eventually(t, "the file is refreshed", func() bool {
		event, _ := r.next()
		return event.Op == proto.FileRefresh && string(event.Path) == "rw/a"
	})
}

func TestAListingIsKeptOnlyWhileItsDirectoryIsUnchanged(t *testing.T) {
	r := newLongCacheThread(t)
	dir := r.walk("rw/d/d").NodeId
	keeps := func() bool {
		var out fuse.OpenOut
		r.must(r.OpenDir(nil, &fuse.OpenIn{InHeader: on(dir)}, &out))
		r.ReleaseDir(&fuse.ReleaseIn{InHeader: on(dir), Fh: out.Fh})
		return out.OpenFlags&fuse.FOPEN_KEEP_CACHE != 0
	}
	testenv.Eventually(t, "the listing is kept", keeps)
	r.runOnHost("touch d/d/new")
	testenv.Equal(t, fmt.Sprint(keeps(), keeps()), "false false")
	testenv.Eventually(t, "the new listing is kept", keeps)

	// Pretend that the last scan hid a path, and then that it found a symlink. The next scan finds neither.
	r.lastScan.Findings.Hidden = append(r.lastScan.Findings.Hidden, r.dir+"/rw/d/d/a")
	r.hasRules = false
	testenv.Equal(t, fmt.Sprint(keeps(), keeps()), "false true")
	r.lastScan.Findings.Links = []pathrule.Symlink{{From: r.dir + "/rw/.env", To: r.dir + "/rw/d/d/a"}}
	r.hasRules = false
	testenv.Equal(t, fmt.Sprint(keeps(), keeps()), "false true")

	r.must(r.Mkdir(nil, &fuse.MkdirIn{InHeader: on(dir), Mode: 0o755}, ".env", &fuse.EntryOut{}))
	testenv.Equal(t, fmt.Sprint(keeps(), keeps()), "false false")
}
