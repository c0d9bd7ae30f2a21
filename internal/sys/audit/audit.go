// Package audit keeps a sandbox's audit log: a file of JSON lines on the host, to which any vivarium process can
// append.
//
// A hostile guest could cause a flood of events in order to bury an event that matters. The log has two defences.
// First, [Log.AddLimited] limits the rate of the events that a guest can cause. Second, when the file grows too large,
// it is trimmed: events are grouped by kind and action, and only the largest groups lose their oldest events.
package audit

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"sync"
	"time"
)

// A Kind is a category of event. The values are written to the log and appear in --json output, so they must not
// change.
type Kind string

// The kinds of event.
const (
	Sandbox Kind = "sandbox" // A sandbox started or stopped.
	Command Kind = "command" // A command ran in the guest, or an agent reported running a command.
	Network Kind = "network" // The host allowed or refused a connection, ping or lookup.
	Model   Kind = "model"   // An agent called a model through the gateway.
	Held    Kind = "held"    // A guest's change to a protected file was held for review, accepted or rejected.
	Task    Kind = "task"    // Something happened to a task, or the task asked a question.
	Undo    Kind = "undo"    // The user undid or redid changes, or a change was refused because it could not be undone.
	Copy    Kind = "copy"    // `vivarium cp` copied files.
)

// Kinds returns every kind of event.
func Kinds() []Kind { return []Kind{Sandbox, Command, Network, Model, Held, Task, Copy, Undo} }

const formatVersion = 1

// An Event is one line of the audit log.
type Event struct {
	Version int       `json:"version"`
	Time    time.Time `json:"time"`
	Kind    Kind      `json:"kind"`
	Agent   string    `json:"agent,omitempty"`
	Task    string    `json:"task,omitempty"`
	// Action is a single word, such as "started" or "refused".
	Action  string `json:"action"`
	Subject string `json:"subject,omitempty"`
	Detail  string `json:"detail,omitempty"`
}

// Ended returns a copy of e, the event for the start of a command, that records the command's end. The copy's Detail is
// the text of err, or the exit status if err is nil.
func (e Event) Ended(status int, err error) Event {
	e.Action = "ended"
	e.Detail = fmt.Sprint("status ", status)
	if err != nil {
		e.Detail = err.Error()
	}
	return e
}

// A Log appends events to an audit log. A nil Log discards them.
type Log struct {
	path    string
	maxSize int64

	mu       sync.Mutex
	limiters map[limiterKey]*limiter
}

// Open returns a Log that appends to the file at path. It returns nil if path is empty.
func Open(path string) *Log {
	if path == "" {
		return nil
	}
	return &Log{path: path, maxSize: maxSize, limiters: map[limiterKey]*limiter{}}
}

// Add sets an event's version and time, and appends the event to the log. It trims the log if the log has grown too
// large. Add ignores errors, because a failure to log should not make an operation fail.
func (l *Log) Add(e Event) {
	if l == nil {
		return
	}

	e.Version = formatVersion
	e.Time = time.Now().UTC()
	e.Subject = truncate(e.Subject)
	e.Detail = truncate(e.Detail)
	line, _ := json.Marshal(e) // Every field of an Event can be marshalled.
	line = append(line, '\n')

	written, err := appendTo(l.path, line)
	if err != nil {
		return
	}

	current, err := os.Stat(l.path)
	if err == nil && !os.SameFile(written, current) {
		// Trimming replaces the log with a new file. Another process has just trimmed the log, so the line went to the old
		// file, and may be missing from the new file. Append the line again.
		_, _ = appendTo(l.path, line)
		return
	}
	if written.Size() > l.maxSize {
		_ = trim(l.path, l.maxSize) // If trimming fails, the next event tries again.
	}
}

// appendTo appends lines to the file at path, and returns the file's metadata after the write.
func appendTo(path string, lines []byte) (fs.FileInfo, error) {
	file, err := os.OpenFile(path, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer file.Close()

	if _, err := file.Write(lines); err != nil {
		return nil, err
	}
	return file.Stat()
}

// truncate bounds the length of an event's field.
func truncate(s string) string {
	const maxLength = 2000
	if len(s) > maxLength {
		return strings.ToValidUTF8(s[:maxLength], "") + "..."
	}
	return s
}
