//go:build linux

package checkpoint

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

func TestUndoAndRedoWalkThroughTheChangeSets(t *testing.T) {
	g := newGuest(t, 100*mebibyte, map[string]string{"a": "0"})
	for _, content := range []string{"1", "2", "3"} {
		g.exec("write " + content)
		g.write("a", content)
		g.exec("change nothing")
		g.write("lock", "")
		g.remove("lock")
	}
	var labels []string
	for _, c := range g.list().Checkpoints {
		labels = append(labels, fmt.Sprint(c.Label, "/", c.Files))
	}
	testenv.Equal(t, strings.Join(labels, ", "), "write 3/1, write 2/1, write 1/1")

	for _, want := range []string{"a=2", "a=1", "a=0"} {
		g.undo(Request{})
		g.expect(want)
	}
	_, err := g.tryUndo(Request{})
	testenv.ErrorIs(t, err, ErrNothingToUndo)
	for _, want := range []string{"a=1", "a=2", "a=3"} {
		g.redo()
		g.expect(want)
	}
	_, err = g.tryRedo(Request{})
	testenv.ErrorIs(t, err, ErrNothingToRedo)

	// New work after an undo is not replaced by a redo, and the next undo takes back that work.
	g.undo(Request{})
	g.exec("write 4")
	g.write("a", "4")
	result, err := g.tryRedo(Request{})
	testenv.ErrorIs(t, err, ErrConflict)
	testenv.Equal(t, g.problems(result.Conflicts), "a: the guest has changed it since the undo")
	for _, want := range []string{"a=2", "a=1"} {
		g.undo(Request{})
		g.expect(want)
	}
}

func TestANamedCheckpointIsListedWithTheNextChanges(t *testing.T) {
	g := newGuest(t, 100*mebibyte, map[string]string{"a": "0"})
	id, err := g.history.MarkNamed(t.Context(), "before-refactor")
	testenv.Must(t, err)
	g.exec("make\n  all " + strings.Repeat("é", 5000))
	g.write("a", "1")

	c := g.list().Checkpoints[0]
	testenv.Equal(t, fmt.Sprint(c.ID, c.Names), fmt.Sprint(id, " [before-refactor]"))
	testenv.Equal(t, c.Label, "make all "+strings.Repeat("é", 60)+"...")
	g.undo(Request{To: "before-refactor"})
	g.expect("a=0")

	for _, name := range []string{"", "12", "-f", "a\x1b[2J", strings.Repeat("a", 65)} {
		_, err := g.history.MarkNamed(t.Context(), name)
		testenv.ErrorContains(t, err, "cannot be the name")
	}
	_, err = g.tryUndo(Request{To: "typo"})
	testenv.ErrorContains(t, err, `no checkpoint "typo"`)
	_, err = g.tryUndo(Request{Paths: []string{g.at("typo")}})
	testenv.ErrorContains(t, err, "has no change of")
}

func TestTheUsersEditsStopAnUndo(t *testing.T) {
	for name, edit := range map[string]func(g *guest){
		"write":   func(g *guest) { g.hostWrites("a", "mine") },
		"chmod":   func(g *guest) { testenv.Must(g, os.Chmod(g.at("a"), 0o600)) },
		"remove":  func(g *guest) { testenv.Must(g, os.Remove(g.at("a"))) },
		"replace": func(g *guest) { testenv.Shell(g, g.top, "cp -p a new; mv new a") },
	} {
		t.Run(name, func(t *testing.T) {
			g := newGuest(t, 100*mebibyte, map[string]string{"a": "0", "b": "0"})
			g.write("a", "1")
			g.write("b", "1")
			edit(g)
			g.hostWrites("untouched", "mine")
			edited := testenv.ReadTree(t, g.top)

			result, err := g.tryUndo(Request{})
			testenv.ErrorIs(t, err, ErrConflict)
			testenv.Equal(t, g.problems(result.Conflicts), "a: you have changed it since the guest did")
			g.undo(Request{Force: true, DryRun: true})
			testenv.RequireSameTree(t, "after a refusal and a dry run", edited, testenv.ReadTree(t, g.top))

			g.undo(Request{Force: true})
			g.expect("a=0 b=0 untouched=mine")
			g.redo()
			testenv.RequireSameTree(t, "after a redo", edited, testenv.ReadTree(t, g.top))
			g.undo(Request{Paths: []string{g.at("b")}})
			testenv.Equal(t, testenv.ReadTree(t, g.top)["b"].Content, "0")
		})
	}
}

func TestAnEditBetweenTwoOfTheGuestsIsSaved(t *testing.T) {
	g := newGuest(t, 100*mebibyte, map[string]string{"a": "0", "b": "0"})
	g.write("b", "1")
	g.write("a", "1")
	g.hostWrites("a", "mine")
	g.remove("a")

	result, err := g.tryUndo(Request{})
	testenv.ErrorIs(t, err, ErrConflict)
	testenv.Equal(t, g.problems(result.Conflicts), "a: you changed it in between, and checkpoint 2 has your version")
	g.undo(Request{Force: true})
	g.expect("a=0 b=0")
	g.undo(Request{To: "2", Paths: []string{g.at("a")}})
	g.expect("a=mine b=0")
}

func TestTheUsersFilesInTheGuestsDirectoryStay(t *testing.T) {
	g := newGuest(t, 100*mebibyte, map[string]string{"was-a-file": "0"})
	g.mkdir("new")
	g.write("new/theirs", "1")
	g.remove("was-a-file")
	g.mkdir("was-a-file")
	g.hostWrites("new/mine", "mine")
	g.hostWrites("was-a-file/mine", "mine")

	result := g.undo(Request{Force: true})
	g.expect("new/mine=mine was-a-file/mine=mine")
	testenv.Equal(t, g.problems(result.Skipped), "was-a-file: "+whyOccupied)
}

func TestUndoFollowsNoLinkThatReplacesADirectory(t *testing.T) {
	g := newGuest(t, 100*mebibyte, map[string]string{"d/a": "0"})
	outside := t.TempDir()
	g.remove("d/a")
	testenv.Shell(t, g.top, "rmdir d; ln -s "+outside+" d")

	result, err := g.tryUndo(Request{})
	testenv.ErrorIs(t, err, ErrConflict)
	testenv.Equal(t, g.problems(result.Conflicts), "d: you have removed or replaced this directory")
	g.undo(Request{Force: true})
	g.expect("d/a=0")
	testenv.Equal(t, testenv.Shell(t, outside, "ls -A"), "")
}

func TestUndoPutsNothingOfTheGuestsAtAProtectedPath(t *testing.T) {
	g := newGuest(t, 100*mebibyte, map[string]string{"mine": "0", "edited": "0", "readme": "0"})
	g.write("made", "evil")
	g.write("edited", "evil")
	g.rename("readme", "moved")
	g.exec("remove")
	for _, name := range []string{"mine", "made", "edited", "moved"} {
		g.remove(name)
	}

	everything := func(func(string) bool) Protection { return func(string, pathrule.Kind) bool { return true } }
	result := g.undo(Request{Force: true, Protection: everything})
	g.expect("mine=0")
	testenv.Equal(t, strings.ReplaceAll(g.problems(result.Skipped), ": "+whyProtected, ""), "edited\nmade\nmoved")

	g.undo(Request{To: "1", Protection: everything})
	g.expect("edited=0 mine=0 readme=0")
	g.undo(Request{To: "2"})
	g.expect("edited=evil made=evil mine=0 moved=0")
}

func TestACrashInAChangeLosesNothing(t *testing.T) {
	for _, isApplied := range []bool{false, true} {
		t.Run(fmt.Sprint(isApplied), func(t *testing.T) {
			g := newGuest(t, 100*mebibyte, map[string]string{"d/a": "0", "b": "0"})
			g.write("b", "1")
			func() {
				defer func() { _ = recover() }()
				_ = g.Record(Change{Op: Rename, Path: g.at("e"), Other: g.at("d")}, func(int64) {
					if isApplied {
						testenv.Must(t, os.Rename(g.at("d"), g.at("e")))
					}
					panic("crash")
				})
			}()
			// The crash has also left half a record.
			testenv.Shell(t, g.history.Dir, "head -c 70 1/journal > torn; cat torn >> 1/journal")

			g.boot(100 * mebibyte)
			g.write("c", "1")
			g.undo(Request{})
			g.expect("b=0 d/a=0")
		})
	}
}

func TestAnEditAfterAKilledUndoIsKept(t *testing.T) {
	g := newGuest(t, 100*mebibyte, map[string]string{"a": "0", "b": "0"})
	g.write("a", "1")
	g.write("b", "1")
	killed := g.history
	killed.BeforeStep = func() {
		if _, err := os.Stat(g.at("b")); err != nil {
			panic("killed")
		}
	}
	func() {
		defer func() { _ = recover() }()
		_, _ = killed.Undo(t.Context(), g.complete(Request{}))
	}()
	g.expect("a=1")
	g.hostWrites("a", "mine")

	g.write("c", "1") // The guest's next change finishes the undo.
	g.expect("a=mine b=0 c=1")
}

func TestADiffShowsTheGuestsChanges(t *testing.T) {
	g := newGuest(t, 100*mebibyte, map[string]string{"a": "old\n", "gone": "gone\n", ".git/index": "0"})
	g.write("a", "new\n")
	g.remove("gone")
	g.write("binary", "\x00")
	g.write(".git/index", "1")

	diff, err := g.history.Diff(t.Context(), g.complete(Request{To: "1"}), filepath.Base)
	testenv.Must(t, err)
	testenv.Contains(t, diff.Patch, "-old\n+new\n", "deleted file mode", "-gone\n", "Not shown: the file is binary")
	testenv.Equal(t, strings.ReplaceAll(fmt.Sprint(diff.Changes, strings.Contains(diff.Patch, "index")), g.top+"/", ""),
		"[{.git/index modified false} {a modified false} {binary added false} {gone deleted false}] false")
}

func TestOnlyTheSharesAreRecorded(t *testing.T) {
	g := newGuest(t, 100*mebibyte, nil)
	for _, path := range []string{g.top + "/../history/head", g.history.Dir + "/head"} {
		testenv.ErrorIs(t, g.change(Change{Op: Remove, Path: path}, nil), unix.EPERM)
	}
	g.write("a", "1")
}

func TestDeletingAndRenamingCopyNothing(t *testing.T) {
	g := newGuest(t, 100*mebibyte, map[string]string{"d/a": "0", "b": "0"})
	before, err := os.Stat(g.at("b"))
	testenv.Must(t, err)
	g.rename("d", "e")
	g.remove("b")
	testenv.Equal(t, testenv.Shell(t, g.history.Dir, "find . -name '*.copy'"), "")

	g.undo(Request{})
	after, err := os.Stat(g.at("b"))
	if err != nil || !os.SameFile(before, after) || !after.ModTime().Equal(before.ModTime()) {
		t.Errorf("the deleted file has not come back itself: %v", err)
	}
}

func TestARestoredEditIsNewerThanWhatWasBuiltFromIt(t *testing.T) {
	g := newGuest(t, 100*mebibyte, map[string]string{"a": "0"})
	longAgo := time.Now().Add(-time.Hour)
	testenv.Must(t, os.Chtimes(g.at("a"), longAgo, longAgo))
	g.write("a", "1")
	g.undo(Request{})
	info, err := os.Stat(g.at("a"))
	if err != nil || !info.ModTime().After(longAgo) {
		t.Errorf("make would not rebuild: %v", err)
	}
}

func TestALaterFormatIsRefused(t *testing.T) {
	g := newGuest(t, 100*mebibyte, nil)
	g.write("a", "1")
	g.store.head.Version++
	testenv.Must(t, g.store.writeHead())
	_, err := g.history.List(t.Context())
	testenv.ErrorContains(t, errors.Join(err, g.tryWrite("a", "2")), "later vivarium")
	g.expect("a=1")
}

func TestAFileThatWasMovedAndThenEditedIsAConflict(t *testing.T) {
	g := newGuest(t, 100*mebibyte, map[string]string{"notes": "0"})
	g.rename("notes", "moved")
	g.hostWrites("moved", "other")
	result, err := g.tryUndo(Request{Paths: []string{g.at("notes")}})
	testenv.ErrorIs(t, err, ErrConflict)
	testenv.Equal(t, g.problems(result.Conflicts), "notes: the guest moved it, and you have changed it since")
}
