package tasks

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/manager"
	"github.com/vivarium-sandbox/vivarium/internal/agent/modelproxy"
	"github.com/vivarium-sandbox/vivarium/internal/agent/subscription"
	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeper"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// This file runs standalone tasks. A standalone task has a temporary machine to itself, and is run by this process
// instead of by a keeper.

// outputBatchInterval is the pause after each batch of output, so that an agent cannot keep this process busy by
// printing without end.
const outputBatchInterval = 20 * time.Millisecond

// A FollowFunc is called once a standalone task is stored. done is closed when the task has finished.
type FollowFunc func(t Task, done <-chan struct{})

// Run implements [Service].
func (l *Local) Run(ctx context.Context, spec task.Spec, opts RunOptions) (Task, error) {
	sandbox, err := l.project.Sandbox()
	if err != nil {
		return Task{}, err
	}
	return l.RunStandalone(ctx, sandbox, spec, func(t Task, done <-chan struct{}) {
		l.followAndAnswer(context.WithoutCancel(ctx), t, done, opts)
	})
}

// followAndAnswer shows a task's progress and answers its questions, until done is closed.
func (l *Local) followAndAnswer(ctx context.Context, t Task, done <-chan struct{}, opts RunOptions) {
	l.project.Progress("Running task " + t.ID)
	typed := opts.TypedLines()
	q := QueueOf(t)
	progress := q.Progress(t.ID)
	events := q.Subscribe(func(task.Event) bool { return true })
	defer events.Close()

	answer := ""
	finished := false
	for {
		_ = writeProgress(progress, LogOptions{Output: opts.Output}) // the task goes on even if the terminal is gone
		if finished {
			return
		}
		if typed == nil { // there is no terminal
			answer = NobodyIsHere
		}
		if answer != "" {
			if err := Refresh(ctx, &t); err == nil && t.State == task.Waiting {
				_, _ = l.Answer(ctx, t, answer) // another command may have answered first
			}
		}

		answer = ""
		select {
		case <-done:
			finished = true // One more round writes the last of the progress.
		case answer = <-typed:
		case <-events.Ready():
			events.Take() // The events only wake the loop, so their content is dropped.
			time.Sleep(outputBatchInterval)
		}
	}
}

// RunStandalone is [Local.Run] for a caller that follows the task in its own way.
func (l *Local) RunStandalone(
	ctx context.Context, sandbox *config.Sandbox, spec task.Spec, follow FollowFunc,
) (Task, error) {
	job, err := l.prepareStandalone(ctx, sandbox, spec)
	if err != nil {
		return Task{}, err
	}
	defer job.draft.Discard()

	opts, err := l.project.RealizeThrowaway(ctx, job.change)
	if err != nil {
		return Task{}, err
	}
	opts.Meter = keeper.Meter(job.change.Dir, job.agent.Name, job.draft.ID())
	machine, err := job.change.Blueprint.Launch(ctx, opts)
	if err != nil {
		return Task{}, err
	}

	t, err := l.runIn(ctx, machine, job, follow)
	if stopErr := machine.Stop(); stopErr != nil {
		// The machine's error is returned in place of err, because it is the likely cause of any error of the task.
		return t, stopErr
	}
	return t, err
}

// A standaloneJob is a standalone task that is ready to run. Its draft has a copy of the workspace, but the task is not
// in the queue's database yet.
type standaloneJob struct {
	change *project.Change
	agent  config.Agent
	keys   secret.Keys
	queue  *Queue
	draft  *task.Draft
}

func (l *Local) prepareStandalone(
	ctx context.Context,
	sandbox *config.Sandbox,
	spec task.Spec,
) (*standaloneJob, error) {
	agent, err := manager.FindAgent(sandbox, spec.Agent)
	if err != nil {
		return nil, err
	}
	if err := checkBranchName(ctx, spec.Branch); err != nil {
		return nil, err
	}
	change, err := l.project.PlanThrowawayForTask(ctx, sandbox)
	if err != nil {
		return nil, err
	}
	if err := change.CheckAgentCommands(agent, true /* forTask */); err != nil {
		return nil, err
	}
	// This run may refresh the tokens of a subscription login, which the sandbox's keeper uses too. The keeper of an older
	// vivarium would not notice, and its agents would go on using the old tokens.
	if _, isSubscription := subscription.IssuerFor(agent); isSubscription {
		if err := project.CheckKeeperIsCurrent(ctx, change.Dir); err != nil {
			return nil, err
		}
	}
	keys, err := manager.ReadKeys(ctx, sandbox, []config.Agent{agent}, true /* runCommands */)
	if err != nil && len(keys) == 0 { // an agent that may use several providers can start with any one key
		return nil, err
	}

	q, err := l.openQueue(ctx, change.Dir)
	if err != nil {
		return nil, err
	}
	spec.Agent = agent.Name
	draft, err := q.NewDraft(ctx, spec, workspaceOf(ctx, change.Next))
	if err != nil {
		return nil, err
	}
	return &standaloneJob{change: change, agent: agent, keys: keys, queue: q, draft: draft}, nil
}

// runIn stores a standalone task, and runs it in a machine that has been launched for it.
func (l *Local) runIn(
	ctx context.Context,
	machine *runner.Machine,
	job *standaloneJob,
	follow FollowFunc,
) (Task, error) {
	q := job.queue
	recordCall := func(call modelproxy.Call) {
		if err := q.RecordCall(call); err != nil {
			l.project.Progress(fmt.Sprint("warning: counting a model call: ", err))
		}
	}
	agents := manager.New(machine, q.Dir, job.change.Next.Sandbox, job.keys, recordCall)
	if l.SubscriptionDir != nil {
		agents.SubscriptionDir = l.SubscriptionDir
	}
	if _, err := agents.Check(job.agent.Name, true /* forTask */); err != nil {
		return Task{}, err
	}

	// The lock must be held until the task has ended.
	stored, lock, err := job.draft.StoreStandalone(ctx)
	if err != nil {
		return Task{}, err
	}
	t := q.wrap(stored)
	l.project.WarnAboutClone(q.Path(t.ID, clone.DirName))

	// runCtx ends when ctx does, but always with the cause task.ErrCancelled.
	runCtx, cancelRun := context.WithCancelCause(context.WithoutCancel(ctx))
	defer cancelRun(nil)
	stopWatching := context.AfterFunc(ctx, func() { cancelRun(task.ErrCancelled) })
	defer stopWatching()

	var runErr error
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer lock.Close()
		runErr = task.Run(runCtx, q.Queue, agents, stored)
	}()
	follow(t, done)
	<-done

	refreshErr := Refresh(context.WithoutCancel(ctx), &t)
	return t, errors.Join(runErr, refreshErr)
}
