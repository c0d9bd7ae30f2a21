package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
)

var taskWaitCommand = command{
	name:    "task wait",
	args:    "[ID...]",
	summary: "Wait until tasks have finished, or a task has a question",
	details: "Without an ID, `task wait` waits for every task whose result it has not already printed. " +
		"It boots the sandbox if that has stopped or crashed.\n" +
		"The exit status is 0 if every task succeeded, 1 if any did not, 3 if a task has a question, and 124 on a " +
		"timeout.",
	examples: []string{
		"vivarium task wait",
		"vivarium task wait --timeout 30m k3xq",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		timeout := flags.Duration("timeout", 0, "stop waiting after `DURATION`, and leave the tasks running")
		c.bootFlags(flags)
		c.jsonFlag(flags)
		return c.withService(flags, func(ctx context.Context, service tasks.Service, ids []string) error {
			return c.waitAndReport(ctx, service, ids, *timeout)
		})
	},
}

// waitAndReport waits for the tasks with the given IDs, and prints how they ended. Without IDs, it waits for each of
// the user's tasks whose result has not been printed yet. It stops early if a task has a question, or when timeout has
// passed. A timeout of zero means no limit.
func (c *cli) waitAndReport(ctx context.Context, service tasks.Service, ids []string, timeout time.Duration) error {
	all := len(ids) == 0
	found, err := selectTasks(ctx, service, ids, all, task.Awaited())
	if err != nil {
		return err
	}
	if len(found) == 0 && !c.json {
		progress("No task is left to wait for.")
	}

	// The timeout applies only to the wait, because the tasks are still reported after it. On a timeout, Await returns
	// waitCtx's cause, exitTimeout.
	waitCtx, cancel := withTimeout(ctx, timeout)
	defer cancel()
	err = tasks.Await(waitCtx, service, found) // updates found in place
	timedOut := errors.Is(err, exitTimeout)
	if err != nil && !timedOut {
		return err
	}

	if err := c.reportOutcomes(ctx, service, found); err != nil {
		return err
	}
	if timedOut {
		return exitTimeout
	}
	return exitStatusOf(found...)
}

func hasQuestion(t tasks.Task) bool { return t.State == task.Waiting }

// exitStatusOf returns nil if all the tasks succeeded, and otherwise the [exitStatus] that says why not.
func exitStatusOf(found ...tasks.Task) error {
	if slices.ContainsFunc(found, hasQuestion) {
		return exitQuestion
	}
	if slices.ContainsFunc(found, func(t tasks.Task) bool { return t.State != task.Succeeded }) {
		return exitError
	}
	return nil
}

// reportOutcomes prints how each task has ended, and then the open questions.
func (c *cli) reportOutcomes(ctx context.Context, service tasks.Service, found []tasks.Task) error {
	found = slices.Clone(found) // The loop replaces each task with its more complete version from Details.
	protected := map[string][]clone.Change{}
	for i, t := range found {
		// Text output needs the details to warn of changes to protected files. A task on a fleet needs them because its
		// result and its question must be fetched from the git remote.
		needsDetails := !c.json || t.Fleet != nil
		if !needsDetails {
			continue
		}
		details, err := service.Details(ctx, t)
		if err != nil {
			return err
		}
		found[i] = details.Task
		protected[t.ID] = project.ProtectedChanges(details.Changes)
	}

	if c.json {
		return printJSON(view.NewTaskList(found))
	}
	return printOutcomes(found, protected)
}

// printOutcomes is the text output of [cli.reportOutcomes]. protected holds each task's changes to protected files, by
// the task's ID.
func printOutcomes(found []tasks.Task, protected map[string][]clone.Change) error {
	var questions strings.Builder
	unfinished := 0
	for _, t := range found {
		switch {
		case hasQuestion(t):
			questions.WriteString(t.ID + " asks: " + indent(termtext.Block(t.Question)) + "\n")
		case !t.Finished:
			unfinished++
		default:
			if _, err := fmt.Println(t.ID + ": " + formatOutcome(t.Task)); err != nil {
				return err
			}
			if len(protected[t.ID]) > 0 {
				warnOfProtectedChanges(protected[t.ID])
			}
		}
	}

	fleetFlag := ""
	if slices.ContainsFunc(found, func(t tasks.Task) bool { return t.Fleet != nil }) {
		fleetFlag = " --fleet"
	}
	if unfinished > 0 {
		progressf("Not finished yet: %d. `vivarium task list%s` shows which tasks are running or have a question.",
			unfinished, fleetFlag)
	}
	if questions.Len() > 0 {
		if _, err := fmt.Print(questions.String()); err != nil {
			return err
		}
		progressf("hint: answer with `vivarium task answer%s ID ANSWER`, and wait again", fleetFlag)
	}
	if slices.ContainsFunc(found, func(t tasks.Task) bool { return t.Fleet != nil && t.Commit != "" }) {
		progress("hint: `vivarium pull --fleet ID` fetches a branch from the remote")
	}
	return nil
}
