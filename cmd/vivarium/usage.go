package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/project"
	"github.com/vivarium-sandbox/vivarium/internal/task"
	"github.com/vivarium-sandbox/vivarium/internal/text"
)

var usageCommand = command{
	name: "usage", summary: "Show the tokens that agents have used, and their cost",
	details:  "The host counts them at the gateway. A cost is shown where the provider's block gives a price.",
	examples: []string{"vivarium usage", "vivarium usage --by task --since 24h", "vivarium usage --json | jq .total.usd"},
	define: func(c *cli, flags *pflag.FlagSet) action {
		by := flags.StringSlice("by", []string{"sandbox", "agent", "task"}, "give a row to each of these `COLUMNS`: sandbox, agent, task, model")
		since := sinceFlag(flags)
		c.selectFlags(flags)
		c.jsonFlag(flags)
		return c.withTasks(func(ctx context.Context, tasks *project.Tasks, _ []string) error {
			columns, err := oneOfEach("column", *by, []string{"sandbox", "agent", "task", "model"})
			if err != nil {
				return err
			}
			used, err := sumUsage(ctx, tasks, columns, since())
			if err != nil {
				return err
			} else if c.json {
				return printJSON(used)
			}
			return used.print(columns)
		})
	},
}

func sinceFlag(flags *pflag.FlagSet) func() time.Time {
	ago := flags.Duration("since", 0, "leave out what is older than this `DURATION`, such as 24h")
	return func() time.Time {
		if *ago == 0 {
			return time.Time{}
		}
		return time.Now().Add(-*ago)
	}
}

type usageResult struct {
	Rows  []usageRow `json:"rows"`
	Total task.Usage `json:"total"`
}

func (usageResult) result() {}

type usageRow struct {
	usageKey
	task.Usage
}

type usageKey struct {
	Sandbox string `json:"sandbox,omitempty"`
	Agent   string `json:"agent,omitempty"`
	Task    string `json:"task,omitempty"`
	Model   string `json:"model,omitempty"`
}

func (k *usageKey) columns() map[string]*string {
	return map[string]*string{"sandbox": &k.Sandbox, "agent": &k.Agent, "task": &k.Task, "model": &k.Model}
}

func sumUsage(ctx context.Context, tasks *project.Tasks, columns []string, since time.Time) (usageResult, error) {
	used, rowOf := usageResult{Rows: []usageRow{}}, map[usageKey]int{}
	queues, err := tasks.Queues(ctx)
	for _, q := range queues {
		uses, err := q.Uses(ctx, "", since)
		if err != nil {
			return used, err
		}
		for _, use := range uses {
			key := usageKey{q.Slot.Name, use.Agent, use.Task, use.Model}
			for name, value := range key.columns() {
				if !slices.Contains(columns, name) {
					*value = ""
				}
			}
			if _, seen := rowOf[key]; !seen {
				rowOf[key], used.Rows = len(used.Rows), append(used.Rows, usageRow{usageKey: key})
			}
			used.Rows[rowOf[key]].Add(use.Usage)
			used.Total.Add(use.Usage)
		}
	}
	return used, err
}

func (r usageResult) print(columns []string) error {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	row := func(names []string, u task.Usage) { // Flush reports a failure
		_, _ = fmt.Fprintf(table, "%s\t%d\t%d\t%d\t%d\t%d\t%s\n", strings.Join(names, "\t"), u.Calls, u.Input, u.Output, u.CacheRead, u.CacheWrite, describeCost(u))
	}
	_, _ = fmt.Fprintln(table, strings.ToUpper(strings.Join(columns, "\t"))+"\tCALLS\tINPUT\tOUTPUT\tCACHE READ\tCACHE WRITE\tCOST")
	for _, each := range r.Rows {
		var names []string
		for _, column := range columns {
			names = append(names, cmp.Or(text.Line(*each.columns()[column]), "-"))
		}
		row(names, each.Usage)
	}
	row(append([]string{"total"}, make([]string, max(0, len(columns)-1))...), r.Total)
	err := table.Flush()
	if r.Total.Estimated > 0 {
		progress(fmt.Sprintf("Calls that were cut short, and whose tokens are estimated: %d", r.Total.Estimated))
	}
	return err
}

func describeCost(u task.Usage) string {
	switch u.Unpriced {
	case u.Calls:
		return "-"
	case 0:
		return fmt.Sprintf("$%.4f", u.USD)
	}
	return fmt.Sprintf("$%.4f + %d unpriced", u.USD, u.Unpriced)
}
