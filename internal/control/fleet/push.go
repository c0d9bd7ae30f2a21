package fleet

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// This file pushes a run's result to the remote. The branch and the run's [Record] go in one atomic push, which creates
// the record's ref only if that ref does not exist. So only one attempt at a run can deliver its result, even if
// several attempts run at the same time.

const (
	// deliveryTimeout is how long a worker keeps trying to push a result.
	deliveryTimeout = 10 * time.Minute
	// livePushTimeout limits one push of the live record, which is the record of a task that is still running.
	livePushTimeout = time.Minute
	// The delay between pushes of a result starts at firstPushDelay, and doubles up to maxPushDelay.
	firstPushDelay = time.Second / 2
	maxPushDelay   = 32 * time.Second
)

// A pushVariant is one form in which a result can be pushed.
type pushVariant struct {
	// toFallbackBranch pushes the work to [Order.fallbackBranch]. That helps if somebody has pushed to the task's
	// branch in the meantime, or if the remote does not let the branch be replaced.
	toFallbackBranch bool
	// withoutGuestText leaves out the text that the guest wrote. That helps if the remote rejects the push because it has
	// found a secret in that text.
	withoutGuestText bool
}

// pushVariants are tried in order. If the remote rejects a push, the worker moves on to the next variant. The later
// variants give something up, so the plain variant, {}, is tried several times in case the rejection is temporary.
var pushVariants = []pushVariant{
	{}, {}, {}, {}, {}, {},
	{toFallbackBranch: true},
	{withoutGuestText: true},
	{toFallbackBranch: true, withoutGuestText: true},
}

// fallbackBranch returns the branch that gets a run's work if the task's own branch cannot be pushed.
func (o Order) fallbackBranch() string { return fmt.Sprint(o.Branch, ".run-", o.Run) }

// sideBranchPrefix returns the prefix under which a run's side branches are pushed. Side branches are the branches that
// the guest has made besides the task's own branch. The guest chooses the rest of each name.
func (o Order) sideBranchPrefix() string { return o.fallbackBranch() + "." }

// checkAtomicPush refuses a remote that does not support atomic pushes. Such a remote could never take the result, so
// the check comes before the agent spends any money.
func (j *Job) checkAtomicPush(ctx context.Context) error {
	refspec := j.Order.Commit + ":" + j.Order.finalRecordRef()
	_, err := j.repo.Run(ctx, "push", "--quiet", "--atomic", "--dry-run", "--", j.Order.Remote, refspec)
	if err != nil && strings.Contains(err.Error(), "does not support --atomic") {
		return PermanentError{errors.New("the remote does not support atomic pushes, which a fleet needs; " +
			"give the task another remote with --remote")}
	}
	return nil // any other failure may be over by the time of the real push
}

// pushLive pushes the record of a running task. Unless force is set, it does so only if the transcript has changed.
func (j *Job) pushLive(ctx context.Context, t tasks.Task, force bool) error {
	transcript := readTranscript(t)
	if transcript == j.record.transcript && !force {
		return nil
	}
	j.record.transcript = transcript

	ctx, cancel := context.WithTimeout(ctx, livePushTimeout)
	defer cancel()
	commit, err := j.record.commit(ctx, j.repo)
	if err != nil {
		return err
	}
	_, err = j.repo.Run(ctx, "push", "--quiet", "--", j.Order.Remote, "+"+commit+":"+j.Order.liveRecordRef())
	return err
}

// deliver pushes the job's result, and returns the run's final status. The work has no other copy, so deliver
// keeps trying for up to deliveryTimeout. If no push succeeds, it keeps the job's repository on this host.
func (j *Job) deliver(ctx context.Context) (Status, error) {
	ctx, cancel := context.WithTimeout(ctx, deliveryTimeout)
	defer cancel()
	order := j.Order
	j.renameSideBranchesInNotes()

	variants := pushVariants
	delay := firstPushDelay
	branchHasMoved := false
	for ctx.Err() == nil {
		variant := variants[0]
		if branchHasMoved {
			variant.toFallbackBranch = true
		}
		status, err := j.pushResult(ctx, variant)
		if err == nil {
			// Delete the live record. The error is ignored, because the deletion fails if no live record was ever pushed.
			_, _ = j.repo.Run(ctx, "push", "--quiet", "--", order.Remote, ":"+order.liveRecordRef())
			return status, nil
		}
		j.log.Warn("the result is not pushed", "error", err)

		// The run may be delivered all the same: by another attempt, or by this push if only its reply was lost.
		records, _ := fetchRecords(ctx, j.repo, order)
		if records[order.Run].Status.Finished() {
			return records[order.Run].validatedStatus(order), nil
		}

		// Git says "stale info" if a ref does not have the value that --force-with-lease expects.
		if strings.Contains(err.Error(), "(stale info)") {
			branchHasMoved = true
		}
		wasRejected := strings.Contains(err.Error(), "rejected]") // matches both "[rejected]" and "[remote rejected]"
		// After any other error, the same variant is tried again.
		if wasRejected {
			variants = variants[1:]
		}
		if len(variants) == 0 {
			break
		}
		time.Sleep(delay)
		delay = min(2*delay, maxPushDelay)
	}
	return j.keepRepository()
}

// renameSideBranchesInNotes corrects the notes that tell the user about side branches. The notes use each branch's
// local name, BRANCH.NAME, but on the remote that branch is BRANCH.run-N.NAME. Each note is in the task's outcome and
// also in its transcript, so both are corrected.
func (j *Job) renameSideBranchesInNotes() {
	notes := j.record.Outcome.Notes
	for i, note := range notes {
		notes[i] = strings.ReplaceAll(note, " "+j.Order.Branch+".", " "+j.Order.sideBranchPrefix())
		j.record.transcript = strings.ReplaceAll(j.record.transcript, note, notes[i])
	}
}

// keepRepository moves the job's repository out of the checkout, so that [Job.Close] does not remove it. It returns a
// failed status that says where the work is.
func (j *Job) keepRepository() (Status, error) {
	const reason = "it could neither push the result nor keep it"
	status := j.record.Status
	kept := j.keptPath()
	if err := os.MkdirAll(filepath.Dir(kept), 0o700); err != nil {
		return status, RetryableError{err, reason}
	}
	if err := os.Rename(j.repo.Dir, kept); err != nil {
		return status, RetryableError{err, reason}
	}

	status.State = task.Failed
	status.Commit = ""
	status.Reason = fmt.Sprintf("worker %s could not push the result, and its log says why; "+
		"branch %s is in its repository %s", j.host.Name, j.Order.Branch, kept)
	return status, nil
}

// keptPath returns where the job's repository is kept if its work cannot be pushed.
func (j *Job) keptPath() string {
	return filepath.Join(j.host.Dir, "kept", filepath.Base(j.repo.WorkTree))
}

// pushResult makes one atomic push of the job's branches and its final record, and returns the status in that record.
func (j *Job) pushResult(ctx context.Context, variant pushVariant) (Status, error) {
	record, err := j.finalRecord(variant)
	if err != nil {
		return Status{}, err
	}

	var updates []refUpdate
	if record.Status.Commit != "" {
		if err := j.pushLFS(ctx, record.Status.Commit); err != nil {
			return Status{}, err
		}
		sideUpdates, err := j.sideBranchUpdates(ctx)
		if err != nil {
			return Status{}, err
		}
		updates = append(j.branchUpdates(record.Status), sideUpdates...)
	}

	commit, err := record.commit(ctx, j.repo)
	if err != nil {
		return Status{}, err
	}
	// This update expects no earlier value, so the whole push fails if another attempt has delivered the run.
	updates = append(updates, refUpdate{ref: j.Order.finalRecordRef(), commit: commit})
	return record.Status, pushAtomically(ctx, j.repo, j.Order.Remote, updates)
}

// finalRecord returns a copy of the job's record, adjusted for a variant of the push. If the variant leaves out the
// transcript, finalRecord saves the transcript on this host.
func (j *Job) finalRecord(variant pushVariant) (Record, error) {
	record := j.record
	record.Outcome.Notes = slices.Clone(record.Outcome.Notes)

	hasWork := record.Status.Commit != ""
	switch {
	case hasWork && variant.toFallbackBranch:
		record.Status.Branch = j.Order.fallbackBranch()
		record.Outcome.Notes = append(record.Outcome.Notes, "the remote did not take branch "+j.Order.Branch)
	case hasWork:
		record.Status.Branch = j.Order.Branch
	}
	if !variant.withoutGuestText {
		return record, nil
	}

	kept := j.keptPath() + ".jsonl"
	if err := hostfs.WriteFile(kept, []byte(record.transcript)); err != nil {
		return Record{}, err
	}
	record.transcript = ""
	record.Outcome.Result = ""
	record.Outcome.Error = ""
	if record.Outcome.Verification != nil {
		redacted := *record.Outcome.Verification // a copy, because j.record has the same pointer
		redacted.Output = ""
		record.Outcome.Verification = &redacted
	}
	record.Outcome.Notes = append(record.Outcome.Notes,
		fmt.Sprintf("the remote did not take the transcript, which worker %s has in %s", j.host.Name, kept))
	return record, nil
}

// A refUpdate sets a ref of the remote to a commit, but only if the ref has the expected value.
type refUpdate struct {
	ref    string
	commit string
	// expected is the ref's present commit, or "" if the ref must not exist.
	expected string
}

// branchUpdates returns the updates that put a run's work on the branch that its status names.
func (j *Job) branchUpdates(status Status) []refUpdate {
	ref := "refs/heads/" + status.Branch
	isFallback := status.Branch != j.Order.Branch
	if isFallback {
		return []refUpdate{{ref: ref, commit: status.Commit}}
	}

	updates := []refUpdate{{ref: ref, commit: status.Commit, expected: j.remoteTip}}
	// A retry or a rebase replaces the branch, so the previous run's work is saved on a branch of its own.
	replacesBranch := j.remoteTip != "" && !j.Order.Continues
	if replacesBranch {
		updates = append(updates, refUpdate{ref: fmt.Sprintf("%s.run-%d", ref, j.Order.Run-1), commit: j.remoteTip})
	}
	return updates
}

// sideBranchUpdates returns the updates that create the task's side branches on the remote. The local branch
// BRANCH.NAME becomes BRANCH.run-N.NAME there.
func (j *Job) sideBranchUpdates(ctx context.Context) ([]refUpdate, error) {
	localPrefix := "refs/heads/" + j.Order.Branch + "."
	remotePrefix := "refs/heads/" + j.Order.sideBranchPrefix()
	listed, err := j.repo.Run(ctx,
		"for-each-ref", "--format=%(objectname) %(refname)", localPrefix+"*", localPrefix+"*/**")
	if err != nil {
		return nil, err
	}

	var updates []refUpdate
	for line := range strings.Lines(listed) {
		commit, ref, _ := strings.Cut(strings.TrimSpace(line), " ")
		updates = append(updates, refUpdate{ref: strings.Replace(ref, localPrefix, remotePrefix, 1), commit: commit})
	}
	return updates, nil
}

// pushAtomically makes either all of the updates or none.
func pushAtomically(ctx context.Context, repo git.Repo, remote string, updates []refUpdate) error {
	args := []string{"push", "--quiet", "--atomic"}
	for _, update := range updates {
		args = append(args, "--force-with-lease="+update.ref+":"+update.expected)
	}
	args = append(args, "--", remote)
	for _, update := range updates {
		args = append(args, update.commit+":"+update.ref)
	}
	_, err := repo.Run(ctx, args...)
	return err
}
