package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
)

// This file has the command `task`, and its subcommands that change a task without waiting for an agent.

var taskCommand = command{
	name:    "task",
	args:    "COMMAND",
	summary: "Give tasks to agents, and get their work back as branches",
	details: "Each task runs in its own jail, on a private clone of the working tree as it was when you added the " +
		"task. Wherever a command takes a task's ID, the first few characters are enough.",
	examples: []string{
		"vivarium task add 'Fix the flaky login test'",
		"vivarium task wait",
		"vivarium help task add",
	},
	subcommands: []command{
		taskAddCommand, taskRunCommand, taskListCommand, taskShowCommand, taskLogCommand, taskWaitCommand,
		taskCompareCommand, taskLandCommand, taskPRCommand,
		taskAnswerCommand, taskContinueCommand, taskCancelCommand, taskRetryCommand, taskRmCommand,
	},
}

var taskAnswerCommand = command{
	name:     "task answer",
	args:     "ID ANSWER",
	summary:  "Answer a task's question",
	examples: []string{"vivarium task answer k3xq 'Keep the old name as an alias'"},
	define: func(c *cli, flags *pflag.FlagSet) action {
		isOptional := false
		return c.defineSendText(flags, "answer", &isOptional, tasks.Service.Answer)
	},
}

var taskContinueCommand = command{
	name:    "task continue",
	args:    "ID PROMPT",
	summary: "Give a finished task a follow-up prompt",
	details: "The agent resumes its session, and starts from the task's branch as it is now.\n" +
		"With --rebase, the agent brings its work over to your current commit, and resolves the conflicts. " +
		"The prompt is then optional.",
	examples: []string{"vivarium task continue k3xq 'Add a test for that'", "vivarium task continue --rebase k3xq"},
	define: func(c *cli, flags *pflag.FlagSet) action {
		rebase := flags.Bool("rebase", false, "have the agent move its work to your current commit")
		send := func(service tasks.Service, ctx context.Context, t tasks.Task, prompt string) (tasks.Task, error) {
			if *rebase {
				return service.Rebase(ctx, t, prompt)
			}
			return service.Continue(ctx, t, prompt)
		}
		return c.defineSendText(flags, "prompt", rebase, send)
	},
}

// A textSender is a method of [tasks.Service] that gives a task some text.
type textSender func(tasks.Service, context.Context, tasks.Task, string) (tasks.Task, error)

// defineSendText defines a command whose arguments are a task's ID and some text. noun says what the text is, and
// isOptional says whether it may be left out. isOptional is a pointer because it may be a flag that is not parsed yet.
func (c *cli) defineSendText(flags *pflag.FlagSet, noun string, isOptional *bool, send textSender) action {
	var source textSource
	source.addFlag(flags, noun)
	c.bootFlags(flags)
	c.jsonFlag(flags)
	return c.withService(flags, func(ctx context.Context, service tasks.Service, args []string) error {
		if len(args) == 0 {
			return missingIDError(service)
		}
		t, err := service.Find(ctx, args[0])
		if err != nil {
			return err
		}
		source.isOptional = *isOptional
		text, err := source.read(args[1:])
		if err != nil {
			return err
		}
		t, err = send(service, ctx, t, text)
		if err != nil {
			return err
		}
		return c.printTaskID(t)
	})
}

var taskRetryCommand = command{
	name:    "task retry",
	args:    "ID...",
	summary: "Run a finished task again",
	details: "The task starts its last prompt over. " +
		"The work of the earlier attempt is kept on the branch BRANCH.run-N.",
	examples: []string{"vivarium task retry k3xq"},
	define: func(c *cli, flags *pflag.FlagSet) action {
		c.bootFlags(flags)
		c.jsonFlag(flags)
		return c.withService(flags, c.retryTasks)
	},
}

// retryTasks queues each of the named tasks again. It goes on to the other tasks if a task cannot be retried.
func (c *cli) retryTasks(ctx context.Context, service tasks.Service, ids []string) error {
	found, err := findTasks(ctx, service, ids)
	if err != nil {
		return err
	}

	var errs []error
	for _, t := range found {
		retried, err := service.Retry(ctx, t)
		if err != nil {
			errs = append(errs, err)
			continue
		}
		errs = append(errs, c.printTaskID(retried))
	}
	return errors.Join(errs...)
}

var taskCancelCommand = command{
	name:    "task cancel",
	args:    "ID...",
	summary: "Cancel tasks, and keep the work that they have done",
	details: "`task cancel` returns once each task's branch has been delivered.",
	examples: []string{
		"vivarium task cancel k3xq",
		"vivarium task cancel --all",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		all := flags.Bool("all", false, "cancel every unfinished task")
		c.bootFlags(flags)
		return c.withService(flags, func(ctx context.Context, service tasks.Service, ids []string) error {
			found, err := selectTasks(ctx, service, ids, *all, task.Unfinished())
			if err != nil {
				return err
			}
			// Cancel updates found in place. Some tasks may have ended even if it fails.
			cancelErr := service.Cancel(ctx, found)
			for _, t := range found {
				if t.Finished {
					fmt.Println(t.ID + ": " + formatOutcome(t.Task))
				}
			}
			return cancelErr
		})
	},
}

var taskRmCommand = command{
	name:    "task rm",
	args:    "ID...",
	summary: "Delete finished tasks",
	details: "`task rm` deletes the tasks' transcripts and sessions. It keeps their branches and their usage records.",
	examples: []string{
		"vivarium task rm k3xq",
		"vivarium task rm --all",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		all := flags.Bool("all", false, "delete every finished task")
		force := flags.Bool("force", false, "cancel unfinished tasks first, and delete them too")
		c.bootFlags(flags)
		return c.withService(flags, func(ctx context.Context, service tasks.Service, ids []string) error {
			// --all selects the unfinished tasks too, so that --force can cancel them. Any that are still unfinished after
			// that are skipped, whereas an unfinished task that the user has named is an error.
			found, err := selectTasks(ctx, service, ids, *all, task.Filter{})
			if err != nil {
				return err
			}
			if *force {
				if err := service.Cancel(ctx, found); err != nil {
					return err
				}
			}
			skipUnfinished := *all
			return removeTasks(ctx, service, found, skipUnfinished)
		})
	},
}

// removeTasks removes the tasks in found. With skipUnfinished, it removes only the finished tasks. It goes on to the
// other tasks if a task cannot be removed.
func removeTasks(ctx context.Context, service tasks.Service, found []tasks.Task, skipUnfinished bool) error {
	var errs []error
	for _, t := range found {
		if skipUnfinished && !t.Finished {
			continue
		}
		if err := service.Remove(ctx, t); err != nil {
			errs = append(errs, err)
			continue
		}
		fmt.Println("removed " + t.ID)
	}
	return errors.Join(errs...)
}

// printTaskID prints a task's ID or, with --json, the whole task.
func (c *cli) printTaskID(t tasks.Task) error {
	if c.json {
		return printJSON(view.Task{Task: t})
	}
	_, err := fmt.Println(t.ID)
	return err
}
