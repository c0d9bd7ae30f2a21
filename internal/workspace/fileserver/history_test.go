//go:build linux

package fileserver

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
)

// An undoModel drives a file server with a real history, and keeps a full copy of the tree at each checkpoint.
type undoModel struct {
	fixture
	store checkpoint.Store
	top   string
	// copies has the tree at each checkpoint, by the checkpoint's ID.
	copies map[int64]testenv.Tree
	// openFiles are the handles through which the guest can write at any time.
	openFiles []uint64
	// beforeUndo is the tree that a redo must bring back. It is nil unless the last action was an undo.
	beforeUndo testenv.Tree
}

// A cleaner is a test or one case of a property test.
type cleaner interface {
	testenv.Failer
	Cleanup(func())
}

func newUndoModel(t cleaner, dir, historyDir string) *undoModel {
	top := dir + "/rw"
	testenv.WriteFiles(t, top, map[string]string{"a": "a", "b": "b", "d/a": "da", "d/d/a": "dda", "e/b": "eb"})
	testenv.Must(t, os.Link(top+"/b", top+"/d/b"))
	testenv.Must(t, os.Symlink("d", top+"/c"))
	m := &undoModel{
		fixture: serveFixture(t, dir, pathrule.Root{Path: top}),
		store:   checkpoint.Store{Dir: historyDir},
		top:     top,
		copies:  map[int64]testenv.Tree{},
	}

	refused := func(path string, reason error) { panic(fmt.Sprint("refused ", path, ": ", reason)) }
	opts := checkpoint.RecorderOptions{Roots: []string{top}, Limit: 1 << 30, Refused: refused}
	recorder, err := m.store.NewRecorder(opts)
	testenv.Must(t, err)
	connection, err := recorder.Connect()
	testenv.Must(t, err)
	t.Cleanup(func() {
		for _, id := range m.openFiles {
			m.Release(nil, &fuse.ReleaseIn{Fh: id})
		}
		testenv.Must(t, connection.Close())
		<-connection.Done
	})
	m.exports[0].Recorded = true
	m.recordChanges(checkpoint.NewClient(connection.Socket, connection.Head))
	m.mark(nil)
	return m
}

func (m *undoModel) mark(*rapid.T) {
	t := m.t
	id, err := m.store.MarkNamed(context.Background(), "mark")
	testenv.Must(t, err)
	m.copies[id] = testenv.ReadTree(t, m.top)
}

var modelNames = rapid.SampledFrom([]string{"a", "b", "c", "d", "e"})

// drawDir returns the node of a directory that exists, and a name that may or may not exist in it.
func (m *undoModel) drawDir(t *rapid.T) (dir uint64, name string) {
	return m.drawNode(t, func(entry testenv.TreeEntry) bool { return entry.Mode.IsDir() }), modelNames.Draw(t, "name")
}

func (m *undoModel) drawFile(t *rapid.T) uint64 {
	return m.drawNode(t, func(entry testenv.TreeEntry) bool { return entry.Mode.IsRegular() })
}

func (m *undoModel) drawNode(t *rapid.T, accepts func(testenv.TreeEntry) bool) uint64 {
	tree := testenv.ReadTree(t, m.top)
	maps.DeleteFunc(tree, func(_ string, entry testenv.TreeEntry) bool { return !accepts(entry) })
	if len(tree) == 0 {
		t.Skip()
	}
	return m.nodeAt(path.Join("rw", rapid.SampledFrom(slices.Sorted(maps.Keys(tree))).Draw(t, "path")))
}

func (m *undoModel) drawOpenFile(t *rapid.T) uint64 {
	if len(m.openFiles) == 0 {
		t.Skip()
	}
	return rapid.SampledFrom(m.openFiles).Draw(t, "handle")
}

func (m *undoModel) writeTo(t *rapid.T, handle uint64) {
	in := &fuse.WriteIn{Fh: handle, Offset: rapid.Uint64Range(0, 3).Draw(t, "offset")}
	_, status := m.Write(nil, in, []byte(rapid.StringMatching("[a-z]{1,3}").Draw(t, "text")))
	m.must(status)
}

// useOpenFile writes to a file that has just been opened, and closes it or leaves it open.
func (m *undoModel) useOpenFile(t *rapid.T, handle uint64) {
	if rapid.Bool().Draw(t, "write") {
		m.writeTo(t, handle)
	}
	if rapid.IntRange(0, 2).Draw(t, "keep open") == 2 {
		m.openFiles = append(m.openFiles, handle)
		return
	}
	m.Release(nil, &fuse.ReleaseIn{Fh: handle})
}

// guestActions has every kind of request that changes a tree. Many of the requests fail, as a guest's do.
func (m *undoModel) guestActions() map[string]func(*rapid.T) {
	isFileOrDir := func(entry testenv.TreeEntry) bool { return entry.Mode.IsDir() || entry.Mode.IsRegular() }
	rename := func(flags uint32) func(*rapid.T) {
		return func(t *rapid.T) {
			fromDir, fromName := m.drawDir(t)
			toDir, toName := m.drawDir(t)
			m.Rename(nil, &fuse.RenameIn{InHeader: on(fromDir), Newdir: toDir, Flags: flags}, fromName, toName)
		}
	}
	return map[string]func(*rapid.T){
		"create": func(t *rapid.T) {
			dir, name := m.drawDir(t)
			var out fuse.CreateOut
			if m.Create(nil, &fuse.CreateIn{InHeader: on(dir), Flags: unix.O_RDWR, Mode: 0o644}, name, &out).Ok() {
				m.useOpenFile(t, out.Fh)
			}
		},
		"temporary file": func(t *rapid.T) {
			dir, name := m.drawDir(t)
			var out fuse.CreateOut
			m.must(m.Tmpfile(nil, &fuse.CreateIn{InHeader: on(dir), Flags: unix.O_RDWR, Mode: 0o600}, &out))
			m.writeTo(t, out.Fh)
			m.Link(nil, &fuse.LinkIn{InHeader: on(dir), Oldnodeid: out.NodeId}, name, &fuse.EntryOut{})
			m.useOpenFile(t, out.Fh)
		},
		"open": func(t *rapid.T) {
			var out fuse.OpenOut
			m.must(m.Open(nil, &fuse.OpenIn{InHeader: on(m.drawFile(t)), Flags: unix.O_RDWR}, &out))
			m.useOpenFile(t, out.Fh)
		},
		"write": func(t *rapid.T) { m.writeTo(t, m.drawOpenFile(t)) },
		"allocate": func(t *rapid.T) {
			m.must(m.Fallocate(nil, &fuse.FallocateIn{Fh: m.drawOpenFile(t), Length: 8}))
		},
		"truncate": func(t *rapid.T) {
			size := rapid.Uint64Range(0, 4).Draw(t, "size")
			m.must(m.setAttr(fuse.SetAttrInCommon{InHeader: on(m.drawFile(t)), Valid: fuse.FATTR_SIZE, Size: size}))
		},
		"set the time": func(t *rapid.T) {
			m.must(m.setAttr(fuse.SetAttrInCommon{InHeader: on(m.drawFile(t)), Valid: fuse.FATTR_MTIME, Mtime: 1}))
		},
		"chmod": func(t *rapid.T) {
			m.must(m.chmod(m.drawNode(t, isFileOrDir), rapid.SampledFrom([]uint32{0o700, 0o755, 0o777}).Draw(t, "mode")))
		},
		"set an attribute": func(t *rapid.T) {
			in := &fuse.SetXAttrIn{InHeader: on(m.drawNode(t, isFileOrDir))}
			m.SetXAttr(nil, in, "user.note", []byte(modelNames.Draw(t, "value")))
		},
		"unlink": func(t *rapid.T) {
			dir, name := m.drawDir(t)
			m.Unlink(nil, new(on(dir)), name)
		},
		"mkdir": func(t *rapid.T) {
			dir, name := m.drawDir(t)
			m.Mkdir(nil, &fuse.MkdirIn{InHeader: on(dir), Mode: 0o750}, name, &fuse.EntryOut{})
		},
		"rmdir": func(t *rapid.T) {
			dir, name := m.drawDir(t)
			m.Rmdir(nil, new(on(dir)), name)
		},
		"symlink": func(t *rapid.T) {
			dir, name := m.drawDir(t)
			m.Symlink(nil, new(on(dir)), modelNames.Draw(t, "target"), name, &fuse.EntryOut{})
		},
		"pipe": func(t *rapid.T) {
			dir, name := m.drawDir(t)
			m.Mknod(nil, &fuse.MknodIn{InHeader: on(dir), Mode: unix.S_IFIFO | 0o666}, name, &fuse.EntryOut{})
		},
		"link": func(t *rapid.T) {
			dir, name := m.drawDir(t)
			m.Link(nil, &fuse.LinkIn{InHeader: on(dir), Oldnodeid: m.drawFile(t)}, name, &fuse.EntryOut{})
		},
		"rename":   rename(0),
		"exchange": rename(unix.RENAME_EXCHANGE),
	}
}

func (m *undoModel) request() checkpoint.Request {
	nothing := func(string, pathrule.Kind) bool { return false }
	return checkpoint.Request{
		Roots:      []string{m.top},
		Protection: func(func(string) bool) checkpoint.Protection { return nothing },
	}
}

func (m *undoModel) drawCheckpoint(t *rapid.T) int64 {
	return rapid.SampledFrom(slices.Sorted(maps.Keys(m.copies))).Draw(t, "checkpoint")
}

// undo goes back to a checkpoint, or takes back the latest change set.
func (m *undoModel) undo(t *rapid.T) {
	request := m.request()
	if rapid.Bool().Draw(t, "to a checkpoint") {
		request.To = fmt.Sprint(m.drawCheckpoint(t))
	}
	before := testenv.ReadTree(t, m.top)
	result, err := m.store.Undo(context.Background(), request)
	if errors.Is(err, checkpoint.ErrNothingToUndo) {
		return
	}
	if err != nil || len(result.Skipped) > 0 {
		t.Fatal(err, result)
	}
	// A checkpoint that an undo has made is a target too, after a redo.
	if want, isKnown := m.copies[result.Target.ID]; isKnown {
		testenv.RequireSameTree(t, "after an undo", want, testenv.ReadTree(t, m.top))
	}
	m.endUndo(t, result.Applied, before)
}

func (m *undoModel) endUndo(t *rapid.T, isApplied bool, before testenv.Tree) {
	if isApplied {
		m.beforeUndo = before
		m.mark(t)
	}
}

// undoPath goes back to a checkpoint for one name at the top of the tree.
func (m *undoModel) undoPath(t *rapid.T) {
	name, id := modelNames.Draw(t, "name"), m.drawCheckpoint(t)
	request := m.request()
	request.To = fmt.Sprint(id)
	request.Paths = []string{m.top + "/" + name}
	before := testenv.ReadTree(t, m.top)
	result, err := m.store.Undo(context.Background(), request)
	if err != nil && strings.Contains(err.Error(), "has no change of") {
		return
	}
	testenv.Must(t, err)

	// A file that is hard-linked across the boundary has one content on both sides, so only the selected names that the
	// undo lists are compared, and of the others only the types.
	after := testenv.ReadTree(t, m.top)
	for _, change := range result.Changes {
		restored := strings.TrimPrefix(change.Path, m.top+"/")
		want, got := m.copies[id][restored], after[restored]
		want.SameAs, got.SameAs = "", ""
		if isBelow(restored, name) && want != got {
			t.Fatalf("%s is %v, want %v", restored, got, want)
		}
	}
	testenv.RequireSameTree(t, "the selected names", typesOf(m.copies[id], name, true), typesOf(after, name, true))
	testenv.RequireSameTree(t, "the other names", typesOf(before, name, false), typesOf(after, name, false))
	m.endUndo(t, result.Applied, before)
}

func isBelow(path, name string) bool { return strings.HasPrefix(path+"/", name+"/") }

// typesOf returns the types of the files that are, or are not, at or below a name.
func typesOf(tree testenv.Tree, name string, wantBelow bool) testenv.Tree {
	types := testenv.Tree{}
	for path, entry := range tree {
		if isBelow(path, name) == wantBelow {
			types[path] = testenv.TreeEntry{Mode: entry.Mode.Type()}
		}
	}
	return types
}

func (m *undoModel) redo(t *rapid.T) {
	if m.beforeUndo == nil {
		t.Skip()
	}
	result, err := m.store.Redo(context.Background(), m.request())
	if err != nil || len(result.Skipped) > 0 {
		t.Fatal(err, result)
	}
	testenv.RequireSameTree(t, "after a redo", m.beforeUndo, testenv.ReadTree(t, m.top))
	m.beforeUndo = nil
	m.mark(t)
}

var errKilled = errors.New("killed")

// killedAt runs an operation on a store that panics at its nth step, and reports whether the operation got that far.
func (m *undoModel) killedAt(n int, operation func(checkpoint.Store)) (wasKilled bool) {
	store := m.store
	store.BeforeStep = func() {
		if n--; n < 0 {
			panic(errKilled)
		}
	}
	defer func() {
		if cause := recover(); cause != nil && cause != errKilled {
			panic(cause)
		} else if cause != nil {
			wasKilled = true
		}
	}()
	operation(store)
	return false
}

// killUndo kills an undo at each of its steps in turn, and the attempt to finish that undo too.
func (m *undoModel) killUndo(t *rapid.T) {
	id := m.drawCheckpoint(t)
	secondKill := rapid.IntRange(0, 8).Draw(t, "step of the second kill")
	request := m.request()
	request.To = fmt.Sprint(id)
	before := testenv.ReadTree(t, m.top)

	// This request waits for the recorder's backlog. The recorder would otherwise finish a killed undo by itself.
	m.must(m.setAttr(fuse.SetAttrInCommon{InHeader: on(m.nodeAt("rw")), Valid: fuse.FATTR_MTIME}))

	for step := 0; ; step++ {
		var result checkpoint.Result
		var err error
		undo := func(store checkpoint.Store) { result, err = store.Undo(context.Background(), request) }
		if !m.killedAt(step, undo) {
			testenv.Must(t, err)
			testenv.RequireSameTree(t, "after an undo", m.copies[id], testenv.ReadTree(t, m.top))
			m.endUndo(t, result.Applied, before)
			return
		}

		var outcome string
		resume := func(store checkpoint.Store) { outcome, err = store.Resume() }
		if m.killedAt(secondKill, resume) {
			resume(m.store)
		}
		testenv.Must(t, err)
		if outcome == "finished" {
			testenv.RequireSameTree(t, fmt.Sprint("finished from step ", step), m.copies[id], testenv.ReadTree(t, m.top))
			_, err = m.store.Redo(context.Background(), m.request())
			testenv.Must(t, err)
		}
		testenv.RequireSameTree(t, fmt.Sprint("after a kill at step ", step), before, testenv.ReadTree(t, m.top))
		m.beforeUndo = nil
	}
}

func TestUndoAgreesWithFullCopies(t *testing.T) {
	t.Parallel()
	memory, disk := testenv.MemoryDir(t), t.TempDir()
	testenv.Check(t, func(t *rapid.T) {
		// On the disk, the history is on another file system than the tree, so it cannot keep a file by a hard link.
		historyBase := memory
		if rapid.IntRange(0, 2).Draw(t, "file system") == 2 {
			historyBase = disk
		}
		dir, dirErr := os.MkdirTemp(memory, "")
		historyDir, historyErr := os.MkdirTemp(historyBase, "")
		testenv.Must(t, errors.Join(dirErr, historyErr))
		m := newUndoModel(t, dir, historyDir)

		actions := map[string]func(*rapid.T){"undo": m.undo, "undo a path": m.undoPath, "redo": m.redo}
		actions["checkpoint"] = m.mark
		actions["another checkpoint"] = m.mark
		for name, act := range m.guestActions() {
			actions[name] = func(t *rapid.T) {
				act(t)
				m.beforeUndo = nil
			}
		}
		t.Repeat(actions)

		if rapid.IntRange(0, 9).Draw(t, "kill") == 9 {
			m.killUndo(t)
		}
		m.undo(t)
		m.undo(t)
	})
}

func TestAnOpenFileDoesNotMakeTheUsersEditTheGuests(t *testing.T) {
	for name, destroy := range map[string]func(m *undoModel, handle uint64){
		"write": func(m *undoModel, handle uint64) {
			_, status := m.Write(nil, &fuse.WriteIn{Fh: handle}, []byte("gone"))
			m.must(status)
		},
		"unlink": func(m *undoModel, _ uint64) { m.must(m.Unlink(nil, new(on(m.nodeAt("rw"))), "a")) },
	} {
		t.Run(name, func(t *testing.T) {
			m := newUndoModel(t, t.TempDir(), t.TempDir())
			var out fuse.OpenOut
			m.must(m.Open(nil, &fuse.OpenIn{InHeader: on(m.nodeAt("rw/a")), Flags: unix.O_RDWR}, &out))
			m.openFiles = append(m.openFiles, out.Fh)
			_, status := m.Write(nil, &fuse.WriteIn{Fh: out.Fh}, nil)
			m.must(status)
			testenv.Must(t, os.WriteFile(m.top+"/a", []byte("mine"), 0))
			destroy(m, out.Fh)

			request := m.request()
			_, err := m.store.Undo(t.Context(), request)
			testenv.ErrorIs(t, err, checkpoint.ErrConflict)
			request.To = "2"
			_, err = m.store.Undo(t.Context(), request)
			testenv.Must(t, err)
			testenv.Equal(t, testenv.ReadTree(t, m.top)["a"].Content, "mine")
		})
	}
}
