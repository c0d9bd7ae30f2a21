package cli

import (
	"context"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/control/project"
)

var rejectCommand = command{
	name:    "reject",
	args:    "PATH...",
	summary: "Discard held files",
	details: "The guest then sees the host's version of each file again. " +
		"A directory stands for every held file in it.",
	examples: []string{
		"vivarium reject .git/hooks",
		"vivarium reject --all",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		all := flags.Bool("all", false, "reject every held file")
		c.selectFlags(flags)
		return func(ctx context.Context, paths []string) error { return c.reject(ctx, paths, *all) }
	},
}

func (c *cli) reject(ctx context.Context, paths []string, all bool) error {
	dir, held, err := c.selectHeld(ctx, paths, all)
	if err != nil {
		return err
	}
	toReject := held
	if all {
		toReject.Commits = nil // a commit cannot be rejected, and that must not make --all fail
	}
	if err := toReject.Reject(); err != nil {
		return err
	}

	reportDecision(dir, "rejected", held.Files)
	warnOfBrokenRepositories(held)
	return nil
}

// warnOfBrokenRepositories warns of each git directory that the guest deleted and that reject has only partly restored.
// The user could otherwise take "rejected .git/" to mean that the repository is back.
func warnOfBrokenRepositories(rejected project.Waiting) {
	const warning = "warning: %s has its settings and hooks again, but is not a repository: " +
		"its commits, branches and index were not restored\n" +
		"hint: those are not held on a live share, so the guest's deletion reached your disk; " +
		"`vivarium undo` brings them back"
	for _, dir := range rejected.BrokenRepositories() {
		progressf(warning, displayPath(dir))
	}
}
