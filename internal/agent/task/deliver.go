package task

// This file brings a task's work from the guest to the host, however the task's run has ended.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
)

// deliveryErrorPrefix marks where a delivery's error starts within a task's error, so that a later delivery can remove
// that part. Stored errors contain the prefix, so it must not change.
const deliveryErrorPrefix = "delivering its work: "

// A delivery is the result of bringing a task's work to the host. A delivery can fail after some of its steps have
// succeeded, so each step adds its results to the delivery as it goes.
type delivery struct {
	// branch is the branch that has received the work, and commit is the branch's new tip.
	branch, commit string
	// patch is the path of the file that has the work, if the workspace is not a repository.
	patch string
	// savedID is the ID of the work in the state directory, if the work could not be put on a branch.
	savedID string
	notes   []string
	err     error
	// salvaged means that the host has all of the work in some form, although the delivery has failed.
	salvaged bool
}

// hostHasAllWork reports whether the guest's copy of the work can be deleted.
func (d *delivery) hostHasAllWork() bool { return d.err == nil || d.salvaged }

// deliver brings the task's work to the host. If that fails, it salvages what it can.
func (r *run) deliver(ctx context.Context) delivery {
	// If the work has been delivered already in order to verify it, that delivery is final. The agent controls the
	// configuration of the jail's git, so a second delivery could bring different work from what was verified.
	if r.checkedDelivery != nil {
		return *r.checkedDelivery
	}

	var d delivery
	d.err = r.tryDelivery(ctx, &d)
	if d.err == nil {
		return d
	}
	canSalvage := r.clone != nil && r.agents.Machine.Running()
	if !canSalvage {
		return d
	}

	d.err = fmt.Errorf(deliveryErrorPrefix+"%w", d.err)
	whereTheWorkIs := r.salvage(context.WithoutCancel(ctx), &d)
	d.err = hint.Wrap(d.err, whereTheWorkIs)
	return d
}

// tryDelivery kills the jail's processes, saves the agent's session, and fetches the work if there is a workspace.
func (r *run) tryDelivery(ctx context.Context, d *delivery) error {
	if r.jail == nil {
		return errors.New("its jail could not be opened")
	}
	notes, err := r.jail.EndPrograms(ctx)
	d.notes = notes
	if err != nil {
		return err
	}

	// The work matters more than the session, so this failure is only a note.
	if err := r.saveSession(ctx); err != nil {
		d.notes = append(d.notes, "a follow-up will not have the agent's session: "+err.Error())
	}

	if r.clone == nil {
		return nil
	}
	if r.task.control.Standalone {
		return r.fetchWorkWithRetries(ctx, d)
	}
	return r.fetchWork(ctx, d) // the sandbox keeps its disk, so the user can try again later
}

// fetchWorkWithRetries is [run.fetchWork] for a standalone task, which is a task of `vivarium task run`. Such a task's
// guest has the only copy of the work, and is about to be thrown away. So if the host's disk is full and the work has
// not been saved, fetchWorkWithRetries waits and tries again.
func (r *run) fetchWorkWithRetries(ctx context.Context, d *delivery) error {
	var fetchErr error
	err := clone.RetryWhileFull(ctx, r.queue.Warn, func() error {
		fetchErr = r.fetchWork(ctx, d)
		if d.salvaged { // The work is safe on the host, so stop retrying. fetchErr is still returned below.
			return nil
		}
		return fetchErr
	})
	if err != nil {
		return err
	}
	return fetchErr
}

// fetchWork collects the work from the jail, and puts it on the task's branch. If the work of a standalone task is
// collected but cannot be put on the branch, fetchWork saves the work for a later `vivarium pull`.
func (r *run) fetchWork(ctx context.Context, d *delivery) error {
	work, err := r.clone.Collect(ctx, r.agents.InJail(r.task.ID), r.jail.Work, r.maxWorkSize())
	if err != nil {
		return err
	}
	defer work.Close()

	pullErr := r.pullWork(ctx, d, work)
	unpullable := work.UnpullableDirs()
	if len(unpullable) > 0 {
		return errors.Join(pullErr, fmt.Errorf("%w in %s", clone.ErrNotInRepository, unpullable[0]))
	}
	if pullErr == nil {
		return nil
	}

	// Saved work is of use only if there will be a repository to pull it into. A plain workspace is not a repository.
	repositoryRemains := !r.task.control.Transient && !work.Plain()
	shouldSave := r.task.control.Standalone && repositoryRemains
	if !shouldSave {
		return pullErr
	}
	savedID, saveErr := work.Save(ctx, r.task.Branch)
	d.savedID = savedID
	d.salvaged = saveErr == nil
	return errors.Join(pullErr, saveErr)
}

// maxWorkSize returns how many bytes the host accepts from the guest, which is the size of the guest's disk.
func (r *run) maxWorkSize() int64 { return int64(r.agents.Sandbox().Disk) }

// pullWork puts collected work on the task's branch, or on a new branch if the task's branch cannot be moved.
// If the workspace is not a repository, pullWork also writes the work to a patch file.
func (r *run) pullWork(ctx context.Context, d *delivery, work *clone.Work) error {
	const maxSubjectLength = 72
	work.Author = r.task.control.Author
	work.Message = termtext.Summary(r.task.currentPrompt(), maxSubjectLength) + "\n\nVivarium-Task: " + r.task.ID
	branches, name, err := work.PullToUnique(ctx, r.task.Branch)
	if err != nil {
		return err
	}

	if work.Plain() {
		d.patch, err = savePatch(ctx, work, r.task.ID)
		if err != nil {
			return err
		}
	} else {
		// branches also covers nested repositories. The top repository always gets a branch, so the search cannot fail.
		top := slices.IndexFunc(branches, func(b clone.Branch) bool { return b.Name == name })
		d.commit = branches[top].Commit
	}

	d.branch = name
	d.notes = append(d.notes, work.Warnings(ctx, name, branches)...)
	if name != r.task.Branch {
		d.notes = append(d.notes,
			"branch "+r.task.Branch+" was left as it is, since it is checked out or has commits of yours")
	}
	return nil
}

// savePatch writes work to a patch file, and returns the file's path, or "" if the work has no changes.
func savePatch(ctx context.Context, work *clone.Work, id string) (string, error) {
	const withBinaryFiles = true
	patch, err := work.Patch(ctx, withBinaryFiles)
	if err != nil {
		return "", err
	}
	if patch == "" {
		return "", nil
	}
	return clone.KeepPatch(id, patch)
}

// salvage tries to keep the work after a failed delivery, and returns a hint that says where the work is. Its last
// resort is a rescue, which copies the jail's workspace to the host as plain files.
//
// Setting d.salvaged allows the guest's copy of the work to be deleted. So salvage sets it only if the host has
// everything in that copy, and another attempt at delivery could fetch nothing more.
func (r *run) salvage(ctx context.Context, d *delivery) string {
	const timeout = 5 * time.Minute
	id := r.task.ID
	if d.savedID != "" {
		return "its work is saved on the host; fix the cause, and run `vivarium pull " + id + "`"
	}
	if errors.Is(d.err, clone.ErrNothingLeft) { // The guest has no files, so deleting its copy loses nothing.
		d.salvaged = true
		r.pullEarlierWork(ctx, d)
		return ""
	}
	if !r.shouldRescue(d.err) {
		return r.notRescuedHint()
	}

	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	rescuedHint, err := clone.Rescue(ctx, r.agents.InJail(id), r.jail.Work, id, r.maxWorkSize())
	if err != nil {
		return r.notRescuedHint()
	}

	// In two cases, the host can never get more than the rescued files. The task may be standalone, and so get no second
	// delivery. Or the work may be outside any repository, where no delivery can fetch it.
	d.salvaged = r.task.control.Standalone || errors.Is(d.err, clone.ErrNotInRepository)
	if !d.salvaged {
		return r.notRescuedHint() + "; meanwhile " + rescuedHint
	}
	if d.branch == "" {
		r.pullEarlierWork(ctx, d)
	}
	return rescuedHint
}

// shouldRescue reports whether to copy the jail's workspace to the host as plain files after a failed delivery.
func (r *run) shouldRescue(deliveryErr error) bool {
	switch {
	case r.jail == nil:
		return false
	case r.task.control.Undelivered && !errors.Is(deliveryErr, clone.ErrNotInRepository):
		// This is a redelivery, and the first delivery has had its chance to make a copy. Work outside any repository is
		// still rescued, because no delivery can fetch it.
		return false
	case clone.IsDiskFull(deliveryErr) && !r.task.control.Standalone:
		return false // the host has no space for a copy, and the work is safe on the guest's disk
	default:
		return true
	}
}

// notRescuedHint tells the user what happens to the guest's copy of the work if the work has not been salvaged.
func (r *run) notRescuedHint() string {
	if r.task.control.Standalone {
		return "its files could not be copied out either"
	}
	id := r.task.ID
	return "its files stay on the guest's disk, in /run/vivarium/disk/jails/" + id +
		"; fix the cause, and run `vivarium pull " + id + "`"
}

// pullEarlierWork puts the work that the host had before this run on the task's branch. It is for a run that could
// deliver nothing new, because a follow-up still needs a branch to start from.
func (r *run) pullEarlierWork(ctx context.Context, d *delivery) {
	work, err := r.clone.Delivered(ctx, r.task.Branch)
	if err != nil {
		return
	}
	defer work.Close()
	_ = r.pullWork(ctx, d, work) // the task's error already says that its work is elsewhere
}
