package fleet

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
)

// This file follows a task while it runs on a fleet.

// refetchInterval is how often the transcript is fetched from the remote while nothing else changes.
const refetchInterval = 20 * time.Second

// Log implements [tasks.Service].
func (s *Service) Log(ctx context.Context, t tasks.Task, opts tasks.LogOptions) error {
	_, err := s.follow(ctx, runOf(t), opts, nil /* onQuestion */)
	return err
}

// Run implements [tasks.Service].
func (s *Service) Run(ctx context.Context, spec task.Spec, opts tasks.RunOptions) (tasks.Task, error) {
	t, err := s.Add(ctx, spec)
	if err != nil {
		return t, err
	}
	s.Progress("Running task " + t.ID)

	// Cancelling ctx cancels the task, and Run then goes on until the task has finished.
	uncancelled := context.WithoutCancel(ctx)
	stopWatching := context.AfterFunc(ctx, func() { _ = s.Fleet.Cancel(uncancelled, t.ID) })
	defer stopWatching()

	answerer := &answerer{fleet: s.Fleet, typed: opts.TypedLines()}
	onQuestion := func(r Run) { answerer.tryToAnswer(uncancelled, r) }
	r, err := s.follow(uncancelled, runOf(t), tasks.LogOptions{Follow: true, Output: opts.Output}, onQuestion)
	if r.Status.Finished() {
		s.Fleet.MarkReported(t.ID)
	}
	return wrap(r), err
}

// follow writes the transcript as the worker pushes it, and returns the run's latest state. While a question is open,
// it keeps calling onQuestion, unless onQuestion is nil.
func (s *Service) follow(ctx context.Context, r Run, opts tasks.LogOptions, onQuestion func(Run)) (Run, error) {
	var shown string        // the part of the transcript that has been written
	var fetchedStage string // the result of stageOf at the last fetch
	var fetchedAt time.Time
	for {
		// A fetch is always due in the first round, and in the round in which the run has finished.
		fetchIsDue := stageOf(r) != fetchedStage || time.Since(fetchedAt) >= refetchInterval
		if fetchIsDue {
			isLast := !opts.Follow || r.Status.Finished()
			fetchedStage = stageOf(r)
			fetchedAt = time.Now()
			var err error
			shown, err = s.writeNewEntries(ctx, r, shown, opts, isLast)
			if err != nil {
				return r, err
			}
			if isLast {
				return r, nil
			}
		}
		if r.Status.State == task.Waiting && onQuestion != nil {
			onQuestion(r)
		}

		var err error
		stopAtQuestion := onQuestion != nil
		r, err = s.awaitChange(ctx, r, stopAtQuestion)
		if err != nil {
			return r, err
		}
	}
}

// stageOf returns a string that changes with a run's state, and with each new attempt and each new question. After any
// of those changes, the transcript is worth fetching at once.
func stageOf(r Run) string { return fmt.Sprint(r.Status.State, r.Status.Tries, r.Status.Asked) }

// writeNewEntries fetches the transcript, writes the part that follows shown, and returns the new value for shown. If
// the transcript has started over, for example on another worker, it is written in full. A failure to fetch is only a
// warning, unless isLast says that no other fetch will follow.
func (s *Service) writeNewEntries(
	ctx context.Context, r Run, shown string, opts tasks.LogOptions, isLast bool,
) (string, error) {
	_, transcript, err := s.Records(ctx, r)
	if err != nil && isLast {
		return shown, err
	}
	if err != nil {
		s.Progress(fmt.Sprint("warning: still trying: ", err))
		return shown, nil
	}

	added := strings.TrimPrefix(transcript, shown)
	if !opts.Raw {
		added = strings.TrimPrefix(task.DescribeTranscript(transcript), task.DescribeTranscript(shown))
	}
	_, err = io.WriteString(opts.Output, added)
	return transcript, err
}

// awaitChange returns the run when it has finished, or when its record is due to be fetched again. With stopAtQuestion,
// it also returns if the run has an open question.
func (s *Service) awaitChange(ctx context.Context, r Run, stopAtQuestion bool) (Run, error) {
	if err := task.SleepOnePoll(ctx); err != nil {
		return r, err
	}
	limited, cancel := context.WithTimeout(ctx, refetchInterval)
	defer cancel()

	runs := []Run{r} // Wait updates this element.
	err := s.Fleet.Wait(limited, runs, stopAtQuestion)
	refetchIsDue := ctx.Err() == nil && errors.Is(err, context.DeadlineExceeded)
	if refetchIsDue {
		return runs[0], nil
	}
	return runs[0], err
}

// An answerer passes the lines that the user types to a task's questions.
type answerer struct {
	fleet *Fleet
	// typed is nil if nobody is at a terminal.
	typed <-chan string
	// questionStage is the [stageOf] the run when its last question was seen. It tells a new question from an old one.
	questionStage string
}

// tryToAnswer answers a run's open question, if the user types a line within a second. If nobody is at a terminal, it
// answers with [tasks.NobodyIsHere].
func (a *answerer) tryToAnswer(ctx context.Context, r Run) {
	answer := tasks.NobodyIsHere
	if a.typed != nil {
		if a.questionStage != stageOf(r) {
			a.questionStage = stageOf(r)
			a.discardTyped()
		}
		answer, _ = a.nextLine(time.Second)
	}
	if strings.TrimSpace(answer) != "" {
		_, _ = a.fleet.Reply(ctx, r, answer) // another command may have answered first
	}
}

// discardTyped drops the lines that were typed before the question was shown.
func (a *answerer) discardTyped() {
	for {
		if _, ok := a.nextLine(task.PollInterval); !ok {
			return
		}
	}
}

func (a *answerer) nextLine(timeout time.Duration) (string, bool) {
	select {
	case line := <-a.typed:
		return line, true
	case <-time.After(timeout):
		return "", false
	}
}
