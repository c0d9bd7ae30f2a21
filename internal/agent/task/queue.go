package task

import (
	"context"
	"database/sql"
	"fmt"
	"path/filepath"
	"sync"

	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
)

// The files of a queue, in its sandbox's state directory.
const (
	// DatabaseFile is the SQLite database.
	DatabaseFile = "tasks.db"
	// DirName is the directory that has a subdirectory for each task.
	DirName = "tasks"
)

// A Queue holds a sandbox's tasks, and the record of its agents' model calls.
// Any number of processes may have the same queue open.
type Queue struct {
	// Warn tells the user who is waiting for `vivarium task run` that the host's disk is full. Such a warning could not be
	// written to the task's transcript.
	Warn func(string)
	// NeedsAttention is called when a task that this process runs has finished, or has asked a question. It must not
	// block.
	NeedsAttention func(*Task)

	stateDir      StateDir
	db            *sql.DB
	subscriptions sync.Map // the keys are of type *Subscription
}

// A StateDir is the state directory of the sandbox that a queue belongs to.
type StateDir interface {
	// Path returns the path of a file in the directory.
	Path(name string) string
	// Has reports whether the directory has a file.
	Has(name string) bool
	// Audit returns the sandbox's audit log.
	Audit() *audit.Log
	// KeeperAlive reports whether the sandbox has a keeper.
	KeeperAlive() bool
}

// Exists reports whether a state directory has a queue.
func Exists(stateDir StateDir) bool { return stateDir.Has(DatabaseFile) }

// Open returns the queue in a state directory, and creates the queue if need be. The directory must exist.
func Open(ctx context.Context, stateDir StateDir) (*Queue, error) {
	path := stateDir.Path(DatabaseFile)
	if err := createDatabase(ctx, path); err != nil {
		return nil, fmt.Errorf("opening %s: %w", path, err)
	}
	db, err := openDatabase(ctx, path)
	if err != nil {
		return nil, fmt.Errorf("opening %s: %w", path, err)
	}
	return &Queue{Warn: func(string) {}, NeedsAttention: func(*Task) {}, stateDir: stateDir, db: db}, nil
}

// With opens the queue in a state directory, calls use, and closes the queue. It does nothing if there is no queue.
func With(ctx context.Context, stateDir StateDir, use func(*Queue) error) error {
	if !Exists(stateDir) {
		return nil
	}
	q, err := Open(ctx, stateDir)
	if err != nil {
		return err
	}
	defer q.Close()
	return use(q)
}

// Close closes the queue's database. It does nothing if q is nil.
func (q *Queue) Close() error {
	if q == nil {
		return nil
	}
	return q.db.Close()
}

// Path returns the path of a file in a task's directory. If name is "", it returns the directory itself.
func (q *Queue) Path(id, name string) string {
	return filepath.Join(q.stateDir.Path(DirName), id, name)
}

// Clone returns the record of the workspace that a task was given, or nil if the task has no workspace.
func (q *Queue) Clone(id string) (*clone.Clone, error) { return clone.Load(q.Path(id, clone.DirName)) }

// Audit adds something that has happened to a task to the sandbox's audit log.
func (q *Queue) Audit(t *Task, action, subject string) {
	q.stateDir.Audit().Add(audit.Event{Kind: audit.Task, Agent: t.Agent, Task: t.ID, Action: action, Subject: subject})
}
