package view

import "github.com/vivarium-sandbox/vivarium/internal/control/tasks"

// Task is the result of the commands that queue a task or answer it, such as `vivarium task add`.
type Task struct{ tasks.Task }

// TaskDetails is the result of `vivarium task show` and `vivarium task run`.
type TaskDetails struct{ tasks.Details }

// TaskList is the result of `vivarium task list` and `vivarium task wait`.
type TaskList struct{ tasks.List }

// NewTaskList returns a list of the given tasks, with none omitted.
func NewTaskList(found []tasks.Task) TaskList {
	return TaskList{tasks.List{Tasks: nonNil(found)}}
}

// TaskComparison is the result of `vivarium task compare`.
type TaskComparison struct {
	Attempts []tasks.Details `json:"attempts"`
}

// Landed is the result of `vivarium task land`.
type Landed struct{ tasks.Landed }

// PullRequest is the result of `vivarium task pr`.
type PullRequest struct{ tasks.PullRequest }
