// Package fleet runs tasks on other machines, called workers. An [Order] asks for one run of a task, and a [Dispatcher]
// queues the orders and stores their statuses. The task's code and the agent's output never reach the dispatcher: they
// travel through the task's git remote.
package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"path/filepath"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/usage"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// Version is the version of the stored formats of an [Order], a [Status] and a [Record].
const Version = 1

// extendedVersion marks an order that uses fields which older workers do not know. Such a worker would ignore those
// fields, and so skip a task's verification or start the task from the wrong commit. The higher version makes that
// worker refuse the order instead.
const extendedVersion = 2

// An Order asks for one run of a task.
type Order struct {
	Version int    `json:"version"`
	ID      string `json:"id"`
	// Run numbers the task's runs from 1. Each follow-up and each retry is another run.
	Run int `json:"run"`
	Place
	// Commit is the commit that declares the sandbox.
	Commit string `json:"commit"`
	// File is the path of the file that declares the sandbox, from the top of the repository.
	File     string            `json:"file"`
	Sandbox  string            `json:"sandbox,omitempty"`
	Vars     map[string]string `json:"vars,omitempty"`
	Override config.Override   `json:"override,omitzero"`

	Agent string `json:"agent,omitempty"`
	// Prompts has the task's first prompt, and then the prompt of each follow-up. The last prompt is for this run.
	Prompts []string   `json:"prompts"`
	Author  config.Git `json:"author"`
	Branch  string     `json:"branch"`
	// Verify is the command that checks the task's work.
	Verify []string `json:"verify,omitempty"`
	// Group is an ID that is shared by the tasks that were given the same prompt.
	Group string `json:"group,omitempty"`
	// After is the ID of the parent task, whose result this task starts from, or "".
	After string `json:"after,omitempty"`
	// Continues makes the run start at the tip of Branch.
	// Otherwise the run starts at From, or at Commit if From is empty.
	Continues bool   `json:"continues,omitempty"`
	From      string `json:"from,omitempty"`
	// EarlierWork is set only for a run that rebases the task's work onto Commit. It is the tip of that work.
	EarlierWork string `json:"earlier_work,omitempty"`

	Priority int `json:"priority,omitempty"`
	// Tries is the number of attempts that the run may get.
	Tries int `json:"tries"`
	// Patience is the heartbeat timeout. If a worker is silent for this long, its attempt counts as failed.
	Patience time.Duration `json:"patience"`
	Created  time.Time     `json:"created"`
}

// needsExtendedVersion reports whether the order relies on a field that older workers do not know.
func (o Order) needsExtendedVersion() bool {
	return o.Verify != nil || o.EarlierWork != "" || o.AwaitsParent()
}

// HasLostFields reports whether the order has passed through an older worker, which drops unknown fields. Such an order
// still has extendedVersion, but none of the fields that called for that version.
func (o Order) HasLostFields() bool { return o.Version == extendedVersion && !o.needsExtendedVersion() }

// AwaitsParent reports whether the run must start from the final commit of its parent task, and that commit is not
// known yet. The parent is the task that After names.
func (o Order) AwaitsParent() bool {
	startIsKnown := o.From != "" || o.Continues || o.EarlierWork != ""
	return o.After != "" && !startIsKnown
}

// projectName returns the last part of the remote's address.
func (o Order) projectName() string { return strings.TrimSuffix(path.Base(o.Remote), ".git") }

// A Place says where a task's code is, and which workers may take the task.
type Place struct {
	Remote string `json:"remote"`
	Arch   string `json:"arch,omitempty"`
	Label  string `json:"label,omitempty"`
}

// A Status is the state of a run. The dispatcher stores it, so it holds no text from the guest, except for the names of
// models in Used.
type Status struct {
	State  task.State `json:"state"`
	Worker string     `json:"worker,omitempty"`
	// Tries counts the attempts that have begun.
	Tries int `json:"tries,omitempty"`
	// Asked counts the questions that the agent has asked in the current attempt, and so identifies the latest question.
	Asked int `json:"asked,omitempty"`
	// Reason says why the run was refused, was lost, or has not been taken by a worker yet.
	Reason  string `json:"reason,omitempty"`
	Sandbox string `json:"sandbox,omitempty"`
	Agent   string `json:"agent,omitempty"`
	// From is the commit at which the run started, if the run did not start at the order's commit.
	From   string `json:"from,omitempty"`
	Branch string `json:"branch,omitempty"`
	// Commit is the tip of Branch at the end of the run.
	Commit  string      `json:"commit,omitempty"`
	Started time.Time   `json:"started,omitzero"`
	Ended   time.Time   `json:"ended,omitzero"`
	Used    []usage.Row `json:"used,omitempty"`
}

// Finished reports whether the run is over.
func (s Status) Finished() bool { return isFinished(s.State) }

func isFinished(state task.State) bool {
	return state != "" && state != task.Queued && state != task.Running && state != task.Waiting
}

// An Answer is the user's reply to a question. Tries and Asked identify the question, as they do in a [Status].
type Answer struct {
	Tries int    `json:"tries"`
	Asked int    `json:"asked"`
	Text  string `json:"text"`
}

// IsFor reports whether the answer is for the latest question of a status.
func (a Answer) IsFor(status Status) bool { return a.Tries == status.Tries && a.Asked == status.Asked }

// A Run is an order with its status.
type Run struct {
	Order  Order
	Status Status
}

// Task returns the run in the form of a local task, with the fields that the dispatcher knows.
func (r Run) Task() *task.Task {
	t := &task.Task{
		ID:       r.Order.ID,
		Agent:    cmp.Or(r.Status.Agent, r.Order.Agent),
		State:    r.Status.State,
		Priority: r.Order.Priority,
		Verify:   r.Order.Verify,
		Group:    r.Order.Group,
		After:    r.Order.After,
		Runs:     r.Order.Run,
		Branch:   cmp.Or(r.Status.Branch, r.Order.Branch),
		Created:  r.Order.Created,
		Started:  r.Status.Started,
		Ended:    r.Status.Ended,
	}
	t.Commit = r.Status.Commit
	t.Error = r.Status.Reason
	if len(r.Order.Prompts) > 0 {
		t.Prompt = r.Order.Prompts[0]
		t.FollowUps = r.Order.Prompts[1:]
	}
	return t
}

// neverStarted reports whether no worker has begun any run of the task. Such a task has no records.
func (r Run) neverStarted() bool { return r.Status.Started.IsZero() && r.Order.Run == 1 }

// A Dispatcher queues runs for workers, and sees to it that each run is delivered once.
type Dispatcher interface {
	// Name distinguishes this dispatcher from those of other fleets.
	Name() string
	// Start queues a run. It fails if an earlier run of the same task has not finished.
	Start(context.Context, Order) error
	// Get returns a task's last run, or [task.ErrNoTask].
	Get(ctx context.Context, id string) (Run, error)
	// Each visits the runs of the tasks whose IDs start with idPrefix, newest first, until visit returns false. The runs
	// that it visits may be slightly out of date.
	Each(ctx context.Context, idPrefix string, onlyUnfinished bool, visit func(Run) bool) error
	Answer(ctx context.Context, id string, answer Answer) error
	Cancel(ctx context.Context, id string) error
	Remove(ctx context.Context, id string) error
	Close()
}

// maxTextSize is the limit in bytes for an answer, and for the total of an order's prompts. It keeps an order well
// within what Temporal can store and list.
const maxTextSize = 100 << 10

var (
	idPattern     = lazy.Regexp(`^[a-z0-9]{1,32}$`)
	commitPattern = lazy.Regexp(`^([0-9a-f]{40}|[0-9a-f]{64})$`)
	labelPattern  = lazy.Regexp(`^[a-z0-9][a-z0-9_.-]{0,62}$`)
)

// CleanLabel validates a label that the user typed, and returns its canonical spelling.
func CleanLabel(typed string) (string, error) {
	label := strings.ToLower(strings.TrimSpace(typed))
	if !labelPattern().MatchString(label) {
		return "", hint.Wrap(fmt.Errorf("%q is not a valid label", typed), `use up to 63 letters, digits, ".", "_" and "-"`)
	}
	return label, nil
}

// CleanArch validates an architecture that the user typed, and returns its canonical spelling.
// It accepts Go's names too, and "" for any architecture.
func CleanArch(typed string) (string, error) {
	switch strings.ToLower(strings.TrimSpace(typed)) {
	case "":
		return "", nil
	case "x86_64", "amd64":
		return "x86_64", nil
	case "aarch64", "arm64":
		return "aarch64", nil
	}
	return "", hint.Wrap(fmt.Errorf("there is no architecture %q", typed), "use x86_64 or aarch64")
}

// validate returns an error for an order that must not be used. Both the client and the worker call it,
// because anyone who can write to the dispatcher's namespace can send an order.
func (o Order) validate() error {
	switch {
	case o.Version > extendedVersion:
		return errors.New("it is from a later vivarium: upgrade the worker")
	case len(strings.Join(o.Prompts, "")) > maxTextSize:
		return hint.Wrap(errors.New("on a fleet, a task's prompts may have at most 100 KiB together"),
			"commit the text, and name its file")
	case o.Tries < 1 || o.Patience < time.Second:
		return errors.New("a task needs at least one try, and a second of patience")
	case !o.isWellFormed():
		return errors.New("the order is malformed")
	}
	return nil
}

// isWellFormed reports whether the order's fields are safe to use in paths and as arguments of git.
func (o Order) isWellFormed() bool {
	return idPattern().MatchString(o.ID) &&
		o.Run >= 1 &&
		len(o.Prompts) > 0 &&
		commitPattern().MatchString(o.Commit) &&
		(o.From == "" || commitPattern().MatchString(o.From)) &&
		(o.EarlierWork == "" || commitPattern().MatchString(o.EarlierWork)) &&
		(o.After == "" || idPattern().MatchString(o.After)) &&
		filepath.IsLocal(o.File) &&
		o.Remote != "" &&
		!strings.HasPrefix(o.Remote, "-") &&
		!strings.HasPrefix(o.Branch, "-")
}
