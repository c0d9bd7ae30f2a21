package task

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/agent/driver"
	"github.com/vivarium-sandbox/vivarium/internal/sys/jsonl"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// Each line for the user starts with a prefix, so that no text from the guest can pass for another kind of line.
const (
	userPrefix     = "> " // a prompt or an answer
	messagePrefix  = "  "
	commandPrefix  = "$ "
	toolPrefix     = "* "
	outputPrefix   = "    "
	questionPrefix = "? "
	warningPrefix  = "! "
	endPrefix      = "= "
)

// A Progress reads a task's transcript as the transcript grows.
type Progress struct {
	path string
	// offset is where the first unread entry starts.
	offset int64
	// events interprets the events of the latest run. It is nil before the first [StartEntry].
	events *driver.Reader
	// out collects the lines for the user.
	out strings.Builder
}

// Progress returns a Progress that starts at the beginning of a task's transcript.
func (q *Queue) Progress(id string) *Progress { return &Progress{path: q.Path(id, TranscriptFile)} }

// Raw calls visit for each entry that has not been read yet, with the entry's line as it is stored.
func (p *Progress) Raw(visit func(line []byte) error) error {
	offset, err := jsonl.ReadLines(p.path, p.offset, visit)
	p.offset = offset
	return err
}

// Read calls visit for each entry that has not been read yet, with lines for the user that are safe to print.
// It skips the entries that have nothing to show.
func (p *Progress) Read(visit func(lines string) error) error {
	return p.Raw(func(line []byte) error {
		p.out.Reset()
		p.printEntry(line)
		if p.out.Len() == 0 {
			return nil
		}
		return visit(p.out.String())
	})
}

// DescribeTranscript returns the lines that [Progress.Read] would give for a whole transcript.
func DescribeTranscript(transcript string) string {
	var p Progress
	for line := range strings.Lines(transcript) {
		p.printEntry([]byte(line))
	}
	return p.out.String()
}

// Summary says in a sentence how a task has ended. reason and branch may be "".
func Summary(state State, reason, branch string) string {
	summary := string(state)
	if branch != "" {
		summary += ", on branch " + branch
	}
	if reason != "" {
		summary += ": " + reason
	}
	return summary
}

// printEntry describes one line of the transcript. It ignores a line that is not JSON, which a crash can leave.
func (p *Progress) printEntry(line []byte) {
	var entry Entry
	if err := json.Unmarshal(line, &entry); err != nil {
		return
	}

	// An agent's message may span several events, with lines of standard error between them. Any other type of entry ends
	// the message.
	if p.events != nil && entry.Type != EventEntry && entry.Type != StderrEntry {
		p.events.Flush()
	}

	switch entry.Type {
	case StartEntry:
		p.events = driver.NewReader(entry.Kind, p.printStep)
		p.print(userPrefix, entry.Text)
	case EventEntry:
		if p.events != nil {
			p.events.Read(entry.Event)
		}
	case StdoutEntry, StderrEntry:
		p.print(messagePrefix, entry.Text)
	case QuestionEntry:
		p.print(questionPrefix, entry.Text)
	case AnswerEntry:
		p.print(userPrefix, entry.Text)
	case NoteEntry:
		p.print(warningPrefix, entry.Text)
	case EndEntry:
		p.print(endPrefix, Summary(entry.State, entry.Text, entry.Branch))
	}
}

func (p *Progress) printStep(kind driver.StepKind, text string) {
	switch kind {
	case driver.Message:
		p.print(messagePrefix, text)
	case driver.Command:
		p.print(commandPrefix, text)
	case driver.Tool:
		p.print(toolPrefix, text)
	case driver.Output:
		p.printOutput(text)
	case driver.Warning:
		p.print(warningPrefix, text)
	}
}

// printOutput prints the start of what a command or a tool has returned.
func (p *Progress) printOutput(text string) {
	const (
		maxLines = 5
		maxWidth = 200
	)
	lines := strings.Split(text, "\n")
	for _, line := range lines[:min(len(lines), maxLines)] {
		p.print(outputPrefix, termtext.Summary(line, maxWidth))
	}
	if len(lines) > maxLines {
		p.print(outputPrefix, fmt.Sprintf("(%d more lines)", len(lines)-maxLines))
	}
}

// print makes text safe for a terminal, and adds it to p.out with a prefix on every line.
func (p *Progress) print(prefix, text string) {
	for line := range strings.SplitSeq(termtext.Plain(text), "\n") {
		p.out.WriteString(strings.TrimRight(prefix+line, " ") + "\n")
	}
}
