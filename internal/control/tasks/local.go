package tasks

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
)

// Local is the [Service] for the tasks in the selected sandboxes of a project.
//
// Each sandbox has a queue in a SQLite database, which is the authoritative record of its tasks. Local changes the
// database itself, and then tells the sandbox's keeper, which runs the tasks.
type Local struct {
	// SubscriptionDir, if it is set, lets [Local.RunStandalone] use the subscription logins of another sandbox. It is that
	// sandbox's state directory.
	SubscriptionDir *state.Dir

	project *project.Project
	queues  map[state.Dir]*Queue
}

var _ Service = (*Local)(nil)

// A Queue is the open queue of one sandbox. Each of the sandbox's tasks has it in [Task.Handle].
type Queue struct {
	*task.Queue
	Dir state.Dir
	// rules is nil until [Local.Rules] needs it.
	rules *pathrule.Rules
}

// QueueOf returns the queue of a task that a [Local] has returned.
func QueueOf(t Task) *Queue { return t.Handle.(*Queue) }

// wrap converts a task of the queue to the [Task] that a [Service] returns.
func (q *Queue) wrap(t *task.Task) Task {
	return Task{
		Task:       t,
		Sandbox:    q.Dir.Name,
		Finished:   t.Finished(),
		Transcript: q.Path(t.ID, task.TranscriptFile),
		Handle:     q,
	}
}

// notify tells the keeper that a task has changed. It ignores errors, because the change is stored, and if no keeper is
// running, the next keeper finds the change when it starts.
func (q *Queue) notify(ctx context.Context, t *task.Task) {
	if !t.Standalone() { // A standalone task is run by the command that started it, and not by the keeper.
		_ = keeperclient.For(q.Dir).TaskChanged(context.WithoutCancel(ctx), t.ID)
	}
}

// NewLocal returns the service for a project.
func NewLocal(p *project.Project) *Local { return &Local{project: p, queues: map[state.Dir]*Queue{}} }

// Project returns the project whose tasks these are.
func (l *Local) Project() *project.Project { return l.project }

// Close closes the queues.
func (l *Local) Close() error {
	var errs []error
	for _, q := range l.queues {
		errs = append(errs, q.Close())
	}
	return errors.Join(errs...)
}

// openQueue returns the queue of a sandbox, and creates the queue if it does not exist.
func (l *Local) openQueue(ctx context.Context, dir state.Dir) (*Queue, error) {
	if q := l.queues[dir]; q != nil {
		return q, nil
	}
	opened, err := task.Open(ctx, dir)
	if err != nil {
		return nil, err
	}
	opened.Warn = func(warning string) { l.project.Progress("warning: " + warning) }
	l.queues[dir] = &Queue{Queue: opened, Dir: dir}
	return l.queues[dir], nil
}

// existingQueues returns the queue of each selected sandbox that has a queue.
func (l *Local) existingQueues(ctx context.Context) ([]*Queue, error) {
	dirs, err := l.project.StateDirs()
	if err != nil {
		return nil, err
	}
	var queues []*Queue
	for _, dir := range dirs {
		if !task.Exists(dir) {
			continue
		}
		q, err := l.openQueue(ctx, dir)
		if err != nil {
			return nil, err
		}
		queues = append(queues, q)
	}
	return queues, nil
}

// Find implements [Service].
func (l *Local) Find(ctx context.Context, id string) (Task, error) {
	queues, err := l.existingQueues(ctx)
	if err != nil {
		return Task{}, err
	}
	var found []Task
	for _, q := range queues {
		t, err := l.FindIn(ctx, q.Dir, id)
		if errors.Is(err, task.ErrNoTask) {
			continue
		}
		if err != nil {
			return Task{}, err
		}
		found = append(found, t)
	}

	switch len(found) {
	case 0:
		return Task{}, hint.Wrap(fmt.Errorf("there is no task %q", id),
			"`vivarium task list` shows the tasks; for a task on a fleet, add --fleet")
	case 1:
		return found[0], nil
	default:
		return Task{}, fmt.Errorf("the ids of several tasks start with %s", id)
	}
}

// FindIn is like [Local.Find] for one sandbox. If there is no such task, the error matches [task.ErrNoTask].
func (l *Local) FindIn(ctx context.Context, dir state.Dir, id string) (Task, error) {
	if !task.Exists(dir) {
		return Task{}, task.ErrNoTask
	}
	q, err := l.openQueue(ctx, dir)
	if err != nil {
		return Task{}, err
	}
	t, err := q.Get(ctx, task.CleanID(id))
	if err != nil {
		return Task{}, err
	}
	return q.wrap(t), nil
}

// Refresh reads a task of a [Local] again. If that fails, the task stays as it was.
func Refresh(ctx context.Context, t *Task) error {
	q := QueueOf(*t)
	current, err := q.Get(ctx, t.ID)
	if err != nil {
		return err
	}
	*t = q.wrap(current)
	return nil
}

// List implements [Service]. The filter's limit applies to each sandbox.
func (l *Local) List(ctx context.Context, filter task.Filter) (List, error) {
	list := List{Tasks: []Task{}}
	queues, err := l.existingQueues(ctx)
	if err != nil {
		return list, err
	}
	for _, q := range queues {
		inSandbox, err := l.ListIn(ctx, q.Dir, filter)
		if err != nil {
			return list, err
		}
		waitingFor := q.pendingHosts(inSandbox.Tasks)
		for _, t := range inSandbox.Tasks {
			t.WaitingFor = waitingFor[t.ID]
			list.Tasks = append(list.Tasks, t)
		}
		list.Omitted += inSandbox.Omitted
	}
	return list, nil
}

// ListIn is like [Local.List] for one sandbox. It reads no configuration file, and does not set [Task.WaitingFor].
func (l *Local) ListIn(ctx context.Context, dir state.Dir, filter task.Filter) (List, error) {
	list := List{Tasks: []Task{}}
	if !task.Exists(dir) {
		return list, nil
	}
	q, err := l.openQueue(ctx, dir)
	if err != nil {
		return list, err
	}
	found, omitted, err := q.List(ctx, filter)
	for _, t := range found {
		list.Tasks = append(list.Tasks, q.wrap(t))
	}
	list.Omitted = omitted
	return list, err
}

// pendingHosts maps the ID of each running task to the servers that the task wants to reach and that await the user's
// approval. If no task in listed is running, it does not ask the sandbox's machines, and returns nil.
func (q *Queue) pendingHosts(listed []Task) map[string][]string {
	if !slices.ContainsFunc(listed, func(t Task) bool { return t.State == task.Running }) {
		return nil
	}
	requests, _ := project.Approvals(q.Dir).Pending() // After an error, the tasks are listed without their requests.
	hosts := map[string][]string{}
	for _, request := range requests {
		for _, id := range request.Tasks {
			hosts[id] = append(hosts[id], request.Rule)
		}
	}
	return hosts
}

// ListOwn implements [Service]. Every local task is the user's own.
func (l *Local) ListOwn(ctx context.Context, filter task.Filter) ([]Task, error) {
	list, err := l.List(ctx, filter)
	return list.Tasks, err
}

// Details implements [Service].
func (l *Local) Details(ctx context.Context, t Task) (Details, error) {
	usage, err := UsageOf(ctx, t)
	details := Details{Task: t, Usage: usage, Changes: []clone.Change{}}
	if err != nil {
		return details, err
	}

	leftWork := t.Commit != "" || t.Patch != ""
	if !t.Finished || !leftWork {
		return details, nil
	}
	changes, err := l.Changes(ctx, t)
	if err != nil {
		l.project.Progress(fmt.Sprint("warning: cannot list the task's changes: ", err))
	}
	details.Changes = append(details.Changes, changes...)
	return details, nil
}

// UsageOf adds up the model calls of a task of a [Local].
func UsageOf(ctx context.Context, t Task) (task.Usage, error) {
	var total task.Usage
	uses, err := QueueOf(t).UsageByModel(ctx, t.ID, time.Time{})
	for _, use := range uses {
		total.Add(use.Usage)
	}
	return total, err
}

// Dismiss takes a finished task out of the dashboard's inbox.
func (l *Local) Dismiss(ctx context.Context, t Task) (Task, error) {
	return l.change(ctx, t, "dismissed", "", (*task.Task).Dismiss)
}

// Answer implements [Service].
func (l *Local) Answer(ctx context.Context, t Task, answer string) (Task, error) {
	return l.AnswerVersion(ctx, t, QuestionVersion(t.Question), answer)
}

// QuestionVersion returns a short text that identifies a question, or "" for no question.
func QuestionVersion(question string) string {
	if question == "" {
		return ""
	}
	return hostfs.Key(question)
}

// AnswerVersion answers a task's question, if that is still the question with the given [QuestionVersion]. A "yes" to
// an earlier question must not become the answer to a later one.
func (l *Local) AnswerVersion(ctx context.Context, t Task, version, answer string) (Task, error) {
	return l.change(ctx, t, "answered", answer, func(t *task.Task) error {
		if t.State == task.Waiting && QuestionVersion(t.Question) != version {
			return hint.Wrap(fmt.Errorf("task %s has asked another question meanwhile", t.ID),
				"load the task again, and answer its current question")
		}
		return t.Answer(answer)
	})
}

// Continue implements [Service].
func (l *Local) Continue(ctx context.Context, t Task, prompt string) (Task, error) {
	return l.change(ctx, t, "continued", prompt, func(t *task.Task) error { return t.Continue(prompt) })
}

// Retry implements [Service].
func (l *Local) Retry(ctx context.Context, t Task) (Task, error) {
	return l.change(ctx, t, "retried", "", (*task.Task).Retry)
}

// change applies edit to a task, and records that in the audit log: action says what was done, and subject is the
// user's prompt or answer, if there is one. If the edit queues the task again, change first makes sure that the task's
// agent can start.
func (l *Local) change(ctx context.Context, t Task, action, subject string, edit func(*task.Task) error) (Task, error) {
	q := QueueOf(t)
	// Try the edit on a copy first, to learn whether it is allowed and whether it queues the task.
	trial := *t.Task
	if err := edit(&trial); err != nil {
		return t, errkind.WrongState.Mark(err)
	}
	if trial.State == task.Queued {
		if _, err := l.project.PrepareAgent(ctx, q.Dir, project.AgentRequest{Name: t.Agent, ForTask: true}); err != nil {
			return t, err
		}
		l.project.WarnIfOutdated(q.Dir)
	}

	changed, err := q.Change(ctx, t.ID, edit)
	if err != nil {
		return t, err
	}
	q.Audit(changed, action, subject)
	q.notify(ctx, changed)
	return q.wrap(changed), nil
}

// Cancel implements [Service].
func (l *Local) Cancel(ctx context.Context, tasks []Task) error {
	for _, i := range CancelOrder(tasks) {
		cancelled, err := l.change(ctx, tasks[i], "cancel", "", (*task.Task).Cancel)
		if err != nil {
			return err
		}
		tasks[i] = cancelled
	}
	return l.wait(ctx, tasks, false /* stopAtQuestion */)
}

// CancelOrder returns the indexes of the unfinished tasks, in the order in which to cancel them.
// The queued tasks come first, because cancelling a running task would let a queued task start.
func CancelOrder(tasks []Task) []int {
	var queued, running []int
	for i, t := range tasks {
		switch {
		case t.State == task.Queued:
			queued = append(queued, i)
		case !t.Finished:
			running = append(running, i)
		}
	}
	return append(queued, running...)
}

// MarkReported implements [Service].
func (l *Local) MarkReported(ctx context.Context, tasks []Task) error {
	for _, t := range tasks {
		if _, err := QueueOf(t).Change(ctx, t.ID, (*task.Task).MarkReported); err != nil {
			return err
		}
	}
	return nil
}

// Remove implements [Service].
func (l *Local) Remove(ctx context.Context, t Task) error {
	q := QueueOf(t)
	if err := q.Remove(ctx, t.ID); err != nil {
		return err
	}
	q.Audit(t.Task, "removed", "")
	return nil
}
