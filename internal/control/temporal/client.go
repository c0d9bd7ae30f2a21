// Package temporal dispatches a fleet's tasks through Temporal, which queues them, retries them and stores
// their statuses. It has both sides: [Connect] for the commands, and [Work] for a worker.
package temporal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"

	"go.temporal.io/api/common/v1"
	"go.temporal.io/api/enums/v1"
	"go.temporal.io/api/serviceerror"
	workflowpb "go.temporal.io/api/workflow/v1"
	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/contrib/envconfig"
	"go.temporal.io/sdk/log"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/fleet"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// These are the parts of the queries with which Temporal lists and counts workflows.
const (
	allRunsQuery       = "WorkflowType = '" + workflowType + "'"
	stillOpenCondition = " AND ExecutionStatus = 'Running'"
)

// latestExecution is the run ID that makes Temporal pick a workflow's most recent execution.
const latestExecution = ""

// A dispatcher is the [fleet.Dispatcher] for one Temporal namespace. Each run of a task is one workflow execution.
type dispatcher struct {
	client    client.Client
	address   string
	namespace string
}

// Connect connects to a Temporal server. The settings come from Temporal's own environment variables and its
// temporal.toml.
func Connect(ctx context.Context) (fleet.Dispatcher, error) {
	return dial(ctx, slog.New(slog.DiscardHandler), "" /* identity */)
}

func dial(ctx context.Context, logger *slog.Logger, identity string) (*dispatcher, error) {
	options, err := envconfig.LoadDefaultClientOptions()
	if err != nil {
		return nil, fmt.Errorf("reading Temporal's settings: %w", err)
	}
	options.Logger = log.NewStructuredLogger(logger)
	options.Identity = identity
	address := cmp.Or(options.HostPort, client.DefaultHostPort)
	namespace := cmp.Or(options.Namespace, client.DefaultNamespace)

	c, err := client.DialContext(ctx, options)
	if err != nil {
		return nil, hint.Wrap(fmt.Errorf("connecting to Temporal at %s: %w", address, err),
			"set TEMPORAL_ADDRESS, and if necessary TEMPORAL_NAMESPACE and TEMPORAL_API_KEY; "+
				"`temporal server start-dev` runs a server to try")
	}
	return &dispatcher{client: c, address: address, namespace: namespace}, nil
}

// Name implements [fleet.Dispatcher].
func (d *dispatcher) Name() string { return d.address + "/" + d.namespace }

// Close implements [fleet.Dispatcher].
func (d *dispatcher) Close() { d.client.Close() }

// Start implements [fleet.Dispatcher].
func (d *dispatcher) Start(ctx context.Context, order fleet.Order) error {
	options := client.StartWorkflowOptions{
		ID:        workflowIDPrefix + order.ID,
		TaskQueue: workflowQueue,
		Memo:      map[string]any{orderKey: orderForMemo(order), statusKey: fleet.Status{State: task.Queued}},

		WorkflowExecutionErrorWhenAlreadyStarted: true,
	}
	_, err := d.client.ExecuteWorkflow(ctx, options, workflowType, order)
	if _, ok := errors.AsType[*serviceerror.WorkflowExecutionAlreadyStarted](err); ok {
		return fmt.Errorf("task %s has not finished", order.ID)
	}
	return err
}

// Get implements [fleet.Dispatcher].
func (d *dispatcher) Get(ctx context.Context, id string) (fleet.Run, error) {
	described, err := d.describe(ctx, id)
	if err != nil {
		return fleet.Run{}, err
	}
	r, err := d.readRun(ctx, described.GetWorkflowExecutionInfo())
	if r.Status.Finished() {
		return r, err
	}

	// If an attempt has failed and the next one has not begun, the run is queued again. The workflow is not told of that,
	// so r still has the last status that the failed attempt reported. Correct r from the pending activity.
	for _, activity := range described.GetPendingActivities() {
		failure := activity.GetLastFailure()
		awaitsRetry := failure != nil && activity.GetState() == enums.PENDING_ACTIVITY_STATE_SCHEDULED
		if !awaitsRetry {
			continue
		}
		r.Status.State = task.Queued
		r.Status.Reason = failure.GetMessage()
		if failure.GetTimeoutFailureInfo() != nil {
			r.Status.Reason = workerSilentReason
		}
	}
	return r, err
}

// describe returns the latest workflow execution of a task, or [task.ErrNoTask].
func (d *dispatcher) describe(
	ctx context.Context, id string,
) (*workflowservice.DescribeWorkflowExecutionResponse, error) {
	request := &workflowservice.DescribeWorkflowExecutionRequest{
		Namespace: d.namespace,
		Execution: &common.WorkflowExecution{WorkflowId: workflowIDPrefix + id},
	}
	described, err := d.client.WorkflowService().DescribeWorkflowExecution(ctx, request)
	if isNotFound(err) {
		return nil, task.ErrNoTask
	}
	return described, err
}

// readRun returns the run that is stored in a workflow's memo (see memo.go). If the workflow ended before the run
// finished, for example because an operator terminated it, the run counts as failed.
func (d *dispatcher) readRun(ctx context.Context, info *workflowpb.WorkflowExecutionInfo) (fleet.Run, error) {
	order, err := readMemo[fleet.Order](info.GetMemo(), orderKey)
	if err != nil {
		return fleet.Run{Order: order}, err
	}
	order, err = d.completeOrder(ctx, info.GetExecution(), order)
	if err != nil {
		return fleet.Run{Order: order}, err
	}

	status, err := readMemo[fleet.Status](info.GetMemo(), statusKey)
	if info.GetStatus() != enums.WORKFLOW_EXECUTION_STATUS_RUNNING && !status.Finished() {
		status.State = task.Failed
		status.Reason = "its workflow was ended in Temporal"
		status.Ended = info.GetCloseTime().AsTime()
	}
	return fleet.Run{Order: order, Status: status}, err
}

// Each implements [fleet.Dispatcher]. idPrefix goes into a query as it is, so it must have only letters and digits.
func (d *dispatcher) Each(ctx context.Context, idPrefix string, onlyUnfinished bool, visit func(fleet.Run) bool) error {
	query := allRunsQuery
	if idPrefix != "" {
		query += fmt.Sprintf(" AND WorkflowId STARTS_WITH '%s'", workflowIDPrefix+idPrefix)
	}
	if onlyUnfinished {
		query += stillOpenCondition
	}
	return d.eachExecution(ctx, query, func(info *workflowpb.WorkflowExecutionInfo) (bool, error) {
		r, err := d.readRun(ctx, info)
		if err != nil {
			return false, err
		}
		return visit(r), nil
	})
}

// eachExecution visits the workflow executions that match a query, until visit returns false or an error.
func (d *dispatcher) eachExecution(
	ctx context.Context, query string, visit func(*workflowpb.WorkflowExecutionInfo) (more bool, err error),
) error {
	const pageSize = 30 // a page of this many orders fits in one message, even if they are all of the largest size
	request := &workflowservice.ListWorkflowExecutionsRequest{Query: query, PageSize: pageSize}
	for {
		page, err := d.client.ListWorkflow(ctx, request)
		if err != nil {
			return err
		}
		for _, info := range page.GetExecutions() {
			more, err := visit(info)
			if err != nil {
				return err
			}
			if !more {
				return nil
			}
		}

		request.NextPageToken = page.GetNextPageToken()
		if len(request.NextPageToken) == 0 {
			return nil
		}
	}
}

// Answer implements [fleet.Dispatcher].
func (d *dispatcher) Answer(ctx context.Context, id string, answer fleet.Answer) error {
	return d.client.SignalWorkflow(ctx, workflowIDPrefix+id, latestExecution, answerKey, answer)
}

// Cancel implements [fleet.Dispatcher]. Cancelling a run that has ended is not an error.
func (d *dispatcher) Cancel(ctx context.Context, id string) error {
	err := d.client.CancelWorkflow(ctx, workflowIDPrefix+id, latestExecution)
	if isNotFound(err) {
		return nil
	}
	return err
}

// Remove implements [fleet.Dispatcher]. It deletes the workflow executions of all the task's runs.
func (d *dispatcher) Remove(ctx context.Context, id string) error {
	query := allRunsQuery + fmt.Sprintf(" AND WorkflowId = '%s'", workflowIDPrefix+id)
	return d.eachExecution(ctx, query, func(info *workflowpb.WorkflowExecutionInfo) (bool, error) {
		_, err := d.client.WorkflowService().DeleteWorkflowExecution(ctx, &workflowservice.DeleteWorkflowExecutionRequest{
			Namespace:         d.namespace,
			WorkflowExecution: info.GetExecution(),
		})
		return true, err
	})
}

func isNotFound(err error) bool {
	_, ok := errors.AsType[*serviceerror.NotFound](err)
	return ok
}
