package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/quarantine"
)

var acceptCommand = command{
	name:    "accept",
	args:    "PATH...",
	summary: "Write held files to the host",
	details: "When the guest changes a protected file, such as .envrc, vivarium holds the change until you accept " +
		"or reject it. `vivarium diff` shows what is held.\n" +
		"A directory stands for every held file in it. The ID of a flagged commit takes that commit off the list.\n" +
		"If a file has changed since you reviewed it, in the guest or on the host, accept refuses it.",
	examples: []string{
		"vivarium accept .envrc",
		"vivarium accept .vscode .git/config",
		"vivarium accept --all",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		force := flags.Bool("force", false, "accept even files that changed after you reviewed them")
		all := flags.Bool("all", false, "accept everything that is held")
		c.selectFlags(flags)
		return func(ctx context.Context, paths []string) error { return c.accept(ctx, paths, *all, *force) }
	},
}

func (c *cli) accept(ctx context.Context, paths []string, all, force bool) error {
	dir, held, err := c.selectHeld(ctx, paths, all)
	if err != nil {
		return err
	}
	if err := held.Accept(force); err != nil {
		return err
	}

	reportDecision(dir, "accepted", held.Files)
	for _, commit := range held.Commits {
		if commit.ID != "" { // An entry without an ID stands for changes that are only staged.
			fmt.Println("accepted commit", shortCommit(commit.ID))
		}
	}
	return nil
}

// selectHeld returns the held files and flagged commits that the arguments of accept or reject select. A commit is
// flagged if it changes protected files.
func (c *cli) selectHeld(ctx context.Context, paths []string, all bool) (state.Dir, project.Waiting, error) {
	hasPaths := len(paths) > 0
	if all == hasPaths { // both, or neither
		err := errors.New("name some paths or pass --all, but not both")
		return state.Dir{}, project.Waiting{}, hint.Wrap(err, "`vivarium diff` lists what is held")
	}

	p, dir, err := c.stateDir(ctx)
	if err != nil {
		return state.Dir{}, project.Waiting{}, err
	}
	held, err := p.Waiting(ctx, dir)
	if err != nil {
		return state.Dir{}, project.Waiting{}, err
	}
	if all {
		return dir, held, nil
	}
	held, err = held.Select(paths)
	return dir, held, err
}

// reportDecision records in the audit log that files were "accepted" or "rejected", and prints their names.
func reportDecision(dir state.Dir, decision string, files []quarantine.Change) {
	project.RecordDecision(dir, decision, files)
	for name := range groupByDirectory(files) {
		fmt.Println(decision, name)
	}
}
