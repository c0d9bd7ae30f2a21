package cli

import (
	"cmp"
	"context"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/usage"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
)

var usageCommand = command{
	name:    "usage",
	summary: "Show the CPU time, memory and tokens used, and the tokens' cost",
	details: "The host does the counting, not the guest. A cost is shown only where the provider's block in " +
		"vivarium.hcl gives a price.",
	examples: []string{
		"vivarium usage",
		"vivarium usage --all --by repository,agent --since 720h --csv > month.csv",
		"vivarium usage --fleet --json | jq .total.usd",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		var opts usageOptions
		flags.StringSliceVar(&opts.by, "by", nil, "group the rows by these `COLUMNS`: "+strings.Join(usage.Columns, ", "))
		since := sinceFlag(flags)
		flags.BoolVar(&opts.all, "all", false, "count the sandboxes of every project")
		flags.BoolVar(&opts.csv, "csv", false, "print CSV that is safe to open in a spreadsheet")
		flags.BoolVar(&opts.fleet, "fleet", false, "count the fleet's tasks, from every repository")
		c.selectFlags(flags)
		c.jsonFlag(flags)
		return func(ctx context.Context, _ []string) error { return c.usage(ctx, opts, startTime(*since)) }
	},
}

type usageOptions struct {
	by    []string
	all   bool
	csv   bool
	fleet bool
}

// columns returns the columns that --by names, or else the default columns. There is always at least one.
func (o usageOptions) columns() ([]string, error) {
	switch {
	case len(o.by) > 0:
		return parseChoices("column", o.by, usage.Columns)
	case o.all || o.fleet:
		return []string{"repository", "sandbox", "agent"}, nil
	default:
		return []string{"sandbox", "agent", "task"}, nil
	}
}

func (c *cli) usage(ctx context.Context, opts usageOptions, start time.Time) error {
	columns, err := opts.columns()
	if err != nil {
		return err
	}
	if opts.csv && c.json {
		return errors.New("pass --csv or --json, but not both")
	}

	var rows []usage.Row
	if opts.fleet {
		rows, err = c.fleetUsage(ctx, start)
	} else {
		rows, err = c.localUsage(ctx, opts.all, start)
	}
	if err != nil {
		return err
	}

	table := usage.Sum(rows, columns)
	if c.json {
		return printJSON(view.Usage{Table: table})
	}
	if opts.csv {
		return writeUsageCSV(os.Stdout, table, columns)
	}
	if _, err := fmt.Print(formatUsage(table, columns)); err != nil {
		return err
	}
	if table.Total.Estimated > 0 {
		progressf("Calls that were cut short, and whose tokens are estimated: %d", table.Total.Estimated)
	}
	return nil
}

func (c *cli) fleetUsage(ctx context.Context, start time.Time) ([]usage.Row, error) {
	f, err := c.connectToFleet(ctx)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return f.Usage(ctx, start)
}

func (c *cli) localUsage(ctx context.Context, all bool, start time.Time) ([]usage.Row, error) {
	dirs, err := c.stateDirsOrAll(ctx, all)
	if err != nil {
		return nil, err
	}

	var rows []usage.Row
	var errs []error
	for _, dir := range dirs {
		sandboxRows, err := usage.Of(ctx, dir, start)
		rows = append(rows, sandboxRows...)
		errs = append(errs, err)
	}
	return rows, errors.Join(errs...)
}

func formatUsage(table usage.Table, columns []string) string {
	header := append(mapSlice(columns, strings.ToUpper),
		"CALLS", "INPUT", "OUTPUT", "CACHE READ", "CACHE WRITE", "COST", "CPU SECONDS", "GiB HOURS")

	rows := [][]string{header}
	for _, row := range table.Rows {
		names := mapSlice(columns, func(column string) string {
			return cmp.Or(termtext.Line(*row.Column(column)), "-")
		})
		rows = append(rows, append(names, amountCells(row.Amounts)...))
	}

	totalNames := make([]string, len(columns)) // There is at least one column; see [usageOptions.columns].
	totalNames[0] = "total"
	rows = append(rows, slices.Concat(totalNames, amountCells(table.Total)))
	return formatTable(rows)
}

func amountCells(amounts usage.Amounts) []string {
	return append(countCells(amounts.Usage),
		view.Cost(amounts.Usage),
		fmt.Sprintf("%.1f", amounts.CPUSeconds),
		fmt.Sprintf("%.3f", amounts.MemoryHours),
	)
}

// countCells returns the number of calls, and then the number of tokens of each kind.
func countCells(u task.Usage) []string {
	return []string{
		fmt.Sprint(u.Calls),
		fmt.Sprint(u.Input),
		fmt.Sprint(u.Output),
		fmt.Sprint(u.CacheRead),
		fmt.Sprint(u.CacheWrite),
	}
}

// writeUsageCSV writes the table as CSV. It leaves out the total, which a spreadsheet would count again in a column's
// sum.
func writeUsageCSV(w io.Writer, table usage.Table, columns []string) error {
	header := slices.Concat(columns, []string{
		"calls", "input", "output", "cache_read", "cache_write",
		"usd", "unpriced_calls", "estimated_calls", "cpu_seconds", "memory_gib_hours",
	})

	records := [][]string{header}
	for _, row := range table.Rows {
		names := mapSlice(columns, func(column string) string { return termtext.Cell(*row.Column(column)) })
		records = append(records, slices.Concat(names, countCells(row.Usage), []string{
			fmt.Sprintf("%.6f", row.USD),
			fmt.Sprint(row.Unpriced),
			fmt.Sprint(row.Estimated),
			fmt.Sprintf("%.2f", row.CPUSeconds),
			fmt.Sprintf("%.6f", row.MemoryHours),
		}))
	}

	const byteOrderMark = "\ufeff" // tells Excel that the file is UTF-8
	if _, err := io.WriteString(w, byteOrderMark); err != nil {
		return err
	}
	return csv.NewWriter(w).WriteAll(records)
}
