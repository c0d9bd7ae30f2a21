package fleet

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/usage"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// This file finds, lists and waits for a fleet's tasks.

// Find returns a task's last run. idOrPrefix is the task's ID, or the start of that ID. The name of the task's branch
// works too, if the branch is named after the ID.
func (f *Fleet) Find(ctx context.Context, idOrPrefix string) (Run, error) {
	notFound := hint.Wrap(fmt.Errorf("the fleet has no task %q", idOrPrefix), "`vivarium task list --fleet` shows them")
	id := task.CleanID(idOrPrefix)
	if !idPattern().MatchString(id) {
		return Run{}, notFound
	}
	exact, err := f.Get(ctx, id)
	if err == nil {
		return exact, nil
	}
	if !errors.Is(err, task.ErrNoTask) {
		return exact, err
	}

	// No task has exactly this ID, so treat it as a prefix.
	var matches []string
	err = f.Each(ctx, id, false /* onlyUnfinished */, func(r Run) bool {
		if !slices.Contains(matches, r.Order.ID) {
			matches = append(matches, r.Order.ID)
		}
		return len(matches) < 2 // a second match is enough to know that the prefix is ambiguous
	})
	switch {
	case err != nil:
		return Run{}, err
	case len(matches) == 0:
		return Run{}, notFound
	case len(matches) > 1:
		return Run{}, fmt.Errorf("the ids of several tasks start with %s", id)
	}
	return f.Get(ctx, matches[0])
}

// List finds the newest tasks that match a filter, and returns the last run of each task, oldest first. It also reports
// whether the filter's limit left some tasks out. If remote is not empty, only that remote's tasks are listed.
func (f *Fleet) List(ctx context.Context, remote string, filter task.Filter) (runs []Run, more bool, err error) {
	onlyUnfinished := len(filter.States) > 0 && !slices.ContainsFunc(filter.States, isFinished)
	seen := map[string]bool{}
	err = f.Each(ctx, "" /* idPrefix */, onlyUnfinished, func(r Run) bool {
		// Only a task's last run counts. Each visits the newest runs first, so skip a task that has been seen.
		if seen[r.Order.ID] {
			return true
		}
		seen[r.Order.ID] = true

		if !matchesFilter(r, remote, filter) {
			return true
		}
		if filter.Limit > 0 && len(runs) == filter.Limit {
			more = true
			return false
		}
		runs = append(runs, r)
		return true
	})
	slices.SortStableFunc(runs, oldestFirst)
	return runs, more, err
}

func matchesFilter(r Run, remote string, filter task.Filter) bool {
	if remote != "" && normalizeRemote(remote) != normalizeRemote(r.Order.Remote) {
		return false
	}
	if filter.Agent != "" && filter.Agent != r.Task().Agent {
		return false
	}
	if filter.Group != "" && filter.Group != r.Order.Group {
		return false
	}
	return matchesState(r, filter)
}

func matchesState(r Run, filter task.Filter) bool {
	return len(filter.States) == 0 || slices.Contains(filter.States, r.Status.State)
}

func oldestFirst(a, b Run) int { return a.Order.Created.Compare(b.Order.Created) }

// Wait returns when all the runs have finished or, with stopAtQuestion, when any of them has an open question.
// It updates the elements of runs in place, and keeps trying while the dispatcher restarts.
func (f *Fleet) Wait(ctx context.Context, runs []Run, stopAtQuestion bool) error {
	// The interval between polls grows with the number of runs, so that the rate of requests to the server stays bounded
	// however many runs there are.
	const intervalPerRun = 20 * time.Millisecond

	shown := map[string]bool{}
	showOnce := func(message string) {
		if !shown[message] {
			shown[message] = true
			f.Progress(message)
		}
	}

	for {
		unfinished, hasQuestion, err := f.poll(ctx, runs, showOnce)
		if err != nil {
			return err
		}
		if unfinished == 0 || (stopAtQuestion && hasQuestion) {
			return nil
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(max(task.PollInterval, time.Duration(unfinished)*intervalPerRun)):
		}
	}
}

// poll updates each unfinished element of runs once. It calls show with warnings, and with the reason why a run is
// still queued. If the dispatcher does not answer for a run, that run counts as unfinished.
func (f *Fleet) poll(ctx context.Context, runs []Run, show func(string)) (unfinished int, hasQuestion bool, err error) {
	for i, r := range runs {
		if r.Status.Finished() {
			continue
		}
		current, err := f.Get(ctx, r.Order.ID)
		switch {
		case ctx.Err() != nil:
			return 0, false, context.Cause(ctx)
		case errors.Is(err, task.ErrNoTask):
			return 0, false, fmt.Errorf("task %s was removed", r.Order.ID)
		case err != nil:
			show(fmt.Sprint("warning: still trying: ", err))
			unfinished++
			continue
		}

		runs[i] = current
		if current.Status.Finished() {
			continue
		}
		unfinished++
		if current.Status.Reason != "" { // An unfinished run has a reason only while it is queued.
			show(fmt.Sprintf("Task %s is queued: %s", r.Order.ID, current.Status.Reason))
		}
		if current.Status.State == task.Waiting {
			hasQuestion = true
		}
	}
	return unfinished, hasQuestion, nil
}

// Usage returns the usage of the runs that have ended since a time, oldest first.
func (f *Fleet) Usage(ctx context.Context, since time.Time) ([]usage.Row, error) {
	var rows []usage.Row
	err := f.Each(ctx, "" /* idPrefix */, false /* onlyUnfinished */, func(r Run) bool {
		if r.Status.Ended.Before(since) {
			return true
		}
		for _, row := range r.Status.Used {
			row.Key = usage.Key{
				Repository: r.Order.Remote,
				Sandbox:    r.Status.Sandbox,
				Agent:      r.Status.Agent,
				Task:       r.Order.ID,
				Model:      row.Model,
			}
			rows = append(rows, row)
		}
		return true
	})
	slices.Reverse(rows) // Each visits the newest runs first.
	return rows, err
}
