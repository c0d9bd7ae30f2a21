package web

import (
	"context"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/overview"
	"github.com/vivarium-sandbox/vivarium/internal/ui/api"
)

// A column is a part of the board of tasks.
type column struct {
	Title  string
	states []task.State
	// limit is how many tasks the column shows.
	limit int
	api.TaskList
	// More is the address of a page with the tasks that the column leaves out.
	More string
}

// Count returns the number of tasks in the column, whether they are shown or not.
func (c column) Count() int { return len(c.Tasks) + c.Omitted }

func boardColumns() []column {
	const few, many = 10, 50 // Active tasks get the higher limit, because the user wants to see them all.
	return []column{
		{Title: "Queued", states: []task.State{task.Queued}, limit: few},
		{Title: "Running", states: []task.State{task.Running}, limit: many},
		{Title: "Asking you", states: []task.State{task.Waiting}, limit: many},
		{Title: "Succeeded", states: []task.State{task.Succeeded}, limit: few},
		{Title: "Failed or stopped", limit: few, states: []task.State{
			task.Failed, task.TimedOut, task.OverBudget, task.Interrupted, task.Cancelled,
		}},
	}
}

type boardView struct {
	Columns []column
	// Targets are the sandboxes that have agents.
	Targets []target
	// IsFiltered means that the page has a single column, with the states that the user has chosen.
	IsFiltered bool
	// OnlySandbox, unless it is "", is the ID or the name of the sandbox whose tasks the page shows.
	OnlySandbox string
}

// A target is a sandbox to which the user can give a new task.
type target struct {
	api.Origin
	Agents []string
}

// IsEmpty reports whether there is no task at all.
func (v boardView) IsEmpty() bool {
	return !slices.ContainsFunc(v.Columns, func(c column) bool { return c.Count() > 0 })
}

func tasksPage(ctx context.Context, r request, in api.TaskListRequest) (page, error) {
	v := boardView{Targets: targetsOf(r.session), IsFiltered: len(in.States) > 0, OnlySandbox: in.Sandbox}
	if in.Sandbox != "" {
		v.Targets = slices.DeleteFunc(v.Targets, func(t target) bool {
			return t.SandboxID != in.Sandbox && t.Sandbox != in.Sandbox
		})
	}
	if v.IsFiltered {
		list, err := api.ListTasks(ctx, r.session, in)
		if err != nil {
			return page{}, err
		}
		v.Columns = []column{{Title: "Newest first", TaskList: list, More: r.here.With("cursor", list.NextCursor)}}
		return page{Title: "Tasks", Section: "tasks", template: "board", data: v}, nil
	}

	for _, c := range boardColumns() {
		query := in
		query.Limit = c.limit
		for _, state := range c.states {
			query.States = append(query.States, string(state))
		}
		var err error
		c.TaskList, err = api.ListTasks(ctx, r.session, query)
		if err != nil {
			return page{}, err
		}
		c.More = r.here.With("state", strings.Join(query.States, ","), "cursor", c.NextCursor)
		v.Columns = append(v.Columns, c)
	}
	return page{Title: "Tasks", Section: "tasks", template: "board", data: v}, nil
}

func targetsOf(session *overview.Session) []target {
	var targets []target
	for _, sandbox := range session.Sandboxes {
		if agents := sandbox.AgentNames(); len(agents) > 0 {
			targets = append(targets, target{Origin: api.OriginOf(sandbox), Agents: agents})
		}
	}
	return targets
}
