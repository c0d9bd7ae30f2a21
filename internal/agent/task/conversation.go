package task

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/agent/driver"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/jsonl"
)

// This file reads one page of a transcript, at a cost that does not depend on the transcript's size.

const (
	// A page is read from a range of the transcript's bytes, called a window. The window grows from minWindow to
	// maxWindow, until the page has enoughSteps steps or enoughText bytes of text.
	minWindow   = 16 << 10
	maxWindow   = 1 << 20
	enoughSteps = 50
	enoughText  = 12 << 10
	// maxStepText is how much of one step's text a page keeps.
	maxStepText = 64 << 10
)

// A Conversation is a page of a task's transcript. Its fields appear in the HTTP API.
type Conversation struct {
	// Steps are in the order in which they happened.
	Steps []Step `json:"steps"`
	// Start is the offset in the transcript at which the page starts. The previous page ends there.
	Start int64 `json:"-"`
}

// Conversation returns the page of a task's transcript that ends at an offset. The offset 0 stands for the end.
func (q *Queue) Conversation(id string, end int64) (Conversation, error) {
	file, err := os.Open(q.Path(id, TranscriptFile))
	if errors.Is(err, fs.ErrNotExist) {
		return Conversation{Steps: []Step{}}, nil
	}
	if err != nil {
		return Conversation{}, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return Conversation{}, err
	}
	if end < 0 || end > info.Size() {
		return Conversation{}, errkind.BadRequest.Mark(fmt.Errorf("the transcript has no offset %d", end))
	}
	if end == 0 {
		end = info.Size()
	}

	kind := readAgentKind(file)
	for size := int64(minWindow); ; size *= 4 {
		page, err := readWindow(file, kind, max(0, end-size), end)
		if err != nil {
			return Conversation{}, err
		}
		isFirstPage := page.Start == 0
		switch {
		case isFirstPage || page.isFull():
			return page, nil
		case size < maxWindow:
			continue
		case page.Start == end: // Even the largest window holds no whole entry.
			return skipLongEntry(file, end)
		}
		return page, nil
	}
}

// readAgentKind returns the kind of agent that the transcript's first run had. A page that starts in the middle of a
// run needs a kind to interpret the agent's events.
func readAgentKind(file *os.File) string {
	var first Entry
	_, _ = jsonl.ReadFrom(file, 0, func(line []byte) error {
		_ = json.Unmarshal(line, &first) // Without a kind, the page only lacks the agent's events.
		return errors.New("only the first line is needed")
	})
	return first.Kind
}

// readWindow returns the steps of the whole lines between two offsets.
func readWindow(file *os.File, kind string, start, end int64) (Conversation, error) {
	window := make([]byte, end-start)
	if _, err := file.ReadAt(window, start); err != nil {
		return Conversation{}, err
	}
	if start > 0 { // The window may start in the middle of a line.
		_, window, _ = bytes.Cut(window, []byte("\n"))
	}

	page := Conversation{Steps: []Step{}, Start: end - int64(len(window))}
	reader := stepReader{onStep: page.add}
	reader.events = driver.NewReader(kind, reader.reportAgentStep)
	for line := range bytes.Lines(window) {
		reader.read(line)
	}
	reader.events.Flush()
	return page, nil
}

// add appends a step. It joins consecutive lines of plain output into one step.
func (c *Conversation) add(step Step) {
	const maxJoinedText = 4 << 10
	if len(step.Text) > maxStepText {
		step.Text = strings.ToValidUTF8(step.Text[:maxStepText], "")
		step.Clipped = true
	}
	if len(c.Steps) > 0 && step.Kind == PlainStep {
		last := &c.Steps[len(c.Steps)-1]
		if last.Kind == PlainStep && len(last.Text) < maxJoinedText {
			last.Text += "\n" + step.Text
			last.Clipped = step.Clipped
			return
		}
	}
	c.Steps = append(c.Steps, step)
}

func (c *Conversation) isFull() bool {
	size := 0
	for _, step := range c.Steps {
		if step.Kind != OutputStep { // The dashboard collapses a tool's output, so that does not fill the screen.
			size += len(step.Text)
		}
	}
	return len(c.Steps) >= enoughSteps || size >= enoughText
}

// skipLongEntry returns a page with a note in place of an entry that is too long for the largest window. end is the
// offset at which that entry ends.
func skipLongEntry(file *os.File, end int64) (Conversation, error) {
	// Search backwards for the start of the entry.
	start := end - maxWindow
	buffer := make([]byte, minWindow)
	for start > 0 {
		chunk := buffer[:min(start, minWindow)]
		start -= int64(len(chunk))
		if _, err := file.ReadAt(chunk, start); err != nil {
			return Conversation{}, err
		}
		if newline := bytes.LastIndexByte(chunk, '\n'); newline >= 0 {
			start += int64(newline) + 1
			break
		}
	}
	note := fmt.Sprintf("An entry of %d MiB is too long to show here. `vivarium task log` prints it.", (end-start)>>20)
	return Conversation{Steps: []Step{{Kind: NoteStep, Text: note}}, Start: start}, nil
}
