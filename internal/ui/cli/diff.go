package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/quarantine"
)

var diffCommand = command{
	name:    "diff",
	args:    "[TASK | RUN | --since ID [PATH...]]",
	summary: "Show the guest's work that is waiting for your review",
	details: "diff shows the guest's held changes to protected files, and its commits that contain such files. " +
		"In clone mode it shows all the guest's changes, and boots a stopped sandbox to read them.\n" +
		"With a task's ID, diff shows that task's changes, even while the task is running. " +
		"With the ID that `vivarium run` printed, it shows the work that the run saved.\n" +
		"With --since, diff shows what `vivarium undo --to ID` would take back.",
	examples: []string{
		"vivarium diff",
		"vivarium diff k3xq",
		"vivarium diff --since 12 src",
		"vivarium diff --json | jq '.held[].path'",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		c.bootFlags(flags)
		c.jsonFlag(flags)
		since := flags.String("since", "", "show what the guest has changed in your files since checkpoint `ID`")
		onFleet := flags.Bool("fleet", false, "show the changes of a finished task on a fleet")
		return func(ctx context.Context, args []string) error {
			if *onFleet {
				return c.diffFleetTask(ctx, args)
			}
			if flags.Changed("since") {
				return c.diffSince(ctx, *since, args)
			}
			return c.diff(ctx, args)
		}
	},
}

func (c *cli) diff(ctx context.Context, ids []string) error {
	local, err := c.localTasks(ctx)
	if err != nil {
		return err
	}
	defer local.Close()

	switch {
	case namesSavedWork(ids): // There is exactly one ID, and `vivarium run` has printed it.
		return c.diffSavedWork(ctx, local.Project(), ids[0])
	case len(ids) > 0:
		return c.diffTask(ctx, local, ids)
	default:
		return c.diffSandbox(ctx, local.Project())
	}
}

func (c *cli) diffTask(ctx context.Context, local *tasks.Local, ids []string) error {
	t, err := findTask(ctx, local, ids)
	if err != nil {
		return err
	}

	diff := view.NewDiff()
	rules := local.Rules(ctx, t)
	err = local.WithWork(ctx, t, func(work *clone.Work) error { return diff.ReadWork(ctx, work, rules) })
	if err != nil {
		return err
	}
	return c.printTaskDiff(t, diff)
}

func (c *cli) printTaskDiff(t tasks.Task, diff view.Diff) error {
	switch {
	case c.json:
		return printJSON(diff)
	case len(diff.Changes) > 0:
		return printChangesBy("task "+t.ID, diff)
	case t.Error != "":
		progress("The task's branch has no changes. The task's outcome: " + formatOutcome(t.Task))
	default:
		progress("The task has changed nothing.")
	}
	return nil
}

func (c *cli) diffFleetTask(ctx context.Context, ids []string) error {
	service, err := c.fleetTasks(ctx)
	if err != nil {
		return err
	}
	defer service.Close()
	t, err := findTask(ctx, service, ids)
	if err != nil {
		return err
	}
	work, err := service.Work(ctx, t)
	if err != nil {
		return err
	}

	diff := view.NewDiff()
	changes, changesErr := clone.ChangesBetween(ctx, work.Repo, work.Base, work.Tip, work.Rules)
	patch, patchErr := work.Repo.Run(ctx, "diff-tree", "-r", "-p", work.Base, work.Tip)
	if err := errors.Join(changesErr, patchErr); err != nil {
		return err
	}
	diff.Changes = append(diff.Changes, changes...)
	if patch != "" {
		diff.Patch = patch + "\n"
	}
	return c.printTaskDiff(t, diff)
}

func (c *cli) diffSavedWork(ctx context.Context, p *project.Project, idPrefix string) error {
	var id string
	diff := view.NewDiff()
	err := project.WithSavedWork(idPrefix, func(saved *clone.Saved, work *clone.Work) error {
		id = saved.ID
		return diff.ReadWork(ctx, work, p.RulesOfSaved(ctx, saved))
	})
	if err != nil {
		return err
	}

	if c.json {
		return printJSON(diff)
	}
	return printChangesBy(id, diff)
}

func printChangesBy(author string, diff view.Diff) error {
	printDiff(diff.Patch + "\n")
	_, err := fmt.Print("Changed by " + author + ":\n" + formatChanges(diff.Changes))
	return err
}

func (c *cli) diffSandbox(ctx context.Context, p *project.Project) error {
	diff, err := readSandboxDiff(ctx, p)
	if err != nil {
		return err
	}

	if c.json {
		if err := printJSON(diff); err != nil {
			return err
		}
	} else {
		printSandboxDiff(diff)
	}
	// Record what the user has now reviewed, so that accept can refuse a file that changes afterwards.
	return diff.MarkShown()
}

func readSandboxDiff(ctx context.Context, p *project.Project) (view.Diff, error) {
	dir, err := p.StateDir()
	if err != nil {
		return view.Diff{}, err
	}

	diff := view.NewDiff()
	if project.HasClone(dir) {
		err := p.WithWork(ctx, dir, func(work *clone.Work) error { return diff.ReadWork(ctx, work, p.Rules(ctx, dir)) })
		if err != nil {
			return view.Diff{}, err
		}
	}

	diff.Waiting, err = p.Waiting(ctx, dir)
	if err != nil {
		return view.Diff{}, err
	}
	diff.Patch += quarantine.Patches(diff.Files, displayPath)
	return diff, nil
}

// printSandboxDiff prints the lists of files last, so that a long patch does not scroll them away.
func printSandboxDiff(diff view.Diff) {
	if diff.Patch != "" {
		printDiff(diff.Patch + "\n")
	}
	if len(diff.Changes) > 0 {
		fmt.Print("Changed in the clone, for `vivarium pull`:\n" + formatChanges(diff.Changes))
	}
	fmt.Print(formatHeld(diff.Waiting))
	nothingIsHeld := len(diff.Files) == 0 && len(diff.Commits) == 0
	if nothingIsHeld && len(diff.Changes) == 0 {
		progress("Nothing is waiting.")
	}
}
