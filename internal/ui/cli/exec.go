package cli

import (
	"context"
	"fmt"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
	"github.com/vivarium-sandbox/vivarium/runner"
)

var execCommand = command{
	name:    "exec",
	args:    "[--] COMMAND [ARG...]",
	summary: "Run a command in a sandbox",
	details: "The command runs as the user \"agent\", in the guest's counterpart of your current directory. " +
		"A stopped sandbox is booted first.\n" +
		"exec exits with the command's status, or with 125 if vivarium itself fails.",
	examples: []string{
		"vivarium exec -- make test",
		"vivarium exec -e CI=1 -- npm test",
		"vivarium exec --root -- dmesg",
		"tar -c data | vivarium exec -- tar -xC /tmp",
	},
	exitsWithGuestStatus: true,
	flagsComeFirst:       true,
	define: func(c *cli, flags *pflag.FlagSet) action {
		var opts guestOptions
		opts.rootFlag(flags)
		opts.processFlags(flags)
		opts.taskFlag(flags)
		c.bootFlags(flags)
		return func(ctx context.Context, args []string) error {
			if len(args) == 0 {
				return missingCommandError("exec")
			}
			return c.exec(ctx, opts, args)
		}
	},
}

// exec runs a command in the selected sandbox, or in a task's jail. Without arguments it runs the login shell.
func (c *cli) exec(ctx context.Context, opts guestOptions, args []string) error {
	cmd, err := opts.command(args)
	if err != nil {
		return err
	}
	if opts.taskID != "" {
		dir, jail, err := c.findJail(ctx, opts.taskID)
		if err != nil {
			return err
		}
		cmd.Jail = jail
		return c.execIn(ctx, dir, cmd)
	}

	p, dir, err := c.ensureRunning(ctx)
	if err != nil {
		return err
	}
	p.WarnIfOutdated(dir)
	cause := checkpoint.Exec
	if len(args) == 0 {
		cause = checkpoint.Shell
	}
	p.MarkCheckpoint(ctx, dir, cause, termtext.Command(args))
	return c.execIn(ctx, dir, cmd)
}

func (c *cli) execIn(ctx context.Context, dir state.Dir, cmd runner.Command) error {
	return c.attachInSandbox(ctx, dir, cmd, func(ctx context.Context, stdio runner.Stdio) (int, error) {
		return keeperclient.For(dir).Exec(ctx, cmd, stdio)
	})
}

// findJail returns the sandbox of a running task, and the name of the task's jail, which is the isolated part of the
// guest where the task runs.
func (c *cli) findJail(ctx context.Context, idPrefix string) (state.Dir, string, error) {
	local, err := c.localTasks(ctx)
	if err != nil {
		return state.Dir{}, "", err
	}
	defer local.Close()

	t, err := local.Find(ctx, idPrefix)
	if err != nil {
		return state.Dir{}, "", err
	}
	t, err = tasks.AwaitJail(ctx, t)
	if err != nil {
		return state.Dir{}, "", err
	}

	if t.State != task.Running && t.State != task.Waiting {
		err := fmt.Errorf("task %s is %s, and has a jail only while it runs", t.ID, t.State)
		return state.Dir{}, "", hint.Wrap(err, "`vivarium diff "+t.ID+"` shows its work")
	}
	if t.Standalone() {
		return state.Dir{}, "", fmt.Errorf("task %s is in the VM of a `task run`, which nothing else can reach", t.ID)
	}
	return tasks.QueueOf(t).Dir, t.ID, nil // A jail is named after its task's ID.
}
