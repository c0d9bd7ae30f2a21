package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
)

var taskLandCommand = command{
	name:    "task land",
	args:    "ID",
	summary: "Put a task's changes on your current branch",
	details: "Only the agent's own changes land, and not the uncommitted work that the task started from. " +
		"Your uncommitted changes stay as they are. If anything conflicts, nothing changes.\n" +
		"No hook, filter or merge driver runs. The commits are signed if git's commit.gpgSign says so.",
	examples: []string{
		"vivarium task land k3xq",
		"vivarium task land --squash --clean k3xq",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		opts := landFlags(flags)
		clean := flags.Bool("clean", false, "afterwards, remove the other attempts at the prompt, with their branches")
		c.bootFlags(flags)
		c.jsonFlag(flags)
		return c.withService(flags, func(ctx context.Context, service tasks.Service, ids []string) error {
			t, err := findTask(ctx, service, ids)
			if err != nil {
				return err
			}
			landed, err := tasks.Land(ctx, service, t, *opts)
			if err != nil {
				return err
			}
			var cleanErr error
			if *clean {
				landed.Removed, cleanErr = tasks.RemoveOtherAttempts(ctx, service, t)
			}
			// The work has landed, so report that even if the cleanup has failed.
			return errors.Join(c.printLanded(landed), cleanErr)
		})
	},
}

var taskPRCommand = command{
	name:    "task pr",
	args:    "ID",
	summary: "Push a task's changes, and open a pull request",
	details: "`task pr` uses your own git and gh, on the host. The description has the prompt, the agent's result " +
		"and the verdict. The uncommitted work that the task started from is not pushed.",
	examples: []string{
		"vivarium task pr k3xq",
		"vivarium task pr --draft --base develop k3xq",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		var opts tasks.PullRequestOptions
		landOpts := landFlags(flags)
		flags.StringVar(&opts.Remote, "push-to", "", "push to the git remote `NAME` instead of origin")
		flags.StringVar(&opts.Base, "base", "", "ask to merge into `BRANCH` instead of the default branch")
		flags.BoolVar(&opts.Draft, "draft", false, "open the pull request as a draft")
		c.selectFlags(flags)
		c.jsonFlag(flags)
		return c.withService(flags, func(ctx context.Context, service tasks.Service, ids []string) error {
			t, err := findTask(ctx, service, ids)
			if err != nil {
				return err
			}
			opts.LandOptions = *landOpts
			opened, err := tasks.OpenPullRequest(ctx, service, t, opts)
			if err != nil {
				return err
			}
			if c.json {
				return printJSON(view.PullRequest{PullRequest: opened})
			}
			_, err = fmt.Println(termtext.Line(opened.URL))
			return err
		})
	},
}

// landFlags adds the flags that `task land` and `task pr` share.
func landFlags(flags *pflag.FlagSet) *tasks.LandOptions {
	opts := &tasks.LandOptions{Warn: progress}
	flags.BoolVar(&opts.Squash, "squash", false, "make one commit of the task's work")
	flags.BoolVar(&opts.AllowFailed, "allow-failed", false, "take the work even if the task or its check has failed")
	flags.BoolVar(&opts.AllowProtected, "allow-protected", false, "take changes to files that could run on the host")
	return opts
}

func (c *cli) printLanded(landed tasks.Landed) error {
	if c.json {
		return printJSON(view.Landed{Landed: landed})
	}
	text := fmt.Sprintf("The current branch already has the work of task %s.\n", landed.Task)
	if len(landed.Commits) > 0 {
		tip := shortCommit(landed.Commits[len(landed.Commits)-1])
		text = fmt.Sprintf("Landed task %s; the branch is now at %s.\n%s", landed.Task, tip, formatChanges(landed.Changes))
	}
	for _, id := range landed.Removed {
		text += "removed " + id + "\n"
	}
	_, err := fmt.Print(text)
	return err
}
