package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// A Fleet is the client's side of a fleet: the commands use it to queue, find and remove tasks.
type Fleet struct {
	Dispatcher
	Progress func(string)
	// UnreportedDir is a directory with an empty file for each task that was sent from this clone. The file is removed
	// once the task's result has been reported to the user. `task wait` without an ID waits for the tasks that still have
	// a file.
	UnreportedDir string
	// scratch holds the repositories into which each task's [Record] is fetched. It is created at the first use.
	scratch *hostfs.Scratch
}

// Close disconnects from the dispatcher and removes the fleet's temporary files. It may be called only once.
func (f *Fleet) Close() {
	f.Dispatcher.Close()
	// Closing a nil scratch does nothing. If Close fails, hostfs.SweepScratch removes the files later.
	_ = f.scratch.Close()
}

// Add queues a new task.
func (f *Fleet) Add(ctx context.Context, order Order) (Run, error) {
	order.ID = cmp.Or(order.ID, task.NewID())
	order.Created = time.Now()
	order.Branch = cmp.Or(order.Branch, clone.BranchPrefix+order.ID)
	return f.queueNextRun(ctx, order)
}

// queueNextRun increments order.Run, which is 0 for a new task, and queues the order.
func (f *Fleet) queueNextRun(ctx context.Context, order Order) (Run, error) {
	order.Version = Version
	if order.needsExtendedVersion() {
		order.Version = extendedVersion
	}
	order.Run++
	if err := order.validate(); err != nil {
		return Run{}, err
	}
	if err := f.Start(ctx, order); err != nil {
		return Run{}, err
	}
	f.markUnreported(order.ID)
	return Run{Order: order, Status: Status{State: task.Queued}}, nil
}

// Rerun queues another run of a finished task. With a prompt, the new run is a follow-up that continues from
// the task's branch. Without a prompt, the new run is a retry of the task's last prompt.
func (f *Fleet) Rerun(ctx context.Context, r Run, prompt string) (Run, error) {
	order := r.Order
	if !r.Status.Finished() {
		return r, hint.Wrap(fmt.Errorf("task %s has not finished", order.ID), "wait for it, answer it or cancel it")
	}
	isFollowUp := prompt != ""
	leftBranch := r.Status.Commit != ""

	switch {
	case isFollowUp && !leftBranch:
		return r, hint.Wrap(fmt.Errorf("the last run of task %s left no branch", order.ID),
			"run it again with `vivarium task retry --fleet "+order.ID+"`")
	case isFollowUp:
		order.Prompts = append(slices.Clip(order.Prompts), prompt)
		order.Continues = true
		order.EarlierWork = ""
		order.Branch = r.Status.Branch
	case leftBranch: // A retry starts where the last run started, and not from that run's work.
		order.Continues = false
		order.From = r.Status.From
		order.Branch = r.Status.Branch
	}
	// A retry of a run that left no branch repeats the order unchanged.
	return f.queueNextRun(ctx, order)
}

// Reply answers a task's open question.
func (f *Fleet) Reply(ctx context.Context, r Run, answer string) (Run, error) {
	if r.Status.State != task.Waiting {
		return r, fmt.Errorf("task %s has no open question: it is %s", r.Order.ID, r.Status.State)
	}
	if len(answer) > maxTextSize {
		return r, errors.New("on a fleet, an answer may have at most 100 KiB")
	}
	r.Status.State = task.Running
	return r, f.Answer(ctx, r.Order.ID, Answer{Tries: r.Status.Tries, Asked: r.Status.Asked, Text: answer})
}

// Records fetches from the remote the [Record] of a task's last run, and the transcripts of all the task's runs, joined
// in order. The record is empty if that run has not pushed one.
func (f *Fleet) Records(ctx context.Context, r Run) (last Record, transcript string, err error) {
	if r.neverStarted() {
		return Record{}, "", nil
	}
	repo, err := f.scratchRepo(ctx, r.Order)
	if err != nil {
		return Record{}, "", err
	}

	records, err := fetchRecords(ctx, repo, r.Order)
	if err != nil {
		err = hint.Wrap(fmt.Errorf("fetching the record of task %s: %w", r.Order.ID, err),
			"you need permission to read "+r.Order.Remote)
	}
	for _, run := range slices.Sorted(maps.Keys(records)) {
		transcript += records[run].transcript
	}
	return records[r.Order.Run], transcript, err
}

// Forget removes a finished task and its records. The task's branches stay on the remote.
func (f *Fleet) Forget(ctx context.Context, r Run) error {
	if !r.Status.Finished() {
		return hint.Wrap(fmt.Errorf("task %s has not finished", r.Order.ID), "cancel it, or pass --force")
	}
	f.MarkReported(r.Order.ID)
	if r.neverStarted() { // there are no records to delete
		return f.Remove(ctx, r.Order.ID)
	}

	repo, err := f.scratchRepo(ctx, r.Order)
	if err != nil {
		return err
	}
	if err := deleteRecords(ctx, repo, r.Order); err != nil {
		return fmt.Errorf("removing the records of task %s: %w", r.Order.ID, err)
	}
	return f.Remove(ctx, r.Order.ID)
}

// scratchRepo returns a bare repository into which an order's records can be fetched. It lasts until [Fleet.Close].
func (f *Fleet) scratchRepo(ctx context.Context, order Order) (git.Repo, error) {
	if err := order.validate(); err != nil {
		return git.Repo{}, err
	}
	if f.scratch == nil {
		scratch, err := hostfs.NewScratch()
		if err != nil {
			return git.Repo{}, err
		}
		f.scratch = scratch
	}

	// The repository must use the same hash function as the remote. The length of a commit's ID shows which that is.
	const sha1Length = 40
	format := "sha256"
	if len(order.Commit) == sha1Length {
		format = "sha1"
	}
	repo := git.Repo{Dir: filepath.Join(f.scratch.Dir, format)}
	if _, err := os.Stat(repo.Dir); err == nil {
		return repo, nil
	}
	_, err := repo.Run(ctx, "init", "--quiet", "--bare", "--template=", "--object-format="+format)
	return repo, err
}
