package task

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
)

// An ending is the state in which an agent's run ends, with the reason. An ending is also an error, so code that stops
// the agent can pass an ending as the cause when it cancels the run's context.
type ending struct {
	state  State
	reason string
}

func (e ending) Error() string { return cmp.Or(e.reason, string(e.state)) }

var (
	// ErrCancelled makes a task end as [Cancelled]. Pass it as the cause when cancelling the context of [Run].
	ErrCancelled error = ending{state: Cancelled}
	// errSandboxStopped is the cause with which [Scheduler.Drain] cancels the context of [Run].
	errSandboxStopped error = ending{state: Interrupted, reason: "the sandbox was stopped"}
)

// A verdict is how a task's agent has ended, regardless of whether its work can be delivered.
type verdict struct {
	ending ending
	// result is the agent's last message.
	result string
	// exitStatus is nil if the agent's jail ended without reporting a status.
	exitStatus *int
	// verification is nil unless the work has been checked.
	verification *Verification
}

// newVerdict judges an agent that has ended. stopCause is why the run's context was cancelled, or nil.
// status and runErr are the results of running the agent.
func newVerdict(stopCause error, status int, runErr error, output *agentOutput) *verdict {
	v := &verdict{ending: endingOf(stopCause, status, runErr, output), result: output.result()}
	if runErr == nil {
		v.exitStatus = &status
	}
	return v
}

func endingOf(stopCause error, status int, runErr error, output *agentOutput) ending {
	if stopped, ok := errors.AsType[ending](stopCause); ok {
		return stopped
	}
	switch {
	case runErr != nil:
		return ending{state: Failed, reason: "its jail ended: " + runErr.Error()}
	case output.events.Failure != "":
		return ending{state: Failed, reason: output.events.Failure}
	case status != 0:
		reason := fmt.Sprintf("the agent ended with status %d: %s", status, output.stderrTail.Tail(1))
		return ending{state: Failed, reason: strings.TrimSuffix(reason, ": ")}
	default:
		return ending{state: Succeeded}
	}
}

// apply records the verdict in a task. The task stays running, because its work has yet to be delivered.
func (v *verdict) apply(t *Task) {
	t.State = Running
	t.Question = ""
	t.control.Verdict = v.ending.state
	t.Error = truncate(v.ending.reason)
	t.Result = truncate(v.result)
	t.Verification = v.verification
	if v.exitStatus != nil {
		t.ExitStatus = v.exitStatus
	}
}

// truncate limits the size of a text that an agent can put in the database, and makes the text valid UTF-8.
func truncate(text string) string {
	const maxSize = 64 << 10
	return strings.ToValidUTF8(text[:min(len(text), maxSize)], "\ufffd")
}
