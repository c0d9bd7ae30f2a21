package task

// This file has the changes that a user can make to a task. Each method changes only the value in memory.
// The methods all return an error so that they can be passed to [Queue.Change], which stores the result.

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// Cancel ends a queued task at once. For a running task, it makes the process that runs the task stop the agent.
func (t *Task) Cancel() error {
	t.control.Cancel = true
	if t.State == Queued {
		t.State = Cancelled
		t.Ended = time.Now()
	}
	return nil
}

// Answer gives a waiting task the answer to its question.
func (t *Task) Answer(answer string) error {
	if t.State != Waiting {
		return hint.Wrap(fmt.Errorf("task %s has no open question: it is %s", t.ID, t.State),
			"`vivarium task continue` gives a finished task a follow-up")
	}
	if strings.TrimSpace(answer) == "" {
		return errors.New("the answer is empty")
	}
	t.State = Running
	t.Question = ""
	t.control.Answer = &answer
	return nil
}

// Retry queues a finished task again, to repeat its latest prompt. The new run starts from the same files as the last
// run of that prompt did.
func (t *Task) Retry() error {
	if err := t.requeue(); err != nil {
		return err
	}
	// Retried makes the next run rename the task's branch and start over. There is one exception. Continued is cleared
	// when the agent starts, so if it is still set, the last run was a follow-up that never began. The branch then has
	// only the earlier turns' work, which the retry must start from.
	t.control.Retried = !t.control.Continued
	return nil
}

// Continue queues a follow-up to a finished task. The follow-up starts from the task's branch.
func (t *Task) Continue(prompt string) error {
	if t.Finished() && t.Runs == 0 {
		return hint.Wrap(fmt.Errorf("task %s never ran", t.ID), "run it with `vivarium task retry "+t.ID+"`")
	}
	if err := t.requeue(); err != nil {
		return err
	}
	t.FollowUps = append(t.FollowUps, prompt)
	t.control.Continued = true
	t.control.Retried = false
	t.control.Rebase = nil
	return nil
}

// Rebase is like [Task.Continue], but the follow-up starts from the commit onto. earlier is the task's last commit.
func (t *Task) Rebase(prompt, onto, earlier string) error {
	if err := t.Continue(prompt); err != nil {
		return err
	}
	t.control.Rebase = &rebase{Onto: onto, Earlier: earlier}
	return nil
}

// requeue puts a finished task back in the keeper's queue, and forgets the task's last run.
func (t *Task) requeue() error {
	switch {
	case t.State == Waiting:
		return hint.Wrap(fmt.Errorf("task %s has a question", t.ID),
			"answer it with `vivarium task answer "+t.ID+"`, or cancel it")
	case t.control.Undelivered:
		return t.undeliveredError()
	case !t.Finished():
		return hint.Wrap(fmt.Errorf("task %s has not finished", t.ID),
			"wait for it with `vivarium task wait "+t.ID+"`, or cancel it")
	}

	t.State = Queued
	t.Outcome = Outcome{}
	t.Started = time.Time{}
	t.Ended = time.Time{}
	t.control = control{
		Author:    t.control.Author,
		Sessions:  t.control.Sessions,
		Continued: t.control.Continued,
		Retried:   t.control.Retried,
		Rebase:    t.control.Rebase,
	}
	return nil
}

// Redeliver makes the keeper try again to fetch the work of an undelivered task. The agent does not run again. If
// branch is not "", the work goes to that branch. Redeliver does nothing unless the task has finished and its work is
// only on the guest's disk.
func (t *Task) Redeliver(branch string) error {
	isUndelivered := t.CheckDelivered() != nil
	if !isUndelivered {
		return nil
	}
	// The keeper's [Scheduler] picks up a task that is both running and undelivered. Verdict is the state to return to.
	t.control.Verdict = cmp.Or(t.control.Verdict, t.State)
	t.State = Running
	t.Error = t.agentError()
	t.Branch = cmp.Or(branch, t.Branch)
	return nil
}

// DeliveredLate records that work which was saved on the host, after a failed delivery, is now on a branch. The task
// gets the state that it would have had without that failure.
func (t *Task) DeliveredLate(branch, commit string) error {
	t.State = cmp.Or(t.control.Verdict, t.State)
	t.Error = t.agentError()
	t.Branch = branch
	t.Commit = commit
	t.control.Saved = ""
	return nil
}

// MarkReported records that the user has been shown how a finished task ended.
func (t *Task) MarkReported() error {
	t.control.Unreported = false
	return nil
}
