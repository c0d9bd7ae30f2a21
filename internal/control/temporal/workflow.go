package temporal

import (
	"errors"
	"fmt"
	"time"

	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/workflow"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/fleet"
)

// These names are in stored histories, and must not change.
const (
	workflowType     = "vivarium.task"
	activityType     = "vivarium.run"
	workflowIDPrefix = "vivarium-"
	// workflowQueue is the task queue for workflows, which every worker polls.
	workflowQueue = "vivarium"

	// These are the keys of a workflow's memo. statusKey and answerKey also name the signals that set those entries.
	orderKey  = "order"
	statusKey = "status"
	answerKey = "answer"

	// These are the types of an attempt's errors. busyErrorType declines the run, and finalErrorType fails it for good.
	busyErrorType  = "Busy"
	finalErrorType = "Final"
)

// activityQueue returns the task queue for runs that need an architecture and a label. An empty arch means any
// architecture, and an empty label means that no label is needed.
func activityQueue(arch, label string) string {
	return fmt.Sprintf("%s/%s/%s", workflowQueue, arch, label)
}

// runWorkflow is the workflow of one run. It starts the activity, which runs the task on a worker. Until the activity
// ends, it copies the worker's status reports and the user's answers, which arrive as signals, to the workflow's memo.
// Clients and workers read them there. See memo.go.
//
// Temporal replays stored histories against this function.
// Any change to the commands that it issues, or to their order, needs [workflow.GetVersion].
func runWorkflow(ctx workflow.Context, order fleet.Order) (fleet.Status, error) {
	activityCtx := workflow.WithActivityOptions(ctx, activityOptions(order))
	result := workflow.ExecuteActivity(activityCtx, activityType, order)

	status := fleet.Status{State: task.Queued}
	selector := workflow.NewSelector(ctx)
	selector.AddReceive(workflow.GetSignalChannel(ctx, statusKey), func(c workflow.ReceiveChannel, _ bool) {
		var reported fleet.Status
		c.Receive(ctx, &reported)
		if reported.Tries < status.Tries { // a late report from an earlier attempt
			return
		}
		status = reported
		writeMemo(ctx, statusKey, status)
	})
	selector.AddReceive(workflow.GetSignalChannel(ctx, answerKey), func(c workflow.ReceiveChannel, _ bool) {
		var answer fleet.Answer
		c.Receive(ctx, &answer)
		if status.State != task.Waiting || !answer.IsFor(status) {
			return
		}
		status.State = task.Running
		writeMemo(ctx, answerKey, answerForMemo(answer))
		writeMemo(ctx, statusKey, status)
	})
	selector.AddFuture(result, func(f workflow.Future) { status = finalStatus(ctx, f, status) })

	for !status.Finished() {
		selector.Select(ctx)
	}
	writeMemo(ctx, statusKey, status)
	return status, nil
}

// activityOptions returns the options of a run's activity. They make Temporal retry the activity without a limit,
// because not every failure is a real attempt: if a worker lacks the capacity for a run, it declines the run by failing
// the activity. The activity counts the real attempts itself.
func activityOptions(order fleet.Order) workflow.ActivityOptions {
	const (
		maxRunTime = 365 * 24 * time.Hour
		// An order's priority runs from 2 (first) to -2 (last). Temporal's priority keys run from 1 (first) to 5 (last).
		defaultPriorityKey = 3
		maxPriority        = 2
	)
	priority := min(max(order.Priority, -maxPriority), maxPriority)
	return workflow.ActivityOptions{
		TaskQueue:             activityQueue(order.Arch, order.Label),
		StartToCloseTimeout:   maxRunTime,
		HeartbeatTimeout:      order.Patience,
		WaitForCancellation:   true,
		DisableEagerExecution: true,
		RetryPolicy:           &temporal.RetryPolicy{InitialInterval: time.Second, BackoffCoefficient: 1},
		Priority:              temporal.Priority{PriorityKey: defaultPriorityKey - priority},
	}
}

// finalStatus returns the status of a run whose activity has ended. status is the last status that was reported.
func finalStatus(ctx workflow.Context, result workflow.Future, status fleet.Status) fleet.Status {
	var delivered fleet.Status
	err := result.Get(ctx, &delivered)
	if err == nil {
		return delivered
	}

	status.Asked = 0 // A run that is over has no open question.
	status.Ended = workflow.Now(ctx)
	if ctx.Err() != nil { // the workflow was cancelled
		status.State = task.Cancelled
		return status
	}
	status.State = task.Failed
	status.Reason = err.Error()
	if appErr, ok := errors.AsType[*temporal.ApplicationError](err); ok {
		status.Reason = appErr.Message()
	}
	return status
}
