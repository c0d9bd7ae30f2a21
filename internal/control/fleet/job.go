package fleet

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/image/nix"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// openTimeout keeps a fetch that stalls from holding a task forever.
const openTimeout = 30 * time.Minute

// A Job is one worker's attempt at the run that an [Order] asks for. Each job has a git checkout of its own.
type Job struct {
	Order Order
	// Delivered is the run's final status, if an earlier attempt has already pushed the result.
	// Such a job must not be run, and its Size and StateDir are not set.
	Delivered *Status
	// Size is what the job's sandbox needs.
	Size Size
	// StateDir is the state directory of the job's sandbox.
	StateDir state.Dir

	host    *Host
	log     *slog.Logger
	repo    git.Repo
	project *project.Project
	sandbox *config.Sandbox
	// subscriptionDir is the state directory that holds the agent's login. It is nil if the agent uses an API key.
	subscriptionDir *state.Dir
	// remoteTip is the commit of the order's branch when the job was opened, or "" if the remote had no such branch.
	remoteTip string
	// record is what the job pushes to the remote about the run. It is filled in as the run goes on.
	record Record
	// notes are the worker's own remarks for the user. They are reported with the task's outcome.
	notes []string
}

// Open fetches the code that an order names, and checks the order against the host's policy.
// It always returns a job, and the caller must close that job even if Open fails.
func (h *Host) Open(ctx context.Context, order Order) (*Job, error) {
	j := &Job{Order: order, host: h, log: h.Log.With("task", order.ID), record: Record{Run: order.Run}}
	if err := order.validate(); err != nil {
		return j, PermanentError{err}
	}
	grants, accepted := h.Policy.grantsFor(order.Remote)
	if !accepted {
		return j, PermanentError{errors.New("its policy lacks this line:\nremote " + order.Remote)}
	}
	ctx, cancel := context.WithTimeout(ctx, openTimeout)
	defer cancel()

	dir := filepath.Join(h.workDir(), order.ID+"-"+strings.ToLower(rand.Text()[:6]))
	j.repo = git.Repo{Dir: dir + "/.git", WorkTree: dir}
	if err := h.clone(ctx, order.Remote, dir); err != nil {
		return j, RetryableError{err, "it could not fetch from the remote"}
	}
	records, err := fetchRecords(ctx, j.repo, order)
	if err != nil {
		return j, RetryableError{err, "it could not fetch the task's records"}
	}
	if record, ok := records[order.Run]; ok && record.Status.Finished() {
		status := record.validatedStatus(order)
		j.Delivered = &status
		return j, nil
	}

	if err := j.chooseStart(ctx, slices.Collect(maps.Values(records))); err != nil {
		return j, err
	}
	if err := j.checkOut(ctx); err != nil {
		return j, err
	}
	if err := j.loadSandbox(ctx, grants); err != nil {
		return j, err
	}
	if err := j.checkAtomicPush(ctx); err != nil {
		return j, err
	}
	if err := j.fetchLFS(ctx, j.startCommit()); err != nil {
		j.log.Warn("the task gets pointers in place of some Git LFS files", "error", err)
		j.notes = append(j.notes, "it had pointers in place of some Git LFS files; the log of worker "+h.Name+" says why")
	}
	return j, nil
}

// chooseStart checks that the task may write to the order's branch, and records the commit at which the run starts.
// earlier has the records of the task's earlier runs and attempts.
func (j *Job) chooseStart(ctx context.Context, earlier []Record) error {
	branch := j.Order.Branch
	if err := clone.CheckName(ctx, branch); err != nil {
		return PermanentError{err}
	}
	tip, err := j.repo.Resolve(ctx, "refs/remotes/origin/"+branch)
	if err != nil {
		return err
	}
	j.remoteTip = tip

	pushedByTask := slices.ContainsFunc(earlier, func(r Record) bool { return r.Status.Branch == branch })
	switch {
	case tip != "" && !pushedByTask:
		return PermanentError{fmt.Errorf("the remote has a branch %s already; pass another name to --branch", branch)}
	case j.Order.Continues && tip == "":
		return PermanentError{fmt.Errorf("the remote no longer has the branch %s to continue from", branch)}
	case j.Order.Continues:
		j.record.Status.From = tip
	default:
		j.record.Status.From = j.Order.From // If this is empty, the run starts at the order's commit.
	}
	return nil
}

// startCommit returns the commit from which the agent's work starts.
func (j *Job) startCommit() string { return cmp.Or(j.record.Status.From, j.Order.Commit) }

// checkOut checks out the order's commit, from which the sandbox's settings are then read. It does so even for a
// follow-up, whose agent starts from the task's branch. The settings must not come from that branch, because a guest
// may have changed vivarium.hcl there.
func (j *Job) checkOut(ctx context.Context) error {
	needed := []string{j.Order.Commit, j.startCommit()}
	if j.Order.EarlierWork != "" {
		needed = append(needed, j.Order.EarlierWork)
	}
	for _, commit := range needed {
		if !isPushed(ctx, j.repo, commit) {
			return PermanentError{
				fmt.Errorf("no branch or tag of the remote has commit %.12s; push it, and retry the task", commit),
			}
		}
	}
	if _, err := j.repo.Run(ctx, "checkout", "--quiet", "--detach", j.Order.Commit); err != nil {
		return err
	}

	// The checkout was cloned from the worker's mirror. The guest should see the remote's real address instead, which is
	// the address that the user knows.
	if _, err := j.repo.Run(ctx, "remote", "set-url", "--", "origin", j.Order.Remote); err != nil {
		return err
	}
	// Delete any local branch with the name of the order's branch, because the task creates its branch itself.
	_, err := j.repo.Run(ctx, "update-ref", "-d", "refs/heads/"+j.Order.Branch)
	return err
}

// isPushed reports whether a remote-tracking branch or a tag of a repository contains a commit.
func isPushed(ctx context.Context, repo git.Repo, commit string) bool {
	ref, _ := repo.Run(ctx, "for-each-ref", "--count=1", "--contains", commit, "refs/remotes", "refs/tags")
	return ref != ""
}

// Close removes the job's sandbox, its checkout, and the Nix GC root of its dev shell.
func (j *Job) Close(ctx context.Context) error {
	if j.repo.WorkTree == "" { // Open failed before it made a checkout
		return nil
	}
	removeErr := j.host.removeCheckout(ctx, j.repo.WorkTree)
	if j.sandbox == nil || j.sandbox.Devshell == "" {
		return removeErr
	}
	root, rootErr := nix.ShellRoot(j.sandbox.Dir, j.sandbox.Devshell)
	return errors.Join(removeErr, rootErr, os.RemoveAll(root))
}
