// Package metrics serves Prometheus metrics about sandboxes. It reads them from each sandbox's state directory.
package metrics

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/meter"
)

// A Source describes a sandbox at one moment.
type Source struct {
	Dir        state.Dir
	Repository string
	State      keeperapi.State
	// Memory is the memory that the sandbox has been given, or 0 if it is not running.
	Memory config.Size
}

// labelValues returns the values for the labels that [sandboxLabels] names.
func (s Source) labelValues(extra ...string) []string {
	return append([]string{strings.ToValidUTF8(s.Repository, "?"), s.Dir.Name}, extra...)
}

// sandboxLabels returns the names of the labels that identify a sandbox, followed by extra.
func sandboxLabels(extra ...string) []string {
	return append([]string{"repository", "sandbox"}, extra...)
}

// A Set holds the metrics of some sandboxes. Its counters keep their values after a sandbox is removed.
type Set struct {
	// Factory registers further metrics, which are served with the sandboxes' metrics.
	promauto.Factory
	registry *prometheus.Registry

	sandboxes *prometheus.GaugeVec
	tasks     *prometheus.GaugeVec
	memory    *prometheus.GaugeVec

	cpu        *prometheus.CounterVec
	memoryTime *prometheus.CounterVec
	refused    *prometheus.CounterVec
	tokens     *prometheus.CounterVec
	cost       *prometheus.CounterVec

	startTime *prometheus.HistogramVec

	mu      sync.Mutex
	cursors map[state.Dir]*cursor
}

// A cursor says how much of a sandbox's records has been added to the counters.
type cursor struct {
	// meterOffset is how far the sandbox's meter file, the log of the resources that it uses, has been read.
	meterOffset int64
	// usageByAgent has each agent's total of model calls, as of the last update.
	usageByAgent map[string]task.Usage
}

// New returns a Set that has counted nothing.
func New() *Set {
	registry := prometheus.NewRegistry()
	s := &Set{Factory: promauto.With(registry), registry: registry, cursors: map[state.Dir]*cursor{}}

	s.sandboxes = s.gauge("sandboxes", "Sandboxes, by their state.", []string{"state"})
	s.tasks = s.gauge("tasks", "Tasks that have not finished, by their state.", sandboxLabels("state"))
	s.memory = s.gauge("memory_bytes", "Memory given to the sandboxes that run.", sandboxLabels())

	s.cpu = s.counter("cpu_seconds", "CPU time of guests, with their hypervisors and file servers.")
	s.memoryTime = s.counter("memory_byte_seconds", "Memory given to guests, times how long they had it.")
	s.refused = s.counter("refused_connections", "Connections and lookups that the host refused.")
	s.tokens = s.counter("tokens", "Tokens of model calls.", "agent", "kind")
	s.cost = s.counter("cost_dollars", "Cost of the model calls that have a price.", "agent")

	const (
		firstBucket = 0.025
		factor      = 2
		bucketCount = 14
	)
	s.startTime = s.NewHistogramVec(prometheus.HistogramOpts{
		Name:    "vivarium_start_seconds",
		Help:    "Time from a launch until the guest was ready, its setup included.",
		Buckets: prometheus.ExponentialBuckets(firstBucket, factor, bucketCount),
	}, sandboxLabels())
	return s
}

func (s *Set) gauge(name, help string, labels []string) *prometheus.GaugeVec {
	return s.NewGaugeVec(prometheus.GaugeOpts{Name: "vivarium_" + name, Help: help}, labels)
}

// counter registers a counter that has a sandbox's labels and extraLabels.
func (s *Set) counter(name, help string, extraLabels ...string) *prometheus.CounterVec {
	opts := prometheus.CounterOpts{Name: "vivarium_" + name + "_total", Help: help}
	return s.NewCounterVec(opts, sandboxLabels(extraLabels...))
}

// Retire counts the remaining records of a sandbox that is about to be removed, and forgets the sandbox.
// The function that was passed to [Set.Serve] must no longer list that sandbox.
func (s *Set) Retire(ctx context.Context, source Source) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer delete(s.cursors, source.Dir)
	return s.updateCounters(ctx, source)
}

// refresh brings every metric up to date. It goes on after an error, and returns all errors together. The caller holds
// s.mu.
func (s *Set) refresh(ctx context.Context, list func() ([]Source, error)) error {
	sources, err := list()
	s.sandboxes.Reset()
	s.tasks.Reset()
	s.memory.Reset()
	// Looking up a series creates it with the value 0, so it is reported even if no sandbox runs.
	s.sandboxes.WithLabelValues(string(keeperapi.Running))

	for _, source := range sources {
		s.sandboxes.WithLabelValues(string(source.State)).Inc()
		s.memory.WithLabelValues(source.labelValues()...).Add(float64(source.Memory))

		// The meter file only grows. If it is now shorter than the offset already read, the sandbox was destroyed and made
		// again, so counting starts over.
		if c, ok := s.cursors[source.Dir]; ok && c.meterOffset > meterSize(source.Dir) {
			delete(s.cursors, source.Dir)
		}
		err = errors.Join(err, s.updateCounters(ctx, source), s.countTasks(ctx, source))
	}
	return err
}

func meterSize(dir state.Dir) int64 {
	info, err := os.Stat(dir.Path(state.MeterFile))
	if err != nil {
		return 0
	}
	return info.Size()
}

// updateCounters adds to the counters what a sandbox has recorded since the last call.
func (s *Set) updateCounters(ctx context.Context, source Source) error {
	c, ok := s.cursors[source.Dir]
	if !ok {
		c = &cursor{usageByAgent: map[string]task.Usage{}}
		s.cursors[source.Dir] = c
	}

	offset, meterErr := meter.Read(source.Dir.Path(state.MeterFile), c.meterOffset, func(span meter.Span) {
		s.addSpan(source, span)
	})
	c.meterOffset = offset

	totals, queueErr := readUsageByAgent(ctx, source.Dir)
	for agent, total := range totals {
		s.addModelUsage(source, agent, c.usageByAgent[agent], total)
		c.usageByAgent[agent] = total
	}
	return errors.Join(meterErr, queueErr)
}

func (s *Set) addSpan(source Source, span meter.Span) {
	labels := source.labelValues()
	s.cpu.WithLabelValues(labels...).Add(span.CPUSeconds)
	byteSeconds := span.MemoryHours * float64(config.GiB) * time.Hour.Seconds() // MemoryHours is in GiB-hours.
	s.memoryTime.WithLabelValues(labels...).Add(byteSeconds)
	s.refused.WithLabelValues(labels...).Add(float64(span.Refused))
	if span.StartSeconds > 0 {
		s.startTime.WithLabelValues(labels...).Observe(span.StartSeconds)
	}
}

// readUsageByAgent returns the total of each agent's model calls in a sandbox.
func readUsageByAgent(ctx context.Context, dir state.Dir) (map[string]task.Usage, error) {
	totals := map[string]task.Usage{}
	err := task.With(ctx, dir, func(queue *task.Queue) error {
		uses, err := queue.UsageByModel(ctx, "" /* all tasks */, time.Time{})
		for _, use := range uses {
			total := totals[use.Agent]
			total.Add(use.Usage)
			totals[use.Agent] = total
		}
		return err
	})
	return totals, err
}

// addModelUsage adds the growth of an agent's totals to the counters. A total that has fallen adds nothing.
func (s *Set) addModelUsage(source Source, agent string, before, now task.Usage) {
	growth := map[string]int64{
		"input":       now.Input - before.Input,
		"output":      now.Output - before.Output,
		"cache_read":  now.CacheRead - before.CacheRead,
		"cache_write": now.CacheWrite - before.CacheWrite,
	}
	for kind, tokens := range growth {
		s.tokens.WithLabelValues(source.labelValues(agent, kind)...).Add(float64(max(0, tokens)))
	}
	s.cost.WithLabelValues(source.labelValues(agent)...).Add(max(0, now.USD-before.USD))
}

// countTasks adds a sandbox's unfinished tasks to the gauge of tasks.
func (s *Set) countTasks(ctx context.Context, source Source) error {
	return task.With(ctx, source.Dir, func(queue *task.Queue) error {
		tasks, _, err := queue.List(ctx, task.Unfinished())
		for _, taskState := range []task.State{task.Queued, task.Running, task.Waiting} {
			s.tasks.WithLabelValues(source.labelValues(string(taskState))...) // report 0 for a state with no task
		}
		for _, t := range tasks {
			s.tasks.WithLabelValues(source.labelValues(string(t.State))...).Inc()
		}
		return err
	})
}
