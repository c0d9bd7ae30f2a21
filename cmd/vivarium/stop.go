package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/keeper"
	"github.com/vivarium-sandbox/vivarium/internal/project"
	"github.com/vivarium-sandbox/vivarium/internal/store"
)

var stopCommand = command{
	name: "stop", summary: "Shut sandboxes down",
	details:  "What a guest wrote outside its shares goes with it. The logs stay, and exec boots it again as it was applied.",
	examples: []string{"vivarium stop", "vivarium stop -s dev"},
	define: func(c *cli, flags *pflag.FlagSet) action {
		c.selectFlags(flags)
		return func(ctx context.Context, _ []string) error {
			slots, err := c.slots(ctx)
			return errors.Join(err, tearDown(ctx, slots, false))
		}
	},
}

// tearDown goes on to the other sandboxes when one fails.
func tearDown(ctx context.Context, slots []store.Slot, destroy bool) (failures error) {
	for _, slot := range slots {
		outcome := "not running"
		switch {
		case destroy && slot.Has(""):
			outcome = "destroyed"
		case destroy:
			outcome = "nothing to destroy"
		case slot.Alive():
			outcome = string(keeper.Stopped)
		}
		if err := project.Stop(ctx, slot, destroy, progress); err != nil {
			failures = errors.Join(failures, fmt.Errorf("sandbox %q: %w", slot.Name, err))
		} else {
			fmt.Printf("%s: %s\n", slot.Name, outcome)
		}
	}
	return failures
}
