package cli

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

var undoCommand = command{
	name:    "undo",
	args:    "[PATH...]",
	summary: "Undo the guest's latest changes to your files",
	details: "undo brings back what the guest has changed or deleted since a checkpoint, and removes what it has " +
		"created. That includes ignored files and .git. Each undo goes one checkpoint further back. With paths, it " +
		"restores only those files and directories.\n" +
		"If you have changed a file since the guest did, undo names the file and changes nothing. " +
		"`vivarium redo` takes an undo back, even one with --force.",
	examples: []string{
		"vivarium undo",
		"vivarium undo --dry-run",
		"vivarium undo --to 12 src/a.go",
		"vivarium undo --to before-refactor",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		opts := c.undoFlags(flags)
		flags.StringVar(&opts.To, "to", "", "go back to the checkpoint with this `ID` or name")
		return func(ctx context.Context, paths []string) error {
			if flags.Changed("to") && opts.To == "" {
				return errEmptyCheckpoint
			}
			if slices.Contains(paths, "") {
				return hint.Wrap(errors.New("a path is empty"), `write "." for the current directory`)
			}
			opts.Paths = paths
			return c.restore(ctx, *opts, (*project.Project).Undo)
		}
	},
}

var redoCommand = command{
	name:    "redo",
	summary: "Take back the latest undo",
	details: "If you or the guest have changed one of the files since the undo, redo names the file and changes nothing.",
	examples: []string{
		"vivarium redo",
		"vivarium redo --dry-run",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		opts := c.undoFlags(flags)
		return func(ctx context.Context, _ []string) error { return c.restore(ctx, *opts, (*project.Project).Redo) }
	},
}

// undoFlags adds the flags that undo and redo share.
func (c *cli) undoFlags(flags *pflag.FlagSet) *project.UndoOptions {
	var opts project.UndoOptions
	flags.BoolVar(&opts.Force, "force", false, "also replace files that have newer changes, which stay in the history")
	flags.BoolVar(&opts.DryRun, "dry-run", false, "only show what would change")
	c.selectFlags(flags)
	c.jsonFlag(flags)
	return &opts
}

// A restoreFunc is [project.Project.Undo] or [project.Project.Redo].
type restoreFunc func(*project.Project, context.Context, state.Dir, project.UndoOptions) (checkpoint.Result, error)

func (c *cli) restore(ctx context.Context, opts project.UndoOptions, restore restoreFunc) error {
	p, dir, err := c.stateDir(ctx)
	if err != nil {
		return err
	}
	result, err := restore(p, ctx, dir, opts)
	hasConflict := errors.Is(err, checkpoint.ErrConflict)
	if err != nil && !hasConflict {
		return err
	}

	switch {
	case c.json:
		if err := printJSON(view.Undo{Result: result}); err != nil {
			return err
		}
	case hasConflict && !opts.DryRun: // Nothing was restored, and the error below says why.
	default:
		printRestored(result, hasConflict)
	}
	if hasConflict {
		return hint.Wrap(fmt.Errorf("%w:\n%s", err, formatProblems(result.Conflicts, "")),
			"name only the other paths, or pass --force, which saves the newer work in the history first")
	}
	if result.Applied {
		remindOfHeldWork(ctx, p, dir)
	}
	if len(result.Skipped) > 0 {
		return fmt.Errorf("these paths cannot be restored:\n%s", formatProblems(result.Skipped, ""))
	}
	return nil
}

func printRestored(result checkpoint.Result, failedOnConflict bool) {
	target := formatCheckpoint(result.Target)
	switch {
	case len(result.Changes) == 0:
		progressf("No file needs to change to go back to %s.", target)
	case result.Applied:
		fmt.Printf("Went back to %s:\n%s", target, formatFileChanges(result.Changes))
	default:
		fmt.Printf("Would go back to %s:\n%s", target, formatFileChanges(result.Changes))
	}
	// Without --force, conflicts are an error, which the caller reports. With --force, result still lists them.
	if !failedOnConflict {
		printProblems("--force replaces newer work at these paths:", result.Conflicts)
	}
	if result.HeldDeletions > 0 {
		progress("The guest's deletions of protected files, which were held for review, are discarded.")
	}
}

func printProblems(title string, problems []checkpoint.Problem) {
	if len(problems) > 0 {
		progress(title + "\n" + formatProblems(problems, "  "))
	}
}

// formatProblems returns a line for each problem, up to a limit. The output of --json has no such limit.
func formatProblems(problems []checkpoint.Problem, indent string) string {
	const maxLines = 50
	var out strings.Builder
	for _, problem := range problems[:min(len(problems), maxLines)] {
		fmt.Fprintf(&out, "%s%s: %s\n", indent, displayPath(problem.Path), problem.Why)
	}
	if len(problems) > maxLines {
		fmt.Fprintf(&out, "%sand %d more, which --json lists\n", indent, len(problems)-maxLines)
	}
	return strings.TrimSuffix(out.String(), "\n")
}

// formatFileChanges returns an indented line for each change. A directory that is added or deleted as a whole gets only
// one line, and so does each .git directory. In changes, a directory must come before its contents.
func formatFileChanges(changes []checkpoint.FileChange) string {
	var groups []*changeGroup
	groupAt := map[string]*changeGroup{} // by directory, the group that absorbs the changes inside that directory
	for _, change := range changes {
		group := groupAt[filepath.Dir(change.Path)]
		workTree, _, isInGit := strings.Cut(change.Path, "/.git/")
		gitDir := workTree + "/.git"
		switch {
		case group != nil: // the change's directory is in a group already
		case isInGit && groupAt[gitDir] != nil:
			group = groupAt[gitDir]
		case isInGit:
			wholeDir := checkpoint.FileChange{Path: gitDir, Status: git.Modified, Directory: true}
			group = &changeGroup{FileChange: wholeDir}
			groupAt[group.Path] = group
			groups = append(groups, group)
		default:
			group = &changeGroup{FileChange: change}
			groups = append(groups, group)
		}

		isAddedOrDeletedDir := change.Directory && change.Status != git.Modified
		if isAddedOrDeletedDir {
			groupAt[change.Path] = group
		}
		if !change.Directory {
			group.files++
		}
	}
	return strings.Join(mapSlice(groups, (*changeGroup).String), "")
}

// A changeGroup is a changed file, or a directory with the number of changed files in it.
type changeGroup struct {
	checkpoint.FileChange
	files int
}

func (g *changeGroup) String() string {
	name := displayPath(g.Path)
	switch {
	case g.Directory && g.files == 1:
		name += "/, 1 file"
	case g.Directory && g.files > 1:
		name += fmt.Sprintf("/, %d files", g.files)
	case g.Directory:
		name += "/"
	}
	return "  " + statusLetters[g.Status] + " " + name + "\n"
}
