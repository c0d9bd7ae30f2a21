//go:build linux

package checkpoint

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// filled returns a text of the given size that starts with a label.
func filled(label string, size int) string { return label + strings.Repeat("\n", size-len(label)) }

func (g *guest) requireWithin(limit int64) {
	g.Helper()
	var size int64
	_, err := fmt.Sscan(testenv.Shell(g, g.history.Dir, "du -sb ."), &size)
	if err != nil || size > limit {
		g.Fatalf("the history takes %d bytes (%v), and may take %d", size, err, limit)
	}
}

func TestAGuestCannotPushOutTheUsersVersions(t *testing.T) {
	const limit = 4 * mebibyte
	g := newGuest(t, limit, map[string]string{"edited": filled("mine", mebibyte), "removed": filled("mine", mebibyte)})
	g.write("edited", "theirs")
	g.remove("removed")
	for i := range 30 {
		g.exec("flood")
		g.write("edited", filled(fmt.Sprint(i), mebibyte/2))
		g.write(fmt.Sprint("new", i), filled("theirs", mebibyte/2))
		if i > 0 {
			g.remove(fmt.Sprint("new", i-1))
		}
		g.requireWithin(limit)
	}

	// The newest of the guest's versions are still there, and an undo says which are not.
	g.undo(Request{})
	g.expect("edited=28 new28=theirs")
	result := g.undo(Request{To: "5", DryRun: true})
	testenv.Equal(t, g.problems(result.Skipped), "edited: "+whyDropped+"\nnew2: "+whyDropped)
	g.undo(Request{To: "1"})
	g.expect("edited=mine removed=mine")
}

func TestAChangeFailsIfTheUsersVersionDoesNotFit(t *testing.T) {
	const limit = 2 * mebibyte
	g := newGuest(t, limit, map[string]string{"a": filled("mine", mebibyte), "b": filled("mine", mebibyte)})
	g.write("huge", filled("theirs", 2*limit))
	g.remove("a")
	g.exec("more")
	testenv.ErrorIs(t, g.tryRemove("b"), unix.ENOSPC)
	testenv.ErrorIs(t, g.tryWrite("b", "theirs"), unix.ENOSPC)
	testenv.Contains(t, g.refusals[0], "your version", "undo_limit")

	// Touching or moving a file does not make it the guest's. What the guest wrote can always be changed.
	g.rename("b", "c")
	g.exec("more")
	testenv.ErrorIs(t, g.tryRemove("c"), unix.ENOSPC)
	g.remove("huge")
	g.expect("c=mine")

	// The user's edit makes a file the user's again.
	g.write("d", "theirs")
	g.hostWrites("d", filled("mine", mebibyte))
	testenv.ErrorIs(t, g.tryRemove("d"), unix.ENOSPC)

	testenv.Must(t, g.history.Clear(t.Context()))
	g.remove("c")
	g.undo(Request{})
	g.expect("c=mine d=mine")
}

func TestManyChangesAreMergedAndNotRefused(t *testing.T) {
	const limit = mebibyte
	g := newGuest(t, limit, map[string]string{"a": "mine", "b": "mine"})
	g.budget.journalLimit = limit / 8
	g.write("a", "theirs")
	g.hostWrites("a", "my edit")
	for i := range 150 {
		g.exec("flood")
		g.write("a", fmt.Sprint(i))
		for j := range 5 {
			g.write(fmt.Sprint("temporary", i, j), "")
			g.remove(fmt.Sprint("temporary", i, j))
		}
		if i == 40 {
			g.remove("b")
		}
	}
	if count := len(g.list().Checkpoints); count > 50 {
		t.Errorf("%d checkpoints are left", count)
	}

	g.undo(Request{})
	g.expect("a=148")
	g.undo(Request{To: "2"})
	g.expect("a=my edit b=mine")
	g.undo(Request{To: "1", Force: true})
	g.expect("a=mine b=mine")
}

func TestOldCheckpointsExpire(t *testing.T) {
	g := newGuest(t, 100*mebibyte, map[string]string{"a": "0"})
	g.write("a", "1")
	g.exec("recent")
	g.write("a", "2")
	if g.history.HasExpired() {
		t.Error("a new checkpoint has expired")
	}

	longAgo := time.Now().Add(-MaxAge - time.Hour)
	testenv.Must(t, os.Chtimes(g.history.Dir+"/1/journal", longAgo, longAgo))
	if !g.history.HasExpired() || len(g.list().Checkpoints) != 2 {
		t.Error("an old checkpoint must stay until the guest changes something, or gc runs")
	}
	g.boot(100 * mebibyte)
	g.write("a", "3")
	_, err := g.tryUndo(Request{To: "1"})
	testenv.ErrorContains(t, err, "no checkpoint")
	g.undo(Request{})
	g.expect("a=1")
}

func TestAParkedFileCannotGrowInTheHistory(t *testing.T) {
	const limit = 2 * mebibyte
	g := newGuest(t, limit, map[string]string{"a": "mine"})
	testenv.Must(t, os.Link(g.at("a"), g.at("b")))
	g.remove("a")
	g.exec("grow")
	g.write("b", filled("theirs", 2*limit))
	g.remove("b")
	g.requireWithin(limit)
	g.undo(Request{To: "1"})
	g.expect("a=mine b=mine")
}
