package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/group"
	"github.com/vivarium-sandbox/vivarium/runner"
)

var runCommand = command{
	name: "run", args: "[--] COMMAND [ARG...]", summary: "Run a command in a fresh VM, and throw the VM away", runsInGuest: true,
	details: "Only what the command wrote to a share outlives it. An applied sandbox is not touched.\n" +
		"The exit status is the command's, 124 on time-out, or 125 if vivarium itself fails.",
	examples: []string{"vivarium run -- make test", "vivarium run --timeout 10m -- ./untrusted.sh"},
	define: func(c *cli, flags *pflag.FlagSet) action {
		how := guestFlags(flags)
		timeout := flags.Duration("timeout", 0, "end the command after this `DURATION`, such as 90s or 1h")
		c.bootFlags(flags)
		return func(ctx context.Context, args []string) error {
			if len(args) == 0 {
				return errNoCommand("run")
			} else if *timeout < 0 {
				return fmt.Errorf("--timeout %s is negative", *timeout)
			}
			return c.runOnce(ctx, how, args, *timeout)
		}
	},
}

func (c *cli) runOnce(ctx context.Context, how *guestOptions, args []string, timeout time.Duration) error {
	cmd, err := how.command(args)
	if err != nil {
		return err
	}
	p, err := c.project(ctx)
	if err != nil {
		return err
	}
	sandbox, err := p.Sandbox()
	if err = errors.Join(err, group.AdoptOrphans()); err != nil {
		return err
	}
	machine, err := p.Throwaway(ctx, sandbox)
	if err != nil {
		return err
	}
	if timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, timeout, exitTimeout)
		defer cancel()
	}
	err = c.attach(ctx, cmd, func(ctx context.Context, stdio runner.Stdio) (int, error) { return machine.Exec(ctx, cmd, stdio) })
	if errors.Is(context.Cause(ctx), exitTimeout) && errors.Is(err, exitTimeout) {
		progress(fmt.Sprintf("vivarium: timed out after %s", timeout))
	}
	return cmp.Or(machine.Stop(), err)
}
