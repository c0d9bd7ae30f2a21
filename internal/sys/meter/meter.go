// Package meter records how much of the host's CPU time and memory each machine uses. A machine is a guest's VM or
// container. The records go to a file with one [Span] in JSON on each line. Later versions of vivarium must be able to
// read that file.
package meter

import (
	"encoding/json"
	"os"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/jsonl"
)

const formatVersion = 1

// Use is the total that one or more machines have used. Its fields appear in --json output.
type Use struct {
	CPUSeconds float64 `json:"cpu_seconds"`
	// MemoryHours is in GiB-hours. It counts all the memory that a machine was given, whether or not it was used.
	MemoryHours float64 `json:"memory_gib_hours"`
}

// Add adds other to u.
func (u *Use) Add(other Use) {
	u.CPUSeconds += other.CPUSeconds
	u.MemoryHours += other.MemoryHours
}

// A Span records what one machine has used since the machine's previous span.
type Span struct {
	Version int       `json:"version"`
	Time    time.Time `json:"time"`
	// Agent and Task are set for a machine that runs one task.
	Agent string `json:"agent,omitempty"`
	Task  string `json:"task,omitempty"`
	Use
	// Refused counts the connections and lookups that the host refused.
	Refused int64 `json:"refused,omitempty"`
	// StartSeconds is how long the machine took to become ready. It is set only in a machine's first span.
	StartSeconds float64 `json:"start_seconds,omitempty"`
}

// Add appends a span to the file at path. It ignores errors, because a failure to record usage should not make an
// operation fail.
func Add(path string, span Span) {
	span.Version = formatVersion
	span.Time = time.Now().UTC().Truncate(time.Second)
	line, _ := json.Marshal(span) // Every field of a Span can be marshalled.

	file, err := os.OpenFile(path, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return
	}
	_, _ = file.Write(append(line, '\n'))
	_ = file.Close()
}

// Read calls visit for each span in the file at path from offset on, and returns the offset of the next span. It skips
// a line that a crash cut short.
func Read(path string, offset int64, visit func(Span)) (int64, error) {
	return jsonl.ReadLines(path, offset, func(line []byte) error {
		var span Span
		if jsonl.Decode(line, &span) {
			visit(span)
		}
		return nil
	})
}
