package task

import (
	"context"
	"slices"
	"sync"
	"time"
)

const (
	// PollInterval is how often a process reads a task again if the process gets no events about that task.
	PollInterval = 200 * time.Millisecond
	// RecheckInterval is how often a process reads a task again even though it gets events about that task. An event can
	// be lost, because a command may die between changing the database and telling the keeper.
	RecheckInterval = 10 * time.Second
)

// An EventType says what has happened to a task.
type EventType string

// The types of event.
const (
	// Changed means that the task's record in the database has changed.
	Changed EventType = "changed"
	// Output means that the task's transcript has grown.
	Output EventType = "output"
)

// An Event tells a subscriber to read a task again. It does not carry the change itself.
type Event struct {
	Type EventType `json:"type"`
	Task string    `json:"task"`
}

// A Subscription collects the events of one [Queue] value. It does not see what another process does to
// the same database, unless this process is told and calls [Queue.Publish].
type Subscription struct {
	queue *Queue
	wants func(Event) bool
	ready chan struct{}

	mu sync.Mutex
	// pending has each event only once, so a slow subscriber costs little memory and delays nobody.
	pending []Event
}

// Subscribe starts to collect the events for which wants returns true. The caller closes the subscription.
func (q *Queue) Subscribe(wants func(Event) bool) *Subscription {
	s := &Subscription{queue: q, wants: wants, ready: make(chan struct{}, 1)}
	q.subscriptions.Store(s, nil)
	return s
}

// Publish gives an event to every subscription that wants it. It never blocks.
func (q *Queue) Publish(event Event) {
	for key := range q.subscriptions.Range {
		if s := key.(*Subscription); s.wants(event) {
			s.add(event)
		}
	}
}

func (s *Subscription) add(event Event) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !slices.Contains(s.pending, event) {
		s.pending = append(s.pending, event)
	}
	select {
	case s.ready <- struct{}{}:
	default:
	}
}

// Ready returns a channel that has a value when there may be events to take.
func (s *Subscription) Ready() <-chan struct{} { return s.ready }

// Take returns the events that have been collected since the last call.
func (s *Subscription) Take() []Event {
	s.mu.Lock()
	defer s.mu.Unlock()
	events := s.pending
	s.pending = nil
	return events
}

// Close stops collecting events.
func (s *Subscription) Close() { s.queue.subscriptions.Delete(s) }

// SleepOnePoll waits for [PollInterval]. If ctx is cancelled first, it returns the cause.
func SleepOnePoll(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(PollInterval):
		return nil
	}
}

// awaitTask returns a task as soon as it satisfies a condition. It fails only if ctx is cancelled. standalone says that
// a `vivarium task run` command runs the task.
func (q *Queue) awaitTask(ctx context.Context, id string, standalone bool, satisfies func(*Task) bool) (*Task, error) {
	changes := q.Subscribe(func(event Event) bool { return event == Event{Type: Changed, Task: id} })
	defer changes.Close()
	interval := RecheckInterval
	if standalone { // other commands tell only the keeper of their changes, so this process has to poll
		interval = PollInterval
	}

	for {
		if t, err := q.Get(ctx, id); err == nil && satisfies(t) {
			return t, nil
		}
		select {
		case <-changes.Ready():
			changes.Take()
		case <-time.After(interval):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}
