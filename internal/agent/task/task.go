// Package task owns a sandbox's queue of tasks: it stores the tasks, runs each task in a jail, and delivers the
// task's work as a branch of the user's repository.
//
// A task is run either by the [Scheduler] of the sandbox's keeper, or by a `vivarium task run` command in a VM that
// ends with the command. A task of the second sort is called standalone.
//
// The layout of a task's directory is a stored format:
//
//	transcript.jsonl   what has happened, with one [Entry] on each line
//	clone/             the workspace that the task was given, as package clone stores it
//	session-N.tar      what the task's agent needs to resume after turn N
//	run.lock           locked by `vivarium task run` for as long as that command runs the task
package task

import (
	"crypto/rand"
	"fmt"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
)

// A State says how far a task has got, or how it has ended. The values are stored, and appear in --json output.
type State string

// The states of a task.
const (
	Queued  State = "queued"
	Running State = "running"
	// Waiting means that the task's agent has asked a question, and waits for the user's answer.
	Waiting    State = "waiting"
	Succeeded  State = "succeeded"
	Failed     State = "failed"
	TimedOut   State = "timed-out"
	Cancelled  State = "cancelled"
	OverBudget State = "over-budget"
	// Interrupted means that the task's machine ended while the task ran. The task runs again only if the user asks.
	Interrupted State = "interrupted"
)

// States returns every state.
func States() []State {
	return []State{Queued, Running, Waiting, Succeeded, Failed, TimedOut, Cancelled, OverBudget, Interrupted}
}

// active reports whether a task in this state has left the queue, and has not ended.
func (s State) active() bool { return s == Running || s == Waiting }

// A Task is one prompt for one agent, with any follow-ups. Its exported fields are stored, and appear in --json output.
type Task struct {
	ID       string `json:"id"`
	Agent    string `json:"agent"`
	State    State  `json:"state"`
	Priority int    `json:"priority"`
	Prompt   string `json:"prompt"`
	// FollowUps holds the prompt of each turn after the first.
	FollowUps []string `json:"follow_ups,omitempty"`
	// Verify, if it is set, replaces the command of the sandbox's verify block.
	Verify []string `json:"verify,omitempty"`
	// Group is the same for all the attempts at one prompt. It is the ID of the first attempt, or "" for a single task.
	Group string `json:"group,omitempty"`
	// After is the ID of the task from whose result this task starts, or "".
	After string `json:"after,omitempty"`
	// Runs counts how often the agent has been started for the task.
	Runs int `json:"runs"`
	// Question is what the agent has asked, while the task is [Waiting].
	Question string `json:"question,omitempty"`

	// Branch is where the task's work goes. It is empty if the sandbox has no workspace.
	Branch string `json:"branch,omitempty"`
	Outcome
	Created time.Time `json:"created"`
	Started time.Time `json:"started,omitzero"`
	Ended   time.Time `json:"ended,omitzero"`

	// number is the task's row in the database, and gives the order in which tasks were added.
	// It is 0 until the task is stored.
	number  int
	control control
	// awaitsRecovery means that the task's machine is gone, and that the next keeper has yet to fetch the task's work
	// from the disk. It is set by [Queue.reconcile], and is never stored.
	awaitsRecovery bool
}

// An Outcome is the result of a task's last run.
type Outcome struct {
	// Commit is the commit at which the run left the task's branch.
	Commit string `json:"commit,omitempty"`
	// Patch is the path of a file that has the work, if the workspace is not a repository.
	Patch string `json:"patch,omitempty"`
	// Result is the agent's last message.
	Result     string   `json:"result,omitempty"`
	ExitStatus *int     `json:"exit_status,omitempty"`
	Error      string   `json:"error,omitempty"`
	Notes      []string `json:"notes,omitempty"`
	// Verification is nil unless the run's work was checked.
	Verification *Verification `json:"verification,omitempty"`
}

// Verified reports whether the task has succeeded, and the work that it has delivered has passed a check.
func (t *Task) Verified() bool {
	checked := t.Verification
	return t.State == Succeeded && checked != nil && checked.Passed && checked.Commit == t.Commit
}

// A rebase describes a follow-up that starts from the commit Onto. Earlier is the commit that has the task's work so
// far.
type rebase struct {
	Onto    string `json:"onto"`
	Earlier string `json:"earlier"`
}

// control is the part of a task that is stored but not shown to the user. SQL queries use some of its JSON keys.
type control struct {
	// Author is the identity under which the task's uncommitted work is committed.
	Author config.Git `json:"author"`
	// Standalone means that a `vivarium task run` command runs the task, and not the keeper.
	Standalone bool `json:"alone,omitempty"`
	// Transient means that the repository is deleted after the task, as on a fleet's worker.
	Transient bool `json:"transient,omitempty"`
	// Continued means that the next run must start from the tip of the task's branch.
	Continued bool `json:"continued,omitempty"`
	// Retried means that the next run repeats the last run. It must first rename the task's branch, to keep the last run's
	// work.
	Retried bool `json:"retried,omitempty"`
	// Rebase is set if the next run must start from another commit, with the task's earlier work at hand.
	Rebase *rebase `json:"rebase,omitempty"`
	// Sessions holds the ID of the agent's session in each turn. The first turn is 0.
	Sessions map[int]string `json:"sessions,omitempty"`

	// The fields below describe a single run, and are cleared when the task is queued again.

	// Begun is set just before the agent starts. From then on, the guest's disk may have work that must not be lost.
	Begun bool `json:"begun,omitempty"`
	// Jailed records that the agent's "jail" setting was on when the run began.
	Jailed bool `json:"jailed,omitempty"`
	// Verdict is the state that the task will end in, judging by how the agent ended. It is stored before the work is
	// fetched, and the task stays [Running] until the fetch is over.
	Verdict State `json:"verdict,omitempty"`
	// Cancel means that the user has cancelled the task.
	Cancel bool `json:"cancel,omitempty"`
	// Answer is the user's answer to the latest question, or nil if there is no answer yet.
	Answer *string `json:"answer,omitempty"`
	// Undelivered means that the task has finished, and that its work is only on the guest's disk.
	Undelivered bool `json:"undelivered,omitempty"`
	// Unreported means that the task has finished, and that no `vivarium task wait` has printed its result.
	Unreported bool `json:"unseen,omitempty"`
	// Dismissed means that the task's work no longer awaits the user's review. Landed means that the user has also put the
	// work on their own branch.
	Dismissed bool `json:"dismissed,omitempty"`
	Landed    bool `json:"landed,omitempty"`
	// Saved is the ID of the task's saved work, or "". If a standalone task's work cannot be put on a branch, the work is
	// saved in the state directory instead.
	Saved string `json:"saved,omitempty"`
}

// NewID returns a random task ID. The ID names a branch, so it has to be unique among all sandboxes of a repository.
func NewID() string {
	const length = 8
	return strings.ToLower(rand.Text()[:length])
}

// CleanID turns what the user has typed, either a task's ID or the name of its default branch, into the stored ID.
func CleanID(typed string) string {
	id := strings.ToLower(strings.TrimSpace(typed))
	return strings.TrimPrefix(id, clone.BranchPrefix)
}

// Finished reports whether nothing more will happen to the task unless the user asks.
func (t *Task) Finished() bool { return t.State != Queued && !t.State.active() && !t.awaitsRecovery }

// Number returns the task's place in its queue. A task that is added later has a higher number.
func (t *Task) Number() int { return t.number }

// Standalone reports whether a `vivarium task run` command runs the task, and not the sandbox's keeper.
func (t *Task) Standalone() bool { return t.control.Standalone }

// turn returns the number of the task's current turn. The first turn is 0, and each follow-up adds a turn.
func (t *Task) turn() int { return len(t.FollowUps) }

// prompts returns the prompt of each turn so far.
func (t *Task) prompts() []string { return append([]string{t.Prompt}, t.FollowUps...) }

// currentPrompt returns the prompt of the current turn.
func (t *Task) currentPrompt() string { return t.prompts()[t.turn()] }

// DeliveredBranch returns the branch of the user's repository that has the task's work, or "" if the work is on no
// branch.
func (t *Task) DeliveredBranch() string {
	if t.Commit == "" {
		return ""
	}
	return t.Branch
}

// SavedWork returns the ID of the task's saved work, for [clone.FindSaved], or "" if no work is saved. Work is saved on
// the host if it could not be put on the task's branch.
func (t *Task) SavedWork() string { return t.control.Saved }

// CheckDelivered returns an error if the task has finished and its work is only on the guest's disk.
func (t *Task) CheckDelivered() error {
	if !t.Finished() || !t.control.Undelivered {
		return nil
	}
	return t.undeliveredError()
}

// undeliveredError returns an error that says that the task's work is only on the guest's disk, and how to fetch it.
func (t *Task) undeliveredError() error {
	err := fmt.Errorf("the work of task %s is only on the guest's disk", t.ID)
	if t.control.Undelivered {
		return hint.Wrap(err, "`vivarium pull "+t.ID+"` tries again to fetch it, and `vivarium task rm` gives it up")
	}
	// No delivery has failed yet: the task's run was interrupted, or is still going on.
	return hint.Wrap(err, "`vivarium task wait` fetches it")
}

// DeliveryFailed reports whether the last attempt to put the task's work on its branch has failed.
func (t *Task) DeliveryFailed() bool { return strings.Contains(t.Error, deliveryErrorPrefix) }

// agentError returns the task's error without the part that a failed delivery has added.
func (t *Task) agentError() string {
	before, _, _ := strings.Cut(t.Error, deliveryErrorPrefix)
	return strings.TrimSpace(before)
}
