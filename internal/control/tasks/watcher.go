package tasks

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
)

// A watcher sleeps until a task may have changed. It listens to the event streams of the tasks' keepers.
//
// If a task has no stream, the watcher polls instead. That happens if the sandbox is not running, if its keeper is too
// old to send events, or if the task is standalone, which means that `vivarium task run` runs it without a keeper.
type watcher struct {
	ctx    context.Context
	cancel context.CancelFunc
	// withOutput means that a growing transcript counts as a change.
	withOutput bool
	// changed holds a value if there has been an event since the last sleep.
	changed chan struct{}
	// streaming has a key for each *Queue whose stream is open.
	streaming sync.Map
}

func newWatcher(ctx context.Context, withOutput bool) *watcher {
	w := &watcher{withOutput: withOutput, changed: make(chan struct{}, 1)}
	w.ctx, w.cancel = context.WithCancel(ctx)
	return w
}

func (w *watcher) close() { w.cancel() }

// awaitChange returns when the caller should read the tasks again. It fails only if the context is cancelled.
func (w *watcher) awaitChange(tasks []Task) error {
	interval := task.RecheckInterval // Even a stream needs a slow poll, because an event can be lost.
	if slices.ContainsFunc(tasks, func(t Task) bool { return t.Standalone() && !t.Finished }) {
		interval = task.PollInterval
	}
	for _, q := range queuesOf(tasks) {
		if !w.listenTo(q) {
			interval = task.PollInterval
		}
	}

	select {
	case <-w.changed:
	case <-time.After(interval):
	case <-w.ctx.Done():
	}
	return context.Cause(w.ctx)
}

// listenTo opens the event stream of a queue's keeper, unless the stream is already open, and reports whether there is
// a stream.
func (w *watcher) listenTo(q *Queue) bool {
	if _, open := w.streaming.Load(q); open {
		return true
	}
	events, err := keeperclient.For(q.Dir).Events(w.ctx, w.withOutput)
	if err != nil {
		return false
	}
	w.streaming.Store(q, nil)
	w.noteChange() // a task may have changed just before the stream began

	go func() {
		for range events {
			w.noteChange()
		}
		w.streaming.Delete(q)
		w.noteChange() // the keeper has ended
	}()
	return true
}

func (w *watcher) noteChange() {
	select {
	case w.changed <- struct{}{}:
	default:
	}
}
