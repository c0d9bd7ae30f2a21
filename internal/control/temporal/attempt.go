package temporal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/temporal"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/fleet"
)

// This file implements the Temporal activity, which is one worker's attempt at one run of a task. A worker can decline
// a run, for example because it lacks the capacity. Any attempt that is not declined uses up one of the run's tries, of
// which there are [fleet.Order.Tries].
//
// A worker may push its result to the remote, and die before it can tell Temporal. So if a worker has fallen silent, a
// run that is out of tries gets an extra attempt, called a delivery check. That attempt runs no agent, and only looks
// for a result on the remote.

const (
	// callTimeout limits one call to Temporal.
	callTimeout = 10 * time.Second
	// workerSilentReason is the reason given if an attempt's heartbeats stop. The text is stored in heartbeats, as
	// [attemptState.LastFailure].
	workerSilentReason = "its worker fell silent"
	// maxCheckRepeats limits how often a delivery check is repeated because the remote does not answer.
	maxCheckRepeats = 5
	// retriesPerPatience sets the delay after a failed attempt. The delay is the heartbeat timeout,
	// [fleet.Order.Patience], divided by this number.
	retriesPerPatience = 8
)

// An attemptState passes from each attempt at a run to the next, in the details of the activity's heartbeat.
type attemptState struct {
	// Count is the number of attempts so far. An attempt does not count if its worker declined it.
	Count int `json:"tries"`
	// Size is what the run's sandbox needs, as far as that is known.
	Size fleet.Size `json:"size"`
	// From is the final commit of the task that [fleet.Order.After] names, once an attempt has looked that commit up.
	From string `json:"from,omitempty"`
	// LastFailure says how the last counted attempt ended. Each attempt first sets it to workerSilentReason, so that this
	// reason remains if the worker dies.
	LastFailure string `json:"last,omitempty"`
	// MayHaveDelivered is true if the worker of some attempt fell silent, and so may have pushed the result.
	MayHaveDelivered bool `json:"unsure,omitempty"`
	// ExcludedUntil has a time for each worker on which the run has failed. The worker declines the run until its own
	// clock reaches that time, so that other workers get to try.
	ExcludedUntil map[string]time.Time `json:"shunned,omitempty"`
}

// An attempt is one execution of the activity. It is the [fleet.Reporter] of its job.
type attempt struct {
	worker *worker
	order  fleet.Order
	info   activity.Info
	// cancel ends the job when a heartbeat shows that the task was cancelled, or has gone to another worker.
	cancel context.CancelCauseFunc

	// reserved is the attempt's part of the worker's capacity.
	reserved fleet.Size
	// reported is the last status that the job has reported. Only the job's goroutine uses it.
	reported fleet.Status

	mu    sync.Mutex
	state attemptState
}

// runActivity is the function that Temporal calls for the activity.
func (w *worker) runActivity(ctx context.Context, order fleet.Order) (fleet.Status, error) {
	status, err := w.runAttempt(ctx, order)
	appErr, isAppErr := errors.AsType[*temporal.ApplicationError](err)
	runIsOver := err == nil || (isAppErr && appErr.NonRetryable())
	if runIsOver {
		w.rememberEnded(activity.GetInfo(ctx).WorkflowExecution)
	}
	return status, err
}

// runAttempt either declines a run, or counts an attempt and carries it out.
func (w *worker) runAttempt(activityCtx context.Context, order fleet.Order) (fleet.Status, error) {
	// The job must not use the activity's context, which the SDK cancels if the Temporal server is briefly unreachable.
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(activityCtx))
	defer cancel(nil)

	before, err := readAttemptState(activityCtx)
	if err != nil {
		return fleet.Status{}, err
	}
	retryDelay := order.Patience / retriesPerPatience
	recentlyFailedHere := time.Now().Before(before.ExcludedUntil[w.host.Name])
	if recentlyFailedHere {
		return fleet.Status{}, declinedError(before.LastFailure, retryDelay)
	}

	// The order reaches this activity through the workflow. If a worker with an older vivarium ran the workflow, that
	// worker dropped the fields that it does not know. In that case, fetch the order as the client sent it.
	if order.HasLostFields() {
		original, err := w.getWithTimeout(ctx, order.ID)
		if err != nil {
			return fleet.Status{}, declinedError("its order could not be read", retryDelay)
		}
		order = original.Order
	}
	if order.AwaitsParent() {
		before.From, err = w.parentCommit(ctx, order, before)
		if err != nil {
			return fleet.Status{}, err
		}
		order.From = before.From
	}

	a := &attempt{worker: w, order: order, info: activity.GetInfo(activityCtx), cancel: cancel, state: before}
	defer w.capacity.release(&a.reserved)
	if err := a.reserve(before.Size); err != nil { // This size may be a guess. runJob reserves the true size.
		return fleet.Status{}, err
	}

	err = a.heartbeat(func(state *attemptState) {
		state.Count++
		state.LastFailure = workerSilentReason // This reason stands if the worker dies.
	})
	if err != nil {
		return fleet.Status{}, err
	}
	done := make(chan struct{})
	defer close(done)
	go a.sendHeartbeats(done)

	status, err := a.runJob(ctx, before)
	if err != nil {
		return status, a.handleFailure(ctx, err, before)
	}
	return status, nil
}

// parentCommit returns the final commit of the parent task, which order.After names. While the parent is unfinished,
// the error declines the run. If the parent has ended without a usable commit, the error fails the run.
func (w *worker) parentCommit(ctx context.Context, order fleet.Order, before attemptState) (string, error) {
	if before.From != "" {
		return before.From, nil
	}
	parent, err := w.getWithTimeout(ctx, order.After)

	switch {
	case errors.Is(err, task.ErrNoTask):
		return "", finalError(fmt.Sprintf("task %s, which it was to follow, has been removed", order.After))
	case err != nil || !parent.Status.Finished():
		delay := stretchWithAge(2*time.Second, time.Minute, time.Since(order.Created))
		return "", declinedError("it waits for task "+order.After, delay)
	case parent.Status.State != task.Succeeded:
		return "", finalError(fmt.Sprintf("task %s, which it was to follow, is %s; once that task has succeeded, "+
			"run `vivarium task retry --fleet %s`", order.After, parent.Status.State, order.ID))
	case parent.Order.Commit != order.Commit:
		return "", finalError(fmt.Sprintf("task %s, which it was to follow, has been rebased since; add the task again",
			order.After))
	}
	return parent.Status.Commit, nil
}

// getWithTimeout returns a task's last run, or fails after callTimeout.
func (w *worker) getWithTimeout(ctx context.Context, id string) (fleet.Run, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return w.Get(ctx, id)
}

// readAttemptState returns the state that the earlier attempts at a run have left.
func readAttemptState(activityCtx context.Context) (attemptState, error) {
	state := attemptState{Size: minTaskSize}
	if activity.HasHeartbeatDetails(activityCtx) {
		if err := activity.GetHeartbeatDetails(activityCtx, &state); err != nil {
			return attemptState{}, err
		}
	}
	if state.LastFailure == workerSilentReason {
		state.MayHaveDelivered = true
	}
	return state, nil
}

// runJob opens the order's job, and runs the job if it fits the worker's free capacity. before is the state from before
// this attempt was counted.
func (a *attempt) runJob(ctx context.Context, before attemptState) (fleet.Status, error) {
	job, openErr := a.worker.host.Open(ctx, a.order)
	defer a.worker.closeJob(job)
	if job.Delivered != nil { // an earlier attempt pushed the result, and its worker died before it could say so
		return *job.Delivered, nil
	}

	// If the run is out of tries, this attempt was only a delivery check, and it has found no result. If Open failed, the
	// result may exist all the same, so the check is worth repeating. See maxCheckRepeats.
	if before.Count >= a.order.Tries {
		earlierChecks := before.Count - a.order.Tries
		checkAgain := openErr != nil && earlierChecks < maxCheckRepeats
		if !checkAgain {
			return fleet.Status{}, exhaustedError(a.order.Tries, before.LastFailure)
		}
	}
	if openErr != nil {
		return fleet.Status{}, openErr
	}

	if err := a.reserve(job.Size); err != nil {
		// The job does not fit, so this worker declines it. Restore the earlier state, so that this attempt is not counted,
		// and add the size for the next worker. If the heartbeat fails, at worst the attempt counts.
		before.Size = job.Size
		_ = a.heartbeat(func(state *attemptState) { *state = before })
		return fleet.Status{}, err
	}
	_ = a.heartbeat(func(state *attemptState) { state.Size = job.Size }) // if this fails, the next heartbeat has the size

	a.worker.trackJob(job)
	return job.Run(ctx, before.Count+1, a)
}

// handleFailure turns the error of a job into the error that tells Temporal whether and when to retry. If the error is
// a [fleet.RetryableError], handleFailure passes on only its Reason, because the wrapped error may hold text from the
// guest.
func (a *attempt) handleFailure(ctx context.Context, err error, before attemptState) error {
	if _, isForTemporal := errors.AsType[*temporal.ApplicationError](err); isForTemporal {
		return err // runJob has declined the run, or has failed it for good.
	}
	if errors.Is(context.Cause(ctx), task.ErrCancelled) {
		return temporal.NewCanceledError()
	}

	host := a.worker.host
	host.Log.Warn("a task has not run", "task", a.order.ID, "error", err)
	if permanent, ok := errors.AsType[fleet.PermanentError](err); ok {
		return finalError(fmt.Sprintf("worker %s refused it: %v", host.Name, permanent))
	}

	retryable, _ := errors.AsType[fleet.RetryableError](err)
	cause := cmp.Or(retryable.Reason, "it could not prepare the task")
	reason := fmt.Sprintf("on worker %s, whose log has more: %s", host.Name, cause)
	excluded := map[string]time.Time{}
	maps.Copy(excluded, before.ExcludedUntil)
	excluded[host.Name] = time.Now().Add(a.order.Patience)
	// If this heartbeat fails, the attempt has still been counted.
	_ = a.heartbeat(func(state *attemptState) {
		state.LastFailure = reason
		state.ExcludedUntil = excluded
	})

	// The run fails after its last try, unless an earlier attempt may have pushed a result. In that case the run goes on
	// with delivery checks. For those, thisTry is past a.order.Tries, and runJob decides when they end.
	thisTry := before.Count + 1
	isLastTry := thisTry == a.order.Tries
	if isLastTry && !before.MayHaveDelivered {
		return exhaustedError(a.order.Tries, reason)
	}
	options := temporal.ApplicationErrorOptions{NextRetryDelay: a.order.Patience / retriesPerPatience}
	return temporal.NewApplicationErrorWithOptions(reason, "", options)
}

// declinedError makes Temporal offer the task again after a delay. A declined attempt is not counted.
func declinedError(reason string, delay time.Duration) error {
	return temporal.NewApplicationErrorWithOptions(reason, busyErrorType, temporal.ApplicationErrorOptions{
		NextRetryDelay: delay,
		Category:       temporal.ApplicationErrorCategoryBenign,
	})
}

// finalError fails the run with no further attempt.
func finalError(reason string) error {
	return temporal.NewNonRetryableApplicationError(reason, finalErrorType, nil)
}

// exhaustedError fails a run that has used all of its attempts.
func exhaustedError(attempts int, lastFailure string) error {
	return finalError(fmt.Sprintf("try %d of %[1]d failed: %s", attempts, lastFailure))
}

// reserve changes the attempt's part of the worker's capacity to size. If size does not fit, it declines the task.
func (a *attempt) reserve(size fleet.Size) error {
	const maxReofferDelay = time.Minute
	host := a.worker.host

	reason := "" // A task that only waits for capacity needs no explanation.
	// If the task is declined, Temporal offers it again after reofferDelay.
	reofferDelay := time.Second
	// This worker then asks for no tasks for up to pollPause. The pause is normally longer than reofferDelay, so that
	// smaller tasks do not keep taking the capacity that the declined task needs.
	pollPause := 5 * time.Second
	canNeverFit := size.CPUs > host.Size.CPUs || size.Memory > host.Size.Memory
	if canNeverFit { // There is no point in saving capacity for the task.
		reason = fmt.Sprintf("it needs %s, and worker %s has %s in all", size, host.Name, host.Size)
		reofferDelay = 10 * time.Second
		pollPause = 100 * time.Millisecond
	}

	fits := a.worker.capacity.resize(&a.reserved, size, pollPause)
	if fits {
		return nil
	}
	return declinedError(reason, stretchWithAge(reofferDelay, maxReofferDelay, time.Since(a.order.Created)))
}

// stretchWithAge lengthens an interval as a task grows older, up to maxInterval. Temporal Cloud bills each heartbeat
// and each retry, and a few more seconds of delay hardly matter to a task that is an hour old.
func stretchWithAge(interval, maxInterval, age time.Duration) time.Duration {
	const ageDivisor = 60 // one second of interval for each minute of age
	return min(max(interval, age/ageDivisor), maxInterval)
}

// heartbeat applies update to the attempt's state, and sends the state to Temporal.
// If the reply says that the task was cancelled or has gone to another worker, heartbeat cancels the job.
func (a *attempt) heartbeat(update func(*attemptState)) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	update(&a.state)

	ctx, cancel := context.WithTimeout(context.Background(), min(callTimeout, a.order.Patience/2))
	defer cancel()
	err := a.worker.client.RecordActivityHeartbeat(ctx, a.info.TaskToken, a.state)
	switch {
	case isNotFound(err):
		a.cancel(fleet.ErrSuperseded)
	case temporal.IsCanceledError(err):
		a.cancel(task.ErrCancelled)
	}
	return err
}

// sendHeartbeats tells Temporal that the worker is alive, until done is closed.
func (a *attempt) sendHeartbeats(done <-chan struct{}) {
	const (
		firstInterval         = 5 * time.Second
		heartbeatsPerPatience = 6
	)
	start := time.Now()
	for {
		interval := stretchWithAge(firstInterval, a.order.Patience/heartbeatsPerPatience, time.Since(start))
		select {
		case <-done:
			return
		case <-time.After(interval):
			_ = a.heartbeat(func(*attemptState) {}) // keep going after an error: the server may be restarting
		}
	}
}

// Report implements [fleet.Reporter].
func (a *attempt) Report(status fleet.Status) error {
	a.reported = status
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	execution := a.info.WorkflowExecution
	return a.worker.client.SignalWorkflow(ctx, execution.ID, execution.RunID, statusKey, status)
}

// Answer implements [fleet.Reporter]. It reads the last answer from the workflow's memo (see memo.go). The memo lacks
// the text of a long answer, so Answer fetches that text from the workflow's history, but only if the answer is for the
// open question.
func (a *attempt) Answer() (fleet.Answer, error) {
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	described, err := a.worker.describe(ctx, a.order.ID)
	if err != nil {
		return fleet.Answer{}, err
	}

	info := described.GetWorkflowExecutionInfo()
	answer, err := readMemo[fleet.Answer](info.GetMemo(), answerKey)
	if err != nil {
		return answer, err
	}
	if !answer.IsFor(a.reported) {
		return answer, nil // The caller ignores an answer to another question, so its text is not needed.
	}
	return a.worker.completeAnswer(ctx, info.GetExecution(), answer)
}
