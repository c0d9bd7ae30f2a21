package overview

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/net/approval"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
)

// A Task is a task together with its sandbox.
type Task struct {
	tasks.Task
	In *Sandbox
}

// A Position is a cursor for paging through the tasks of all sandboxes, newest first. Each sandbox numbers its tasks in
// order, and a Position maps a sandbox's ID to the number of the oldest task that has been listed from that sandbox.
// New tasks do not move it, so no task is listed twice or skipped.
type Position map[string]int

// A TaskPage is a part of a list of tasks, newest first.
type TaskPage struct {
	Tasks []Task
	// Omitted counts the older tasks that follow, and Next is where they start.
	Omitted int
	Next    Position
}

// ListTasks returns a page of the tasks that filter selects. The page starts at the position from, and has at most
// filter.Limit tasks. If only is not nil, ListTasks lists just that sandbox's tasks.
func (s *Session) ListTasks(ctx context.Context, only *Sandbox, filter task.Filter, from Position) TaskPage {
	lists := make([]tasks.List, len(s.Sandboxes))
	s.Each(ctx, func(i int, sandbox *Sandbox) (err error) {
		if only != nil && only != sandbox {
			return nil
		}
		sandboxFilter := filter
		sandboxFilter.Before = from[sandbox.ID]
		lists[i], err = sandbox.Tasks.ListIn(ctx, sandbox.Dir, sandboxFilter)
		return err
	})

	page := TaskPage{Next: Position{}}
	maps.Copy(page.Next, from)
	// Merge the lists. Each is ordered oldest first, so tasks are taken from their ends.
	for len(page.Tasks) < filter.Limit {
		i := indexOfNewest(lists)
		if i < 0 {
			break
		}
		last := len(lists[i].Tasks) - 1
		newest := lists[i].Tasks[last]
		lists[i].Tasks = lists[i].Tasks[:last]
		page.Tasks = append(page.Tasks, Task{Task: newest, In: s.Sandboxes[i]})
		page.Next[s.Sandboxes[i].ID] = newest.Number()
	}
	for _, rest := range lists {
		page.Omitted += len(rest.Tasks) + rest.Omitted
	}
	return page
}

// indexOfNewest returns the index of the list whose last task is the newest, or -1 if all lists are empty.
func indexOfNewest(lists []tasks.List) int {
	best := -1
	var newest tasks.Task
	for i, list := range lists {
		if len(list.Tasks) == 0 {
			continue
		}
		last := list.Tasks[len(list.Tasks)-1]
		if best < 0 || last.Created.After(newest.Created) {
			best = i
			newest = last
		}
	}
	return best
}

// AddPendingHosts sets [tasks.Task.WaitingFor] in each running task of a list.
func AddPendingHosts(list []Task) {
	pending := map[*Sandbox][]approval.Request{}
	for i, t := range list {
		if t.State != task.Running {
			continue
		}
		if _, isKnown := pending[t.In]; !isKnown {
			pending[t.In] = t.In.PendingHosts()
		}
		for _, request := range pending[t.In] {
			if slices.Contains(request.Tasks, t.ID) {
				list[i].WaitingFor = append(list[i].WaitingFor, request.Rule)
			}
		}
	}
}

// FindTask returns the task whose ID starts with id, in whichever sandbox it is.
func (s *Session) FindTask(ctx context.Context, id string) (Task, error) {
	found := make([]Task, len(s.Sandboxes))
	s.Each(ctx, func(i int, sandbox *Sandbox) error {
		t, err := sandbox.Tasks.FindIn(ctx, sandbox.Dir, id)
		if errors.Is(err, task.ErrNoTask) {
			return nil
		}
		found[i] = Task{Task: t, In: sandbox}
		return err
	})

	// The entry of a sandbox that has no such task is still empty.
	found = slices.DeleteFunc(found, func(t Task) bool { return t.Task.Task == nil })
	switch len(found) {
	case 0:
		return Task{}, errkind.NotFound.Mark(fmt.Errorf("there is no task %q", id))
	case 1:
		return found[0], nil
	}
	return Task{}, errkind.BadRequest.Mark(fmt.Errorf("the ids of several tasks start with %s", id))
}

// DismissFinishedTasks takes every finished task out of the dashboard's inbox.
func (s *Session) DismissFinishedTasks(ctx context.Context) {
	s.Each(ctx, func(_ int, sandbox *Sandbox) error {
		return task.With(ctx, sandbox.Dir, func(q *task.Queue) error { return q.DismissAll(ctx) })
	})
}
