package task

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/clone"
	"github.com/vivarium-sandbox/vivarium/internal/text"
)

// This file brings a task's work to the host, however its run has ended.

// conclude stores the end of a run that failure, if it is not nil, has cut short.
func (r *run) conclude(ctx context.Context, failure error) error {
	const patience = 15 * time.Minute // the agent can make its own git hang
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var got delivery
	if r.task.control.Begun {
		got = r.deliver(ctx)
		failure = errors.Join(failure, got.err)
	}
	if failure != nil && !r.crew.Machine.Running() {
		return errGone
	}
	told := false
	store := func(t *Task) {
		t.Branch, t.Commit, t.Patch, t.Notes = cmp.Or(got.branch, t.Branch), got.commit, got.patch, got.notes
		t.finish(failure)
		t.control.Undelivered, t.control.Unseen = got.err != nil && !got.rescued && !t.control.Alone, t.Finished() && !t.control.Alone && !t.control.Cancel
		// Whoever sees that it has finished finds the transcript whole.
		if t.State != Queued && !told {
			told = true
			r.transcript.end(t)
			r.Note(t, string(t.State), t.Error)
		}
	}
	// The host's disk may be full for a while.
	for err := r.update(store); err != nil; err = r.update(store) {
		if !r.crew.Machine.Running() || Pause(ctx) != nil {
			return err // the work stays on the disk, and the next start fetches it again
		}
	}
	if r.jail != nil {
		_ = r.jail.Close(ctx, got.err == nil || got.rescued) // what is left goes with the disk, or with the task's next run
	}
	return nil
}

func (t *Task) finish(failure error) {
	end, _ := errors.AsType[ending](failure)
	t.State, t.Question, t.Ended = cmp.Or(t.control.Verdict, end.state, Failed), "", time.Now()
	switch {
	case !t.control.Begun && t.State == Interrupted: // it has done nothing, and so can start again
		t.State, t.Ended = Queued, time.Time{}
	case failure != nil && end.state == "":
		if t.State == Succeeded {
			t.State = Failed
		}
		t.Error = strings.Trim(t.Error+"\n"+failure.Error()+"\n"+text.HintOf(failure), "\n")
	}
}

type delivery struct {
	branch, commit, patch string
	notes                 []string
	err                   error
	// rescued says that the files are on the host, though git could not carry them.
	rescued bool
}

func (r *run) deliver(ctx context.Context) (d delivery) {
	if d.err = errors.New("its jail could not be opened"); r.jail != nil {
		d.notes, d.err = r.jail.EndPrograms(ctx)
	}
	id, turn := r.task.ID, r.task.turn()
	if d.err == nil && r.task.control.Sessions[turn] != "" {
		if err := r.crew.SaveSession(ctx, id, r.agent.Kind, r.sessionFile(turn)); err != nil {
			d.notes = append(d.notes, "a follow-up will not have the agent's session: "+err.Error())
		}
	}
	if r.tree == nil {
		return d
	}
	if d.err == nil {
		d.err = r.land(ctx, &d, func() (*clone.Work, error) {
			return r.tree.Collect(ctx, r.crew.InJail(id), r.jail.Work, int64(r.crew.Sandbox().Disk))
		})
	}
	if d.err == nil || !r.crew.Machine.Running() {
		return d
	}
	d.err = fmt.Errorf("delivering its work: %w", d.err)
	hint := "its files stay on the guest's disk, in /run/vivarium/disk/jails/" + id
	if r.task.control.Alone {
		hint = "its files could not be copied out either"
	}
	if r.jail != nil {
		const patience = 5 * time.Minute
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), patience)
		defer cancel()
		if dir, err := clone.Rescue(ctx, r.crew.InJail(id), r.jail.Work, id, int64(r.crew.Sandbox().Disk)); err == nil {
			d.rescued, hint = true, "its files, but for the protected ones, are in "+dir
		} else if !r.task.control.Alone {
			_ = os.RemoveAll(dir) // it has only some
		}
	}
	d.err = text.Hint(d.err, hint)
	if d.branch == "" { // it has a branch all the same
		ctx := context.WithoutCancel(ctx)
		_ = r.land(ctx, &d, func() (*clone.Work, error) { return r.tree.Delivered(ctx, r.task.Branch) })
	}
	return d
}

func (r *run) land(ctx context.Context, d *delivery, get func() (*clone.Work, error)) error {
	const longestSubject = 72
	work, err := get()
	if err != nil {
		return err
	}
	defer work.Close()
	work.Author = r.task.control.Author
	work.Message = text.Summary(r.task.prompt(), longestSubject) + "\n\nVivarium-Task: " + r.task.ID
	branches, name, err := work.PullToSpare(ctx, r.task.Branch)
	if err != nil {
		return err
	}
	if d.branch, d.notes = name, append(d.notes, work.Remarks(ctx, name, branches)...); name != r.task.Branch {
		d.notes = append(d.notes, "branch "+r.task.Branch+" was left as it is, since it is checked out or has commits of yours")
	}
	if i := slices.IndexFunc(branches, func(b clone.Branch) bool { return b.Name == name }); !work.Plain() {
		d.commit = branches[i].Commit // that of the top comes first, and a task always has one
	} else {
		d.patch, err = savePatch(ctx, work, r.task.ID)
	}
	if stray := work.Stray(); err == nil && len(stray) > 0 {
		err = fmt.Errorf("git cannot carry the work in %s", stray[0])
	}
	return err
}

func savePatch(ctx context.Context, work *clone.Work, id string) (string, error) {
	patch, err := work.Patch(ctx, true)
	if err != nil || patch == "" {
		return "", err
	}
	return clone.KeepPatch(id, patch)
}
