package fleet

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent"
	"github.com/vivarium-sandbox/vivarium/internal/git"
	"github.com/vivarium-sandbox/vivarium/internal/host"
	"github.com/vivarium-sandbox/vivarium/internal/project"
	"github.com/vivarium-sandbox/vivarium/internal/store"
	"github.com/vivarium-sandbox/vivarium/internal/task"
	"github.com/vivarium-sandbox/vivarium/internal/text"
	"github.com/vivarium-sandbox/vivarium/internal/trust"
	"github.com/vivarium-sandbox/vivarium/internal/usage"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// A Job is one try at a run, in a checkout of its own.
type Job struct {
	Order Order
	// Delivered is the status of a run whose result an earlier try has pushed. Then nothing else is set.
	Delivered *Status
	Size      Size
	Slot      store.Slot

	host    *Host
	log     *slog.Logger
	repo    git.Repo
	project *project.Project
	sandbox *config.Sandbox
	// tip is where the branch stood on the remote, if it was there.
	tip    string
	record Record
}

// Open fetches what an order names, and checks it against the policy. Close the job even if this fails.
func (h *Host) Open(ctx context.Context, o Order) (*Job, error) {
	j := &Job{Order: o, host: h, log: h.Log.With("task", o.ID), record: Record{Run: o.Run}}
	grants, accepted := h.Policy.grantsFor(o.Remote)
	if err := o.check(); err != nil {
		return j, Refusal{err}
	} else if !accepted {
		return j, Refusal{errors.New("its policy lacks this line:\nremote " + o.Remote)}
	}
	const patience = 30 * time.Minute // a fetch that stalls must not keep the task
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	dir := filepath.Join(h.workDir(), o.ID+"-"+strings.ToLower(rand.Text()[:6]))
	j.repo = git.Repo{Dir: dir + "/.git", WorkTree: dir}
	if err := h.clone(ctx, o.Remote, dir); err != nil {
		return j, err
	}
	records, err := fetchRecords(ctx, j.repo, o)
	if r, found := records[o.Run]; err != nil {
		return j, err
	} else if found && r.Status.Finished() {
		j.Delivered = &r.Status
		return j, nil
	}
	if err := j.checkOut(ctx, slices.Collect(maps.Values(records))); err != nil {
		return j, err
	}
	if h.Override.Isolation != "" {
		grants = append(grants, trust.Grant{Kind: trust.Kernel, Subject: h.Override.Isolation})
	}
	return j, j.load(ctx, grants)
}

// checkOut takes the order's commit even for a follow-up, since the branch may have a file that a guest wrote.
func (j *Job) checkOut(ctx context.Context, earlier []Record) (err error) {
	o, from := j.Order, &j.record.Status.From
	if _, err := j.repo.Run(ctx, "check-ref-format", "refs/heads/"+o.Branch); err != nil {
		return Refusal{fmt.Errorf("%q cannot name a branch", o.Branch)}
	} else if j.tip, err = j.repo.Resolve(ctx, "refs/remotes/origin/"+o.Branch); err != nil {
		return err
	}
	switch {
	case j.tip != "" && !slices.ContainsFunc(earlier, func(r Record) bool { return r.Status.Branch == o.Branch }):
		return Refusal{fmt.Errorf("the remote has a branch %s already; pass another name to --branch", o.Branch)}
	case o.Continues && j.tip == "":
		return Refusal{fmt.Errorf("the remote no longer has the branch %s to go on from", o.Branch)}
	case o.Continues:
		*from = j.tip
	default:
		*from = o.From
	}
	for _, commit := range []string{o.Commit, cmp.Or(*from, o.Commit)} {
		if holder, _ := j.repo.Run(ctx, "for-each-ref", "--count=1", "--contains", commit, "refs/remotes", "refs/tags"); holder == "" {
			return Refusal{fmt.Errorf("no branch or tag of the remote has commit %.12s; push it, and retry the task", commit)}
		}
	}
	if _, err := j.repo.With("GIT_LFS_SKIP_SMUDGE=1").Run(ctx, "checkout", "--quiet", "--detach", o.Commit); err != nil {
		return err
	}
	// The guest is told the remote as the user knows it, and the task is to make its branch itself.
	_, err = j.repo.Run(ctx, "remote", "set-url", "--", "origin", o.Remote)
	if _, failure := j.repo.Run(ctx, "update-ref", "-d", "refs/heads/"+o.Branch); err == nil {
		err = failure
	}
	return err
}

// load refuses, before anything is built or run, what could not run or is not accepted.
func (j *Job) load(ctx context.Context, accepted []trust.Grant) (err error) {
	o, own := j.Order, j.host.Override
	path := filepath.Join(j.repo.WorkTree, o.File)
	if host.Resolve(filepath.Dir(path)) != filepath.Dir(path) {
		return Refusal{fmt.Errorf("the way to %s has a link in it", o.File)}
	}
	j.project = &project.Project{
		Path: path, Selected: o.Sandbox, Vars: o.Vars, Override: own.Over(o.Override), Progress: func(line string) { j.log.Info(line) },
		Approve: func(_ string, wanted []trust.Grant) error { return approve(accepted, wanted, j.repo.WorkTree) },
	}
	if j.sandbox, err = j.project.Sandbox(); err != nil {
		return j.refusalOf(err)
	}
	s := j.sandbox
	// These would take ports and CPUs of the worker's, for nobody.
	s.Network.Forwards, s.PinCPUs, s.Pool = nil, nil, 0
	s.Git.Name, s.Git.Email = cmp.Or(s.Git.Name, o.Author.Name), cmp.Or(s.Git.Email, o.Author.Email)
	a, err := agent.Find(s, o.Agent)
	if err != nil {
		return j.refusalOf(err)
	} else if source, _ := s.HostPath(s.Workspace.Source); s.Workspace.Mode == config.NoShare || host.Resolve(source) != j.repo.WorkTree {
		return Refusal{errors.New("a task on a fleet needs the top of the repository as its workspace")}
	}
	j.Size, j.record.Status.Sandbox, j.record.Status.Agent = Size{s.CPUs, s.Memory}, s.Name, a.Name
	change, err := j.project.Plan(ctx, s)
	if err != nil {
		return err
	}
	j.Slot = change.Slot
	return j.project.Approve(s.Name, change.Pending)
}

// refusalOf leaves out the lines of the file that an error quotes.
func (j *Job) refusalOf(err error) error {
	reason := strings.TrimSpace(err.Error() + "\n" + text.HintOf(err))
	if mistakes, ok := errors.AsType[*config.Error](err); ok {
		var lines []string
		for _, d := range mistakes.Diagnostics {
			lines = append(lines, strings.TrimPrefix(fmt.Sprintf("%s:%d: %s. %s", d.File, d.Line, d.Summary, d.Detail), ":0: "))
		}
		reason = strings.Join(lines, "\n")
	}
	return Refusal{errors.New(strings.ReplaceAll(reason, j.repo.WorkTree+"/", ""))}
}

// A Line joins a job to its dispatcher.
type Line interface {
	// Report may be called again with the same.
	Report(Status) error
	// Answer returns the last that was given.
	Answer() (Answer, error)
}

// ErrSuperseded is the cause of a job's context that has it push nothing unfinished. With any other it pushes its work as cancelled.
var ErrSuperseded = errors.New("the task has gone to another worker")

// Run runs the task as `task run` would, and pushes its result. An error is a reason to try again, unless it is a [Refusal].
func (j *Job) Run(ctx context.Context, try int, line Line) (Status, error) {
	o, status := j.Order, &j.record.Status
	status.State, status.Worker, status.Tries, status.Started = task.Running, j.host.Name, try, time.Now()
	_ = line.Report(*status) // a later report or the result says the same
	tasks := j.project.Tasks()
	defer tasks.Close()
	last := len(o.Prompts) - 1
	order := task.Order{ID: o.ID, Agent: o.Agent, Earlier: o.Prompts[:last], Prompt: o.Prompts[last], Branch: o.Branch, From: status.From}
	lasting := context.WithoutCancel(ctx)
	t, err := tasks.Run(ctx, j.sandbox, order, func(t project.Task, done <-chan struct{}) { j.follow(lasting, tasks, t, line, done) })
	_, unfit := errors.AsType[*config.Error](err)
	switch {
	case errors.Is(context.Cause(ctx), ErrSuperseded) && (t.Task == nil || t.State != task.Succeeded):
		return *status, ErrSuperseded
	case t.Task != nil && t.Finished() && t.State != task.Interrupted:
		j.take(lasting, tasks, t)
	case ctx.Err() != nil:
		status.State = task.Cancelled
	case errors.Is(err, runner.ErrSetup):
		status.State, j.record.Outcome.Error = task.Failed, err.Error()
	case unfit:
		return *status, j.refusalOf(err)
	default:
		return *status, cmp.Or(err, errors.New("the sandbox ended while the task ran"))
	}
	status.Asked, status.Ended, j.record.Question = 0, time.Now(), ""
	used, _ := usage.Of(lasting, j.Slot, time.Time{}) // the work matters more
	status.Used = byModel(used)
	return j.deliver(lasting)
}

var modelPattern = regexp.MustCompile(`^[\w./:@-]{0,80}$`)

// byModel bounds what a guest, which names the models, can tell the dispatcher.
func byModel(rows []usage.Row) []usage.Row {
	const most = 20
	rows = usage.Sum(rows, []string{"model"}).Rows
	for i := range rows {
		if model := rows[i].Model; model != "" && (i >= most || !modelPattern.MatchString(model)) {
			rows[i].Model = "other"
		}
	}
	return usage.Sum(rows, []string{"model"}).Rows
}

// follow tells of each question and passes on its answer, and now and then pushes the transcript.
func (j *Job) follow(ctx context.Context, tasks *project.Tasks, t project.Task, line Line, done <-chan struct{}) {
	const pushEvery, askEvery, mostFailures = time.Minute, time.Second, 5
	status, told, failures := &j.record.Status, true, 0
	for pushed, pause := time.Now(), task.PollInterval; ; {
		select {
		case <-done:
			return
		case <-time.After(pause):
		}
		if t.Refresh(ctx) != nil {
			continue
		}
		changed := t.Question != j.record.Question
		if changed {
			if status.State, j.record.Question, told = task.Running, t.Question, false; t.State == task.Waiting {
				status.State, status.Asked = task.Waiting, status.Asked+1
			}
		}
		asking := status.State == task.Waiting
		if asking && !told || time.Since(pushed) > pushEvery {
			if pushed = time.Now(); j.pushLive(ctx, t, !told) == nil {
				failures = 0
			} else if failures++; asking && failures < mostFailures { // after that the user is told of it unread
				pause = askEvery
				continue
			}
		}
		if pause = task.PollInterval; !told {
			told = line.Report(*status) == nil
		}
		if !asking {
			continue
		}
		pause = askEvery
		if answer, err := line.Answer(); err == nil && answer.Tries == status.Tries && answer.Asked == status.Asked {
			_, _ = tasks.Change(ctx, t, "answered", answer.Text, func(t *task.Task) error { return t.Answer(answer.Text) }) // it may have ended
			status.State, j.record.Question, told = task.Running, "", false
		}
	}
}

func transcriptOf(t project.Task) string {
	content, _ := os.ReadFile(t.Queue.Path(t.ID, task.TranscriptFile)) // one that never ran has none
	return string(content[:bytes.LastIndexByte(content, '\n')+1])
}

// take puts a finished task's end in the record.
func (j *Job) take(ctx context.Context, tasks *project.Tasks, t project.Task) {
	r := &j.record
	r.Status.State, r.Status.Commit, r.Outcome, r.transcript = t.State, t.Commit, t.Outcome, transcriptOf(t)
	if t.Commit == "" {
		return
	}
	r.Changes, _ = t.Changes(ctx, tasks.Rules(ctx, j.Slot)) // git can list them again
	for i := range r.Changes {
		r.Changes[i].Path = strings.TrimPrefix(r.Changes[i].Path, j.repo.WorkTree+"/")
	}
}

// Close leaves nothing of the job.
func (j *Job) Close(ctx context.Context) error {
	if j.repo.WorkTree == "" {
		return nil
	}
	return j.host.remove(ctx, j.repo.WorkTree)
}
