package keeper

import (
	"path/filepath"
	"time"

	"golang.org/x/time/rate"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/notify"
)

// newTaskNotifier returns a function that tells the user that a task has ended or has a question. sandbox returns the
// settings that are in force.
func (k *keeper) newTaskNotifier(sandbox func() *config.Sandbox) func(*task.Task) {
	// An agent could flood the user by asking and withdrawing questions, so questions are rate-limited. The ends of tasks
	// need no limit, because only the user adds tasks.
	const questionInterval, questionBurst = 30 * time.Second, 5
	questions := rate.NewLimiter(rate.Every(questionInterval), questionBurst)

	return func(t *task.Task) {
		if t.State == task.Cancelled {
			return
		}
		isQuestion := t.State == task.Waiting
		if isQuestion && !questions.Allow() {
			return
		}
		go func() {
			if err := notifyOfTask(sandbox(), t); err != nil {
				k.log.Warn("telling the user of a task", "task", t.ID, "error", err)
			}
		}()
	}
}

// notifyOfTask runs the sandbox's notify command, or shows a desktop notification if there is no such command.
func notifyOfTask(sandbox *config.Sandbox, t *task.Task) error {
	project := filepath.Base(sandbox.Dir)
	if sandbox.Notify == nil {
		return notify.OnDesktop(project, t)
	}
	return notify.ByCommand(sandbox, project, t)
}
