package meter

import (
	"context"
	"sync"
	"time"
)

// sampleInterval is the time between two spans. A crash loses the record of at most this much time.
const sampleInterval = time.Minute

// Counters are the totals of one machine since it was created.
type Counters struct {
	CPU time.Duration
	// Refused counts the connections and lookups that the host refused.
	Refused int64
}

// A Sampler turns one machine's counters into spans, each of which records the machine's use over one interval. Its
// methods are safe for concurrent use.
type Sampler struct {
	memoryGiB float64
	read      func() Counters
	report    func(Span)

	mu       sync.Mutex
	lastTime time.Time
	last     Counters
	closed   bool
}

// NewSampler returns the sampler for a machine that was given memoryGiB of memory. The first span begins now. The
// sampler calls read to get the machine's current counters, and passes each finished span to report. If report is nil,
// the sampler does nothing.
func NewSampler(memoryGiB float64, read func() Counters, report func(Span)) *Sampler {
	return &Sampler{memoryGiB: memoryGiB, read: read, report: report, lastTime: time.Now()}
}

// Start ends the first span and reports it, along with how long the machine took to start.
// It then reports a span every minute, in the background, until ctx is cancelled.
func (s *Sampler) Start(ctx context.Context, startupTime time.Duration) {
	s.sample(startupTime, false)
	go func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-time.After(sampleInterval):
				s.sample(0, false)
			}
		}
	}()
}

// Close reports the last span. Call it while the machine's processes still exist, so that their CPU time can be read.
func (s *Sampler) Close() { s.sample(0, true) }

// sample reports the span since the previous sample. startupTime is zero except in the first span. If isLast is true,
// later calls do nothing.
func (s *Sampler) sample(startupTime time.Duration, isLast bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed || s.report == nil {
		return
	}

	now := time.Now()
	current := s.read()
	// The total can seem to fall, because a sample can miss a process that exits while the CPU time is being added up.
	current.CPU = max(current.CPU, s.last.CPU)
	s.report(Span{
		Use: Use{
			CPUSeconds:  (current.CPU - s.last.CPU).Seconds(),
			MemoryHours: now.Sub(s.lastTime).Hours() * s.memoryGiB,
		},
		Refused:      current.Refused - s.last.Refused,
		StartSeconds: startupTime.Seconds(),
	})
	s.lastTime = now
	s.last = current
	s.closed = isLast
}
