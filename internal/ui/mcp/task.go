package mcp

import (
	"cmp"
	"context"
	"errors"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
)

const (
	maxListedTasks     = 50
	defaultWaitSeconds = 50
)

type addInput struct {
	sandboxInput
	Prompt   string `json:"prompt"`
	Agent    string `json:"agent,omitempty" jsonschema:"The agent's name. Needed only if there are several."`
	Priority int    `json:"priority,omitempty"`
	Branch   string `json:"branch,omitempty" jsonschema:"A new branch for the work, instead of vivarium/ID."`
	Verify   string `json:"verify,omitempty" jsonschema:"A shell line that checks the work, in place of the sandbox's."`
	After    string `json:"after,omitempty" jsonschema:"The ID of a task from whose result this task starts."`
}

type attemptsInput struct {
	addInput
	Attempts int      `json:"attempts"`
	Agents   []string `json:"agents,omitempty" jsonschema:"The agents that take turns at the attempts."`
}

type rebaseInput struct {
	taskInput
	Text string `json:"text,omitempty" jsonschema:"Further instructions for the agent."`
}

type taskInput struct {
	sandboxInput
	ID string `json:"id"`
}

type textInput struct {
	taskInput
	Text string `json:"text"`
}

type waitInput struct {
	sandboxInput
	IDs     []string `json:"ids,omitempty" jsonschema:"The default is every task whose result is not yet reported."`
	Timeout uint     `json:"timeout_seconds,omitempty" jsonschema:"The default is 50."`
}

// LogResult is the result of the tool task_log.
type LogResult struct {
	Text string `json:"text"`
}

func (in addInput) spec(ctx context.Context, local *tasks.Local) (task.Spec, error) {
	prompt, err := task.CleanPrompt([]byte(in.Prompt))
	if err != nil {
		return task.Spec{}, err
	}
	spec := task.Spec{Agent: in.Agent, Prompt: prompt, Priority: in.Priority, Branch: in.Branch}
	if strings.TrimSpace(in.Verify) != "" {
		spec.Verify = []string{"sh", "-c", in.Verify}
	}
	if in.After == "" {
		return spec, nil
	}
	parent, err := local.Find(ctx, in.After)
	if err != nil {
		return spec, err
	}
	spec.After = parent.ID
	return spec, nil
}

func addTask(ctx context.Context, local *tasks.Local, in addInput) (view.Task, error) {
	spec, err := in.spec(ctx, local)
	if err != nil {
		return view.Task{}, err
	}
	t, err := local.Add(ctx, spec)
	return view.Task{Task: t}, err
}

func addAttempts(ctx context.Context, local *tasks.Local, in attemptsInput) (view.TaskList, error) {
	spec, err := in.spec(ctx, local)
	if err != nil {
		return view.TaskList{}, err
	}
	specs, err := tasks.Attempts(spec, in.Attempts, in.Agents)
	if err != nil {
		return view.TaskList{}, err
	}
	added, err := local.AddAll(ctx, specs)
	return view.NewTaskList(added), err
}

func compareAttempts(ctx context.Context, local *tasks.Local, in taskInput) (view.TaskComparison, error) {
	t, err := local.Find(ctx, in.ID)
	if err != nil {
		return view.TaskComparison{}, err
	}
	attempts, err := tasks.Compare(ctx, local, t)
	return view.TaskComparison{Attempts: attempts}, err
}

func rebaseTask(ctx context.Context, local *tasks.Local, in rebaseInput) (view.Task, error) {
	t, err := local.Find(ctx, in.ID)
	if err != nil {
		return view.Task{}, err
	}
	if in.Text != "" {
		in.Text, err = task.CleanPrompt([]byte(in.Text))
		if err != nil {
			return view.Task{}, err
		}
	}
	t, err = local.Rebase(ctx, t, in.Text)
	return view.Task{Task: t}, err
}

func listTasks(ctx context.Context, local *tasks.Local, _ sandboxInput) (view.TaskList, error) {
	list, err := local.List(ctx, task.Filter{Limit: maxListedTasks})
	return view.TaskList{List: list}, err
}

func waitForTasks(ctx context.Context, local *tasks.Local, in waitInput) (view.TaskList, error) {
	found, err := findAwaited(ctx, local, in.IDs)
	if err != nil {
		return view.TaskList{}, err
	}

	waitCtx, cancel := withTimeout(ctx, cmp.Or(in.Timeout, defaultWaitSeconds))
	defer cancel()
	// Await updates found in place. A timeout is not an error: the tasks are returned as they are then.
	if err := tasks.Await(waitCtx, local, found); err != nil && !errors.Is(err, errTimedOut) {
		return view.TaskList{}, err
	}
	return view.NewTaskList(found), nil
}

// findAwaited returns the tasks with the given IDs or, without IDs, every task whose result is not yet reported.
func findAwaited(ctx context.Context, local *tasks.Local, ids []string) ([]tasks.Task, error) {
	if len(ids) == 0 {
		return local.ListOwn(ctx, task.Awaited())
	}
	return tasks.FindAll(ctx, local, ids)
}

func showTask(ctx context.Context, local *tasks.Local, in taskInput) (view.TaskDetails, error) {
	t, err := local.Find(ctx, in.ID)
	if err != nil {
		return view.TaskDetails{}, err
	}
	details, err := local.Details(ctx, t)
	return view.TaskDetails{Details: details}, err
}

func showTaskLog(ctx context.Context, local *tasks.Local, in taskInput) (LogResult, error) {
	t, err := local.Find(ctx, in.ID)
	if err != nil {
		return LogResult{}, err
	}
	var log termtext.Ring
	if err := local.Log(ctx, t, tasks.LogOptions{Output: &log}); err != nil {
		return LogResult{}, err
	}
	return LogResult{Text: log.Tail(maxOutputLines)}, nil
}

func cancelTask(ctx context.Context, local *tasks.Local, in taskInput) (view.Task, error) {
	t, err := local.Find(ctx, in.ID)
	if err != nil {
		return view.Task{}, err
	}
	cancelled := []tasks.Task{t} // Cancel updates the slice in place
	if err := local.Cancel(ctx, cancelled); err != nil {
		return view.Task{}, err
	}
	return view.Task{Task: cancelled[0]}, nil
}

func retryTask(ctx context.Context, local *tasks.Local, in taskInput) (view.Task, error) {
	t, err := local.Find(ctx, in.ID)
	if err != nil {
		return view.Task{}, err
	}
	t, err = local.Retry(ctx, t)
	return view.Task{Task: t}, err
}

func answerTask(ctx context.Context, local *tasks.Local, in textInput) (view.Task, error) {
	t, answer, err := in.resolve(ctx, local)
	if err != nil {
		return view.Task{}, err
	}
	t, err = local.Answer(ctx, t, answer)
	return view.Task{Task: t}, err
}

func continueTask(ctx context.Context, local *tasks.Local, in textInput) (view.Task, error) {
	t, prompt, err := in.resolve(ctx, local)
	if err != nil {
		return view.Task{}, err
	}
	t, err = local.Continue(ctx, t, prompt)
	return view.Task{Task: t}, err
}

// resolve returns the task that the input names, and the input's text in a form that is fit for a prompt.
func (in textInput) resolve(ctx context.Context, local *tasks.Local) (tasks.Task, string, error) {
	t, err := local.Find(ctx, in.ID)
	if err != nil {
		return tasks.Task{}, "", err
	}
	text, err := task.CleanPrompt([]byte(in.Text))
	return t, text, err
}
