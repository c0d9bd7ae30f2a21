package tasks

import (
	"context"
	"fmt"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// maxBoots is how many times a single wait may boot a sandbox. If the sandbox keeps crashing, the wait then gives up.
const maxBoots = 4

// Wait implements [Service]. It boots the tasks' sandboxes if necessary, and boots them again after a crash.
func (l *Local) Wait(ctx context.Context, tasks []Task) error {
	return l.wait(ctx, tasks, true /* stopAtQuestion */)
}

// wait returns when all the tasks have finished or, with stopAtQuestion, when any of them has a question. It updates
// the tasks in place, even if it fails.
func (l *Local) wait(ctx context.Context, tasks []Task, stopAtQuestion bool) error {
	waitErr := l.waitUntilDone(ctx, tasks, stopAtQuestion)
	for i := range tasks {
		if err := Refresh(context.WithoutCancel(ctx), &tasks[i]); err != nil && waitErr == nil {
			return err
		}
	}
	return waitErr
}

func (l *Local) waitUntilDone(ctx context.Context, remaining []Task, stopAtQuestion bool) error {
	watcher := newWatcher(ctx, false /* withOutput */)
	defer watcher.close()
	boots := map[*Queue]int{}

	for {
		var err error
		remaining, err = dropFinished(ctx, remaining)
		if err != nil {
			return err
		}
		if len(remaining) == 0 {
			return nil
		}

		for _, q := range queuesOf(remaining) {
			// The first time, ensureKeeper is called even for a running sandbox, because it also gives the keeper the keys that
			// queued tasks need. After that, it is called only if the keeper has ended.
			mayNeedBoot := boots[q] == 0 || !q.Dir.KeeperAlive()
			if mayNeedBoot && needsKeeper(ctx, q, remaining) {
				boots[q]++
				if err := l.ensureKeeper(ctx, q, remaining, boots[q]); err != nil {
					return err
				}
			}
			if !stopAtQuestion {
				continue
			}
			waiting, err := q.WaitingIDs(ctx)
			if err != nil {
				return err
			}
			hasQuestion := slices.ContainsFunc(remaining, func(t Task) bool { return waiting[t.ID] })
			if hasQuestion {
				return nil
			}
		}

		if err := watcher.awaitChange(remaining); err != nil {
			return err
		}
	}
}

// dropFinished drops the finished tasks at the start of a list. It does not read the tasks after the first
// unfinished task, because one unfinished task is enough to keep waiting.
func dropFinished(ctx context.Context, tasks []Task) ([]Task, error) {
	for len(tasks) > 0 {
		if err := Refresh(ctx, &tasks[0]); err != nil {
			return nil, err
		}
		if !tasks[0].Finished {
			break
		}
		tasks = tasks[1:]
	}
	return tasks, nil
}

// queuesOf returns each queue that has an unfinished task in the list.
func queuesOf(tasks []Task) []*Queue {
	var queues []*Queue
	for _, t := range tasks {
		if !t.Finished && !slices.Contains(queues, QueueOf(t)) {
			queues = append(queues, QueueOf(t))
		}
	}
	return queues
}

// needsKeeper reports whether any of the tasks is an unfinished task of q. Standalone tasks do not count, because no
// keeper runs them.
func needsKeeper(ctx context.Context, q *Queue, tasks []Task) bool {
	return slices.ContainsFunc(tasks, func(t Task) bool {
		if QueueOf(t) != q || t.Standalone() || t.Finished {
			return false
		}
		current, err := q.Get(ctx, t.ID) // t may be stale, because dropFinished stops at the first unfinished task
		return err != nil || !current.Finished()
	})
}

// ensureKeeper boots a queue's sandbox if necessary, and gives its keeper the keys that the queued tasks need. attempt
// counts the calls for this queue, from 1.
func (l *Local) ensureKeeper(ctx context.Context, q *Queue, tasks []Task, attempt int) error {
	if attempt > 1 {
		if err := l.checkMayRestart(ctx, q.Dir, attempt); err != nil {
			return err
		}
	}
	if err := l.project.EnsureRunning(ctx, q.Dir); err != nil {
		return err
	}

	prepared := map[string]bool{}
	for _, t := range tasks {
		if QueueOf(t) != q || t.State != task.Queued || prepared[t.Agent] {
			continue
		}
		prepared[t.Agent] = true
		if _, err := l.project.PrepareAgent(ctx, q.Dir, project.AgentRequest{Name: t.Agent, ForTask: true}); err != nil {
			return fmt.Errorf("task %s stays queued until its agent can start, or it is cancelled: %w", t.ID, err)
		}
	}
	return nil
}

// checkMayRestart returns an error if a sandbox that ended during a wait should not be booted again. That is so if the
// user has stopped the sandbox, or if it keeps crashing.
func (l *Local) checkMayRestart(ctx context.Context, dir state.Dir, attempt int) error {
	status, err := project.SettledStatus(ctx, dir)
	switch {
	case err != nil:
		return err
	case attempt > maxBoots:
		return fmt.Errorf("sandbox %q keeps ending: %s", dir.Name, status.Reason)
	case status.State == keeperapi.Stopped || status.State == keeperapi.Absent:
		return hint.Wrap(fmt.Errorf("sandbox %q was stopped", dir.Name), "wait again to start it")
	case status.State == keeperapi.Failed:
		l.project.Progress(fmt.Sprintf("warning: sandbox %q ended: %s", dir.Name, status.Reason))
	}
	return nil
}

// AwaitJail waits until a task of a [Local] has a jail or is not running, and returns the updated task. A jail is the
// task's isolated place in the guest. It exists only once the agent has started, which sets the task's Started time.
func AwaitJail(ctx context.Context, t Task) (Task, error) {
	watcher := newWatcher(ctx, false /* withOutput */)
	defer watcher.close()
	for t.State == task.Running && t.Started.IsZero() {
		if err := watcher.awaitChange([]Task{t}); err != nil {
			return t, err
		}
		if err := Refresh(ctx, &t); err != nil {
			return t, err
		}
	}
	return t, nil
}
