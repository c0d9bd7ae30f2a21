// Package notify tells the user that a task has ended or has a question.
package notify

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/sys/desktop"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// timeout bounds one notification.
const timeout = time.Minute

// OnDesktop shows a desktop notification for a task of the named project, if there is a desktop.
func OnDesktop(project string, t *task.Task) error {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	title, detail := describe(project, t)
	return desktop.Notify(ctx, title, detail)
}

// ByCommand runs the sandbox's notify command for a task of the named project.
func ByCommand(sandbox *config.Sandbox, project string, t *task.Task) error {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()

	// The command runs on the host, at a moment that the guest can choose by ending a task or asking a question. So it
	// must use no file that the guest can write. Package secret already checks this for a command that supplies a secret,
	// so the notify command is passed to it as if it were one.
	source := config.Source{Command: sandbox.Notify}
	if err := secret.CheckUnattended(sandbox, source); err != nil {
		return err
	}
	binary, err := secret.BinaryOf(sandbox, source)
	if err != nil {
		return err
	}

	title, detail := describe(project, t)
	cmd := hostcmd.Command(ctx, "/", binary, sandbox.Notify[1:]...)
	cmd.Env = append(os.Environ(),
		"VIVARIUM_TASK="+t.ID,
		"VIVARIUM_STATE="+string(t.State),
		// This is only the project's name. Its path could lead the command to run a file that the guest can write.
		"VIVARIUM_PROJECT="+project,
		"VIVARIUM_MESSAGE="+title+": "+detail,
	)
	return cmd.Run()
}

func describe(project string, t *task.Task) (title, detail string) {
	const maxLength = 200
	title = fmt.Sprintf("Task %s in %s: %s", t.ID, project, t.State)
	detail = t.Prompt
	if t.State == task.Waiting {
		title = fmt.Sprintf("Task %s in %s has a question", t.ID, project)
		detail = cmp.Or(t.Question, t.Prompt)
	}
	return title, termtext.Line(termtext.Summary(detail, maxLength))
}
