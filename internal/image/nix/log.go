package nix

import (
	"bytes"
	"encoding/json"
	"fmt"

	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// A logReader parses the log that Nix writes with --log-format internal-json. It reports a line of progress for each
// path that is built or fetched, and keeps the errors.
type logReader struct {
	progress      func(string)
	errors        termtext.Ring
	builderOutput termtext.Ring
	// partial is the start of a line whose end has not been written yet.
	partial []byte
	// steps counts the paths that Nix has started to build or fetch.
	steps int
}

// activityVerbs has a verb for each kind of activity that gets a line of progress. The keys are the values actBuild and
// actSubstitute of ActivityType, in Nix's logging.hh.
var activityVerbs = map[int]string{105: "building", 108: "fetching"}

// buildLogLine is the ResultType, in Nix's logging.hh, of a line that a builder printed.
const buildLogLine = 101

// storeName captures the name in a store path, without the hash and without ".drv".
var storeName = lazy.Regexp(`/[a-z0-9]{32}-([^/]*?)(\.drv)?$`)

func (r *logReader) Write(p []byte) (int, error) {
	r.partial = append(r.partial, p...)
	for {
		line, rest, whole := bytes.Cut(r.partial, []byte("\n"))
		if !whole {
			return len(p), nil
		}
		r.readLine(line)
		r.partial = rest
	}
}

// A logEvent is one line of the log.
type logEvent struct {
	Action, Msg string
	Level, Type int
	Fields      []json.RawMessage
}

// parseLogLine parses one line of the log. A line that is not a well-formed event is treated as an error message.
func parseLogLine(line []byte) logEvent {
	body, tagged := bytes.CutPrefix(line, []byte("@nix "))
	if !tagged {
		return logEvent{Action: "msg", Msg: string(line)}
	}

	var event logEvent
	if err := json.Unmarshal(body, &event); err != nil {
		event.Action = "msg"
		event.Msg = string(line)
	}
	return event
}

func (r *logReader) readLine(line []byte) {
	const errorLevel = 0

	event := parseLogLine(line)
	if event.Action == "msg" && event.Level == errorLevel {
		_, _ = fmt.Fprintln(&r.errors, event.Msg)
		return
	}

	// In the events below, the first field is a line of a build's output, or the store path that is built or fetched.
	if len(event.Fields) == 0 {
		return
	}
	var firstField string
	if err := json.Unmarshal(event.Fields[0], &firstField); err != nil {
		return
	}

	switch {
	case event.Action == "result" && event.Type == buildLogLine:
		_, _ = fmt.Fprintln(&r.builderOutput, firstField)
	case event.Action == "start" && activityVerbs[event.Type] != "":
		match := storeName().FindStringSubmatch(firstField)
		if match != nil {
			r.steps++
			r.progress(fmt.Sprintf("  [%d] %s %s", r.steps, activityVerbs[event.Type], match[1]))
		}
	}
}

// failure says why Nix failed. It includes the end of the builders' output, because in this log format an error does
// not repeat what the builder printed.
func (r *logReader) failure() string {
	const errorLines, builderLines = 30, 10
	why := r.errors.Tail(errorLines)
	printed := r.builderOutput.Tail(builderLines)
	if printed != "" {
		why += "\nthe end of the build log:\n" + printed
	}
	return why
}
