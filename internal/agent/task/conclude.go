package task

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

const (
	deliveryTimeout = 15 * time.Minute // the agent can make its own git hang
	storeTimeout    = 15 * time.Minute // the host's disk may be full for a while
)

// conclude ends a run, even if ctx has been cancelled. It delivers the task's work, stores the task's final state,
// and closes the jail, in that order. failure is the error that stopped the run early, or nil.
func (r *run) conclude(ctx context.Context, failure error) error {
	ctx = context.WithoutCancel(ctx)

	var d delivery
	if r.task.control.Begun {
		deliveryCtx, cancel := context.WithTimeout(ctx, deliveryTimeout)
		defer cancel()
		d = r.deliver(deliveryCtx)
		failure = errors.Join(failure, d.err)
	}
	if failure != nil && !r.agents.Machine.Running() {
		return errMachineEnded
	}

	// Storing gets a separate timeout, because the delivery may have used up the whole of deliveryTimeout.
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	if err := r.storeEnd(ctx, d, failure); err != nil {
		return err // the work stays on the guest's disk, and the next start fetches it again
	}

	if r.task.Finished() {
		r.queue.NeedsAttention(r.task)
	}
	if r.jail != nil {
		// If closing fails, the jail's files stay until the disk is discarded or the task runs again.
		discardFiles := d.hostHasAllWork()
		_ = r.jail.Close(ctx, discardFiles)
	}
	return nil
}

// storeEnd stores the task's final state. It keeps trying until the machine ends or ctx is cancelled.
func (r *run) storeEnd(ctx context.Context, d delivery, failure error) error {
	logged := false
	edit := func(t *Task) {
		if r.verdict != nil {
			r.verdict.apply(t)
		}
		t.finish(d, failure)

		// The transcript is completed before the transaction commits, so that whoever sees that the task has finished
		// finds the whole transcript. A second attempt must not add the same entries again.
		if t.State != Queued && !logged {
			logged = true
			r.transcript.addEnd(t)
			r.queue.Audit(t, string(t.State), t.Error)
		}
	}

	for {
		storeErr := r.update(edit)
		if storeErr == nil {
			return nil
		}
		if !r.agents.Machine.Running() {
			return storeErr
		}
		if err := SleepOnePoll(ctx); err != nil {
			return storeErr
		}
	}
}

// finish records the end of a run in its task. failure is any error of the run or of its delivery.
func (t *Task) finish(d delivery, failure error) {
	t.Branch = cmp.Or(d.branch, t.Branch)
	t.Commit = d.commit
	t.Patch = d.patch
	t.Notes = d.notes
	t.setFinalState(failure)

	t.control.Saved = d.savedID
	// The two flags below do not apply to a standalone task, which `vivarium task run` runs. Such a task leaves no disk to
	// fetch from later, and that command prints the result itself.
	runByKeeper := !t.control.Standalone
	t.control.Undelivered = runByKeeper && !d.hostHasAllWork()
	t.control.Unreported = runByKeeper && t.Finished() && !t.control.Cancel
}

// setFinalState sets the state in which a task ends. Normally that state is the stored verdict, which says how the
// agent ended. If the agent never began, there is no verdict, and the state follows from failure.
func (t *Task) setFinalState(failure error) {
	// If the run was stopped on purpose, as by a cancellation, failure holds an [ending] with the state to end in.
	// Otherwise stopped.state is "".
	stopped, wasStopped := errors.AsType[ending](failure)
	t.State = cmp.Or(t.control.Verdict, stopped.state, Failed)
	t.Question = ""
	t.Ended = time.Now()

	// A task that was interrupted before its agent began has done nothing, and so can start again.
	if t.State == Interrupted && !t.control.Begun {
		t.State = Queued
		t.Ended = time.Time{}
		return
	}
	if failure == nil || wasStopped {
		return
	}

	if t.State == Succeeded { // The agent has succeeded, but a later step, such as the delivery, has not.
		t.State = Failed
	}
	t.Error = strings.Trim(t.Error+"\n"+failure.Error()+"\n"+hint.Of(failure), "\n")
}
