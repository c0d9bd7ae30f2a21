package keeper

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/time/rate"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/sys/desktop"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// newTaskNotifier returns a function that tells the user that a task has ended or has a question. sandbox returns the
// settings that are in force.
func (k *keeper) newTaskNotifier(sandbox func() *config.Sandbox) func(*task.Task) {
	// An agent can ask and withdraw questions without end. It cannot end more tasks than the user has added.
	const questionInterval, questionBurst = 30 * time.Second, 5
	questions := rate.NewLimiter(rate.Every(questionInterval), questionBurst)

	return func(t *task.Task) {
		if t.State == task.Cancelled || (t.State == task.Waiting && !questions.Allow()) {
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
	const timeout, maxLength = time.Minute, 200
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()

	title := fmt.Sprintf("Task %s in %s: %s", t.ID, filepath.Base(sandbox.Dir), t.State)
	detail := t.Prompt
	if t.State == task.Waiting {
		title = fmt.Sprintf("Task %s in %s has a question", t.ID, filepath.Base(sandbox.Dir))
		detail = t.Question
	}
	detail = termtext.Line(termtext.Summary(detail, maxLength))
	if sandbox.Notify == nil {
		return desktop.Notify(ctx, title, detail)
	}

	// The guest chooses when the command runs, so the command must use nothing that the guest can write.
	source := config.Source{Command: sandbox.Notify}
	if err := secret.CheckUnattended(sandbox, source); err != nil {
		return err
	}
	binary, err := secret.BinaryOf(sandbox, source)
	if err != nil {
		return err
	}
	cmd := hostcmd.Command(ctx, "/", binary, sandbox.Notify[1:]...)
	cmd.Env = append(os.Environ(),
		"VIVARIUM_TASK="+t.ID,
		"VIVARIUM_STATE="+string(t.State),
		"VIVARIUM_PROJECT="+filepath.Base(sandbox.Dir), // With a whole path, the command could run a file of the guest's.
		"VIVARIUM_MESSAGE="+title+": "+detail,
	)
	return cmd.Run()
}
