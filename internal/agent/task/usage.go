package task

import (
	"context"
	"database/sql"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/agent/modelproxy"
)

// Usage is the total of what some model calls have used. Its fields appear in --json output.
type Usage struct {
	Calls int64 `json:"calls"`
	modelproxy.Tokens
	// USD is the cost of the calls whose model had a price at the time of the call.
	USD float64 `json:"usd"`
	// Unpriced counts the calls whose model had no price.
	Unpriced int64 `json:"unpriced_calls"`
	// Estimated counts the calls that ended before their provider had said what they used.
	Estimated int64 `json:"estimated_calls"`
}

// Add adds other to u.
func (u *Usage) Add(other Usage) {
	u.Calls += other.Calls
	u.Input += other.Input
	u.Output += other.Output
	u.CacheRead += other.CacheRead
	u.CacheWrite += other.CacheWrite
	u.USD += other.USD
	u.Unpriced += other.Unpriced
	u.Estimated += other.Estimated
}

// A ModelUsage is the usage of one model by one task. If Task is "", the usage comes from an agent's interactive runs.
type ModelUsage struct {
	Agent, Task, Model string
	// Time is the time of the first call.
	Time time.Time
	Usage
}

// RecordCall stores a model call.
func (q *Queue) RecordCall(call modelproxy.Call) error {
	usd := sql.NullFloat64{Float64: call.USD, Valid: call.Priced}
	_, err := q.db.Exec("INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
		time.Now().Unix(),
		call.Agent, call.Task, call.Provider, call.Model,
		call.Input, call.Output, call.CacheRead, call.CacheWrite,
		usd, call.Estimated)
	return err
}

// UsageByModel adds up the model calls since a given time by agent, task and model, and returns the totals in the order
// of their first calls. Unless taskID is "", only that task's calls count.
func (q *Queue) UsageByModel(ctx context.Context, taskID string, since time.Time) ([]ModelUsage, error) {
	taskCondition := "task = ?"
	if taskID == "" {
		taskCondition = "task >= ?" // Every ID is >= "", so this matches all tasks and still takes taskID as a parameter.
	}
	const group = " AND time >= ? GROUP BY agent, task, model"
	return q.sumCalls(ctx, "task", "WHERE "+taskCondition+group, taskID, since.Unix())
}

// UsageOverTime adds up the model calls since a given time by agent, model and quarter of an hour. Midnight in every
// time zone falls on a quarter of an hour, so no total spans two days.
func (q *Queue) UsageOverTime(ctx context.Context, since time.Time) ([]ModelUsage, error) {
	const noTask = "''" // an empty string in SQL
	return q.sumCalls(ctx, noTask, "WHERE time >= ? GROUP BY agent, model, time / 900", since.Unix())
}

// sumCalls adds up each group of calls that some SQL clauses select. taskColumn is the SQL for [ModelUsage.Task].
func (q *Queue) sumCalls(ctx context.Context, taskColumn, clauses string, args ...any) ([]ModelUsage, error) {
	query := `
		SELECT agent, ` + taskColumn + `, model, min(time), count(*),
			sum(input), sum(output), sum(cache_read), sum(cache_write),
			total(usd), count(*) - count(usd), sum(estimated)
		FROM calls ` + clauses + `
		ORDER BY min(rowid)`
	rows, err := q.db.QueryContext(ctx, query, args...)
	if err != nil {
		return nil, err
	}
	defer rows.Close()

	var uses []ModelUsage
	for rows.Next() {
		var u ModelUsage
		var firstCall int64
		err := rows.Scan(
			&u.Agent, &u.Task, &u.Model, &firstCall, &u.Calls,
			&u.Input, &u.Output, &u.CacheRead, &u.CacheWrite,
			&u.USD, &u.Unpriced, &u.Estimated)
		if err != nil {
			return nil, err
		}
		u.Time = time.Unix(firstCall, 0).UTC()
		uses = append(uses, u)
	}
	return uses, rows.Err()
}
