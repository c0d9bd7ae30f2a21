package bootcache

import (
	"bytes"
	"errors"
	"io"
	"os"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

const memorySize = 4 * chunkSize

// load loads an entry whose guest has the given memory content, and checks that the result has the same content.
// It reports whether the snapshot had to be created, because it was missing or damaged.
func load(t *testing.T, e Entry, content []byte) bool {
	boot := func(memory *os.File) ([]byte, error) {
		for offset := 0; offset < memorySize; offset += pageSize {
			page := content[offset : offset+pageSize]
			// Every third page is written even if it is zero, so the memory has both holes and pages of zeros.
			if offset%(3*pageSize) != 0 && !bytes.ContainsRune(page, 1) {
				continue
			}
			if _, err := memory.WriteAt(page, int64(offset)); err != nil {
				return nil, err
			}
		}
		return []byte("state"), nil
	}

	snapshot, made, err := e.Open(t.Context(), memorySize, boot)
	testenv.Must(t, err)
	defer snapshot.Close()
	memory, err := fds.GuestMemory(memorySize)
	testenv.Must(t, err)
	defer memory.Close()

	state, err := snapshot.CopyTo(memory)
	if errors.Is(err, errDamaged) && !made {
		e.Drop()
		return load(t, e, content)
	}
	testenv.Must(t, err)

	got, _ := io.ReadAll(memory)
	if !bytes.Equal(got, content) || string(state) != "state" {
		t.Fatal("the snapshot differs from the guest that it was made of")
	}
	return made
}

func entry(t *testing.T, key string) Entry {
	e, err := For(key)
	testenv.Must(t, err)
	return e
}

func TestOnlyAWholeSnapshotIsUsed(t *testing.T) {
	t.Setenv("XDG_CACHE_HOME", testenv.MemoryDir(t))
	e := entry(t, "a")
	testenv.Check(t, func(r *rapid.T) {
		content := make([]byte, memorySize)
		for _, at := range rapid.SliceOf(rapid.IntRange(0, memorySize-1)).Draw(r, "set") {
			content[at] = 1
		}
		e.Drop()
		if !load(t, e, content) {
			r.Fatal("a dropped snapshot was used")
		}
		if load(t, e, content) {
			r.Fatal("an intact snapshot was created again")
		}

		file, _ := os.ReadFile(e.path)
		at := rapid.IntRange(0, len(file)-1).Draw(r, "damage")
		truncate := rapid.Bool().Draw(r, "cut")
		if truncate {
			file = file[:at]
		} else {
			file[at] ^= rapid.ByteMin(1).Draw(r, "bits")
		}
		testenv.Must(r, os.WriteFile(e.path, file, 0o600))
		if !load(t, e, content) {
			r.Fatal("a damaged snapshot was used")
		}
	})
}

func TestTheCacheIsBoundedInAgeAndSize(t *testing.T) {
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	a := entry(t, "a")
	b := entry(t, "b")
	c := entry(t, "c")
	content := make([]byte, memorySize)
	setAge := func(e Entry, age time.Duration) {
		testenv.Must(t, os.Chtimes(e.path, time.Time{}, time.Now().Add(-age)))
	}

	load(t, a, content)
	testenv.Must(t, os.Rename(a.path, b.path))
	if !load(t, b, content) {
		t.Error("the snapshot of another key was used")
	}

	a.MarkUnusable()
	if _, _, err := a.Open(t.Context(), memorySize, nil); !errors.Is(err, ErrUnusable) {
		t.Error(err)
	}
	setAge(a, maxAge+time.Minute)
	if !load(t, a, content) {
		t.Error("an expired entry was used")
	}

	testenv.Must(t, os.Truncate(b.path, maxCacheSize))
	setAge(b, time.Hour)
	load(t, c, content)
	if _, err := os.Stat(b.path); err == nil {
		t.Error("the oldest snapshot was kept, although the cache is too large")
	}
	if load(t, a, content) {
		t.Error("a snapshot that fits in the cache was evicted")
	}
}
