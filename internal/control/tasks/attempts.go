package tasks

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// This file runs one prompt as several independent tasks, called attempts, and compares their results.

// MaxAttempts is the most attempts that one prompt can get.
const MaxAttempts = 32

// Attempts returns the specs of count tasks for the same prompt. The tasks are given to the agents in rotation. If
// there are no agents, each task has the agent of spec.
func Attempts(spec task.Spec, count int, agents []string) ([]task.Spec, error) {
	switch {
	case count < 1 || count > MaxAttempts:
		return nil, fmt.Errorf("the number of attempts must be from 1 to %d", MaxAttempts)
	case count < len(agents):
		return nil, fmt.Errorf("%d attempts are too few for %d agents", count, len(agents))
	case count > 1 && spec.Branch != "":
		return nil, hint.Wrap(errors.New("several attempts cannot share one branch"), "leave the branch's name out")
	}

	specs := make([]task.Spec, count)
	for i := range specs {
		specs[i] = spec
		specs[i].ID = task.NewID()
		specs[i].Group = specs[0].ID // A group is named after its first task.
		if len(agents) > 0 {
			specs[i].Agent = agents[i%len(agents)]
		}
	}
	return specs, nil
}

// AttemptsOf returns a task and the other attempts at its prompt, oldest first.
func AttemptsOf(ctx context.Context, service Service, t Task) ([]Task, error) {
	if t.Group == "" {
		return []Task{t}, nil
	}
	list, err := service.List(ctx, task.Filter{Group: t.Group})
	return list.Tasks, err
}

// Compare returns the details of a task and of the other attempts at its prompt. The attempts whose work is verified
// come first, and then those that have succeeded with no verification.
func Compare(ctx context.Context, service Service, t Task) ([]Details, error) {
	attempts, err := AttemptsOf(ctx, service, t)
	if err != nil {
		return nil, err
	}
	var compared []Details
	for _, attempt := range attempts {
		details, err := service.Details(ctx, attempt)
		if err != nil {
			return nil, err
		}
		compared = append(compared, details)
	}
	slices.SortStableFunc(compared, func(a, b Details) int { return cmp.Compare(rank(a.Task), rank(b.Task)) })
	return compared, nil
}

// rank returns a task's place in the order of [Compare]. The lowest rank comes first.
func rank(t Task) int {
	switch {
	case t.Verified():
		return 0
	case t.State == task.Succeeded:
		return 1
	case !t.Finished:
		return 2
	}
	return 3
}

// ChangeTotals are the figures by which attempts are compared.
type ChangeTotals struct {
	// Files counts the changed files on the task's own branch, and Added and Removed count their lines.
	Files, Added, Removed int
	// Protected counts the changed files that could run on the host, on any branch.
	Protected int
}

// Totals adds up a task's changes.
func (d Details) Totals() ChangeTotals {
	totals := ChangeTotals{Protected: len(project.ProtectedChanges(d.Changes))}
	for _, change := range d.Changes {
		if change.Branch == "" { // Branch is set only for a change on another of the guest's branches.
			totals.Files++
			totals.Added += change.Added
			totals.Removed += change.Removed
		}
	}
	return totals
}
