package fleet

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// A fakeDispatcher keeps runs in memory, oldest first. It has only the methods that the tests need.
type fakeDispatcher struct {
	Dispatcher
	runs []Run
}

func (d *fakeDispatcher) Start(_ context.Context, order Order) error {
	d.runs = append(d.runs, Run{Order: order, Status: Status{State: task.Queued}})
	return nil
}

func (d *fakeDispatcher) Get(_ context.Context, id string) (Run, error) {
	for _, r := range slices.Backward(d.runs) {
		if r.Order.ID == id {
			return r, nil
		}
	}
	return Run{}, task.ErrNoTask
}

func (d *fakeDispatcher) Each(_ context.Context, idPrefix string, _ bool, visit func(Run) bool) error {
	for _, r := range slices.Backward(d.runs) {
		if strings.HasPrefix(r.Order.ID, idPrefix) && !visit(r) {
			break
		}
	}
	return nil
}

var someCommit = strings.Repeat("a", 40)

func newRun(id string, number int, remote string, state task.State) Run {
	order := Order{
		ID:       id,
		Run:      number,
		Place:    Place{Remote: remote},
		Commit:   someCommit,
		File:     "vivarium.hcl",
		Prompts:  []string{"first"},
		Tries:    1,
		Patience: time.Minute,
	}
	return Run{Order: order, Status: Status{State: state}}
}

func newFleet(t *testing.T) *Fleet {
	runs := []Run{
		newRun("aa1", 1, "/one", task.Failed),
		newRun("aa1", 2, "/one", task.Succeeded),
		newRun("ab2", 1, "/one.git", task.Waiting),
		newRun("c3", 1, "/two", task.Failed),
	}
	for i := range runs {
		runs[i].Order.Created = time.Unix(int64(i), 0)
	}
	return &Fleet{Dispatcher: &fakeDispatcher{runs: runs}, Progress: func(string) {}, UnreportedDir: t.TempDir()}
}

func describeRuns(runs ...Run) string {
	var names []string
	for _, r := range runs {
		names = append(names, fmt.Sprint(r.Order.ID, "/", r.Order.Run))
	}
	return strings.Join(names, " ")
}

func TestFindTakesAnUnambiguousPrefix(t *testing.T) {
	f := newFleet(t)
	for typed, want := range map[string]string{
		"c3": "c3/1",
		"aa": "aa1/2",
		"a":  "several tasks",
		"z":  "has no task",
		"a'": "has no task",
	} {
		r, err := f.Find(t.Context(), typed)
		if !strings.Contains(fmt.Sprint(describeRuns(r), err), want) {
			t.Errorf("%q: got %s, %v; want %s", typed, describeRuns(r), err, want)
		}
	}
}

func TestListFiltersTheLastRuns(t *testing.T) {
	f := newFleet(t)
	for _, test := range []struct {
		remote string
		filter task.Filter
		want   string
	}{
		{"", task.Filter{}, "aa1/2 ab2/1 c3/1 more=false"},
		{"/one", task.Filter{}, "aa1/2 ab2/1 more=false"},
		{"", task.Filter{States: []task.State{task.Failed}}, "c3/1 more=false"},
		{"", task.Filter{Limit: 2}, "ab2/1 c3/1 more=true"},
	} {
		runs, more, err := f.List(t.Context(), test.remote, test.filter)
		testenv.Must(t, err)
		testenv.Equal(t, fmt.Sprint(describeRuns(runs...), " more=", more), test.want)
	}
}

func TestWaitStopsAtAQuestion(t *testing.T) {
	runs := []Run{newRun("c3", 1, "/two", task.Queued), newRun("ab2", 1, "/one", task.Queued)}
	testenv.Must(t, newFleet(t).Wait(t.Context(), runs, true))
	testenv.Equal(t, fmt.Sprint(runs[0].Status.State, " ", runs[1].Status.State), "failed waiting")
}

func TestAFollowUpIsUnreportedUntilItIsMarked(t *testing.T) {
	f := newFleet(t)
	finished := newRun("aa1", 2, "/one", task.Succeeded)
	if _, err := f.Rerun(t.Context(), finished, "second"); !strings.Contains(fmt.Sprint(err), "left no branch") {
		t.Errorf("without a branch: got %v", err)
	}

	finished.Status.Branch = "work"
	finished.Status.Commit = someCommit
	next, err := f.Rerun(t.Context(), finished, "second")
	testenv.Must(t, err)
	testenv.Equal(t, fmt.Sprintln(next.Order.Prompts, next.Order.Continues, next.Order.Branch),
		"[first second] true work\n")

	own, err := f.Own(t.Context(), "", "", task.Awaited())
	testenv.Must(t, err)
	testenv.Equal(t, describeRuns(own...), "aa1/3")

	f.MarkReported("aa1")
	own, err = f.Own(t.Context(), "", "", task.Awaited())
	testenv.Must(t, err)
	testenv.Equal(t, describeRuns(own...), "")
}

func TestAnOrderShowsThatAnOlderWorkerHasDroppedItsFields(t *testing.T) {
	for _, order := range []Order{{Verify: []string{"make"}}, {After: "parent"}, {EarlierWork: "commit"}} {
		order.Version = extendedVersion
		if !order.needsExtendedVersion() || order.HasLostFields() {
			t.Errorf("%+v does not count as a whole order of the extended version", order)
		}
	}
	if !(Order{Version: extendedVersion}).HasLostFields() || (Order{Version: Version}).HasLostFields() {
		t.Error("only an order of the extended version can have lost fields")
	}
}
