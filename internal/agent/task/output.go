package task

import (
	"bytes"
	"cmp"
	"fmt"
	"io"

	"github.com/vivarium-sandbox/vivarium/internal/agent/driver"
	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// An agentOutput takes what the agent of a run prints. It writes the output to the transcript, and keeps the parts that
// [newVerdict] needs to judge how the agent ended.
type agentOutput struct {
	run  *run
	turn int

	stdout, stderr lineWriter
	events         *driver.Reader
	// stdoutTail keeps the last lines of standard output that were not events.
	stdoutTail termtext.Ring
	// stderrTail keeps the last lines of standard error.
	stderrTail termtext.Ring
	// hasSession means that the agent has reported its session. Only the first report counts.
	hasSession bool
}

func newAgentOutput(r *run) *agentOutput {
	id := r.task.ID
	auditCommand := func(kind driver.StepKind, text string) {
		if kind != driver.Command {
			return
		}
		event := audit.Event{Kind: audit.Command, Agent: r.agent.Name, Task: id, Action: "reported", Subject: text}
		r.agents.Audit.AddLimited(id, event)
	}

	o := &agentOutput{run: r, turn: r.task.turn(), events: driver.NewReader(r.agent.Kind, auditCommand)}
	o.stdout.onLine = o.handleStdoutLine
	o.stderr.onLine = o.handleStderrLine
	return o
}

func (o *agentOutput) stdoutWriter() io.Writer { return &o.stdout }

func (o *agentOutput) stderrWriter() io.Writer { return io.MultiWriter(&o.stderr, &o.stderrTail) }

func (o *agentOutput) handleStdoutLine(line []byte) {
	isEvent := o.events.Read(line)
	if !isEvent {
		_, _ = fmt.Fprintf(&o.stdoutTail, "%s\n", line)
		o.run.transcript.addLimited(Entry{Type: StdoutEntry, Text: string(line)})
		return
	}
	o.run.transcript.addLimited(Entry{Type: EventEntry, Event: line})

	// The session's ID is stored at once, so that it is still known after a crash.
	if !o.hasSession && o.events.Session != "" {
		o.hasSession = true
		session := truncate(o.events.Session)
		_ = o.run.update(func(t *Task) { t.control.setSession(o.turn, session) })
	}
}

func (o *agentOutput) handleStderrLine(line []byte) {
	o.run.transcript.addLimited(Entry{Type: StderrEntry, Text: string(line)})
}

// flush handles the output that is still buffered. It is called once the agent has ended.
func (o *agentOutput) flush() {
	o.stdout.flush()
	o.stderr.flush()
	o.events.Flush()
}

// result returns the agent's last message or, if there was no message, the end of the agent's plain output.
func (o *agentOutput) result() string {
	const maxLines = 50
	return cmp.Or(o.events.Result, o.stdoutTail.Tail(maxLines))
}

// A lineWriter calls onLine for each line that is written to it. It splits a very long line into several.
type lineWriter struct {
	// onLine gets a line without its line feed, and must not keep the slice.
	onLine func(line []byte)
	// partial is the start of a line whose end has not been written yet.
	partial []byte
}

func (w *lineWriter) Write(p []byte) (int, error) {
	const maxLineSize = 8 << 20
	rest := p
	for len(rest) > 0 {
		line, after, complete := bytes.Cut(rest, []byte("\n"))
		rest = after
		w.partial = append(w.partial, line...)
		if complete || len(w.partial) > maxLineSize {
			w.emit()
		}
	}
	return len(p), nil
}

// flush passes on a last line that has no line feed.
func (w *lineWriter) flush() {
	if len(w.partial) > 0 {
		w.emit()
	}
}

func (w *lineWriter) emit() {
	w.onLine(w.partial)
	w.partial = w.partial[:0]
}
