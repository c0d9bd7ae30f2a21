package cli

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
)

var taskShowCommand = command{
	name:    "task show",
	args:    "ID",
	summary: "Show a task's prompt, result, usage and changed files",
	examples: []string{
		"vivarium task show k3xq",
		"vivarium task show k3xq --json | jq -r .result",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		c.selectFlags(flags)
		c.jsonFlag(flags)
		return c.withService(flags, c.showTask)
	},
}

func (c *cli) showTask(ctx context.Context, service tasks.Service, ids []string) error {
	t, err := findTask(ctx, service, ids)
	if err != nil {
		return err
	}
	details, err := service.Details(ctx, t)
	if err != nil {
		return err
	}

	if c.json {
		return printJSON(view.TaskDetails{Details: details})
	}
	_, err = fmt.Print(formatTaskDetails(details))
	return err
}

func formatTaskDetails(d tasks.Details) string {
	const labelWidth = 12
	var out strings.Builder
	field := func(label, value string) {
		if value == "" {
			return
		}
		value = strings.ReplaceAll(termtext.Block(value), "\n", "\n"+strings.Repeat(" ", labelWidth))
		fmt.Fprintf(&out, "%-*s%s\n", labelWidth, label, value)
	}

	field("Task", d.ID)
	if d.Agent != "" && d.Sandbox != "" {
		field("Agent", d.Agent+", in sandbox "+d.Sandbox)
	}
	if d.Fleet != nil {
		field("Source", d.Fleet.Remote+" at "+shortCommit(d.Fleet.Base))
		field("Needs", strings.TrimSpace(d.Fleet.Arch+" "+d.Fleet.Label))
		if d.Fleet.Worker != "" {
			field("Worker", fmt.Sprintf("%s, try %d", d.Fleet.Worker, d.Fleet.Tries))
		}
	}

	field("State", string(d.State))
	field("Error", d.Error)
	if checked := d.Verification; checked != nil {
		field("Verify", fmt.Sprintf("%s, on try %d", checked.Summary(), checked.Tries))
		if !checked.Passed {
			field("Its output", checked.Output)
		}
	}
	field("After", d.After)
	if d.ExitStatus != nil {
		field("Exit status", fmt.Sprint(*d.ExitStatus))
	}
	field("Added", d.Created.Local().Format(time.DateTime))
	if d.Runs > 0 {
		field("Time", view.RunTime(d.Task))
		field("Transcript", d.Transcript)
	}
	if d.Usage.Calls > 0 {
		field("Usage", fmt.Sprintf("%d tokens in %d calls, cost %s", d.Usage.Total(), d.Usage.Calls, view.Cost(d.Usage)))
	}

	field("Prompt", d.Prompt)
	for _, prompt := range d.FollowUps {
		field("Follow-up", prompt)
	}
	field("Question", d.Question)
	field("Result", d.Result)
	field("Notes", strings.Join(d.Notes, "\n"))
	field("Branch", d.DeliveredBranch())
	field("Patch", d.Patch)

	unindentedChanges := strings.ReplaceAll(formatChanges(d.Changes), "\n  ", "\n")
	field("Changes", strings.TrimSpace(unindentedChanges))
	return out.String()
}

// formatOutcome says how a task ended and where its work is, followed by the task's notes on indented lines.
func formatOutcome(t *task.Task) string {
	lines := []string{task.Summary(t.State, t.Error, t.DeliveredBranch())}
	if t.Verified() {
		lines = append(lines, "verified: "+t.Verification.Summary())
	}
	if t.Patch != "" {
		lines = append(lines, "its work is in "+t.Patch)
	}
	lines = append(lines, t.Notes...)
	return indent(termtext.Block(strings.Join(lines, "\n")))
}
