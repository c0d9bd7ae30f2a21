package task

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// ErrNoTask means that a queue has no task with the given ID.
var ErrNoTask = errors.New("no such task")

// Get returns the only task whose ID starts with prefix.
func (q *Queue) Get(ctx context.Context, prefix string) (*Task, error) {
	// "~" sorts after every character of an ID.
	found, err := q.queryTasks(ctx, "WHERE id >= ?1 AND id < ?1 || '~' LIMIT 2", prefix)
	switch {
	case err != nil:
		return nil, causeOr(ctx, err)
	case len(found) == 0 || prefix == "":
		return nil, fmt.Errorf("%w: %s", ErrNoTask, prefix)
	case len(found) > 1:
		return nil, fmt.Errorf("the ids of several tasks start with %s", prefix)
	}
	q.reconcile(found[0])
	return found[0], nil
}

// causeOr returns the cause of ctx if ctx has been cancelled, and otherwise err, which may be nil.
// The cause says more than the error of an operation that the cancellation has interrupted.
func causeOr(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// A Filter selects tasks. The zero Filter selects every task.
type Filter struct {
	// Agent, unless it is "", selects only the tasks of that agent.
	Agent string
	// Group, unless it is "", selects only the attempts at one prompt; see [Task.Group].
	Group string
	// States, unless it is empty, selects only the tasks in those states.
	States []State
	// Unreported widens States: it also selects each finished task whose result `vivarium task wait` has not yet printed.
	Unreported bool
	// Undismissed leaves out the tasks that the user has dismissed.
	Undismissed bool
	// Before, unless it is 0, selects only the tasks with a lower [Task.Number].
	Before int
	// Limit, unless it is 0, keeps only that many of the newest tasks. Running and waiting tasks are always kept.
	Limit int
}

// Unfinished returns a filter for the tasks that have not finished.
func Unfinished() Filter { return Filter{States: []State{Queued, Running, Waiting}} }

// Awaited returns a filter for the tasks that `vivarium task wait` waits for when it is given no ID.
func Awaited() Filter { return Filter{States: Unfinished().States, Unreported: true} }

// where returns the filter's WHERE clause, which may use the parameters :agent and :group. If the filter selects every
// task, where returns "", because SQLite counts rows much faster without a WHERE clause.
//
// The clause ignores Running and Waiting in f.States. A task that is stored in such a state may really be in another
// state, because the process that ran the task may have died. [Filter.matchesActive] decides about those tasks.
func (f Filter) where() string {
	var conditions []string
	if len(f.States) > 0 {
		var literals []string
		for _, state := range States() { // only known states reach the SQL text
			if slices.Contains(f.States, state) && !state.active() {
				literals = append(literals, "'"+string(state)+"'")
			}
		}
		condition := "state IN (" + strings.Join(literals, ", ") + ")"
		if f.Unreported {
			// 'unseen' is the JSON key of control.Unreported.
			condition = "(" + condition + " OR control ->> 'unseen')"
		}
		conditions = append(conditions, condition)
	}
	if f.Agent != "" {
		conditions = append(conditions, "agent = :agent")
	}
	if f.Group != "" {
		conditions = append(conditions, "task ->> 'group' = :group")
	}
	if f.Undismissed {
		conditions = append(conditions, isUndismissed)
	}
	if f.Before != 0 {
		conditions = append(conditions, fmt.Sprint("number < ", f.Before))
	}

	if len(conditions) == 0 {
		return ""
	}
	return "WHERE " + strings.Join(conditions, " AND ")
}

// matchesActive reports whether the filter selects a task that is stored as running or waiting. t is the task after
// [Queue.reconcile] has corrected its state, and stored is its state in the database. If the next keeper has yet to
// fetch the task's work, the task is not finished, so it matches both its corrected state and its stored state.
func (f Filter) matchesActive(t *Task, stored State) bool {
	wrongAgent := f.Agent != "" && t.Agent != f.Agent
	wrongGroup := f.Group != "" && t.Group != f.Group
	if wrongAgent || wrongGroup {
		return false
	}
	if f.Before != 0 && t.number >= f.Before {
		return false
	}
	if len(f.States) == 0 || slices.Contains(f.States, t.State) {
		return true
	}
	return t.awaitsRecovery && slices.Contains(f.States, stored)
}

// List returns the tasks that a filter selects, oldest first, and how many tasks the filter's limit has left out.
func (q *Queue) List(ctx context.Context, f Filter) (tasks []*Task, omitted int, err error) {
	// Both queries must see the same moment. A task that starts between them would otherwise be in neither result.
	var active []*Task
	err = readSnapshot(ctx, q.db, func(tx *sql.Tx) error {
		active, err = queryTasksTx(tx, whereActive)
		if err != nil {
			return err
		}
		tasks, omitted, err = listStored(tx, f)
		return err
	})
	if err != nil {
		return nil, 0, err
	}

	// A task that is stored as active may have lost the process that ran it. So reconcile first corrects the task's state,
	// and the filter is applied to the result.
	for _, t := range active {
		stored := t.State
		q.reconcile(t)
		if !f.matchesActive(t, stored) {
			continue
		}
		i := slices.IndexFunc(tasks, func(listed *Task) bool { return listed.ID == t.ID })
		if i >= 0 {
			tasks[i] = t
			continue
		}
		tasks = append(tasks, t)
		// Without a filter on states, listStored's query matches active tasks too. This task is missing from its result, so
		// the limit has cut it off, and omitted has counted it.
		if len(f.States) == 0 {
			omitted--
		}
	}

	slices.SortFunc(tasks, func(a, b *Task) int { return a.number - b.number })
	return tasks, max(0, omitted), nil
}

// listStored returns the newest tasks that match [Filter.where], and how many more tasks match.
func listStored(tx *sql.Tx, f Filter) (tasks []*Task, omitted int, err error) {
	const noLimit = -1
	where := f.where()
	agent := sql.Named("agent", f.Agent)
	group := sql.Named("group", f.Group)
	limit := sql.Named("limit", cmp.Or(f.Limit, noLimit))
	tasks, err = queryTasksTx(tx, where+" ORDER BY number DESC LIMIT :limit", agent, group, limit)
	if err != nil {
		return nil, 0, err
	}
	if f.Limit <= 0 || len(tasks) < f.Limit {
		return tasks, 0, nil
	}

	var total int
	if err := tx.QueryRow("SELECT count(*) FROM tasks "+where, agent, group).Scan(&total); err != nil {
		return nil, 0, err
	}
	return tasks, total - len(tasks), nil
}

const whereActive = "WHERE state IN ('" + string(Running) + "', '" + string(Waiting) + "')"

// activeTasks returns the tasks that are stored as running or waiting, without reconciling them.
func (q *Queue) activeTasks(ctx context.Context) ([]*Task, error) {
	return q.queryTasks(ctx, whereActive)
}

// WaitingIDs returns a map from task IDs to whether the task is waiting for an answer. Only active tasks have an entry.
func (q *Queue) WaitingIDs(ctx context.Context) (map[string]bool, error) {
	active, err := q.activeTasks(ctx)
	if err := causeOr(ctx, err); err != nil {
		return nil, err
	}
	waiting := map[string]bool{}
	for _, t := range active {
		q.reconcile(t)
		waiting[t.ID] = t.State == Waiting
	}
	return waiting, nil
}

// CheckAllDelivered returns an error if some task's work is only on the sandbox's disk. The tasks of
// `vivarium task run` do not count, because each has a machine of its own.
func (q *Queue) CheckAllDelivered(ctx context.Context) error {
	// 'alone' is the JSON key of control.Standalone.
	const hasWorkOnDisk = `WHERE ((state IN (?, ?) AND control ->> 'begun') OR control ->> 'undelivered')
		AND control ->> 'alone' IS NULL LIMIT 1`
	found, err := q.queryTasks(ctx, hasWorkOnDisk, Running, Waiting)
	if len(found) > 0 {
		return found[0].undeliveredError()
	}
	return err
}
