package api

import (
	"context"
	"fmt"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/overview"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
)

// This file has the operations that read tasks.

// A TaskRef names a task in a path.
type TaskRef struct {
	Task string `json:"-" path:"task" doc:"The task's id, or its first few characters."`
}

// A Task is what `vivarium task list --json` prints for a task, with its sandbox and its review status.
type Task struct {
	tasks.Task
	SandboxID string `json:"sandbox_id"`
	Config    string `json:"config"`
	// IsDismissed means that the task has left the inbox. IsLanded means that its work was put on the user's branch.
	IsDismissed bool `json:"dismissed"`
	IsLanded    bool `json:"landed"`
	// QuestionVersion identifies the question of a waiting task.
	QuestionVersion string `json:"question_version,omitempty"`
	Warned
}

// DescribeTask returns the API's form of a task.
func DescribeTask(t overview.Task) Task {
	return Task{
		Task: t.Task, SandboxID: t.In.ID, Config: t.In.Dir.Config, IsDismissed: t.Dismissed(), IsLanded: t.Landed(),
		QuestionVersion: tasks.QuestionVersion(t.Question),
	}
}

// describeTasks returns the API's form of each task. It never returns nil, which JSON would show as null.
func describeTasks(found []overview.Task) []Task {
	described := []Task{}
	for _, t := range found {
		described = append(described, DescribeTask(t))
	}
	return described
}

// A TaskListRequest selects a page of tasks.
type TaskListRequest struct {
	PageRequest
	Sandbox string   `json:"-" query:"sandbox" doc:"List only the tasks of the sandbox with this id or name."`
	Agent   string   `json:"-" query:"agent" doc:"List only the tasks of this agent."`
	States  []string `json:"-" query:"state" doc:"List only the tasks in these states."`
}

// A TaskList is a page of tasks.
type TaskList struct {
	Tasks []Task `json:"tasks"`
	// Omitted counts the tasks on later pages.
	Omitted int `json:"omitted"`
	Page
	Warned
}

// ListTasks lists the tasks of all projects, newest first.
func ListTasks(ctx context.Context, s *overview.Session, in TaskListRequest) (TaskList, error) {
	var position overview.Position
	limit, err := in.parsePage(&position)
	if err != nil {
		return TaskList{}, err
	}
	states, err := parseStates(in.States)
	if err != nil {
		return TaskList{}, err
	}
	var only *overview.Sandbox // nil selects every sandbox
	if in.Sandbox != "" {
		only, err = s.Find(in.Sandbox)
		if err != nil {
			return TaskList{}, err
		}
	}

	page := s.ListTasks(ctx, only, task.Filter{Agent: in.Agent, States: states, Limit: limit}, position)
	overview.AddPendingHosts(page.Tasks)
	list := TaskList{Tasks: describeTasks(page.Tasks), Omitted: page.Omitted, Warned: Warned{Warnings: s.Warnings()}}
	if page.Omitted > 0 {
		list.NextCursor = CursorAt(page.Next)
	}
	return list, nil
}

func parseStates(names []string) ([]task.State, error) {
	var states []task.State
	for _, name := range names {
		if !slices.Contains(task.States(), task.State(name)) {
			err := errkind.BadRequest.Mark(fmt.Errorf("there is no state %q", name))
			return nil, hint.Wrap(err, fmt.Sprint("the states are ", task.States()))
		}
		states = append(states, task.State(name))
	}
	return states, nil
}

// TaskDetails is what `vivarium task show --json` prints, with the task's sandbox and its review status.
type TaskDetails struct {
	Task
	Usage   task.Usage     `json:"usage"`
	Changes []clone.Change `json:"changes"`
}

func getTaskDetails(ctx context.Context, s *overview.Session, in TaskRef) (TaskDetails, error) {
	t, err := s.FindTask(ctx, in.Task)
	if err != nil {
		return TaskDetails{}, err
	}
	details, err := t.In.Tasks.Details(ctx, t.Task)
	if err != nil {
		return TaskDetails{}, err
	}
	described := TaskDetails{Task: DescribeTask(t), Usage: details.Usage, Changes: details.Changes}
	described.Warnings = s.Warnings()
	return described, nil
}

// CompareAttempts returns all the attempts at a task's prompt.
func CompareAttempts(ctx context.Context, s *overview.Session, in TaskRef) (view.TaskComparison, error) {
	t, err := s.FindTask(ctx, in.Task)
	if err != nil {
		return view.TaskComparison{}, err
	}
	attempts, err := tasks.Compare(ctx, t.In.Tasks, t.Task)
	return view.TaskComparison{Attempts: attempts}, err
}

// A TranscriptRequest selects a page of a task's conversation.
type TranscriptRequest struct {
	TaskRef
	Cursor string `json:"-" query:"cursor" doc:"The next_cursor of a later page."`
}

// A Transcript is a page of a task's conversation. Paging goes backwards in time, so NextCursor leads to earlier steps.
type Transcript struct {
	task.Conversation
	Page
}

// GetTranscript returns a page of a task's conversation.
func GetTranscript(ctx context.Context, s *overview.Session, in TranscriptRequest) (Transcript, error) {
	t, err := s.FindTask(ctx, in.Task)
	if err != nil {
		return Transcript{}, err
	}
	var end int64 // the offset in the transcript at which the page ends, or 0 for the latest page
	if err := decodeCursor(in.Cursor, &end); err != nil {
		return Transcript{}, err
	}
	conversation, err := tasks.QueueOf(t.Task).Conversation(t.ID, end)
	if err != nil {
		return Transcript{}, err
	}
	transcript := Transcript{Conversation: conversation}
	if conversation.Start > 0 { // There are earlier steps, whose page ends where this page starts.
		transcript.NextCursor = CursorAt(conversation.Start)
	}
	return transcript, nil
}

// A TaskDiffRequest selects a page of a task's changes.
type TaskDiffRequest struct {
	TaskRef
	DiffRequest
}

// GetTaskDiff returns a page of a task's changes.
func GetTaskDiff(ctx context.Context, s *overview.Session, in TaskDiffRequest) (Diff, error) {
	t, err := s.FindTask(ctx, in.Task)
	if err != nil {
		return Diff{}, err
	}
	return readDiff(in.DiffRequest, func(request overview.DiffRequest) (overview.Diff, error) {
		return t.Diff(ctx, request)
	})
}
