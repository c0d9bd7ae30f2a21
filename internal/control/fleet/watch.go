package fleet

import (
	"context"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
)

const (
	// livePushInterval is how often the transcript of a running task is pushed.
	livePushInterval = time.Minute
	// questionPollInterval is the time between polls while a question is open.
	questionPollInterval = time.Second
	// maxPushFailures is how many pushes in a row may fail before a question is reported without its text, which only a
	// push can carry.
	maxPushFailures = 5
	// questionBurst is how many questions a guest may ask before it is slowed to one question per livePushInterval.
	questionBurst = 20
)

// A watcher follows a job's task while it runs. It reports each of the agent's questions to the dispatcher, and passes
// the user's answer to the task. From time to time it pushes the job's [Record], with the transcript, to the remote.
type watcher struct {
	job      *Job
	local    *tasks.Local
	reporter Reporter

	// reported is true if the dispatcher has been told the job's current status.
	reported bool
	lastPush time.Time
	// pushFailures counts the pushes that have failed since the last successful push.
	pushFailures int
}

// watch polls a task until done is closed.
func (w *watcher) watch(ctx context.Context, t tasks.Task, done <-chan struct{}) {
	w.lastPush = time.Now()
	interval := task.PollInterval
	for {
		select {
		case <-done:
			return
		case <-time.After(interval):
		}
		if err := tasks.Refresh(ctx, &t); err != nil {
			continue
		}

		w.updateQuestion(t.Question)
		asking := w.job.record.Status.State == task.Waiting
		interval = task.PollInterval
		if asking {
			interval = questionPollInterval
		}

		// The dispatcher is told only that there is a question, and the user reads its text from the record on the remote. So
		// the record is pushed before the question is reported. If the pushes keep failing, the question is reported without
		// its text.
		err := w.pushIfDue(ctx, t, asking)
		retryPushFirst := err != nil && asking && w.pushFailures < maxPushFailures
		if retryPushFirst {
			continue
		}
		w.reportIfChanged()
		if asking {
			w.forwardAnswer(ctx, t)
		}
	}
}

// updateQuestion copies the task's open question to the job's record. question is "" if there is none. Each question
// costs a push, so questions are rate-limited. A question over the limit counts as no question until a later poll.
func (w *watcher) updateQuestion(question string) {
	record := &w.job.record
	maxAsked := questionBurst + int(time.Since(record.Status.Started)/livePushInterval)
	isOverLimit := question != record.Question && record.Status.Asked >= maxAsked
	if isOverLimit {
		question = ""
	}
	if question != record.Question {
		w.setQuestion(question)
	}
}

// setQuestion opens a new question in the job's record or, if question is "", closes the open question.
func (w *watcher) setQuestion(question string) {
	record := &w.job.record
	record.Question = question
	w.reported = false
	if question == "" {
		record.Status.State = task.Running
		return
	}
	record.Status.State = task.Waiting
	record.Status.Asked++
}

// pushIfDue pushes the running task's [Record] if it has an unreported question, or if livePushInterval has passed.
func (w *watcher) pushIfDue(ctx context.Context, t tasks.Task, asking bool) error {
	hasNewQuestion := asking && !w.reported
	if !hasNewQuestion && time.Since(w.lastPush) <= livePushInterval {
		return nil
	}

	w.lastPush = time.Now()
	statusHasChanged := !w.reported
	if err := w.job.pushLive(ctx, t, statusHasChanged); err != nil {
		w.job.log.Warn("the transcript is not pushed", "error", err)
		w.pushFailures++
		return err
	}
	w.pushFailures = 0
	return nil
}

// reportIfChanged tells the dispatcher the job's status, unless the dispatcher already has that status. If the report
// fails, the next poll tries again.
func (w *watcher) reportIfChanged() {
	if w.reported {
		return
	}
	if err := w.reporter.Report(w.job.record.Status); err != nil {
		return
	}
	w.reported = true
	if record := w.job.record; record.Status.State == task.Waiting {
		go w.job.notify(record.Status, record.Question)
	}
}

// forwardAnswer gives the task the user's answer to its open question, if that answer has arrived.
func (w *watcher) forwardAnswer(ctx context.Context, t tasks.Task) {
	answer, err := w.reporter.Answer()
	hasArrived := err == nil && answer.IsFor(w.job.record.Status)
	if !hasArrived {
		return
	}
	_, _ = w.local.Answer(ctx, t, answer.Text) // the task may have ended
	w.setQuestion("")
}
