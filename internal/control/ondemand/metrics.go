package ondemand

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
)

const (
	metricInterval = 2 * time.Second
	// maxMetrics keeps half an hour of metrics.
	maxMetrics = 900
)

// A Metric is what a sandbox used at one moment.
type Metric struct {
	Time time.Time
	// CPUPercent is the share of the sandbox's CPUs that it has used since the previous metric.
	CPUPercent float64
	// Memory and Disk are in bytes.
	Memory, Disk uint64
}

type metricLog struct {
	mu      sync.Mutex
	metrics []Metric
}

// Metrics returns the sandbox's recent metrics, oldest first.
func (s *Sandbox) Metrics() []Metric {
	s.metrics.mu.Lock()
	defer s.metrics.mu.Unlock()
	return slices.Clone(s.metrics.metrics)
}

// measureUntilEnd records metrics until the sandbox ends. It also ends the sandbox if its machine has failed.
func (s *Sandbox) measureUntilEnd() {
	var last keeperapi.ResourceUse
	var lastTime time.Time
	// The first reading comes after a moment, so that it does not delay the sandbox's first command.
	for delay := metricInterval / 4; ; delay = metricInterval {
		select {
		case <-s.ctx.Done():
			return
		case <-time.After(delay):
		}
		use, err := s.machine.ResourceUse(s.ctx)
		if errors.Is(err, keeperapi.ErrNotRunning) {
			s.end()
		}
		if err != nil {
			continue
		}

		now := time.Now()
		hasEarlierReading := !lastTime.IsZero() // The CPU share is computed from two readings.
		if hasEarlierReading && !s.State().Paused {
			busyCPUs := float64(use.CPUTime-last.CPUTime) / float64(now.Sub(lastTime))
			share := busyCPUs / float64(s.Template.CPUs)
			s.metrics.add(Metric{Time: now, CPUPercent: 100 * min(max(share, 0), 1), Memory: use.Memory, Disk: use.Disk})
		}
		last, lastTime = use, now
	}
}

func (l *metricLog) add(metric Metric) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.metrics) == maxMetrics {
		l.metrics = l.metrics[1:]
	}
	l.metrics = append(l.metrics, metric)
}
