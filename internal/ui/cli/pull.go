package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
)

var pullCommand = command{
	name:    "pull",
	args:    "[TASK | RUN]",
	summary: "Fetch the work in a guest's clone as the branch vivarium/NAME",
	details: "Work that the guest has not committed becomes one more commit. pull does not touch your index or " +
		"your working tree. If the workspace is not a git repository, the work comes as a patch.\n" +
		"A task's branch is normally delivered without pull. With a task's ID, pull creates that branch again, or " +
		"under another name, and it also fetches the work of a task whose delivery failed.\n" +
		"With the ID that `vivarium run` printed, pull fetches the work that a run without --pull has saved.",
	examples: []string{
		"vivarium pull",
		"vivarium pull --branch fix-login",
		"vivarium pull --patch work.patch",
		"vivarium pull k3xq --branch fix-login",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		var opts project.PullOptions
		flags.StringVar(&opts.Branch, "branch", "", "put the work on the branch `NAME`")
		flags.StringVarP(&opts.Patch, "patch", "o", "", "write a patch to the new file `FILE` instead of a branch")
		c.bootFlags(flags)
		c.jsonFlag(flags)
		return c.withService(flags, func(ctx context.Context, service tasks.Service, ids []string) error {
			pulled, err := pull(ctx, service, ids, opts)
			if err != nil {
				return err
			}
			if c.json {
				return printJSON(view.Pull{Pulled: pulled})
			}
			return printPulled(os.Stdout, pulled)
		})
	},
}

const cloneModeHint = `pulling needs workspace { mode = "clone" }; ` +
	"on a live share, the guest's work is already in your directory"

// namesSavedWork reports whether the arguments are a single ID, and that ID names the saved work of a `vivarium run`
// rather than a task.
func namesSavedWork(ids []string) bool {
	return len(ids) == 1 && strings.HasPrefix(ids[0], clone.SavedPrefix)
}

// pull pulls a task's work, a run's saved work or, without an ID, the work in the sandbox's clone.
func pull(ctx context.Context, service tasks.Service, ids []string, opts project.PullOptions) (project.Pulled, error) {
	if local, isLocal := service.(*tasks.Local); isLocal { // A fleet has only tasks to pull.
		switch {
		case opts.Branch != "" && opts.Patch != "":
			return project.Pulled{}, errors.New("pass --branch or --patch, but not both")
		case namesSavedWork(ids):
			return local.Project().PullSaved(ctx, ids[0], opts, nil /* afterPull */)
		case len(ids) == 0:
			return pullClone(ctx, local.Project(), opts)
		}
	}

	t, err := findTask(ctx, service, ids)
	if err != nil {
		return project.Pulled{}, err
	}
	return service.Pull(ctx, t, opts)
}

func pullClone(ctx context.Context, p *project.Project, opts project.PullOptions) (project.Pulled, error) {
	dir, err := p.StateDir()
	if err != nil {
		return project.Pulled{}, err
	}
	if !project.HasClone(dir) {
		return project.Pulled{}, hint.Wrap(fmt.Errorf("sandbox %q has no clone to pull from", dir.Name), cloneModeHint)
	}
	return p.Pull(ctx, dir, opts)
}

// printPulled writes the names of the branches or of the patch to w. Notes and warnings go to standard error.
func printPulled(w io.Writer, pulled project.Pulled) error {
	switch {
	case pulled.Patch != "":
		progress("This patch has all the work since the copy was made. " +
			"In the workspace, `git --work-tree=. apply` applies it.")
	case pulled.WithYours: // The clone started with the user's uncommitted changes.
		progress("The branch also has what you had not committed when the copy was made, " +
			"so stash that before you merge.")
	}
	for _, path := range pulled.Stray { // the directories whose work could not be pulled
		progress("warning: git cannot carry the work in " + displayPath(path) + "; copy it out with `vivarium cp`")
	}

	text := formatPulled(pulled)
	switch {
	case text == "" && len(pulled.Stray) == 0:
		progress("The guest has changed nothing.")
	case len(pulled.Guarded) > 0: // the changes to protected files
		warnOfProtectedChanges(pulled.Guarded)
	}
	_, err := io.WriteString(w, text)
	return err
}

func formatPulled(pulled project.Pulled) string {
	if pulled.Patch != "" {
		return termtext.Line(pulled.Patch) + "\n"
	}

	var out strings.Builder
	for _, branch := range pulled.Branches {
		position := "up to date"
		if branch.Moved {
			position = "now at " + shortCommit(branch.Commit)
		}
		out.WriteString(termtext.Line(branch.Name) + ": " + position)
		if repository := displayPath(branch.Repository); repository != "." {
			out.WriteString(", in " + repository)
		}
		out.WriteString("\n")
	}
	return out.String()
}
