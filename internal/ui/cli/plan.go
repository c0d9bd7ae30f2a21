package cli

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/doctor"
	"github.com/vivarium-sandbox/vivarium/internal/control/plan"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
)

var planCommand = command{
	name:    "plan",
	summary: "Show what apply would do",
	details: "plan prints how the generated files differ from the last apply, and anything that would make apply " +
		"fail. On a terminal, a new sandbox gets a summary instead of a diff.\n" +
		"plan changes nothing, and does not need Nix.",
	examples: []string{
		"vivarium plan",
		"vivarium plan --var size=large   # if the file declares that variable",
		"vivarium plan --detailed-exitcode >/dev/null",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		var opts planOptions
		flags.BoolVar(&opts.apply.Fresh, "fresh", false, "show what apply --fresh would do")
		flags.BoolVar(&opts.apply.Force, "force", false, "show what apply --force would do")
		c.configFlags(flags)
		c.inputFlag(flags)
		flags.BoolVar(&opts.detailedExitCode, "detailed-exitcode", false, "exit with 2 if apply would do something")
		flags.BoolVar(&opts.alwaysDiff, "diff", false, "print a new sandbox's generated files even on a terminal")
		c.jsonFlag(flags)
		return func(ctx context.Context, _ []string) error { return c.plan(ctx, opts) }
	},
}

type planOptions struct {
	apply            plan.Options
	detailedExitCode bool
	alwaysDiff       bool
}

func (c *cli) plan(ctx context.Context, opts planOptions) error {
	result, changes, err := c.makePlan(ctx, opts.apply)
	if err != nil {
		return err
	}

	if c.json {
		if err := printJSON(result); err != nil {
			return err
		}
	} else {
		summarize := isTerminal(os.Stdout) && !opts.alwaysDiff
		printPlan(result, changes, summarize)
	}

	if opts.detailedExitCode && result.HasChanges() {
		return exitDifferences
	}
	return nil
}

// makePlan plans the selected sandboxes. It also returns a map from each sandbox's name to the [project.Change] behind
// its entry in the plan.
func (c *cli) makePlan(ctx context.Context, opts plan.Options) (view.Plan, map[string]*project.Change, error) {
	p, sandboxes, err := c.sandboxes(ctx)
	if err != nil {
		return view.Plan{}, nil, err
	}

	result := view.Plan{Undeclared: []string{}}
	changes := map[string]*project.Change{}
	for _, sandbox := range sandboxes {
		change, err := p.Plan(ctx, sandbox, opts)
		if err != nil {
			return view.Plan{}, nil, err
		}
		planned, err := view.NewPlannedSandbox(sandbox, change, p.Refusals(ctx, change))
		if err != nil {
			return view.Plan{}, nil, err
		}
		planned.Setup = change.PlanSetup(ctx)
		planned.Warnings = slices.Concat(
			doctor.MissingBootCommands(sandbox, planned.Image),
			change.PlannedInstallWarnings(),
			change.Blueprint.ToolWarnings(ctx),
		)
		if change.LeavesSystemChanges() {
			planned.Warnings = append(planned.Warnings, project.LeftChangesWarning)
		}
		result.Sandboxes = append(result.Sandboxes, planned)
		changes[sandbox.Name] = change
	}
	if c.sandbox != "" { // A plan for one sandbox does not mention the sandboxes that have left the file.
		return result, changes, nil
	}

	undeclared, err := p.Undeclared()
	if err != nil {
		return view.Plan{}, nil, err
	}
	for _, dir := range undeclared {
		result.Undeclared = append(result.Undeclared, dir.Name)
	}
	return result, changes, nil
}

// plannedActions says what apply would do, for each action.
var plannedActions = map[plan.Action]string{
	plan.None:    "no changes",
	plan.Create:  "create",
	plan.Start:   "start",
	plan.Live:    "live change, with no restart",
	plan.Restart: "restart",
	plan.Rebuild: "rebuild and restart",
}

// printPlan prints the actions last, so that a long diff does not scroll them away.
// summarize is for a reader at a terminal: a new sandbox gets a summary instead of its diff, and a restart lists the
// commands that it would interrupt.
func printPlan(result view.Plan, changes map[string]*project.Change, summarize bool) {
	isSummarized := func(s view.PlannedSandbox) bool { return summarize && s.Action == plan.Create }
	for _, s := range result.Sandboxes {
		if s.Diff != "" && !isSummarized(s) {
			printDiff(s.Diff + "\n")
		}
	}

	for _, s := range result.Sandboxes {
		change := changes[s.Name]
		fmt.Println(formatPlannedAction(s))
		switch {
		case isSummarized(s):
			fmt.Print(summarizeSandbox(s, change.Next.Sandbox, change.Next.Shares))
		case summarize && s.Restarts() && len(change.Status.Commands) > 0:
			fmt.Println("  interrupts: " + shortList(change.Status.Commands))
		}
		fmt.Print(formatSetupPlan(s.Setup))
		fmt.Print(formatGrants(s.Grants))
		for _, warning := range s.Warnings {
			progress(warning)
		}
		fmt.Fprint(os.Stderr, formatObstacles(s.Obstacles))
	}

	if slices.ContainsFunc(result.Sandboxes, isSummarized) {
		fmt.Println("\n`vivarium plan --diff` shows the generated files, with the firewall rules.")
	}
	for _, name := range result.Undeclared {
		fmt.Printf("%s: no longer declared; remove it with `vivarium destroy -s %[1]s`\n", name)
	}
}

func formatPlannedAction(s view.PlannedSandbox) string {
	description := plannedActions[s.Action]
	switch {
	case s.DropsDisk:
		description += ", on an empty disk"
	case s.Restarts():
		description += ", keeping its disk"
	}
	return fmt.Sprintf("%s: %s (%s)", s.Name, description, formatPlatform(s.Image, s.Backend))
}

func formatSetupPlan(setup *project.SetupPlan) string {
	switch {
	case setup == nil:
		return ""
	case setup.Runs:
		return "  the setup runs, because " + setup.Reason + "\n"
	default:
		return "  the setup is skipped, because " + setup.Reason + "\n"
	}
}

func formatGrants(grants []view.PlannedGrant) string {
	var out strings.Builder
	for _, grant := range grants {
		approval := "needs approval"
		if grant.Approved {
			approval = "approved"
		}
		fmt.Fprintf(&out, "  %s: %s\n", approval, grant.Grant)
	}
	return out.String()
}

// formatObstacles formats the reasons why apply would fail. Each looks like the diagnostic for a mistake in
// vivarium.hcl, but is headed as a warning.
func formatObstacles(obstacles []config.Diagnostic) string {
	var out strings.Builder
	for _, obstacle := range obstacles {
		asError := config.Error{Diagnostics: []config.Diagnostic{obstacle}}
		fmt.Fprintf(&out, "\nWarning: apply would stop here: %s\n", strings.TrimPrefix(asError.Error(), "Error: "))
	}
	return out.String()
}
