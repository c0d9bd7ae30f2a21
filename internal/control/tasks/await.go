package tasks

import (
	"context"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
)

// FindAll returns the task for each of the IDs.
func FindAll(ctx context.Context, service Service, ids []string) ([]Task, error) {
	var found []Task
	for _, id := range ids {
		t, err := service.Find(ctx, id)
		if err != nil {
			return nil, err
		}
		found = append(found, t)
	}
	return found, nil
}

// Await waits for tasks as [Service.Wait] does, and then marks them as reported.
//
// If ctx is cancelled or a task has a question, Await marks no task, not even one that has finished. The user will wait
// again, and `vivarium task wait` without IDs would skip a task that is marked.
func Await(ctx context.Context, service Service, tasks []Task) error {
	if err := service.Wait(ctx, tasks); err != nil {
		return err
	}
	if slices.ContainsFunc(tasks, func(t Task) bool { return t.State == task.Waiting }) {
		return nil
	}
	return service.MarkReported(context.WithoutCancel(ctx), tasks)
}
