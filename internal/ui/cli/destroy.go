package cli

import (
	"context"
	"fmt"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

var destroyCommand = command{
	name:    "destroy",
	summary: "Shut a sandbox down and delete its state",
	details: "destroy deletes the sandbox's disk, logs, tasks and audit log, and forgets the overrides given to " +
		"apply. It does not touch shared directories or branches.\n" +
		"Without --force, it refuses to delete a persistent disk, an unfinished task or a clone's unpulled work, " +
		"and it keeps the files that are held for review and the undo history.",
	examples: []string{
		"vivarium destroy",
		"vivarium destroy -s dev",
		"vivarium destroy --all",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		all := flags.Bool("all", false, "destroy every sandbox of this vivarium.hcl")
		force := flags.Bool("force", false,
			"also delete a persistent disk, unfinished tasks, a clone's unpulled work, held files and the undo history")
		c.selectFlags(flags)
		return func(ctx context.Context, _ []string) error { return c.destroy(ctx, *all, *force) }
	},
}

func (c *cli) destroy(ctx context.Context, all, force bool) error {
	p, dirs, err := c.stateDirs(ctx)
	if err != nil {
		return err
	}
	if len(dirs) > 1 && !all {
		return hint.Wrap(fmt.Errorf("there are %d sandboxes", len(dirs)), "pick one with -s, or pass --all")
	}

	return tearDownEach(ctx, p, dirs, func(dir state.Dir) (string, error) {
		// Work out the outcome first, because Destroy removes the directory.
		outcome := "nothing to destroy"
		dirExists := dir.Has("")
		// Without --force the undo history is kept, so a directory with nothing else in it has nothing to destroy.
		if dirExists && (force || !dir.HasOnlyHistory()) {
			outcome = "destroyed"
		}
		return outcome, p.Destroy(ctx, dir, force)
	})
}
