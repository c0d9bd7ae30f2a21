package temporal

import (
	"context"
	"encoding/json"
	"errors"

	"go.temporal.io/api/common/v1"
	"go.temporal.io/api/enums/v1"
	"go.temporal.io/api/history/v1"
	"go.temporal.io/sdk/converter"
	"go.temporal.io/sdk/workflow"

	"github.com/vivarium-sandbox/vivarium/internal/control/fleet"
)

// This file reads and writes a workflow's memo, a small set of values that Temporal stores with the workflow. The memo
// holds a run's order, status and last answer, because Temporal includes memos in its lists, and can return a memo when
// no worker is running.
//
// With MySQL as Temporal's store, a workflow whose memo is over 64 KiB is missing from every list. So long texts are
// kept out of the memo. They are read from the workflow's history, which is Temporal's log of the workflow's events.

// maxMemoEntrySize limits the JSON of an order and of an answer, in bytes. It leaves space for the status.
const maxMemoEntrySize = 16 << 10

// writeMemo sets an entry of the running workflow's memo.
func writeMemo[T fleet.Status | fleet.Answer](ctx workflow.Context, key string, value T) {
	_ = workflow.UpsertMemo(ctx, map[string]any{key: value}) // this fails only for a value that JSON cannot encode
}

// readMemo returns an entry of a memo, or the zero value if the memo lacks that entry.
func readMemo[T fleet.Order | fleet.Status | fleet.Answer](memo *common.Memo, key string) (T, error) {
	var value T
	payload := memo.GetFields()[key]
	if payload == nil {
		return value, nil
	}
	err := converter.GetDefaultDataConverter().FromPayload(payload, &value)
	return value, err
}

func fitsMemo(value any) bool {
	encoded, _ := json.Marshal(value) // an order and an answer can always be encoded
	return len(encoded) <= maxMemoEntrySize
}

// orderForMemo drops the prompts of an order that is too large for the memo.
func orderForMemo(order fleet.Order) fleet.Order {
	if !fitsMemo(order) {
		order.Prompts = nil
	}
	return order
}

// answerForMemo drops the text of an answer that is too large for the memo.
func answerForMemo(answer fleet.Answer) fleet.Answer {
	if !fitsMemo(answer) {
		answer.Text = ""
	}
	return answer
}

// completeOrder restores the prompts that [orderForMemo] has dropped, from the first event of the workflow's history.
func (d *dispatcher) completeOrder(
	ctx context.Context, execution *common.WorkflowExecution, order fleet.Order,
) (fleet.Order, error) {
	promptsWereDropped := order.ID != "" && len(order.Prompts) == 0 // the ID is empty if the memo has no order
	if !promptsWereDropped {
		return order, nil
	}
	err := d.searchHistory(ctx, execution, func(event *history.HistoryEvent) (bool, error) {
		input := event.GetWorkflowExecutionStartedEventAttributes().GetInput()
		return true, converter.GetDefaultDataConverter().FromPayloads(input, &order)
	})
	return order, err
}

// completeAnswer restores the text that [answerForMemo] has dropped, from the signal that brought the answer.
func (d *dispatcher) completeAnswer(
	ctx context.Context, execution *common.WorkflowExecution, answer fleet.Answer,
) (fleet.Answer, error) {
	textWasDropped := answer.Asked != 0 && answer.Text == "" // Asked is 0 if the memo has no answer
	if !textWasDropped {
		return answer, nil
	}
	var sent fleet.Answer
	err := d.searchHistory(ctx, execution, func(event *history.HistoryEvent) (bool, error) {
		signal := event.GetWorkflowExecutionSignaledEventAttributes()
		if signal.GetSignalName() != answerKey {
			return false, nil
		}
		err := converter.GetDefaultDataConverter().FromPayloads(signal.GetInput(), &sent)
		isSameQuestion := sent.Tries == answer.Tries && sent.Asked == answer.Asked
		return isSameQuestion, err
	})
	return sent, err
}

// searchHistory visits a workflow's events, oldest first, until visit has found what it looks for.
func (d *dispatcher) searchHistory(
	ctx context.Context, execution *common.WorkflowExecution, visit func(*history.HistoryEvent) (found bool, err error),
) error {
	const longPoll = false
	events := d.client.GetWorkflowHistory(ctx,
		execution.GetWorkflowId(), execution.GetRunId(), longPoll, enums.HISTORY_EVENT_FILTER_TYPE_ALL_EVENT)
	for events.HasNext() {
		event, err := events.Next()
		if err != nil {
			return err
		}
		found, err := visit(event)
		if err != nil {
			return err
		}
		if found {
			return nil
		}
	}
	return errors.New("the task's history lacks a text that its memo leaves out")
}
