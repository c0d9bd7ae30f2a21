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

	"github.com/vivarium-sandbox/vivarium/internal/project"
	"github.com/vivarium-sandbox/vivarium/internal/task"
)

// This file puts a run's result on the remote. The branch and the record go in one atomic push, which makes
// the record's ref only if there is none. So of any number of tries, alive at once or not, one delivers.

const pushPatience = 10 * time.Minute

func (j *Job) pushLive(ctx context.Context, t project.Task, always bool) error {
	transcript := transcriptOf(t)
	if transcript == j.record.transcript && !always {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	j.record.transcript = transcript
	commit, err := j.record.commit(ctx, j.repo)
	if err == nil {
		_, err = j.repo.Run(ctx, "push", "--quiet", "--", j.Order.Remote, "+"+commit+":"+recordsOf(j.Order.ID)+liveRecord)
	}
	if err != nil {
		j.log.Warn("the transcript is not pushed", "error", err)
	}
	return err
}

// deliver tries for a while, since the work has no other copy. If all fails, that stays on this host.
func (j *Job) deliver(ctx context.Context) (Status, error) {
	const leanAt, mostRejections, longestPause = 4, 8, 30 * time.Second
	ctx, cancel := context.WithTimeout(ctx, pushPatience)
	defer cancel()
	o, branch := j.Order, j.Order.Branch
	for i, note := range j.record.Outcome.Notes {
		j.record.Outcome.Notes[i] = strings.ReplaceAll(note, " "+o.Branch+".", " "+o.sidePrefix())
		j.record.transcript = strings.ReplaceAll(j.record.transcript, note, j.record.Outcome.Notes[i])
	}
	var err error
	for rejections, pause := 0, time.Second/4; rejections < mostRejections && ctx.Err() == nil; pause = min(2*pause, longestPause) {
		if err = j.push(ctx, branch); err == nil {
			_, _ = j.repo.Run(ctx, "push", "--quiet", "--", o.Remote, ":"+recordsOf(o.ID)+liveRecord) // there may be none
			return j.record.Status, nil
		}
		j.log.Warn("the result is not pushed", "error", err)
		if records, _ := fetchRecords(ctx, j.repo, o); records[o.Run].Status.Finished() {
			return records[o.Run].statusFor(o), nil
		}
		if outcome := &j.record.Outcome; strings.Contains(err.Error(), "rejected]") {
			switch rejections++; rejections {
			case 1: // somebody has pushed to the branch meanwhile, or the remote does not let it be replaced
				branch, outcome.Notes = o.spareBranch(), append(outcome.Notes, "the remote did not take branch "+o.Branch)
			case leanAt: // it may have found a secret in the transcript
				j.record.transcript, outcome.Notes = task.Clip(j.record.transcript, 0), append(outcome.Notes, "the remote did not take the transcript")
			}
		}
		time.Sleep(pause)
	}
	kept := filepath.Join(j.host.Dir, "kept", filepath.Base(j.repo.WorkTree))
	if failure := errors.Join(os.MkdirAll(filepath.Dir(kept), 0o700), os.Rename(j.repo.Dir, kept)); failure != nil {
		return j.record.Status, errors.Join(err, failure)
	}
	status := j.record.Status
	status.State, status.Branch, status.Commit = task.Failed, "", ""
	status.Reason = fmt.Sprintf("worker %s could not push the result, and its log says why; branch %s is in its repository %s", j.host.Name, o.Branch, kept)
	return status, nil
}

// spareBranch gets a run's work if its own branch cannot.
func (o Order) spareBranch() string { return fmt.Sprint(o.Branch, ".run-", o.Run) }

// sidePrefix starts the names of a run's other branches. The guest chooses the rest.
func (o Order) sidePrefix() string { return o.spareBranch() + "." }

func (j *Job) push(ctx context.Context, branch string) error {
	o, status := j.Order, &j.record.Status
	var leases, specs []string
	// put sets a ref only if that is as expected, which with "" is absent.
	put := func(commit, ref, expected string) {
		leases, specs = append(leases, "--force-with-lease="+ref+":"+expected), append(specs, commit+":"+ref)
	}
	if status.Commit != "" {
		status.Branch = branch
		if branch != o.Branch {
			put(status.Commit, "refs/heads/"+branch, "")
		} else if put(status.Commit, "refs/heads/"+branch, j.tip); j.tip != "" && !o.Continues { // a retry sets the last run's work aside
			put(j.tip, fmt.Sprintf("refs/heads/%s.run-%d", branch, o.Run-1), "")
		}
		sides, err := j.repo.Run(ctx, "for-each-ref", "--format=%(objectname) %(refname)", "refs/heads/"+o.Branch+".*", "refs/heads/"+o.Branch+".*/**")
		if err != nil {
			return err
		}
		for line := range strings.Lines(sides) { // the task's other branches
			commit, ref, _ := strings.Cut(strings.TrimSpace(line), " ")
			put(commit, strings.Replace(ref, "refs/heads/"+o.Branch+".", "refs/heads/"+o.sidePrefix(), 1), "")
		}
	}
	record, err := j.record.commit(ctx, j.repo)
	if err == nil {
		put(record, finalRecord(o), "")
		_, err = j.repo.Run(ctx, slices.Concat([]string{"push", "--quiet", "--atomic"}, leases, []string{"--", o.Remote}, specs)...)
	}
	return err
}
