package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
)

// This file has the commands that list and make checkpoints, and `diff --since`.

var historyCommand = command{
	name:    "history",
	summary: "List the checkpoints that you can go back to",
	details: "A checkpoint is made when exec, shell, run or agent starts, and at each prompt that you give an agent. " +
		"history lists the checkpoints after which the guest changed something, newest first.\n" +
		"`vivarium undo --to ID` takes your files back to how they were at a checkpoint.",
	examples: []string{
		"vivarium history",
		"vivarium history --json | jq '.checkpoints[0].id'",
		"vivarium history --clear",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		shouldClear := flags.Bool("clear", false, "delete every checkpoint, so that no earlier change can be undone")
		c.selectFlags(flags)
		c.jsonFlag(flags)
		return func(ctx context.Context, _ []string) error { return c.history(ctx, *shouldClear) }
	},
}

func (c *cli) history(ctx context.Context, shouldClear bool) error {
	_, dir, err := c.stateDir(ctx)
	if err != nil {
		return err
	}
	if shouldClear {
		if err := dir.History().Clear(ctx); err != nil {
			return err
		}
	}
	listing, err := dir.History().List(ctx)
	if err != nil {
		return err
	}

	switch {
	case c.json:
		return printJSON(view.History{Listing: listing})
	case shouldClear:
		progress("The history is empty now.")
	case len(listing.Checkpoints) == 0:
		progress("The history has no changes. It records what a guest changes in a read-write share.")
	default:
		fmt.Print(formatHistory(listing.Checkpoints))
	}
	return nil
}

func formatHistory(checkpoints []checkpoint.Checkpoint) string {
	rows := [][]string{{"ID", "TIME", "FILES", "STARTED BY"}}
	for _, c := range checkpoints {
		started := c.Time.Local().Format(time.DateTime)
		rows = append(rows, []string{fmt.Sprint(c.ID), started, fmt.Sprint(c.Files), view.Cause(c, displayPath)})
	}
	return formatTable(rows)
}

var checkpointCommand = command{
	name:    "checkpoint",
	args:    "NAME",
	summary: "Name the present state of your files, to go back to later",
	details: "A checkpoint copies nothing, so it is made at once. `vivarium undo --to NAME` undoes whatever the guest " +
		"changes after it. If you use a name again, the name stands for the newer checkpoint.",
	examples: []string{"vivarium checkpoint before-refactor"},
	define: func(c *cli, flags *pflag.FlagSet) action {
		c.selectFlags(flags)
		c.jsonFlag(flags)
		return c.nameCheckpoint
	},
}

func (c *cli) nameCheckpoint(ctx context.Context, args []string) error {
	if len(args) != 1 {
		return hint.Wrap(errors.New("checkpoint takes one name"), "for example: vivarium checkpoint before-refactor")
	}
	name := args[0]
	p, dir, err := c.stateDir(ctx)
	if err != nil {
		return err
	}
	id, err := p.NameCheckpoint(ctx, dir, name)
	if err != nil {
		return err
	}

	if c.json {
		return printJSON(view.Checkpoint{ID: id, Name: name})
	}
	fmt.Printf("Checkpoint %d is named %s.\n", id, name)
	return nil
}

// diffSince shows what the guest has changed since a checkpoint. If paths is not empty, it shows only those paths.
func (c *cli) diffSince(ctx context.Context, idOrName string, paths []string) error {
	if idOrName == "" {
		return errEmptyCheckpoint
	}
	p, dir, err := c.stateDir(ctx)
	if err != nil {
		return err
	}
	diff, err := p.DiffSince(ctx, dir, project.UndoOptions{To: idOrName, Paths: paths}, displayPath)
	if err != nil {
		return err
	}
	if c.json {
		return printJSON(view.DiffSince{Diff: diff})
	}

	if diff.Patch != "" {
		printDiff(diff.Patch + "\n")
	}
	if len(diff.Changes) > 0 {
		fmt.Printf("Changed since %s:\n%s", formatCheckpoint(diff.Since), formatFileChanges(diff.Changes))
	}
	printProblems("The diff of these paths includes your own edits:", diff.Edited)
	printProblems("These paths have changed too, and cannot be shown:", diff.Skipped)
	if len(diff.Changes)+len(diff.Skipped) == 0 {
		progressf("The guest has changed nothing since %s.", formatCheckpoint(diff.Since))
	}
	return nil
}

// errEmptyCheckpoint refuses an empty ID, as in --to "$ID" with ID unset. An empty ID would otherwise select the latest
// checkpoint.
var errEmptyCheckpoint = hint.Wrap(errors.New("the checkpoint's ID is empty"),
	"`vivarium history` lists the checkpoints")

func formatCheckpoint(c checkpoint.Checkpoint) string {
	return fmt.Sprintf("checkpoint %d (%s)", c.ID, view.Cause(c, displayPath))
}
