package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
)

const defaultListLimit = 500

var taskListCommand = command{
	name:    "task list",
	summary: "List tasks",
	details: "The list has the newest tasks, and every running task. Listing them boots nothing.",
	examples: []string{
		"vivarium task list",
		"vivarium task list --state failed,timed-out --all",
		"vivarium task list --json | jq -r '.tasks[].branch'",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		agent := flags.StringP("agent", "a", "", "show only the tasks of the agent called `NAME`")
		stateNames := flags.StringSlice("state", nil, "show only the tasks in one of these `STATES`")
		limit := flags.Uint("limit", defaultListLimit, "show the newest `NUMBER` tasks")
		all := flags.Bool("all", false, "show every task, however many there are")
		watch := flags.Bool("watch", false, "keep the list up to date on the terminal")
		c.selectFlags(flags)
		c.jsonFlag(flags)
		return c.withService(flags, func(ctx context.Context, service tasks.Service, _ []string) error {
			states, err := parseChoices("state", *stateNames, task.States())
			if err != nil {
				return err
			}
			filter := task.Filter{Agent: *agent, States: states}
			if *watch {
				return watchTasks(ctx, service, filter)
			}
			if !*all {
				filter.Limit = int(*limit)
			}
			return c.listTasks(ctx, service, filter)
		})
	},
}

func (c *cli) listTasks(ctx context.Context, service tasks.Service, filter task.Filter) error {
	list, err := service.List(ctx, filter)
	if err != nil {
		return err
	}
	if c.json {
		return printJSON(view.TaskList{List: list})
	}

	if _, err := fmt.Print(formatTasks(list.Tasks)); err != nil {
		return err
	}
	if list.Omitted > 0 {
		progress("Older tasks are left out; --all shows them.")
	}
	warnIfStopped(list.Tasks)
	return nil
}

// watchTasks redraws the list every second, until ctx is cancelled.
func watchTasks(ctx context.Context, service tasks.Service, filter task.Filter) error {
	for {
		size := windowSize()
		rows := int(cmp.Or(size.Rows, 24))
		columns := int(cmp.Or(size.Columns, 80))
		filter.Limit = max(1, rows-2) // the header and the cursor need a row each

		list, err := service.List(ctx, filter)
		if ctx.Err() != nil {
			return nil
		}
		if err != nil {
			return err
		}
		fmt.Print(redrawScreen(formatTasks(list.Tasks), rows, columns))

		select {
		case <-ctx.Done():
		case <-time.After(time.Second):
		}
	}
}

// redrawScreen returns the output that replaces a terminal's content with as much of text as fits.
func redrawScreen(text string, rows, columns int) string {
	const (
		cursorHome  = "\x1b[H"
		clearLine   = "\x1b[K"
		clearScreen = "\x1b[J" // from the cursor down
	)
	lines := strings.Split(text, "\n")
	lines = lines[:min(len(lines), max(1, rows-1))]

	var out strings.Builder
	width := max(columns, len("...")) // Summary needs room for its ellipsis.
	for _, line := range lines {
		out.WriteString(termtext.Summary(line, width) + clearLine + "\n")
	}
	return cursorHome + out.String() + clearScreen
}

func formatTasks(list []tasks.Task) string {
	// If local tasks come from several sandboxes, each agent's name gets its sandbox as a prefix.
	spansSandboxes := slices.ContainsFunc(list, func(t tasks.Task) bool {
		return t.Fleet == nil && t.Sandbox != list[0].Sandbox
	})

	rows := [][]string{{"ID", "AGENT", "STATE", "PRIORITY", "TIME", "PROMPT"}}
	for _, t := range list {
		agent := t.Agent
		if spansSandboxes {
			agent = t.Sandbox + "/" + agent
		}
		taskState, prompt := describeProgress(t)
		rows = append(rows, []string{
			termtext.Line(t.ID),
			termtext.Line(cmp.Or(agent, "-")),
			termtext.Line(taskState),
			fmt.Sprint(t.Priority),
			view.RunTime(t),
			termtext.Line(prompt),
		})
	}
	return formatTable(rows)
}

// describeProgress returns a task's cells in the columns STATE and PROMPT. If the task is waiting for the user, PROMPT
// shows what it needs instead of its prompt.
func describeProgress(t tasks.Task) (state, prompt string) {
	const maxPromptWidth = 60
	switch {
	case len(t.WaitingFor) > 0: // Host names are not shortened, because the end of a name says who owns it.
		return "waiting for a host", "? " + strings.Join(t.WaitingFor, ", ") + " (see `vivarium net --pending`)"
	case t.Question != "":
		return string(t.State), termtext.Summary("? "+t.Question, maxPromptWidth)
	}
	return string(t.State), termtext.Summary(t.Prompt, maxPromptWidth)
}

// warnIfStopped tells the user if a task cannot go on because its sandbox is not running. It checks only the first
// task that needs a running sandbox. A task on a fleet does not, and nor does a standalone task, which has its own
// guest from `vivarium task run`.
func warnIfStopped(list []tasks.Task) {
	needsSandbox := func(t tasks.Task) bool { return t.Fleet == nil && !t.Finished && !t.Standalone() }
	i := slices.IndexFunc(list, needsSandbox)
	if i >= 0 && !tasks.QueueOf(list[i]).Dir.KeeperAlive() {
		progressf("Sandbox %q is not running; `vivarium task wait` starts it.", list[i].Sandbox)
	}
}
