package api

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/overview"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// This file has the operations that add or change tasks.

type addRequest struct {
	Sandbox  string   `json:"sandbox,omitempty" jsonschema:"The sandbox's id or name. Needed if there are several."`
	Prompt   string   `json:"prompt"`
	Agents   []string `json:"agents,omitempty" jsonschema:"The agents, which take turns. Needed if there are several."`
	Attempts int      `json:"attempts,omitempty" jsonschema:"How many tasks to queue. The default is one for each agent."`
	Verify   string   `json:"verify,omitempty" jsonschema:"A shell line that replaces the verify block's command."`
	Branch   string   `json:"branch,omitempty"`
	Priority int      `json:"priority,omitempty"`
}

func addTasks(ctx context.Context, s *overview.Session, in addRequest) (TaskList, error) {
	specs, err := in.specs()
	if err != nil {
		return TaskList{}, errkind.BadRequest.Mark(err)
	}
	sandbox, err := s.Find(in.Sandbox)
	if err != nil {
		return TaskList{}, err
	}
	added, err := sandbox.Tasks.AddAll(ctx, specs)
	if err != nil {
		return TaskList{}, err
	}
	list := TaskList{Warned: Warned{Warnings: s.Warnings()}}
	for _, t := range added {
		list.Tasks = append(list.Tasks, DescribeTask(overview.Task{Task: t, In: sandbox}))
	}
	return list, nil
}

func (in addRequest) specs() ([]task.Spec, error) {
	prompt, err := cleanText("prompt", in.Prompt)
	if err != nil {
		return nil, err
	}
	spec := task.Spec{Prompt: prompt, Branch: in.Branch, Priority: in.Priority}
	if strings.TrimSpace(in.Verify) != "" {
		spec.Verify = []string{"sh", "-c", in.Verify}
	}

	count := in.Attempts
	if count == 0 { // The default is one task for each agent.
		count = max(1, len(in.Agents))
	}
	isSingleTask := count == 1 && len(in.Agents) <= 1
	if !isSingleTask {
		return tasks.Attempts(spec, count, in.Agents)
	}
	if len(in.Agents) == 1 {
		spec.Agent = in.Agents[0]
	}
	return []task.Spec{spec}, nil
}

// cleanText checks and normalizes a prompt or an answer. noun says which it is.
func cleanText(noun, text string) (string, error) {
	cleaned, err := task.CleanPrompt([]byte(text))
	if err != nil {
		return "", errkind.BadRequest.Mark(fmt.Errorf("reading the %s: %w", noun, err))
	}
	return cleaned, nil
}

// A taskChange is a method of [tasks.Local] that changes one task.
type taskChange func(*tasks.Local, context.Context, tasks.Task) (tasks.Task, error)

// changeTask applies a change to the task that ref names, and returns the task as it is afterwards.
func changeTask(ctx context.Context, s *overview.Session, ref TaskRef, change taskChange) (Task, error) {
	t, err := s.FindTask(ctx, ref.Task)
	if err != nil {
		return Task{}, err
	}
	t.Task, err = change(t.In.Tasks, ctx, t.Task)
	if err != nil {
		return Task{}, err
	}
	described := DescribeTask(t)
	described.Warnings = s.Warnings()
	return described, nil
}

type answerRequest struct {
	TaskRef
	Answer  string `json:"answer"`
	Version string `json:"version,omitempty" jsonschema:"The task's question_version, to answer only that question."`
}

func answerTask(ctx context.Context, s *overview.Session, in answerRequest) (Task, error) {
	answer, err := cleanText("answer", in.Answer)
	if err != nil {
		return Task{}, err
	}
	return changeTask(ctx, s, in.TaskRef, func(local *tasks.Local, ctx context.Context, t tasks.Task) (tasks.Task, error) {
		// Without a version, the answer is for the task's current question.
		version := cmp.Or(in.Version, tasks.QuestionVersion(t.Question))
		return local.AnswerVersion(ctx, t, version, answer)
	})
}

type continueRequest struct {
	TaskRef
	Prompt   string          `json:"prompt,omitempty"`
	Comments []tasks.Comment `json:"comments,omitempty"`
	Rebase   bool            `json:"rebase,omitempty" jsonschema:"Have the agent move its work to the current commit."`
}

func continueTask(ctx context.Context, s *overview.Session, in continueRequest) (Task, error) {
	prompt, err := tasks.PromptWithComments(in.Prompt, in.Comments)
	if err != nil {
		return Task{}, err
	}
	isRebaseOnly := in.Rebase && prompt == "" // Only a rebase may have an empty prompt.
	if !isRebaseOnly {
		prompt, err = cleanText("prompt", prompt)
		if err != nil {
			return Task{}, err
		}
	}
	return changeTask(ctx, s, in.TaskRef, func(local *tasks.Local, ctx context.Context, t tasks.Task) (tasks.Task, error) {
		if in.Rebase {
			return local.Rebase(ctx, t, prompt)
		}
		return local.Continue(ctx, t, prompt)
	})
}

func cancelTask(ctx context.Context, s *overview.Session, in TaskRef) (Task, error) {
	return changeTask(ctx, s, in, func(local *tasks.Local, ctx context.Context, t tasks.Task) (tasks.Task, error) {
		cancelled := []tasks.Task{t} // Cancel updates the slice in place.
		err := local.Cancel(ctx, cancelled)
		return cancelled[0], err
	})
}

func retryTask(ctx context.Context, s *overview.Session, in TaskRef) (Task, error) {
	return changeTask(ctx, s, in, (*tasks.Local).Retry)
}

func dismissTask(ctx context.Context, s *overview.Session, in TaskRef) (Task, error) {
	return changeTask(ctx, s, in, (*tasks.Local).Dismiss)
}

type landRequest struct {
	TaskRef
	Version        string `json:"version" jsonschema:"The commit that the user has reviewed: the version of the diff."`
	Squash         bool   `json:"squash,omitempty"`
	Clean          bool   `json:"clean,omitempty" jsonschema:"Afterwards, remove the other attempts."`
	AllowFailed    bool   `json:"allow_failed,omitempty"`
	AllowProtected bool   `json:"allow_protected,omitempty"`
}

// Landed is what `vivarium task land --json` prints.
type Landed struct {
	tasks.Landed
	Warned
}

func landTask(ctx context.Context, s *overview.Session, in landRequest) (Landed, error) {
	t, err := s.FindTask(ctx, in.Task)
	if err != nil {
		return Landed{}, err
	}
	if in.Version == "" {
		err := errkind.BadRequest.Mark(errors.New("the version that you have reviewed is missing"))
		return Landed{}, hint.Wrap(err, "pass the version of the task's diff")
	}
	landed, err := tasks.Land(ctx, t.In.Tasks, t.Task, tasks.LandOptions{
		Commit:         in.Version,
		Squash:         in.Squash,
		AllowFailed:    in.AllowFailed,
		AllowProtected: in.AllowProtected,
		Warn:           t.In.Project.Progress,
	})
	if err != nil {
		return Landed{}, err
	}
	if in.Clean {
		landed.Removed, err = tasks.RemoveOtherAttempts(ctx, t.In.Tasks, t.Task)
		if err != nil { // The work has landed, so a failed cleanup is only a warning, which s.Warnings returns below.
			t.In.Project.Progress(fmt.Sprint("warning: ", err))
		}
	}
	return Landed{Landed: landed, Warned: Warned{Warnings: s.Warnings()}}, nil
}
