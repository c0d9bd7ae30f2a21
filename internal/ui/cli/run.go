package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/procgroup"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
	"github.com/vivarium-sandbox/vivarium/runner"
)

var runCommand = command{
	name:    "run",
	args:    "[--] COMMAND [ARG...]",
	summary: "Run a command in a fresh sandbox, then discard the sandbox",
	details: "Only what the command writes to a share is kept. In clone mode, its work is saved for " +
		"`vivarium pull`, or with --pull is put on a branch at once.\n" +
		"run does not touch an applied sandbox. If that sandbox has a pool, run takes a ready guest from the pool.\n" +
		"run exits with the command's status, with 124 on a timeout, or with 125 if vivarium itself fails.",
	examples: []string{
		"vivarium run -- make test",
		"vivarium run --timeout 10m -- ./untrusted.sh",
		"vivarium run --pull -- make generate",
	},
	exitsWithGuestStatus: true,
	flagsComeFirst:       true,
	define: func(c *cli, flags *pflag.FlagSet) action {
		var opts runOptions
		opts.rootFlag(flags)
		opts.processFlags(flags)
		flags.DurationVar(&opts.timeout, "timeout", 0, "end the command after `DURATION`, such as 90s or 1h")
		flags.BoolVar(&opts.pull, "pull", false, "in clone mode, fetch the work as a branch when the command ends")
		flags.BoolVar(&opts.fresh, "fresh", false, "run a cached setup again, and replace its result")
		c.bootFlags(flags)
		return func(ctx context.Context, args []string) error {
			if len(args) == 0 {
				return missingCommandError("run")
			}
			if opts.timeout < 0 {
				return fmt.Errorf("--timeout %s is negative", opts.timeout)
			}
			return c.runOnce(ctx, opts, args)
		}
	},
}

type runOptions struct {
	guestOptions
	timeout time.Duration
	pull    bool
	fresh   bool
}

// A throwaway is the temporary machine that `vivarium run` starts, with the sandbox whose settings it uses.
type throwaway struct {
	machine project.Throwaway
	project *project.Project
	sandbox *config.Sandbox
	dir     state.Dir
}

func (c *cli) runOnce(ctx context.Context, opts runOptions, args []string) error {
	cmd, err := opts.command(args)
	if err != nil {
		return err
	}
	t, err := c.startThrowaway(ctx, opts)
	if err != nil {
		return err
	}
	defer remindOfHeldWork(ctx, t.project, t.dir)

	t.project.MarkCheckpoint(ctx, t.dir, checkpoint.Run, termtext.Command(args))
	err = c.execWithTimeout(ctx, t.machine, cmd, opts.timeout)
	if err != nil {
		t.suggestNetworkRules(ctx)
	}

	// Keep the guest's work even if the command failed or ran out of time.
	switch {
	case opts.pull:
		err = supersede(os.Stderr, err, t.pullWork(ctx))
	case t.sandbox.Workspace.Mode == config.Clone:
		t.saveWork(ctx, opts.timeout)
	}
	return supersede(os.Stderr, err, t.machine.Stop())
}

// supersede chooses which error decides the exit status, given the errors of an earlier and a later step of a run.
// Either error may be nil. The later error wins, since a script must learn that vivarium failed. If the later error
// hides a different earlier error, supersede prints the earlier error to w.
func supersede(w io.Writer, earlier, later error) error {
	if later == nil {
		return earlier
	}

	status, isStatus := errors.AsType[exitStatus](earlier)
	switch {
	case earlier == nil || earlier.Error() == later.Error():
		// There is no earlier error, or it says the same, so nothing needs printing.
	case isStatus:
		_, _ = fmt.Fprintf(w, "vivarium: the command ended with status %d\n", int(status))
	default:
		_, _ = io.WriteString(w, formatError(earlier))
	}
	return later
}

func (c *cli) startThrowaway(ctx context.Context, opts runOptions) (*throwaway, error) {
	p, err := c.project(ctx)
	if err != nil {
		return nil, err
	}
	sandbox, err := p.Sandbox()
	if err != nil {
		return nil, err
	}
	if err := procgroup.AdoptOrphans(); err != nil {
		return nil, err
	}

	// These flags are checked before the boot, because the sandbox's setup may take long.
	if opts.pull && sandbox.Workspace.Mode != config.Clone {
		return nil, hint.Wrap(errors.New("--pull has no clone to pull from"), cloneModeHint)
	}
	if opts.root && sandbox.InContainer() {
		return nil, runner.ErrNoRoot
	}

	dir, err := state.For(p.Path, sandbox.Name)
	if err != nil {
		return nil, err
	}
	p.FreshSetup = opts.fresh
	// A machine from the pool ends if the applied sandbox crashes, which would lose the work that --pull must fetch.
	noPool := opts.pull
	machine, err := p.StartThrowaway(ctx, sandbox, noPool)
	if err != nil {
		return nil, err
	}
	return &throwaway{machine: machine, project: p, sandbox: sandbox, dir: dir}, nil
}

func (c *cli) execWithTimeout(
	ctx context.Context, machine project.Throwaway, cmd runner.Command, timeout time.Duration,
) error {
	ctx, cancel := withTimeout(ctx, timeout)
	defer cancel()

	err := c.attach(ctx, cmd, func(ctx context.Context, stdio runner.Stdio) (int, error) {
		return machine.Exec(ctx, cmd, stdio)
	})
	// exitTimeout is also the error for a command that exits with 124 by itself, so the context is checked too.
	if errors.Is(context.Cause(ctx), exitTimeout) && errors.Is(err, exitTimeout) {
		progressf("vivarium: timed out after %s", timeout)
	}
	return err
}

// suggestNetworkRules says how to allow what the guest was refused. The advice is printed here because `vivarium net`
// cannot show a throwaway's traffic.
func (t *throwaway) suggestNetworkRules(ctx context.Context) {
	if t.sandbox.Network.Mode != config.Allowlist {
		return
	}
	if advice := suggestRules(t.sandbox.Network, t.machine.Destinations(ctx)); advice != "" {
		progress("vivarium: the network refused something. " + strings.TrimSuffix(advice, "\n"))
	}
}

func (t *throwaway) pullWork(ctx context.Context) error {
	// The work has no other copy, so a lost terminal or a stray Ctrl-C must not end the process now.
	discardSignals(syscall.SIGINT, syscall.SIGHUP)

	pulled, err := t.project.PullThrowaway(ctx, t.machine, t.dir, t.sandbox)
	if err != nil {
		return err
	}
	return printPulled(os.Stderr, pulled) // standard output belongs to the guest's command
}

// saveWork keeps the clone's work for `vivarium pull`. If that fails, it prints the error and does not return it,
// because a run without --pull exits with the command's status.
func (t *throwaway) saveWork(ctx context.Context, runTimeout time.Duration) {
	// A lost terminal must not end the process now.
	discardSignals(syscall.SIGHUP)

	// The guest can make its git hang, and a run with a timeout must still end.
	if runTimeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, max(runTimeout, time.Minute))
		defer cancel()
	}

	const noticeDelay = 10 * time.Second
	notice := time.AfterFunc(noticeDelay, func() { progress("Saving the guest's work; Ctrl-C drops it") })
	defer notice.Stop()

	advice, err := t.project.SaveThrowaway(ctx, t.machine, t.dir, t.sandbox)
	if advice != "" {
		progress("vivarium: " + advice)
	}
	if err != nil {
		printError(fmt.Errorf("saving the guest's work: %w", err))
	}
}

// discardSignals keeps signals from ending this process, by sending them to a channel that nothing reads.
func discardSignals(signals ...os.Signal) {
	notifyUnlessIgnored(make(chan os.Signal, 1), signals...)
}
