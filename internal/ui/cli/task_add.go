package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
)

var taskAddCommand = command{
	name:    "task add",
	args:    "PROMPT",
	summary: "Queue a task, and print its ID",
	details: "The task starts from your working tree as it is now, including what you have not committed. " +
		"A stopped sandbox is booted first.\n" +
		"With --attempts, several tasks get the same prompt and the same files, and the agents that -a names take turns.\n" +
		"With --fleet, the task runs on a worker, and starts from a commit that you have pushed.",
	examples: []string{
		"vivarium task add 'Fix the flaky login test'",
		"vivarium task add -a codex --priority 5 --prompt-file issue.md",
		"vivarium task add --attempts 3 -a claude -a codex --verify 'make test' 'Fix the flaky login test'",
		"vivarium task add --after k3xq 'Now document it'",
		"vivarium task add --fleet --label large 'Port it to arm64'",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		var opts addOptions
		opts.addFlags(flags)
		flags.IntVar(&opts.priority, "priority", 0, "start before the agent's tasks that have a lower `NUMBER`")
		flags.IntVar(&opts.attempts, "attempts", 0, "queue `NUMBER` tasks for the prompt, for `task compare`")
		flags.StringVar(&opts.after, "after", "", "start from the result of task `ID`, once that has succeeded")
		flags.StringVar(&opts.listPath, "from", "", "queue a task for each line of `FILE`, or of standard input if FILE is -")
		c.bootFlags(flags)
		c.jsonFlag(flags)
		c.placementFlags(flags)
		return c.withService(flags, func(ctx context.Context, service tasks.Service, args []string) error {
			opts.hasAttempts = flags.Changed("attempts")
			return c.addTasks(ctx, service, opts, args)
		})
	},
}

// addOptions holds the flags of `task add`.
type addOptions struct {
	newTaskOptions
	attempts int
	// hasAttempts is true if --attempts was given, even as 0.
	hasAttempts bool
	after       string
	// listPath is the value of --from.
	listPath string
}

func (c *cli) addTasks(ctx context.Context, service tasks.Service, opts addOptions, args []string) error {
	specs, err := opts.specs(args)
	if err != nil {
		return err
	}
	if opts.after != "" {
		parent, err := service.Find(ctx, opts.after)
		if err != nil {
			return err
		}
		for i := range specs {
			specs[i].After = parent.ID
		}
	}

	// If some tasks were queued before an error, the user still needs their IDs.
	added, addErr := service.AddAll(ctx, specs)
	isBatch := opts.hasAttempts || opts.listPath != ""
	if c.json && isBatch && len(added) > 0 {
		return errors.Join(addErr, printJSON(view.NewTaskList(added)))
	}
	for _, t := range added {
		if err := c.printTaskID(t); err != nil {
			return err
		}
	}
	return addErr
}

// specs returns the descriptions of all the tasks to add.
func (o addOptions) specs(args []string) ([]task.Spec, error) {
	const maxTasks = 1000
	prompts, err := o.readPrompts(args)
	if err != nil {
		return nil, err
	}
	if len(prompts)*max(1, o.attempts) > maxTasks {
		return nil, hint.Wrap(fmt.Errorf("that makes over %d tasks", maxTasks), "add them in smaller lists")
	}

	var specs []task.Spec
	for _, prompt := range prompts {
		spec := o.specFor(prompt)
		if !o.hasAttempts {
			specs = append(specs, spec)
			continue
		}
		attempts, err := tasks.Attempts(spec, o.attempts, o.agents)
		if err != nil {
			return nil, err
		}
		specs = append(specs, attempts...)
	}
	if len(o.agents) > 1 && !o.hasAttempts {
		progressf("warning: only the last agent, %q, gets the task\nhint: to try each agent, pass --attempts %d",
			o.agents[len(o.agents)-1], len(o.agents))
	}
	return specs, nil
}

// readPrompts returns the single prompt in the arguments or in --prompt-file. With --from, it returns each line of the
// --from file that is neither blank nor a comment.
func (o addOptions) readPrompts(args []string) ([]string, error) {
	if o.listPath == "" {
		prompt, err := o.prompt.read(args)
		return []string{prompt}, err
	}
	if len(args) > 0 || o.prompt.path != "" || o.branch != "" {
		return nil, errors.New("with --from, give no other prompt and no --branch")
	}
	list := textSource{noun: "list of prompts", path: o.listPath}
	text, err := list.read(nil /* args */)
	if err != nil {
		return nil, err
	}

	var prompts []string
	for line := range strings.Lines(text) {
		if prompt := strings.TrimSpace(line); prompt != "" && !strings.HasPrefix(prompt, "#") {
			prompts = append(prompts, prompt)
		}
	}
	if len(prompts) == 0 {
		return nil, hint.Wrap(errors.New("the list has no prompt"), `write one prompt on each line; "#" starts a comment`)
	}
	return prompts, nil
}
