package cli

import (
	"context"
	"os"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
)

var taskLogCommand = command{
	name:    "task log",
	args:    "[ID]",
	summary: "Show what a task's agent has done",
	details: "With --follow and no ID, `task log` follows every running task until you stop it.",
	examples: []string{
		"vivarium task log -f k3xq",
		"vivarium task log -f -a claude",
		"vivarium task log --json k3xq > transcript.jsonl",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		follow := flags.BoolP("follow", "f", false, "keep printing until the task has finished")
		agent := flags.StringP("agent", "a", "", "without an ID, follow only the agent called `NAME`")
		flags.BoolVar(&c.json, "json", false, "print the raw transcript, as lines of JSON")
		c.selectFlags(flags)
		return c.withService(flags, func(ctx context.Context, service tasks.Service, ids []string) error {
			local, isLocal := service.(*tasks.Local)
			followsAllTasks := len(ids) == 0 && *follow && !c.json
			if isLocal && followsAllTasks {
				return local.FollowAll(ctx, *agent, os.Stdout)
			}

			t, err := findTask(ctx, service, ids)
			if err != nil {
				return err
			}
			opts := tasks.LogOptions{Follow: *follow, Raw: c.json, Output: os.Stdout}
			if c.json {
				opts.Output = jsonLinesWriter{}
			}
			return service.Log(ctx, t, opts)
		})
	},
}
