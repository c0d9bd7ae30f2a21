package task

import (
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"
)

// TranscriptFile is the name of the transcript in each task's directory.
const TranscriptFile = "transcript.jsonl"

// transcriptVersion is the version of the transcript's format.
const transcriptVersion = 1

// An EntryType says what an [Entry] records. The values are stored.
type EntryType string

// The types of entry that hold the agent's output. They come from the guest, and so may say anything.
const (
	// EventEntry is a line of JSON in the agent's own format.
	EventEntry EntryType = "event"
	// StdoutEntry is any other line of the agent's standard output.
	StdoutEntry EntryType = "stdout"
	// StderrEntry is a line of the agent's standard error.
	StderrEntry EntryType = "stderr"
)

// The types of entry that the host adds.
const (
	// StartEntry starts a run. Its text is the prompt.
	StartEntry EntryType = "start"
	// QuestionEntry is a question that the agent has asked.
	QuestionEntry EntryType = "question"
	// AnswerEntry is the user's answer to a question.
	AnswerEntry EntryType = "answer"
	// NoteEntry is a remark by vivarium.
	NoteEntry EntryType = "note"
	// EndEntry ends a run. Its text is the task's error.
	EndEntry EntryType = "end"
)

// An Entry is one line of a transcript.
type Entry struct {
	Time  time.Time       `json:"time"`
	Type  EntryType       `json:"type"`
	Text  string          `json:"text,omitempty"`
	Event json.RawMessage `json:"event,omitempty"`

	// A [StartEntry] has the version of the transcript's format, and the kind of the agent.
	Version int    `json:"version,omitempty"`
	Kind    string `json:"kind,omitempty"`

	// An [EndEntry] has the task's final state, the agent's exit status, and the branch that has the work.
	State      State  `json:"state,omitempty"`
	ExitStatus *int   `json:"exit_status,omitempty"`
	Branch     string `json:"branch,omitempty"`
}

// A transcript appends the entries of one run to a task's transcript file.
// It ignores write errors, because a log is no reason for a run to fail.
type transcript struct {
	mu   sync.Mutex
	file *os.File
	// remaining is how many more bytes [transcript.addLimited] may write.
	remaining int
	// onWrite, if it is not nil, is called after each entry.
	onWrite func()
}

// openTranscript opens a transcript file for appending, and creates the file and its directory if need be.
func openTranscript(path string) (*transcript, error) {
	const maxGuestOutput = 256 << 20
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(path, os.O_CREATE|os.O_RDWR|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	terminateLastLine(file)
	return &transcript{file: file, remaining: maxGuestOutput}, nil
}

// terminateLastLine appends a line feed if the file's last line is incomplete, as it can be after a crash.
func terminateLastLine(file *os.File) {
	size, _ := file.Seek(0, io.SeekEnd)
	if size <= 0 {
		return
	}
	var last [1]byte
	if _, err := file.ReadAt(last[:], size-1); err != nil {
		return
	}
	if last[0] != '\n' {
		_, _ = file.WriteString("\n")
	}
}

// add appends an entry, however large the transcript is. If the guest controls how many such entries there are, use
// [transcript.addLimited] instead, so that the guest cannot fill the host's disk.
func (t *transcript) add(entry Entry) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.writeLocked(entry)
}

// addLimited appends an entry, unless this run has reached its size limit. It is for entries that the guest can produce
// endlessly, such as lines of output. Only the entries that addLimited writes count towards the limit.
func (t *transcript) addLimited(entry Entry) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.remaining <= 0 {
		return
	}
	t.remaining -= t.writeLocked(entry)
	if t.remaining <= 0 {
		const note = "the rest of this run's output is left out, as there is over 256 MiB of it"
		t.writeLocked(Entry{Type: NoteEntry, Text: note})
	}
}

// addEnd appends a finished task's notes, and then the entry that ends the run.
func (t *transcript) addEnd(task *Task) {
	for _, note := range task.Notes {
		t.add(Entry{Type: NoteEntry, Text: note})
	}
	t.add(Entry{
		Type:       EndEntry,
		Text:       task.Error,
		State:      task.State,
		ExitStatus: task.ExitStatus,
		Branch:     task.DeliveredBranch(),
	})
}

// writeLocked appends an entry with the current time, and returns the entry's size in bytes.
func (t *transcript) writeLocked(entry Entry) int {
	entry.Time = time.Now().UTC()
	line, err := json.Marshal(entry)
	if err != nil { // the entry's event is not valid JSON after all, so it is kept as plain text
		return t.writeLocked(Entry{Type: StdoutEntry, Text: string(entry.Event)})
	}
	_, _ = t.file.Write(append(line, '\n'))
	if t.onWrite != nil {
		t.onWrite()
	}
	return len(line)
}

// ClipTranscript shortens a transcript that has more than size bytes. It keeps the first entries that fit in size, and
// adds a note about the omission. If the transcript's last entry is an [EndEntry], ClipTranscript keeps that entry too.
func ClipTranscript(transcript string, size int) string {
	if len(transcript) <= size {
		return transcript
	}
	endOfWholeLines := strings.LastIndexByte(transcript[:size], '\n') + 1
	head := transcript[:endOfWholeLines]

	// The note gets the time of the EndEntry, or the zero time if the run has not ended. If the note had the current time,
	// every call would return different text, even though the entries that are kept have not changed.
	endLine, endTime := findEndEntry(transcript)
	note := Entry{Time: endTime, Type: NoteEntry, Text: "the rest of this run's transcript is left out"}
	noteLine, _ := json.Marshal(note) // an entry without an event can always be encoded
	return head + string(noteLine) + "\n" + endLine
}

// findEndEntry returns the last line of a transcript and the line's time, if that line is an [EndEntry].
// Otherwise it returns zero values.
func findEndEntry(transcript string) (string, time.Time) {
	start := strings.LastIndexByte(strings.TrimSuffix(transcript, "\n"), '\n') + 1
	line := transcript[start:]
	var entry Entry
	if err := json.Unmarshal([]byte(line), &entry); err != nil || entry.Type != EndEntry {
		return "", time.Time{}
	}
	return line, entry.Time
}
