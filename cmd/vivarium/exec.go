package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/keeper"
	"github.com/vivarium-sandbox/vivarium/internal/wire"
	"github.com/vivarium-sandbox/vivarium/runner"
)

var execCommand = command{
	name: "exec", args: "[--] COMMAND [ARG...]", summary: "Run a command in a sandbox", runsInGuest: true,
	details: "It runs as the user agent, in the guest's counterpart of this folder, and a stopped sandbox is booted for it.\n" +
		"The exit status is the command's, or 125 if vivarium itself fails.",
	examples: []string{"vivarium exec -- make test", "vivarium exec -e CI=1 -- npm test", "vivarium exec --root -- dmesg", "tar -c data | vivarium exec -- tar -xC /tmp"},
	define: func(c *cli, flags *pflag.FlagSet) action {
		how := guestFlags(flags)
		c.bootFlags(flags)
		return func(ctx context.Context, args []string) error {
			if len(args) == 0 {
				return errNoCommand("exec")
			}
			return c.exec(ctx, how, args)
		}
	},
}

func (c *cli) exec(ctx context.Context, how *guestOptions, args []string) error {
	cmd, err := how.command(args)
	if err != nil {
		return err
	}
	p, slot, err := c.awake(ctx)
	if err != nil {
		return err
	}
	if p.Outdated(slot) {
		progress(fmt.Sprintf("warning: sandbox %q runs as it was last applied, and its file has changed since; see `vivarium plan`", slot.Name))
	}
	err = c.attach(ctx, cmd, func(ctx context.Context, stdio runner.Stdio) (int, error) { return keeper.Exec(ctx, slot, cmd, stdio) })
	if errors.Is(err, wire.ErrLost) {
		if status := keeper.Query(slot); status.Reason != "" {
			return fmt.Errorf("the sandbox ended: %s", status.Reason)
		}
	}
	return err
}
