package task

import (
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// newRepository returns a workspace that is a repository with one commit.
func newRepository(t *testing.T) Workspace {
	testenv.GitHome(t)
	source := t.TempDir()
	testenv.Shell(t, source, "git init -q; git commit -qm first --allow-empty")
	return Workspace{Source: source, Rules: pathrule.Compile(nil, pathrule.Findings{})}
}

func TestOfRacingTasksOneGetsTheBranch(t *testing.T) {
	tree := newRepository(t)
	dir := t.TempDir()
	var added atomic.Int32
	var racing sync.WaitGroup
	for range 6 {
		q := openQueue(t, dir)
		racing.Go(func() {
			_, err := tryEnqueue(t, q, Spec{Agent: "a", Branch: "topic"}, tree)
			if err != nil {
				wantError(t, err, "belongs to task")
				return
			}
			added.Add(1)
		})
	}
	racing.Wait()

	if added.Load() != 1 {
		t.Errorf("%d tasks got the branch", added.Load())
	}
	taskDirs, err := os.ReadDir(dir + "/" + DirName)
	testenv.Must(t, err)
	if len(taskDirs) != 1 {
		t.Errorf("the refused tasks have left files: %v", taskDirs)
	}
}

func TestADiscardedDraftLeavesNothing(t *testing.T) {
	q := newQueue(t)
	draft, err := q.NewDraft(t.Context(), Spec{Agent: "a"}, newRepository(t))
	testenv.Must(t, err)
	if !exists(q.Path(draft.ID(), "")) {
		t.Error("the draft has not captured the workspace")
	}
	testenv.Equal(t, list(t, q, Filter{}), "0")

	draft.Discard()
	if exists(q.Path(draft.ID(), "")) {
		t.Error("the draft's directory is still there")
	}
}

func TestAStoredDraftKeepsItsWorkspaceUntilTheTaskIsRemoved(t *testing.T) {
	q := newQueue(t)
	added, err := tryEnqueue(t, q, Spec{Agent: "a", Prompt: "p"}, newRepository(t))
	testenv.Must(t, err)
	testenv.Equal(t, added.Branch, "vivarium/"+added.ID)
	testenv.Equal(t, list(t, q, Filter{}), "p queued, 0")
	record, err := q.Clone(added.ID)
	if record == nil || err != nil {
		t.Errorf("the task's workspace is %v, with error %v", record, err)
	}

	_, err = q.Change(t.Context(), added.ID, (*Task).Cancel)
	testenv.Must(t, err)
	testenv.Must(t, q.Remove(t.Context(), added.ID))
	testenv.Equal(t, list(t, q, Filter{}), "0")
	if exists(q.Path(added.ID, "")) {
		t.Error("the task's directory is still there")
	}
}

func TestADraftWithoutAWorkspaceCannotHaveABranch(t *testing.T) {
	draft, err := newQueue(t).NewDraft(t.Context(), Spec{Agent: "a", Branch: "topic"}, Workspace{})
	wantError(t, err, "no workspace")
	draft.Discard() // callers discard the nil draft too
}

func TestADraftKeepsTheTurnsThatRanElsewhere(t *testing.T) {
	spec := Spec{ID: "given", Agent: "a", EarlierPrompts: []string{"first", "second"}, Prompt: "third"}
	added := enqueue(t, newQueue(t), spec)
	testenv.Equal(t, added.ID, "given")
	testenv.Equal(t, fmt.Sprint(added.prompts()), "[first second third]")
	testenv.Equal(t, added.currentPrompt(), "third")
}

func TestNoKeeperTakesAStandaloneTask(t *testing.T) {
	q := newQueue(t)
	startKeeper(q)
	added, lock := addStandalone(t, q, Spec{Agent: "a", Prompt: "p"})
	defer lock.Close()
	change(t, q, added.ID, func(task *Task) { task.control.Begun = true })

	testenv.Must(t, q.Recover(t.Context()))
	testenv.Must(t, q.CheckAllDelivered(t.Context()))
	if claim(t, q, "a") != nil {
		t.Error("the task was claimed")
	}
	stored, err := q.Get(t.Context(), added.ID)
	testenv.Must(t, err)
	if !stored.Standalone() || stored.State != Running || stored.control.Verdict != "" {
		t.Errorf("the task is %+v", stored)
	}
}
