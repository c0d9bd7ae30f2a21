package overview

import (
	"context"
	"fmt"
	"hash/fnv"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
)

// This file notices changes. It compares stamps, which are short texts that are cheap to compute and that change with
// the state. It does not listen to the keepers, because many changes happen without a keeper: `vivarium run` and
// `vivarium task run` have none, and commands change the state of a stopped sandbox.

const watchInterval = 400 * time.Millisecond

// An EventType says what has changed. The values appear in the HTTP API.
type EventType string

// The types of event.
const (
	// Ready is the first event. Every later change causes another event.
	Ready EventType = "ready"
	// SandboxChanged means that a sandbox has appeared, has disappeared, or has a new state.
	SandboxChanged EventType = "sandbox"
	// TasksChanged means that something in a sandbox's queue has changed, or that a model call was recorded.
	TasksChanged EventType = "tasks"
	// TaskChanged means that a task has started, has asked a question, or has ended.
	TaskChanged EventType = "task"
	// TranscriptGrew means that a task's transcript has a new entry.
	TranscriptGrew EventType = "transcript"
	// HostsChanged means that a guest has started or stopped waiting for permission to reach a server.
	HostsChanged EventType = "hosts"
	// HeldChanged means that a sandbox's held files have changed.
	HeldChanged EventType = "held"
)

// An Event tells a client what to read again. It does not carry the change itself.
type Event struct {
	Type    EventType `json:"type"`
	Sandbox string    `json:"sandbox_id,omitempty"`
	Task    string    `json:"task,omitempty"`
}

// stamps maps each event to a text that changes whenever the event should be sent.
type stamps map[Event]string

// hasActiveTask reports whether a task of the sandbox was running or waiting when the stamps were read. Only such tasks
// have stamps of their own.
func (s stamps) hasActiveTask(sandboxID string) bool {
	for event := range s {
		if event.Sandbox == sandboxID && event.Type == TaskChanged {
			return true
		}
	}
	return false
}

// Watch calls send for each change, until ctx is cancelled or send fails.
func (o *Overview) Watch(ctx context.Context, send func(Event) error) error {
	last, err := o.readStamps(ctx, nil /* last */)
	if err != nil {
		return err
	}
	if err := send(Event{Type: Ready}); err != nil {
		return err
	}

	for {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(watchInterval):
		}
		current, err := o.readStamps(ctx, last)
		if err != nil {
			return err
		}
		// A stamp that has appeared or disappeared is a change too, so look at the events of both readings.
		union := maps.Clone(last)
		maps.Copy(union, current)
		for event := range union {
			if last[event] == current[event] {
				continue
			}
			if err := send(event); err != nil {
				return err
			}
		}
		last = current
	}
}

func (o *Overview) readStamps(ctx context.Context, last stamps) (stamps, error) {
	session, err := o.Open()
	if err != nil {
		return nil, err
	}
	defer session.Close()

	each := make([]stamps, len(session.Sandboxes))
	session.Each(ctx, func(i int, sandbox *Sandbox) error {
		each[i] = sandbox.readStamps(ctx, last)
		return nil
	})
	all := stamps{}
	for _, own := range each {
		maps.Copy(all, own)
	}
	return all, nil
}

func (s *Sandbox) readStamps(ctx context.Context, last stamps) stamps {
	status := s.Status(ctx)
	tasksEvent := Event{Type: TasksChanged, Sandbox: s.ID}
	current := stamps{
		{Type: SandboxChanged, Sandbox: s.ID}: string(status.State),
		{Type: HostsChanged, Sandbox: s.ID}:   fmt.Sprint(s.PendingHosts()),
		{Type: HeldChanged, Sandbox: s.ID}:    stampOfTree(s.Dir.Path(state.HeldDir)),
		tasksEvent:                            string(status.State) + stampOfDatabase(s.Dir.Path(task.DatabaseFile)),
	}

	// Open the task database only if it has changed, or if a task was active: its transcript can grow without a write to
	// the database.
	databaseChanged := current[tasksEvent] != last[tasksEvent]
	if !databaseChanged && !last.hasActiveTask(s.ID) {
		return current
	}
	active, _ := s.Tasks.ListIn(ctx, s.Dir, task.Filter{States: []task.State{task.Running, task.Waiting}})
	for _, t := range active.Tasks {
		current[Event{Type: TaskChanged, Sandbox: s.ID, Task: t.ID}] = string(t.State) + t.Question
		current[Event{Type: TranscriptGrew, Sandbox: s.ID, Task: t.ID}] = stampOfFile(t.Transcript)
	}
	return current
}

// stampOfDatabase changes after each write to a SQLite database. A read of the database does not change the stamp.
func stampOfDatabase(path string) string { return stampOfFile(path) + stampOfFile(path+"-wal") }

// stampOfFile changes after each write to a file. It is "" for a file that is missing or empty.
func stampOfFile(path string) string {
	info, err := os.Stat(path)
	if err != nil || info.Size() == 0 {
		return ""
	}
	// A database file changes before the write is committed, so a client may read too early. isRecent makes the stamp
	// change once more after a second, and the client then reads again.
	isRecent := time.Since(info.ModTime()) < time.Second
	return fmt.Sprint(info.Size(), info.ModTime().UnixNano(), isRecent)
}

// stampOfTree changes whenever a file below a directory does. It looks at a limited number of files, because a guest
// decides how many there are.
func stampOfTree(dir string) string {
	remaining := 5000
	hash := fnv.New64a()
	_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		remaining--
		if err != nil || remaining < 0 {
			return fs.SkipAll
		}
		if info, err := entry.Info(); err == nil {
			_, _ = fmt.Fprint(hash, path, info.Size(), info.Mode(), info.ModTime().UnixNano())
		}
		return nil
	})
	return fmt.Sprint(hash.Sum64())
}
