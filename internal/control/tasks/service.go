// Package tasks is what the task commands do. The command line and the MCP server both go through [Service], which has
// two implementations: [Local] for the sandboxes of a project, and fleet.Service for tasks that run on other hosts.
package tasks

import (
	"context"
	"io"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/landing"
)

// A Service runs tasks and reports on them. It is for one goroutine, and must be closed after use.
type Service interface {
	// Add queues a task, and returns without waiting for it.
	Add(ctx context.Context, spec task.Spec) (Task, error)
	// AddAll is like Add for one or more tasks. Tasks that were made by [Attempts] all start from the same files. Even if
	// AddAll fails, it returns the tasks that it has queued.
	AddAll(ctx context.Context, specs []task.Spec) ([]Task, error)
	// Run runs one task in a fresh sandbox, and returns when the task has finished. Cancelling ctx cancels the task. Once
	// the task exists, Run returns the task even if it also returns an error.
	Run(ctx context.Context, spec task.Spec, opts RunOptions) (Task, error)

	// Find returns the task whose ID starts with id. The name of the task's default branch works too.
	Find(ctx context.Context, id string) (Task, error)
	// List returns the tasks that a filter picks, oldest first.
	List(ctx context.Context, filter task.Filter) (List, error)
	// ListOwn is like List, but leaves out the tasks of other users. It is for commands that act on all tasks.
	ListOwn(ctx context.Context, filter task.Filter) ([]Task, error)
	// Details returns a task with its usage and its changed files. If some details cannot be read, Details warns and
	// returns the rest.
	Details(ctx context.Context, t Task) (Details, error)
	// Transcript returns the task's whole transcript so far, as lines of JSON.
	Transcript(ctx context.Context, t Task) ([]byte, error)
	// Log writes what a task's agent has done.
	Log(ctx context.Context, t Task, opts LogOptions) error

	// Wait returns when all the tasks have finished, or when any of them has a question.
	// It updates the tasks in place, even if it fails.
	Wait(ctx context.Context, tasks []Task) error
	// MarkReported records that the user knows how the tasks ended, so that [task.Awaited] no longer picks them.
	MarkReported(ctx context.Context, tasks []Task) error

	// Answer answers the question of a waiting task.
	Answer(ctx context.Context, t Task, answer string) (Task, error)
	// Continue queues a follow-up to a finished task.
	Continue(ctx context.Context, t Task, prompt string) (Task, error)
	// Rebase queues a follow-up in which the agent brings the task's work over to the user's current commit. instructions
	// are added to its prompt, and may be empty.
	Rebase(ctx context.Context, t Task, instructions string) (Task, error)
	// Retry queues a finished task to run its last prompt again.
	Retry(ctx context.Context, t Task) (Task, error)
	// Cancel ends whichever of the tasks have not finished, waits for their work, and updates the tasks in place.
	Cancel(ctx context.Context, tasks []Task) error
	// Pull puts the work of a finished task into the user's repository, or into a patch.
	Pull(ctx context.Context, t Task, opts project.PullOptions) (project.Pulled, error)
	// Work returns the commits of a finished task. After the call, those commits are in the user's repository.
	Work(ctx context.Context, t Task) (landing.Work, error)
	// Remove forgets a finished task. Its branch stays.
	Remove(ctx context.Context, t Task) error

	Close() error
}

// A Task is a task as it was when it was last read. Its fields appear in --json.
type Task struct {
	*task.Task
	Sandbox string `json:"sandbox"`
	// Finished means that nothing more will happen to the task unless the user asks. An interrupted task is not finished
	// until its work has been fetched from the guest's disk.
	Finished bool `json:"finished"`
	// Transcript is the path of the transcript. It is empty for a task on a fleet.
	Transcript string `json:"transcript"`
	// WaitingFor lists the servers that the task cannot reach until the user allows them. Only [Service.List] sets it.
	WaitingFor []string `json:"waiting_for,omitempty"`
	// Fleet is nil for a local task.
	Fleet *FleetInfo `json:"fleet,omitempty"`

	// Handle is private data of the service that returned the task, such as the queue that the task is in.
	Handle any `json:"-"`
}

// FleetInfo says where a task on a fleet runs. Its fields appear in --json.
type FleetInfo struct {
	// Remote is the repository that the worker fetches from and pushes to.
	Remote string `json:"remote"`
	// Arch and Label limit which workers may take the task.
	Arch  string `json:"arch,omitempty"`
	Label string `json:"label,omitempty"`
	// Base is the commit that declares the task's sandbox.
	Base   string `json:"base"`
	Worker string `json:"worker,omitempty"`
	Tries  int    `json:"tries"`
}

// A List is the result of [Service.List]. Its fields appear in --json.
type List struct {
	// Tasks is never nil.
	Tasks []Task `json:"tasks"`
	// Omitted counts the older tasks that the filter's limit left out. For a fleet it is only 0 or 1, where 1 means that
	// some tasks were left out.
	Omitted int `json:"omitted"`
}

// Details is the result of [Service.Details]. Its fields appear in --json.
type Details struct {
	Task
	Usage task.Usage `json:"usage"`
	// Changes is never nil.
	Changes []clone.Change `json:"changes"`
}

// LogOptions are the options of [Service.Log].
type LogOptions struct {
	// Follow keeps writing until the task has finished.
	Follow bool
	// Raw writes the transcript's lines of JSON, which are not safe to print to a terminal.
	// Otherwise the output is text for people, and is safe to print.
	Raw bool
	// Output receives the log. Each write consists of whole lines.
	Output io.Writer
}

// RunOptions are the options of [Service.Run].
type RunOptions struct {
	// Output gets the agent's progress, as text for people. The task goes on even if writing fails.
	Output io.Writer
	// TypedLines is called once the task exists, and returns the lines that the user types from then on. A line answers
	// the open question, and is ignored if no question is open. If the channel is nil, every question gets [NobodyIsHere].
	TypedLines func() <-chan string
}

// NobodyIsHere is the answer to a question of a task that runs without a terminal.
const NobodyIsHere = "Nobody is here to answer. Decide for yourself, and say in your result what you assumed."
