package audit

import (
	"fmt"

	"golang.org/x/time/rate"
)

const (
	eventsPerSecond = 2
	eventBurst      = 2000
)

// A limiterKey identifies the events that share a rate limit.
type limiterKey struct {
	kind   Kind
	action string
	source string
}

// A limiter is a rate limit that counts the events it has rejected.
type limiter struct {
	*rate.Limiter
	// omitted is the number of rejected events that the log does not mention yet.
	omitted int
}

// AddLimited is like [Log.Add], but for an event that a guest can cause at will. It leaves the event out if such events
// come too fast, and later logs how many it left out.
//
// source is a label of the caller's choice, such as a task's ID, and is not logged. Each combination of source, e.Kind
// and e.Action has its own rate limit, so a flood of one combination cannot hide the others.
func (l *Log) AddLimited(source string, e Event) {
	if l == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()

	key := limiterKey{kind: e.Kind, action: e.Action, source: source}
	limit := l.limiters[key]
	if limit == nil {
		limit = &limiter{Limiter: rate.NewLimiter(eventsPerSecond, eventBurst)}
		l.limiters[key] = limit
	}

	if !limit.Allow() {
		limit.omitted++
		return
	}
	l.recordOmitted(key, limit)
	l.Add(e)
}

// Flush records how many events the rate limits have left out of the log.
func (l *Log) Flush() {
	if l == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()

	for key, limit := range l.limiters {
		l.recordOmitted(key, limit)
	}
}

// recordOmitted logs how many events a limiter has rejected, if any, and resets the count. The caller holds l.mu.
func (l *Log) recordOmitted(key limiterKey, limit *limiter) {
	if limit.omitted == 0 {
		return
	}
	l.Add(Event{
		Kind:   key.kind,
		Action: "omitted",
		Detail: fmt.Sprintf("%d more were %s, too fast to record", limit.omitted, key.action),
	})
	limit.omitted = 0
}
