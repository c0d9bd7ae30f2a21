package task

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
)

// A Spec describes a task to add.
type Spec struct {
	Agent, Prompt string
	Priority      int
	// Branch is where the task's work goes. If it is "", the branch is named for the task's ID.
	Branch string
	// Verify, Group and After are as in [Task].
	Verify       []string
	Group, After string

	// The fields below are for a task that is also tracked outside this queue, such as a fleet's task.

	// ID is the task's ID. If it is "", the task gets a new ID.
	ID string
	// EarlierPrompts holds the prompts of the turns before this turn.
	EarlierPrompts []string
	// From is the commit that the earlier turns have led to.
	From string
	// EarlierWork is set for a rebase. It is the commit with the task's work so far, which the guest gets besides From.
	EarlierWork string
	// Transient means that the repository is deleted after the task, so saving work for a later pull would be useless.
	Transient bool
}

// A Workspace is the workspace on the host. A new task gets a copy of the workspace as it is at that moment.
type Workspace struct {
	// Source is the workspace's directory, or "" if the sandbox has no workspace.
	Source string
	Rules  *pathrule.Rules
	Author config.Git
}

// A Draft is a new task that is not in the database yet, but that already has its copy of the workspace. A command
// makes the draft before it boots a sandbox, and stores the draft once the task can run.
type Draft struct {
	queue *Queue
	task  *Task
	spec  Spec
	// lock is held until the draft is stored or discarded. It tells other processes that the draft is in use.
	lock *os.File
	// stored means that the task's directory belongs to a task in the database.
	stored bool
}

// NewDraft checks the branch of a new task, and captures the workspace as it is now.
// The caller must call [Draft.Discard], whether or not it stores the draft.
func (q *Queue) NewDraft(ctx context.Context, spec Spec, tree Workspace) (*Draft, error) {
	turns := append(slices.Clip(spec.EarlierPrompts), spec.Prompt)
	t := &Task{
		ID:       cmp.Or(spec.ID, NewID()),
		Agent:    spec.Agent,
		Priority: spec.Priority,
		Prompt:   turns[0],
		Verify:   spec.Verify,
		Group:    spec.Group,
		After:    spec.After,
		Created:  time.Now(),
		control:  control{Author: tree.Author},
	}
	if len(turns) > 1 {
		t.FollowUps = turns[1:]
	}
	if tree.Source == "" && spec.Branch != "" {
		return nil, errors.New("the sandbox has no workspace, and so its tasks have no branch")
	}

	q.DraftIDs(ctx) // called for its side effect: it deletes the drafts of commands that were killed
	lock, err := hostfs.Lock(ctx, filepath.Join(q.draftLocksDir(), t.ID), nil)
	if err != nil {
		return nil, err
	}
	draft := &Draft{queue: q, task: t, spec: spec, lock: lock}
	if tree.Source == "" {
		return draft, nil
	}
	t.Branch = cmp.Or(spec.Branch, clone.BranchPrefix+t.ID)
	if err := draft.capture(ctx, tree); err != nil {
		draft.Discard()
		return nil, err
	}
	return draft, nil
}

// capture records the files that the task will start from.
func (d *Draft) capture(ctx context.Context, tree Workspace) error {
	// The branch is checked here only in order to fail early. The deciding check is made when the draft is stored.
	err := transact(ctx, d.queue.db, func(tx *sql.Tx) error { return d.queue.checkBranchFree(tx, d.spec.Branch) })
	if err != nil {
		return err
	}
	if d.spec.After != "" {
		return d.captureParent(ctx)
	}
	record, err := clone.Prepare(ctx, d.queue.Path(d.task.ID, clone.DirName), tree.Source, tree.Rules)
	if err != nil {
		return err
	}
	if err := record.CheckBranch(ctx, d.task.Branch); err != nil {
		return err
	}
	topRepo := record.Repos[0] // The workspace itself comes before any repository that is nested in it.
	topRepo.Start = d.spec.From
	topRepo.Earlier = d.spec.EarlierWork
	return record.Freeze(ctx, tree.Author)
}

// SameTree reports whether two drafts of one queue have captured the same files.
func (d *Draft) SameTree(other *Draft) bool {
	own, _ := d.queue.Clone(d.ID())
	others, _ := d.queue.Clone(other.ID())
	if own == nil || others == nil { // The sandbox has no workspace.
		return own == others
	}
	return own.SameFiles(others)
}

// ID returns the ID that the task will have.
func (d *Draft) ID() string { return d.task.ID }

// Discard deletes the draft's files, unless the draft has been stored. It does nothing if d is nil.
func (d *Draft) Discard() {
	if d == nil || d.stored {
		return
	}
	_ = os.RemoveAll(d.queue.Path(d.task.ID, "")) // whatever is left goes when the sandbox is destroyed
	releaseDraftLock(d.lock)
}

// draftLocksDir has a lock file for each draft, named by the task's ID.
func (q *Queue) draftLocksDir() string { return q.stateDir.Path("drafts") }

func releaseDraftLock(lock *os.File) {
	_ = os.Remove(lock.Name()) // if the file stays, DraftIDs removes it later
	_ = lock.Close()
}

// DraftIDs returns the IDs of the drafts that running commands hold.
// If a command was killed before it could store or discard its draft, DraftIDs deletes that draft.
func (q *Queue) DraftIDs(ctx context.Context) []string {
	entries, _ := os.ReadDir(q.draftLocksDir()) // the directory is created with the first draft
	var ids []string
	for _, entry := range entries {
		id := entry.Name()
		lock, err := hostfs.TryLock(filepath.Join(q.draftLocksDir(), id))
		if err != nil { // A running command holds the lock.
			ids = append(ids, id)
			continue
		}
		// The command has died. If it stored the task first, the directory now belongs to that task, and must stay.
		if _, err := q.Get(ctx, id); errors.Is(err, ErrNoTask) {
			_ = os.RemoveAll(q.Path(id, ""))
		}
		releaseDraftLock(lock)
	}
	return ids
}

// Enqueue stores the task for the sandbox's keeper to run.
func (d *Draft) Enqueue(ctx context.Context) (*Task, error) {
	d.task.State = Queued
	if err := d.store(ctx); err != nil {
		return nil, err
	}
	return d.task, nil
}

// StoreStandalone stores a task that the calling process will run itself, as `vivarium task run` does. The task is
// stored as running, so that no keeper takes it. The caller runs the task, and then closes the returned lock.
func (d *Draft) StoreStandalone(ctx context.Context) (*Task, *os.File, error) {
	d.task.State = Running
	d.task.control.Standalone = true
	d.task.control.Transient = d.spec.Transient

	lock, err := hostfs.TryLock(d.queue.Path(d.task.ID, runLockFile))
	if err != nil {
		return nil, nil, err
	}
	if err := d.store(ctx); err != nil {
		return nil, nil, errors.Join(err, lock.Close())
	}
	return d.task, lock, nil
}

func (d *Draft) store(ctx context.Context) error {
	q := d.queue
	err := transact(ctx, q.db, func(tx *sql.Tx) error {
		if err := q.checkBranchFree(tx, d.spec.Branch); err != nil {
			return err
		}
		return storeTask(tx, d.task)
	})
	if err != nil {
		return err
	}
	d.stored = true
	releaseDraftLock(d.lock)
	q.Audit(d.task, "added", d.task.Prompt)
	return nil
}

// checkBranchFree refuses a branch that an unfinished task is going to create. It runs in the transaction that
// stores the new task, so two commands cannot both take the same name.
func (q *Queue) checkBranchFree(tx *sql.Tx, branch string) error {
	if branch == "" {
		return nil
	}
	others, err := queryTasksTx(tx, "WHERE state IN (?, ?, ?) AND task ->> 'branch' = ?", Queued, Running, Waiting, branch)
	if err != nil {
		return err
	}
	for _, other := range others {
		q.reconcile(other)
		if !other.Finished() {
			return hint.Wrap(fmt.Errorf("the branch %s belongs to task %s", branch, other.ID), "pass another name to --branch")
		}
	}
	return nil
}
