package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
)

var stopCommand = command{
	name:    "stop",
	summary: "Shut sandboxes down",
	details: "Stopping deletes the guest's disk, and with it whatever the guest wrote outside its shares. " +
		"The disk is kept if the sandbox is persistent, or if its clone has work that you have not pulled.\n" +
		"Logs, tasks and held files are kept. `vivarium exec` boots the sandbox again, with the settings of the last apply.",
	examples: []string{
		"vivarium stop",
		"vivarium stop -s dev",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		force := flags.Bool("force", false,
			"interrupt running agents and tasks, and stop each sandbox within three minutes")
		c.selectFlags(flags)
		return func(ctx context.Context, _ []string) error { return c.stop(ctx, *force) }
	},
}

func (c *cli) stop(ctx context.Context, force bool) error {
	p, dirs, err := c.stateDirs(ctx)
	if err != nil {
		return err
	}
	return tearDownEach(ctx, p, dirs, func(dir state.Dir) (string, error) {
		outcome := "not running" // This must be worked out before Stop ends the sandbox's keeper process.
		if dir.KeeperAlive() {
			outcome = string(keeperapi.Stopped)
		}
		return outcome, p.Stop(ctx, dir, force)
	})
}

// tearDownEach calls tearDown for each sandbox, and prints the outcome that it returns.
// If one sandbox fails, the others are still torn down.
func tearDownEach(
	ctx context.Context, p *project.Project, dirs []state.Dir, tearDown func(state.Dir) (string, error),
) error {
	var errs []error
	for _, dir := range dirs {
		outcome, err := tearDown(dir)
		if err != nil {
			errs = append(errs, fmt.Errorf("sandbox %q: %w", dir.Name, err))
			continue
		}
		fmt.Printf("%s: %s\n", dir.Name, outcome)
		remindOfHeldWork(ctx, p, dir)
	}
	return errors.Join(errs...)
}

// remindOfHeldWork tells the user, after a guest has stopped, about any of its work that is waiting for review.
func remindOfHeldWork(ctx context.Context, p *project.Project, dir state.Dir) {
	held, err := p.Waiting(ctx, dir)
	if err != nil {
		progressf("warning: cannot tell what waits for review in sandbox %q: %v", dir.Name, err)
		return
	}
	if list := strings.TrimSuffix(formatHeld(held), "\n"); list != "" {
		progressf("Sandbox %q has work waiting for review; see `vivarium diff`.\n%s", dir.Name, list)
	}
}
