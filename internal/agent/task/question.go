package task

import (
	"context"
	"errors"

	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
)

// ask stores an agent's question in its task, and waits until the user has answered. The wait does not count towards
// the agent's timeout.
//
// id and standalone are parameters because reading r.task would be a race: ask is called in the goroutine of the
// agent's request, and another goroutine replaces r.task.
func (r *run) ask(ctx context.Context, id string, standalone bool, question string) (string, error) {
	r.timer.pause()
	defer r.timer.resume()

	r.transcript.addLimited(Entry{Type: QuestionEntry, Text: question})
	if err := r.setQuestion(ctx, id, Waiting, truncate(question)); err != nil {
		return "", err
	}
	event := audit.Event{Kind: audit.Task, Agent: r.agent.Name, Task: id, Action: "asked", Subject: question}
	r.agents.Audit.AddLimited(id, event)

	isAnswered := func(t *Task) bool { return t.control.Answer != nil }
	answered, err := r.queue.awaitTask(ctx, id, standalone, isAnswered)
	if err != nil { // The agent has stopped waiting, so withdraw the question.
		withdrawErr := r.setQuestion(ctx, id, Running, "")
		return "", errors.Join(withdrawErr, err)
	}

	answer := *answered.control.Answer
	r.transcript.add(Entry{Type: AnswerEntry, Text: answer})
	return answer, nil
}

// setQuestion stores a task's state and question, and clears any earlier answer. It fails if the task has ended.
func (r *run) setQuestion(ctx context.Context, id string, state State, question string) error {
	changed, err := r.queue.Change(ctx, id, func(t *Task) error {
		if t.control.Verdict != "" || !t.State.active() {
			return errors.New("the task has ended")
		}
		t.State = state
		t.Question = question
		t.control.Answer = nil
		return nil
	})
	if err != nil {
		return err
	}
	if state == Waiting {
		r.queue.NeedsAttention(changed)
	}
	return nil
}
