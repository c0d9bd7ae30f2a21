package main

import (
	"context"
	"fmt"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/text"
)

var destroyCommand = command{
	name: "destroy", summary: "Shut a sandbox down, and delete all that is kept of it",
	details:  "Its disk, logs and standing overrides go. Shared folders are not touched.",
	examples: []string{"vivarium destroy", "vivarium destroy -s dev", "vivarium destroy --all"},
	define: func(c *cli, flags *pflag.FlagSet) action {
		all := flags.Bool("all", false, "destroy every sandbox of this file")
		c.selectFlags(flags)
		return func(ctx context.Context, _ []string) error {
			slots, err := c.slots(ctx)
			if err != nil {
				return err
			} else if len(slots) > 1 && !*all {
				return text.Hint(fmt.Errorf("there are %d sandboxes", len(slots)), "pick one with -s, or pass --all")
			}
			return tearDown(ctx, slots, true)
		}
	},
}
