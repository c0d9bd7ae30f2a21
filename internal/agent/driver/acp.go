package driver

import (
	"cmp"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// acpAgent drives a command of the user's choice that speaks the Agent Client Protocol (ACP). The protocol does not say
// where an agent keeps its sessions, so a follow-up starts a new session.
var acpAgent = Driver{Plan: planACP, readEvent: readACPEvent}

func planACP(launch Launch) Plan {
	plan := planCommand(launch)
	plan.Args = overACP(proto.ACPLaunch{Command: plan.Args, MCPServers: launch.mcpServers()})
	return plan
}

// overACP returns the command line that starts an agent behind the guest's ACP client. See package acpclient.
func overACP(launch proto.ACPLaunch) []string {
	return []string{runner.ACPCommand, encode(launch)}
}

func readACPEvent(r *Reader, event gjson.Result) {
	update := event.Get("update")
	kind := update.Get("sessionUpdate").Str
	r.Session = cmp.Or(event.Get("session").Str, r.Session)

	switch {
	case event.Get("failure").Exists():
		r.Flush()
		r.fail(event.Get("failure").Str)
	case kind == "agent_message_chunk":
		r.partialMessage(update.Get("content.text").Str)
	case kind == "tool_call" || kind == "tool_call_update":
		r.Flush()
		readACPToolCall(r, update)
	}
}

// readACPToolCall reports a tool call once, and then its output. An agent may announce a call before it knows the
// call's arguments, and may repeat those arguments in each update.
func readACPToolCall(r *Reader, call gjson.Result) {
	id := call.Get("toolCallId").Str
	status := call.Get("status").Str
	input := call.Get("rawInput")

	// A shell call is not reported while the agent has yet to fill in its command. A later update reports it.
	isPending := status == "" || status == "pending"
	isShellCall := call.Get("kind").Str == "execute"
	awaitsCommand := isPending && isShellCall && input.Exists() && !input.Get("command").Exists()

	if !r.reportedCalls[id] && !awaitsCommand {
		r.markReported(id)
		if command := input.Get("command").Str; command != "" {
			r.step(Command, command)
		} else {
			r.step(Tool, call.Get("title").Str+" "+mainArgument(input))
		}
	}

	hasEnded := status == "completed" || status == "failed"
	if hasEnded {
		delete(r.reportedCalls, id)
		r.step(Output, call.Get("content.0.content.text").Str)
	}
}

// markReported remembers that a tool call has been reported. The limits keep a guest from filling the host's memory.
// Past a limit, a call is forgotten, and at worst is reported again.
func (r *Reader) markReported(id string) {
	const maxCalls, maxIDLength = 256, 256
	if r.reportedCalls == nil || len(r.reportedCalls) >= maxCalls {
		r.reportedCalls = map[string]bool{}
	}
	if len(id) <= maxIDLength {
		r.reportedCalls[strings.Clone(id)] = true
	}
}
