package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/store"
	"github.com/vivarium-sandbox/vivarium/internal/text"
)

var logsCommand = command{
	name: "logs", summary: "Show what happened to a sandbox",
	details:  "The log has its starts and ends, refused connections, and the hypervisor's complaints.",
	examples: []string{"vivarium logs", "vivarium logs --follow"},
	define: func(c *cli, flags *pflag.FlagSet) action {
		follow := flags.Bool("follow", false, "keep printing until the sandbox ends")
		c.selectFlags(flags)
		return func(ctx context.Context, _ []string) error { return c.printLog(ctx, store.KeeperLog, *follow) }
	},
}

func (c *cli) printLog(ctx context.Context, name string, follow bool) error {
	_, slot, err := c.slot(ctx)
	if err != nil {
		return err
	}
	if !slot.Has(store.KeeperLog) {
		return text.Hint(fmt.Errorf("sandbox %q has not run", slot.Name), "start it with `vivarium apply`")
	}
	out := text.NewPlainWriter(os.Stdout)
	return errors.Join(slot.ReadLog(ctx, name, follow, out), out.Close())
}
