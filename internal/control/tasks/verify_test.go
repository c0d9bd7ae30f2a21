package tasks_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/controltest"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

func TestTheVerdictComesFromTheCheck(t *testing.T) {
	f := newFixture(t, `timeout = "2s"`)
	for script, want := range map[string]string{
		"echo fine":        "succeeded true ",
		"warn bad; exit 3": "failed false verification: `",
		"wait":             "timed-out false it ran for more than 2s",
	} {
		spec := task.Spec{Prompt: "echo It works", Verify: controltest.Script(script).Args}
		checked := f.await(f.must(f.local.Add(t.Context(), spec)))
		if got := fmt.Sprint(checked.State, " ", checked.Verified(), " ", checked.Error); !strings.HasPrefix(got, want) {
			t.Errorf("%s: got %q, want %q", script, got, want)
		}
	}
	failed := f.await(f.must(f.local.Add(t.Context(), task.Spec{Prompt: "exit 1", Verify: []string{"never run"}})))
	if failed.Verification != nil {
		t.Error("the work of an agent that failed was checked")
	}
}

func TestATaskWaitsForTheTaskThatItFollows(t *testing.T) {
	f := newFixture(t, "concurrency = 3")
	parent := f.await(f.add("ask Well?"))
	child := f.must(f.local.Add(t.Context(), task.Spec{Prompt: "echo next", After: parent.ID, Priority: 9}))
	f.await(f.add("echo unrelated"))
	testenv.Equal(t, string(f.reread(child).State), "queued")
	f.must(f.local.Answer(t.Context(), parent, "yes"))
	testenv.Equal(t, f.await(child).Result, "next")

	orphan := f.await(f.must(f.local.Add(t.Context(), task.Spec{Prompt: "echo next", After: f.add("exit 1").ID})))
	testenv.Equal(t, fmt.Sprint(orphan.State, " ", orphan.Runs), "failed 0")
	testenv.Contains(t, orphan.Error, "which it was to follow, is failed")
}

func TestAttempts(t *testing.T) {
	specs, err := tasks.Attempts(task.Spec{Prompt: "p"}, 3, []string{"a", "b"})
	testenv.Must(t, err)
	testenv.Equal(t, specs[0].Agent+specs[1].Agent+specs[2].Agent+specs[2].Group, "aba"+specs[0].ID)

	_, err = tasks.Attempts(task.Spec{}, 1, []string{"a", "b"})
	testenv.ErrorContains(t, err, "too few")
	_, err = tasks.Attempts(task.Spec{Branch: "b"}, 2, nil)
	testenv.ErrorContains(t, err, "cannot share")
	_, err = tasks.Attempts(task.Spec{}, 0, nil)
	testenv.ErrorContains(t, err, "from 1 to 32")
}
