package fleet

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/task"
)

// This file remembers the tasks whose end the user has yet to hear of. The dispatcher's list would
// not do: it lags, and a task can end before anybody waits for it.

func (f *Fleet) await(id string) {
	err := os.MkdirAll(f.Untold, 0o700)
	if err == nil {
		err = os.WriteFile(filepath.Join(f.Untold, id), nil, 0o600)
	}
	if err != nil {
		f.Progress(fmt.Sprintf("warning: wait for task %s by its id, as it cannot be noted here: %v", id, err))
	}
}

// Told notes that the user knows how a task ended.
func (f *Fleet) Told(id string) {
	_ = os.Remove(filepath.Join(f.Untold, id)) // it may have been sent from elsewhere
}

// WithUntold adds to some runs those sent from here whose end the user has not been told of.
func (f *Fleet) WithUntold(ctx context.Context, runs []Run) ([]Run, error) {
	entries, _ := os.ReadDir(f.Untold) // it is made for the first
	for _, entry := range entries {
		id := entry.Name()
		if slices.ContainsFunc(runs, func(r Run) bool { return r.Order.ID == id }) {
			continue
		} else if r, err := f.Get(ctx, id); errors.Is(err, task.ErrNoTask) {
			f.Told(id)
		} else if err != nil {
			return nil, err
		} else {
			runs = append(runs, r)
		}
	}
	slices.SortStableFunc(runs, byAge)
	return runs, nil
}
