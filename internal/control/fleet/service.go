package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/notify"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/control/usage"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
)

// A Service is the [tasks.Service] for the tasks on a fleet.
type Service struct {
	*Fleet
	// Checkout is the repository in which the user runs the command. It need not exist.
	Checkout Checkout
	// Author is the user's git identity.
	Author config.Git
	// NewOrder returns the parts of a new task's order that a [task.Spec] lacks, such as its remote and commit.
	NewOrder func(context.Context) (Order, error)
	// Rules returns the rules that say which files of the checkout are protected.
	Rules func(context.Context) *pathrule.Rules
}

var _ tasks.Service = (*Service)(nil)

// wrap converts a run to a [tasks.Task]. It keeps the run in the task's Handle, where [runOf] finds it.
func wrap(r Run) tasks.Task {
	return tasks.Task{
		Task:     r.Task(),
		Sandbox:  cmp.Or(r.Status.Sandbox, r.Order.Sandbox),
		Finished: r.Status.Finished(),
		Fleet: &tasks.FleetInfo{
			Remote: r.Order.Remote,
			Arch:   r.Order.Arch,
			Label:  r.Order.Label,
			Base:   r.Order.Commit,
			Worker: r.Status.Worker,
			Tries:  r.Status.Tries,
		},
		Handle: r,
	}
}

func wrapResult(r Run, err error) (tasks.Task, error) {
	if err != nil {
		return tasks.Task{}, err
	}
	return wrap(r), nil
}

func wrapAll(runs []Run) []tasks.Task {
	wrapped := []tasks.Task{}
	for _, r := range runs {
		wrapped = append(wrapped, wrap(r))
	}
	return wrapped
}

func runOf(t tasks.Task) Run { return t.Handle.(Run) }

// Close implements [tasks.Service].
func (s *Service) Close() error {
	s.Fleet.Close()
	return nil
}

// Add implements [tasks.Service].
func (s *Service) Add(ctx context.Context, spec task.Spec) (tasks.Task, error) {
	return tasks.AddOne(ctx, s, spec)
}

// AddAll implements [tasks.Service].
func (s *Service) AddAll(ctx context.Context, specs []task.Spec) ([]tasks.Task, error) {
	common, err := s.NewOrder(ctx)
	if err != nil {
		return nil, err
	}
	var added []tasks.Task
	for _, spec := range specs {
		order, err := s.orderFor(ctx, common, spec)
		if err != nil {
			return added, err
		}
		r, err := s.Fleet.Add(ctx, order)
		if err != nil {
			return added, err
		}
		added = append(added, wrap(r))
	}
	return added, nil
}

// orderFor fills in order, which comes from s.NewOrder, with the settings of one task.
func (s *Service) orderFor(ctx context.Context, order Order, spec task.Spec) (Order, error) {
	if spec.Branch != "" {
		if err := clone.CheckName(ctx, spec.Branch); err != nil {
			return order, err
		}
	}
	order.ID = spec.ID
	order.Agent = spec.Agent
	order.Prompts = []string{spec.Prompt}
	order.Branch = spec.Branch
	order.Priority = spec.Priority
	order.Verify = spec.Verify
	order.Group = spec.Group
	order.Author = s.Author
	if spec.After == "" {
		return order, nil
	}
	return s.startAfter(ctx, order, spec.After)
}

// Find implements [tasks.Service].
func (s *Service) Find(ctx context.Context, id string) (tasks.Task, error) {
	return wrapResult(s.Fleet.Find(ctx, id))
}

// List implements [tasks.Service]. It lists the tasks for this repository. Outside a repository, it lists all tasks.
func (s *Service) List(ctx context.Context, filter task.Filter) (tasks.List, error) {
	remote, _ := s.Checkout.Remote(ctx, "") // the default remote, or "" if there is none
	runs, more, err := s.Fleet.List(ctx, remote, filter)
	list := tasks.List{Tasks: wrapAll(runs)}
	if more {
		list.Omitted = 1 // The true count is not known. See [tasks.List].
	}
	return list, err
}

// ListOwn implements [tasks.Service].
func (s *Service) ListOwn(ctx context.Context, filter task.Filter) ([]tasks.Task, error) {
	const warning = "warning: git has no %s here, " +
		"so this takes only the tasks that were sent from here and not waited for"
	remote, _ := s.Checkout.Remote(ctx, "")
	switch {
	case remote == "":
		s.Progress(fmt.Sprintf(warning, "remote"))
	case s.Author.Email == "":
		s.Progress(fmt.Sprintf(warning, "user.email"))
	}
	runs, err := s.Own(ctx, remote, s.Author.Email, filter)
	return wrapAll(runs), err
}

// Details implements [tasks.Service]. The question, the result and the changes come from the run's record on the
// remote, because the dispatcher holds no text that the guest wrote, apart from the names of models.
func (s *Service) Details(ctx context.Context, t tasks.Task) (tasks.Details, error) {
	r := runOf(t)
	record, _, err := s.Records(ctx, r)
	if err != nil {
		s.Progress(fmt.Sprint("warning: ", err))
	}

	details := tasks.Details{
		Task:    wrap(r),
		Usage:   usage.Sum(r.Status.Used, nil /* columns */).Total.Usage,
		Changes: append([]clone.Change{}, record.Changes...),
	}
	switch {
	case r.Status.State == task.Waiting:
		details.Question = cmp.Or(record.Question, "(it cannot be read from the remote; the worker's log may say why)")
	case r.Status.Finished() && record.Status.Finished():
		details.Outcome = record.Outcome
	}
	return details, nil
}

// Transcript implements [tasks.Service].
func (s *Service) Transcript(ctx context.Context, t tasks.Task) ([]byte, error) {
	_, transcript, err := s.Records(ctx, runOf(t))
	return []byte(transcript), err
}

// Wait implements [tasks.Service]. It also shows desktop notifications. A sandbox's keeper does that for a local task,
// but a fleet's task has no keeper on this host.
func (s *Service) Wait(ctx context.Context, list []tasks.Task) error {
	before := slices.Clone(list)
	if err := s.wait(ctx, list, true /* stopAtQuestion */); err != nil {
		return err
	}
	for i, t := range list {
		needsUser := t.State == task.Waiting || (t.Finished && t.State != task.Cancelled)
		if needsUser && t.State != before[i].State {
			_ = notify.OnDesktop(runOf(t).Order.projectName(), t.Task) // If this fails, the user still has the output.
		}
	}
	return nil
}

// wait is [Fleet.Wait] for a list of tasks. It updates the tasks in place, even if it fails.
func (s *Service) wait(ctx context.Context, list []tasks.Task, stopAtQuestion bool) error {
	var runs []Run
	for _, t := range list {
		runs = append(runs, runOf(t))
	}
	err := s.Fleet.Wait(ctx, runs, stopAtQuestion)
	copy(list, wrapAll(runs))
	return err
}

// MarkReported implements [tasks.Service].
func (s *Service) MarkReported(_ context.Context, list []tasks.Task) error {
	for _, t := range list {
		if t.Finished {
			s.Fleet.MarkReported(t.ID)
		}
	}
	return nil
}

// Answer implements [tasks.Service].
func (s *Service) Answer(ctx context.Context, t tasks.Task, answer string) (tasks.Task, error) {
	return wrapResult(s.Reply(ctx, runOf(t), answer))
}

// Continue implements [tasks.Service].
func (s *Service) Continue(ctx context.Context, t tasks.Task, prompt string) (tasks.Task, error) {
	return wrapResult(s.Rerun(ctx, runOf(t), prompt))
}

// Retry implements [tasks.Service].
func (s *Service) Retry(ctx context.Context, t tasks.Task) (tasks.Task, error) {
	return wrapResult(s.Rerun(ctx, runOf(t), ""))
}

// Cancel implements [tasks.Service].
func (s *Service) Cancel(ctx context.Context, list []tasks.Task) error {
	const noticeDelay = 15 * time.Second
	for _, i := range tasks.CancelOrder(list) {
		if err := s.Fleet.Cancel(ctx, list[i].ID); err != nil {
			return err
		}
	}
	notice := time.AfterFunc(noticeDelay, func() { s.Progress("The cancellation is stored, and waits for a worker.") })
	defer notice.Stop()

	waitErr := s.wait(ctx, list, false /* stopAtQuestion */)
	return errors.Join(waitErr, s.MarkReported(ctx, list))
}

// Remove implements [tasks.Service].
func (s *Service) Remove(ctx context.Context, t tasks.Task) error { return s.Forget(ctx, runOf(t)) }

// Pull implements [tasks.Service]. It fetches the task's branch from the remote.
func (s *Service) Pull(ctx context.Context, t tasks.Task, opts project.PullOptions) (project.Pulled, error) {
	if opts.Patch != "" {
		return project.Pulled{}, errors.New("the work of a fleet's task comes as a branch: leave out --patch")
	}
	branch, err := s.Checkout.Pull(ctx, runOf(t), opts.Branch)
	if err != nil {
		return project.Pulled{}, err
	}
	details, err := s.Details(ctx, t)
	return project.Pulled{Branches: []clone.Branch{branch}, Guarded: project.ProtectedChanges(details.Changes)}, err
}
