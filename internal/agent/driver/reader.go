package driver

import (
	"cmp"
	"encoding/json"
	"strings"

	"github.com/tidwall/gjson"
)

// A StepKind classifies one thing that an agent reports having said or done.
type StepKind int

// The kinds of step.
const (
	// Message is text that the agent addresses to the user.
	Message StepKind = iota
	// Command is a shell command that the agent runs.
	Command
	// Tool is a call of any tool other than the shell, with the call's main argument.
	Tool
	// Output is what a command or a tool has returned.
	Output
	// Warning is a problem that need not end the run, such as a model call that will be retried.
	Warning
)

// A Reader turns the events that an agent prints into steps that are the same for every kind of agent.
// Everything that a Reader reports comes from the guest, and so may be false.
type Reader struct {
	// Session is the ID with which the agent can resume the conversation.
	Session string
	// Result is the agent's last message.
	Result string
	// Failure is the reason that the agent gave for failing, or "" if it has reported no failure.
	Failure string

	readEvent func(*Reader, gjson.Result)
	onStep    func(StepKind, string)
	// partial collects a message that arrives in pieces.
	partial strings.Builder
	// reportedCalls holds the IDs of the tool calls that have been reported, and have not ended yet.
	reportedCalls map[string]bool
}

// NewReader returns a Reader for the output of a kind of agent. The Reader calls onStep for each step.
func NewReader(kind string, onStep func(kind StepKind, text string)) *Reader {
	return &Reader{readEvent: For(kind).readEvent, onStep: onStep}
}

// Read interprets a line of the agent's standard output, and reports whether the line was an event.
func (r *Reader) Read(line []byte) bool {
	if r.readEvent == nil || len(line) == 0 || line[0] != '{' {
		return false
	}
	// The line comes from the guest, so it is checked with json.Valid, which limits the depth of nesting. gjson's own
	// check has no such limit.
	if !json.Valid(line) {
		return false
	}
	r.readEvent(r, gjson.ParseBytes(line))
	return true
}

// Flush reports a message that the Reader has been holding back in case more of the message followed.
func (r *Reader) Flush() {
	r.message(r.partial.String())
	r.partial.Reset()
}

// step reports a step, unless its text is blank.
func (r *Reader) step(kind StepKind, text string) {
	text = strings.TrimSpace(text)
	if text != "" {
		r.onStep(kind, text)
	}
}

// message reports a whole message, which becomes the result unless it is blank.
func (r *Reader) message(text string) {
	r.Result = cmp.Or(strings.TrimSpace(text), r.Result)
	r.step(Message, text)
}

// partialMessage adds a piece to the message that [Reader.Flush] will report.
func (r *Reader) partialMessage(text string) {
	const maxBuffered = 1 << 20
	r.partial.WriteString(text)
	if r.partial.Len() > maxBuffered {
		r.Flush()
	}
}

func (r *Reader) fail(reason string) { r.Failure = cmp.Or(reason, "it gave no reason") }

// toolCall reports a call of a tool. shellTool is the agent's name for the tool that runs shell commands.
func (r *Reader) toolCall(name string, input gjson.Result, shellTool string) {
	if name == shellTool {
		r.step(Command, input.Get("command").Str)
		return
	}
	r.step(Tool, name+" "+mainArgument(input))
}

// mainArgument returns the argument that says the most about a tool call, or "" if it recognizes no argument.
func mainArgument(input gjson.Result) string {
	for _, key := range []string{"file_path", "pattern", "path", "url", "query", "description"} {
		value := input.Get(key).Str
		if value != "" {
			return value
		}
	}
	return ""
}
