package task

// A run writes its task to the database at three points, so that a crash between any two of them loses no work:
//
//  1. Before the agent starts, it sets control.Begun. Until then, the task can simply be queued again.
//  2. When the agent has ended, it sets control.Verdict. The task stays Running.
//  3. When the delivery of the work is over, it stores the final state. Only then may the jail's files be deleted.

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/manager"
	"github.com/vivarium-sandbox/vivarium/internal/agent/modelproxy"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// errMachineEnded means that the machine ended before the run did.
// The task then stays as it is stored, for the next keeper to recover.
var errMachineEnded = errors.New("the sandbox ended while the task ran")

// A run is one start of a task's agent, with the checkout before it and the delivery after it.
type run struct {
	queue  *Queue
	agents *manager.Manager
	// task is the task as this run has last stored it.
	task       *Task
	agent      config.Agent
	transcript *transcript
	// jail is nil until the task's jail has been opened.
	jail *runner.Jail
	// clone is the record of the task's workspace, or nil if the task has no workspace.
	clone *clone.Clone
	// timer is nil if the agent has no time limit.
	timer *workTimer
	// verdict is nil until the agent has ended. It stays nil if this run starts no agent.
	verdict *verdict
	// checkedDelivery is the delivery that [run.verify] has made in order to check the work. It is nil before that, and is
	// cleared if the agent gets another try.
	checkedDelivery *delivery
}

// Run runs a task until the task has finished. The task must already be stored as running. If ctx is cancelled, the
// agent is stopped, and its work is still delivered. If an earlier run already started the task's agent, Run only
// delivers the work.
//
// A task that fails is not an error. An error means that Run could not store how the task has ended.
func Run(ctx context.Context, q *Queue, agents *manager.Manager, t *Task) error {
	r := &run{queue: q, agents: agents, task: t}

	opened, err := openTranscript(q.Path(t.ID, TranscriptFile))
	if err != nil {
		r.transcript = &transcript{} // it has no file, and so discards its entries
		return r.conclude(ctx, err)
	}
	defer opened.file.Close()
	opened.onWrite = func() { q.Publish(Event{Type: Output, Task: t.ID}) }
	r.transcript = opened

	r.clone, err = q.Clone(t.ID)
	if err != nil {
		return r.conclude(ctx, err)
	}

	if t.control.Begun {
		err = r.reopenJail()
	} else {
		err = r.runAgent(ctx)
	}
	return r.conclude(ctx, err)
}

// update changes the stored task, and makes the result the run's task.
func (r *run) update(edit func(*Task)) error {
	t, err := r.queue.Change(context.Background(), r.task.ID, func(t *Task) error {
		edit(t)
		return nil
	})
	if err != nil {
		return err
	}
	r.task = t
	return nil
}

// openJail opens the task's jail. With reopen, the jail gets the files that the task's last jail left on the disk.
func (r *run) openJail(reopen bool) error {
	opts := runner.JailOptions{
		ID:     r.task.ID,
		Number: r.task.number,
		Agent:  r.agent,
		Hide:   r.agents.PrivateHomePaths(),
		Reopen: reopen,
	}
	// The request must not be cancelled, or the guest could be left with a jail that nothing closes.
	jail, err := r.agents.Machine.OpenJail(context.Background(), opts)
	if err != nil {
		return err
	}
	r.jail = jail
	return nil
}

// reopenJail opens a jail with the work that an earlier run has left on the guest's disk.
func (r *run) reopenJail() error {
	// The error is ignored, because the work must be fetched even if the agent has been removed from the configuration.
	r.agent, _ = manager.FindAgent(r.agents.Sandbox(), r.task.Agent)
	r.agent.NoJail = !r.task.control.Jailed
	return r.openJail(true)
}

// runAgent opens a new jail, checks out the workspace there, runs the agent, and records the verdict.
// It returns an error only if the agent never began, or if the machine has ended.
func (r *run) runAgent(ctx context.Context) error {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)

	agent, err := r.agents.Check(r.task.Agent, true)
	if err != nil {
		return err
	}
	r.agent = agent

	go r.stopWhenCancelled(ctx, r.task.ID, r.task.Standalone(), stop)
	r.timer = newWorkTimer(agent.Timeout, func() {
		stop(ending{state: TimedOut, reason: fmt.Sprintf("it ran for more than %v", agent.Timeout)})
	})
	defer r.timer.pause()

	if err := r.followParent(ctx); err != nil {
		return err
	}
	if err := r.openJail(false); err != nil {
		return err
	}
	if err := r.checkOut(ctx); err != nil {
		return causeOr(ctx, err)
	}

	job := r.newJob(ctx, stop)
	if err := r.runJob(ctx, job); err != nil {
		return err
	}
	// The verdict is stored only after the verification. A crash before that leaves the task interrupted.
	if err := r.verify(ctx, job); err != nil {
		r.verdict = nil // An unverified success must not be stored.
		return err
	}
	_ = r.update(r.verdict.apply) // the disk may be full; conclude stores the verdict again
	return nil
}

// runJob runs the agent once, and sets r.verdict. It returns an error only if the agent never began, or if the machine
// has ended.
func (r *run) runJob(ctx context.Context, job manager.Job) error {
	output := newAgentOutput(r)
	job.Stdout = output.stdoutWriter()
	job.Stderr = output.stderrWriter()
	status, runErr := r.agents.Run(ctx, job)
	output.flush()

	if !r.task.control.Begun { // r.agents.Run has failed before job.BeforeStart could set Begun.
		return causeOr(ctx, runErr)
	}
	if runErr != nil && !r.agents.Machine.Running() {
		return errMachineEnded
	}
	r.verdict = newVerdict(context.Cause(ctx), status, runErr, output)
	return nil
}

// stopWhenCancelled calls stop if the user cancels the task before ctx is cancelled. It runs in a goroutine of its own,
// and so must not read r.task, which [run.update] replaces.
func (r *run) stopWhenCancelled(ctx context.Context, id string, standalone bool, stop context.CancelCauseFunc) {
	isCancelled := func(t *Task) bool { return t.control.Cancel }
	if _, err := r.queue.awaitTask(ctx, id, standalone, isCancelled); err != nil {
		return
	}
	stop(ErrCancelled)
}

// checkOut copies the task's workspace into its jail, if the task has a workspace.
func (r *run) checkOut(ctx context.Context) error {
	if r.clone == nil {
		return nil
	}
	if err := r.prepareBranch(ctx); err != nil {
		return err
	}
	guest := r.agents.InJail(r.task.ID)
	hide := r.agents.Sandbox().Workspace.Hide
	return r.clone.CheckOut(ctx, guest, r.jail.Work, r.task.Branch, hide, r.agents.Machine.History())
}

// prepareBranch deals with the branch of an earlier run: a follow-up starts from that branch, and a retry or a rebase
// renames it.
func (r *run) prepareBranch(ctx context.Context) error {
	newName := fmt.Sprintf("%s.run-%d", r.task.Branch, r.task.Runs)
	control := r.task.control
	switch {
	case control.Rebase != nil:
		r.transcript.add(Entry{Type: NoteEntry, Text: "the work from before the rebase is kept on branch " + newName})
		return r.clone.Rebase(ctx, r.task.Branch, newName, control.Rebase.Onto, control.Rebase.Earlier)
	case control.Continued:
		return r.clone.StartFrom(ctx, r.task.Branch)
	case !control.Retried: // This is the first run, so there is no branch yet.
		return nil
	}

	// This is a retry.
	renamed, err := r.clone.SetAside(ctx, r.task.Branch, newName)
	if renamed {
		r.transcript.add(Entry{Type: NoteEntry, Text: "the work of the last run is now on branch " + newName})
	}
	return err
}

// newJob returns the job that runs the agent for the task's current turn. stop is the function that cancels ctx.
func (r *run) newJob(ctx context.Context, stop context.CancelCauseFunc) manager.Job {
	id := r.task.ID
	standalone := r.task.Standalone()
	prompt, session, sessionFile := r.conversation()

	return manager.Job{
		Task:        id,
		Agent:       r.agent,
		Prompt:      prompt,
		Session:     session,
		SessionFile: sessionFile,
		Allowance:   modelproxy.NewAllowance(r.agent.Budget),
		Ask: func(ctx context.Context, question string) (string, error) {
			return r.ask(ctx, id, standalone, question)
		},
		BeforeStart: func() error { return r.begin(ctx, prompt) },
		OnOverBudget: func(err modelproxy.BudgetError) {
			stop(ending{state: OverBudget, reason: err.Error()})
		},
	}
}

// begin stores that the agent is about to start, and starts the timer. It fails if the run has been stopped already.
func (r *run) begin(ctx context.Context, prompt string) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	defer r.timer.resume()

	err := r.update(func(t *Task) {
		t.Runs++
		t.Started = time.Now()
		t.control.Begun = true
		t.control.Jailed = !r.agent.NoJail
		t.control.Continued = false
		t.control.Retried = false
		t.control.Rebase = nil
	})
	if err != nil {
		return err
	}
	r.transcript.add(Entry{Type: StartEntry, Version: transcriptVersion, Kind: r.agent.Kind, Text: prompt})
	r.queue.Audit(r.task, "started", "")
	return nil
}
