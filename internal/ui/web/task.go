package web

import (
	"context"
	"fmt"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/overview"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/ui/api"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
)

// A taskView has what all the tabs of a task's page show.
type taskView struct {
	api.Task
	Usage task.Usage
	Tab   string
	// Version is the commit that the page offers to land (to put on the user's current branch), or "".
	Version string
	// IsStalled means that the task cannot go on until its sandbox is started.
	IsStalled bool
}

// A landOffer is the data of the template "land".
type landOffer struct {
	ID, Version string
	// HasOptions shows the options for landing, such as squashing the work.
	HasOptions bool
	// HasOthers adds the option to remove the other attempts at the same prompt.
	HasOthers bool
}

// offerOf returns the offer to land the work that a task has delivered.
func offerOf(t tasks.Task) landOffer { return landOffer{ID: t.ID, Version: t.Commit} }

// Offer returns the offer to land the task's work.
func (v taskView) Offer() landOffer {
	return landOffer{ID: v.ID, Version: v.Version, HasOptions: true, HasOthers: v.Group != ""}
}

func readTask(ctx context.Context, r request, ref api.TaskRef, tab string) (taskView, error) {
	t, err := r.session.FindTask(ctx, ref.Task)
	if err != nil {
		return taskView{}, err
	}
	listed := []overview.Task{t} // AddPendingHosts updates the slice in place.
	overview.AddPendingHosts(listed)
	v := taskView{Task: api.DescribeTask(listed[0]), Tab: tab, Version: t.Commit}
	needsSandbox := !t.Finished && !t.Standalone() // A standalone task has its own guest, from `vivarium task run`.
	v.IsStalled = needsSandbox && !t.In.Dir.KeeperAlive()
	v.Usage, err = tasks.UsageOf(ctx, t.Task)
	return v, err
}

func (v taskView) page(data any) page {
	return page{Title: titleOf(v.Prompt), Section: "tasks", template: "task-" + v.Tab, data: data}
}

type conversationView struct {
	taskView
	Turns []turn
	// Earlier is the address of the previous page of the conversation, or "".
	Earlier  string
	IsLatest bool
}

// A turn is a step of a conversation. If the step calls a tool, the turn also has what the tool returned.
type turn struct {
	task.Step
	// ID stays the same as the conversation grows, so that a tool call that the user has expanded stays expanded.
	ID     string
	Output *task.Step
}

func conversationPage(ctx context.Context, r request, in api.TranscriptRequest) (page, error) {
	shared, err := readTask(ctx, r, in.TaskRef, "conversation")
	if err != nil {
		return page{}, err
	}
	transcript, err := api.GetTranscript(ctx, r.session, in)
	if err != nil {
		return page{}, err
	}
	v := conversationView{taskView: shared, Turns: foldSteps(transcript.Steps), IsLatest: in.Cursor == ""}
	if transcript.NextCursor != "" {
		v.Earlier = r.here.With("cursor", transcript.NextCursor)
	}
	result := v.page(v)
	if v.IsLatest {
		result.Transcript = v.ID
	}
	return result, nil
}

// foldSteps makes a turn of each step, but merges a tool's output into the turn of the call before it. An output does
// not say which call it belongs to, so if several calls run in parallel, each output gets a turn of its own.
func foldSteps(steps []task.Step) []turn {
	var turns []turn
	turnsAt := map[int64]int{} // counts the turns with each timestamp, to keep their IDs distinct
	openCalls := 0             // calls that have no output yet
	// followsLoneCall means that the previous step, and so the last turn, is the only call that has no output yet.
	followsLoneCall := false
	for _, step := range steps {
		isFolded := step.Kind == task.OutputStep && followsLoneCall
		followsLoneCall = false
		switch step.Kind {
		case task.CommandStep, task.ToolStep:
			openCalls++
			followsLoneCall = openCalls == 1
		case task.OutputStep:
			openCalls = max(0, openCalls-1)
		default:
			openCalls = 0
		}
		if isFolded {
			turns[len(turns)-1].Output = &step
			continue
		}
		at := step.Time.UnixNano()
		turnsAt[at]++
		turns = append(turns, turn{Step: step, ID: fmt.Sprintf("step-%x-%d", uint64(at), turnsAt[at])})
	}
	return turns
}

type changesRequest struct {
	api.TaskDiffRequest
	rowRequest
}

type changesView struct {
	taskView
	Diff diffView
	// Problem says why there is no diff, and Advice what to do about that.
	Problem, Advice string
}

func changesPage(ctx context.Context, r request, in changesRequest) (page, error) {
	shared, err := readTask(ctx, r, in.TaskRef, "changes")
	if err != nil {
		return page{}, err
	}
	in.DiffRequest = withPageSize(in.DiffRequest)
	diff, err := api.GetTaskDiff(ctx, r.session, in.TaskDiffRequest)
	v := changesView{taskView: shared, Diff: newDiffView(diff, in.DiffRequest, in.rowRequest, r.here)}
	v.Version = v.Diff.ReviewedVersion
	v.Diff.Commentable = true
	if err != nil { // Show the task's page anyway, with the error in place of the diff and with no offer to land.
		v.Version = ""
		v.Problem, v.Advice = err.Error(), hint.Of(err)
	}
	return v.page(v), nil
}

func verificationPage(ctx context.Context, r request, in api.TaskRef) (page, error) {
	v, err := readTask(ctx, r, in, "verification")
	if err != nil {
		return page{}, err
	}
	return v.page(v), nil
}

type attemptsView struct {
	taskView
	Attempts []attempt
}

type attempt struct {
	tasks.Details
	tasks.ChangeTotals
}

// FirstChanges returns as many of the attempt's changed files as fit in its column.
func (a attempt) FirstChanges() []clone.Change {
	const maxFiles = 8
	return a.Changes[:min(len(a.Changes), maxFiles)]
}

func attemptsPage(ctx context.Context, r request, in api.TaskRef) (page, error) {
	shared, err := readTask(ctx, r, in, "attempts")
	if err != nil {
		return page{}, err
	}
	comparison, err := api.CompareAttempts(ctx, r.session, in)
	if err != nil {
		return page{}, err
	}
	v := attemptsView{taskView: shared}
	v.Version = "" // Each attempt has its own offer.
	for _, details := range comparison.Attempts {
		v.Attempts = append(v.Attempts, attempt{Details: details, ChangeTotals: details.Totals()})
	}
	return v.page(v), nil
}
