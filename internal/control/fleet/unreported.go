package fleet

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
)

// This file remembers the tasks whose result has not been reported to the user. Asking the dispatcher for the
// unfinished tasks would miss some of them: its list lags, and a task can finish before anybody waits for it.

// markUnreported records that the user has yet to be told the result of a task. A failure is only a warning.
func (f *Fleet) markUnreported(id string) {
	if err := createMarker(f.UnreportedDir, id); err != nil {
		f.Progress(fmt.Sprintf("warning: wait for task %s by its id, as it cannot be recorded on this host: %v", id, err))
	}
}

func createMarker(dir, name string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, name), nil, 0o600)
}

// MarkReported records that the user knows how a task ended.
func (f *Fleet) MarkReported(id string) {
	_ = os.Remove(filepath.Join(f.UnreportedDir, id)) // the task may have been sent from another host
}

// Own returns the user's own tasks that match a filter, oldest first. There are two kinds:
//
//   - tasks for remote whose author has the given email address, unless remote or email is empty;
//   - tasks that were sent from this clone, and whose result has not been reported.
func (f *Fleet) Own(ctx context.Context, remote, email string, filter task.Filter) ([]Run, error) {
	var runs []Run
	if remote != "" && email != "" {
		all, _, err := f.List(ctx, remote, filter)
		if err != nil {
			return nil, err
		}
		runs = slices.DeleteFunc(all, func(r Run) bool { return !strings.EqualFold(r.Order.Author.Email, email) })
	}

	entries, _ := os.ReadDir(f.UnreportedDir) // the directory does not exist until a task has been sent
	for _, entry := range entries {
		id := entry.Name()
		if slices.ContainsFunc(runs, func(r Run) bool { return r.Order.ID == id }) {
			continue
		}
		r, err := f.Get(ctx, id)
		switch {
		case errors.Is(err, task.ErrNoTask): // the task was removed, so its marker is stale
			f.MarkReported(id)
		case err != nil:
			return nil, err
		case filter.Unreported || matchesState(r, filter): // filter.Unreported selects such a task in any state
			runs = append(runs, r)
		}
	}
	slices.SortStableFunc(runs, oldestFirst)
	return runs, nil
}
