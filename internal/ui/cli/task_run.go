package cli

import (
	"bufio"
	"context"
	"errors"
	"os"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/sys/procgroup"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
)

var taskRunCommand = command{
	name:    "task run",
	args:    "PROMPT",
	summary: "Run one task in a fresh sandbox, then discard the sandbox",
	details: "`task run` boots a guest, shows the agent's progress, delivers the branch and shuts the guest down. " +
		"It does not touch an applied sandbox.\n" +
		"If the agent asks a question and there is no terminal, the agent is told that nobody is there to answer.\n" +
		"The exit status is 0 only if the task succeeded.",
	examples: []string{
		"vivarium task run 'Update the changelog'",
		"vivarium task run --trust --branch fix --transcript log.jsonl --prompt-file -",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		var opts newTaskOptions
		opts.addFlags(flags)
		transcriptPath := flags.String("transcript", "", "also write the transcript to `FILE`")
		c.bootFlags(flags)
		c.jsonFlag(flags)
		c.placementFlags(flags)
		return c.withService(flags, func(ctx context.Context, service tasks.Service, args []string) error {
			spec, err := opts.spec(args)
			if err != nil {
				return err
			}
			return c.runTask(ctx, service, spec, *transcriptPath)
		})
	},
}

// runTask runs one task in a fresh sandbox, and reports how the task ended. If transcriptPath is set, it saves the
// transcript there.
func (c *cli) runTask(ctx context.Context, service tasks.Service, spec task.Spec, transcriptPath string) error {
	if _, isLocal := service.(*tasks.Local); isLocal {
		if err := procgroup.AdoptOrphans(); err != nil {
			return err
		}
	}
	t, runErr := service.Run(ctx, spec, tasks.RunOptions{Output: os.Stderr, TypedLines: typedLines})
	// Run may return a task together with an error. Such a task is reported first, and the error is returned afterwards.
	if t.Task == nil { // No task was created, so there is nothing to report.
		return runErr
	}

	ctx = context.WithoutCancel(ctx) // a cancelled task is reported too
	if transcriptPath != "" {
		runErr = errors.Join(runErr, saveTranscript(ctx, service, t, transcriptPath))
	}
	if err := c.reportRun(ctx, service, t); err != nil {
		return err
	}
	if runErr != nil {
		return runErr
	}
	return exitStatusOf(t)
}

// typedLines returns the lines that the user types, or nil if nobody is at a terminal.
func typedLines() <-chan string {
	if !canAsk() || inBackground() {
		return nil
	}
	lines := make(chan string)
	go func() {
		scanner := bufio.NewScanner(os.Stdin)
		for scanner.Scan() {
			lines <- scanner.Text()
		}
	}()
	return lines
}

func saveTranscript(ctx context.Context, service tasks.Service, t tasks.Task, path string) error {
	transcript, err := service.Transcript(ctx, t)
	if err != nil {
		return err
	}
	return os.WriteFile(path, transcript, 0o666)
}

func (c *cli) reportRun(ctx context.Context, service tasks.Service, t tasks.Task) error {
	if !c.json {
		return c.reportOutcomes(ctx, service, []tasks.Task{t})
	}
	details, err := service.Details(ctx, t)
	if err != nil {
		return err
	}
	return printJSON(view.TaskDetails{Details: details})
}
