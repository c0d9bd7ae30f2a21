// Package usage adds up the resources that machines and model calls have used.
package usage

import (
	"context"
	"path/filepath"
	"slices"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/meter"
)

// Columns are the names of the fields of a [Key], in order.
var Columns = []string{"repository", "sandbox", "agent", "task", "model"}

// A Key says who used a resource. For a machine that several agents share, Agent is empty.
type Key struct {
	// Repository is the project's directory, or on a fleet the project's remote.
	Repository string `json:"repository,omitempty"`
	Sandbox    string `json:"sandbox,omitempty"`
	Agent      string `json:"agent,omitempty"`
	Task       string `json:"task,omitempty"`
	Model      string `json:"model,omitempty"`
}

// Column returns a pointer to the field of that name, which must be in [Columns].
func (k *Key) Column(name string) *string {
	fields := []*string{&k.Repository, &k.Sandbox, &k.Agent, &k.Task, &k.Model}
	return fields[slices.Index(Columns, name)]
}

// Amounts combine the tokens and cost of model calls (Usage) with the host's CPU time and memory (Use).
type Amounts struct {
	task.Usage
	meter.Use
}

// Add adds other to a.
func (a *Amounts) Add(other Amounts) {
	a.Usage.Add(other.Usage)
	a.Use.Add(other.Use)
}

// A Row is the usage of one [Key]. It appears in the output of --json.
type Row struct {
	Key
	Amounts
}

// A Table is a list of rows with their total. It appears in the output of --json.
type Table struct {
	Rows  []Row   `json:"rows"`
	Total Amounts `json:"total"`
}

// Sum groups rows by the given columns, and adds up each group. The groups are in the order of their first rows.
func Sum(rows []Row, columns []string) Table {
	table := Table{Rows: []Row{}}
	indexOf := map[Key]int{}
	for _, row := range rows {
		var key Key
		for _, name := range columns {
			*key.Column(name) = *row.Column(name)
		}
		if _, ok := indexOf[key]; !ok {
			indexOf[key] = len(table.Rows)
			table.Rows = append(table.Rows, Row{Key: key})
		}
		table.Rows[indexOf[key]].Add(row.Amounts)
		table.Total.Add(row.Amounts)
	}
	return table
}

// Of returns what a sandbox has used since a time. If it fails, it also returns the rows that it could read.
func Of(ctx context.Context, dir state.Dir, since time.Time) ([]Row, error) {
	modelRows, err := readModelRows(ctx, dir, since)
	if err != nil {
		return Sum(modelRows, Columns).Rows, err
	}
	machineRows, err := readMachineRows(dir, since)
	return Sum(append(modelRows, machineRows...), Columns).Rows, err
}

// readModelRows returns the model calls that a sandbox's task queue has recorded.
func readModelRows(ctx context.Context, dir state.Dir, since time.Time) ([]Row, error) {
	var rows []Row
	err := task.With(ctx, dir, func(queue *task.Queue) error {
		uses, err := queue.UsageByModel(ctx, "" /* all tasks */, since)
		for _, use := range uses {
			rows = append(rows, Row{Key: keyOf(dir, use.Agent, use.Task, use.Model), Amounts: Amounts{Usage: use.Usage}})
		}
		return err
	})
	return rows, err
}

// readMachineRows returns the CPU time and the memory that a sandbox's meter has recorded.
func readMachineRows(dir state.Dir, since time.Time) ([]Row, error) {
	var rows []Row
	_, err := meter.Read(dir.Path(state.MeterFile), 0 /* offset */, func(span meter.Span) {
		if !span.Time.Before(since) {
			rows = append(rows, Row{Key: keyOf(dir, span.Agent, span.Task, "" /* model */), Amounts: Amounts{Use: span.Use}})
		}
	})
	return rows, err
}

func keyOf(dir state.Dir, agent, taskID, model string) Key {
	return Key{Repository: filepath.Dir(dir.Config), Sandbox: dir.Name, Agent: agent, Task: taskID, Model: model}
}
