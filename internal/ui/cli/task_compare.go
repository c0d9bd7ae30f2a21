package cli

import (
	"context"
	"fmt"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
)

var taskCompareCommand = command{
	name:     "task compare",
	args:     "ID",
	summary:  "Compare the attempts at a task's prompt",
	details:  "ID is any of the tasks that one `task add --attempts` has queued. Verified attempts come first.",
	examples: []string{"vivarium task compare k3xq"},
	define: func(c *cli, flags *pflag.FlagSet) action {
		c.selectFlags(flags)
		c.jsonFlag(flags)
		return c.withService(flags, func(ctx context.Context, service tasks.Service, ids []string) error {
			t, err := findTask(ctx, service, ids)
			if err != nil {
				return err
			}
			attempts, err := tasks.Compare(ctx, service, t)
			if err != nil {
				return err
			}
			if c.json {
				return printJSON(view.TaskComparison{Attempts: attempts})
			}
			_, err = fmt.Print(formatAttempts(attempts))
			return err
		})
	},
}

func formatAttempts(attempts []tasks.Details) string {
	rows := [][]string{{"ID", "AGENT", "VERDICT", "FILES", "LINES", "COST", "TIME", "PROTECTED"}}
	for _, attempt := range attempts {
		totals := attempt.Totals()
		rows = append(rows, []string{
			termtext.Line(attempt.ID),
			termtext.Line(attempt.Agent),
			termtext.Line(view.Verdict(attempt.Task)),
			fmt.Sprint(totals.Files),
			fmt.Sprintf("+%d -%d", totals.Added, totals.Removed),
			view.Cost(attempt.Usage),
			view.RunTime(attempt.Task),
			fmt.Sprint(totals.Protected),
		})
	}
	return formatTable(rows)
}
