package task

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/manager"
)

// A Scheduler runs a queue's tasks in one machine. Each agent runs as many tasks at once as its concurrency allows.
type Scheduler struct {
	queue  *Queue
	agents *manager.Manager
	log    *slog.Logger
	// wakeups has a value when the queue should be read again.
	wakeups chan struct{}
	// runs counts the goroutines that are running a task.
	runs sync.WaitGroup

	mu sync.Mutex
	// running holds the function that stops each running task, by the task's ID.
	running map[string]context.CancelCauseFunc
	// runningByAgent counts the running tasks by the name of their agent.
	runningByAgent map[string]int
	// drains counts the calls of [Scheduler.Drain] that are still in effect. Tasks start only while the count is 0.
	drains int
}

// StartScheduler starts a Scheduler, which starts tasks until ctx is cancelled.
// The Scheduler first fetches the work of the tasks that [Queue.Recover] has left running.
func StartScheduler(ctx context.Context, queue *Queue, agents *manager.Manager, log *slog.Logger) (*Scheduler, error) {
	recovered, err := queue.activeTasks(ctx)
	if err != nil {
		return nil, err
	}
	s := &Scheduler{
		queue:          queue,
		agents:         agents,
		log:            log,
		wakeups:        make(chan struct{}, 1),
		running:        map[string]context.CancelCauseFunc{},
		runningByAgent: map[string]int{},
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	for _, t := range recovered {
		if !t.control.Standalone {
			s.startLocked(t)
		}
	}
	go s.loop(ctx)
	return s, nil
}

// loop starts tasks whenever the Scheduler is woken, until ctx is cancelled.
func (s *Scheduler) loop(ctx context.Context) {
	// The queue is also read at intervals, because a command may die between queueing a task and telling the keeper.
	const interval = time.Minute
	for ctx.Err() == nil {
		s.startReadyTasks(ctx)
		select {
		case <-s.wakeups:
		case <-time.After(interval):
		case <-ctx.Done():
		}
	}
}

// Wake makes the Scheduler read the queue again. It never blocks.
func (s *Scheduler) Wake() {
	select {
	case s.wakeups <- struct{}{}:
	default:
	}
}

// startReadyTasks starts every task that can start now.
func (s *Scheduler) startReadyTasks(ctx context.Context) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.startRedeliveriesLocked(ctx)
	for _, agent := range s.agents.Sandbox().Agents {
		s.startQueuedLocked(ctx, agent)
	}
}

// startRedeliveriesLocked starts each task that [Task.Redeliver] has marked for another delivery. Such tasks only fetch
// their work and run no agent, so they do not wait for their agent's other tasks.
func (s *Scheduler) startRedeliveriesLocked(ctx context.Context) {
	active, err := s.queue.activeTasks(ctx)
	if err != nil {
		s.log.Error("reading the queue", "error", err)
	}
	for _, t := range active {
		awaitsRedelivery := t.control.Undelivered && s.running[t.ID] == nil
		if awaitsRedelivery && s.mayStartLocked() {
			s.startLocked(t)
		}
	}
}

// startQueuedLocked starts an agent's queued tasks, up to the agent's concurrency.
// If the agent cannot start, for example because it has no key, its tasks stay queued.
func (s *Scheduler) startQueuedLocked(ctx context.Context, agent config.Agent) {
	if _, err := s.agents.Check(agent.Name, true); err != nil {
		return
	}
	for s.runningByAgent[agent.Name] < max(1, agent.Concurrency) && s.mayStartLocked() {
		runningIDs := slices.Collect(maps.Keys(s.running))
		t, err := s.queue.claim(ctx, agent.Name, runningIDs...)
		if err != nil {
			s.log.Error("reading the queue", "error", err)
			return
		}
		if t == nil {
			return
		}
		s.startLocked(t)
	}
}

func (s *Scheduler) mayStartLocked() bool { return s.drains == 0 && s.agents.Machine.Running() }

// startLocked runs a task, which is stored as running, in a new goroutine.
func (s *Scheduler) startLocked(t *Task) {
	ctx, stop := context.WithCancelCause(context.Background())
	s.running[t.ID] = stop
	s.runningByAgent[t.Agent]++

	s.runs.Go(func() {
		if err := Run(ctx, s.queue, s.agents, t); err != nil {
			s.log.Error("a task is left for the next start", "task", t.ID, "error", err)
		}

		s.mu.Lock()
		defer s.mu.Unlock()
		s.runningByAgent[t.Agent]--
		delete(s.running, t.ID)
		s.Wake()
	})
}

// Running returns the number of tasks that the Scheduler is running.
func (s *Scheduler) Running() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.running)
}

// CheckIdle returns an error that names a running task, if any task is running.
func (s *Scheduler) CheckIdle() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.checkIdleLocked()
}

func (s *Scheduler) checkIdleLocked() error {
	for id := range s.running {
		t, err := s.queue.Get(context.Background(), id)
		switch {
		case err == nil && t.Finished():
			// The task's run is only cleaning up.
		case err == nil && t.State == Waiting:
			return fmt.Errorf("task %s is running, and waits for `vivarium task answer`", id)
		default:
			return fmt.Errorf("task %s is running", id)
		}
	}
	return nil
}

// Drain keeps tasks from starting until resume is called. Without force, it fails if a task is running.
// With force, it interrupts the running tasks, and returns once their work is delivered.
func (s *Scheduler) Drain(force bool) (resume func(), err error) {
	if err := s.startDraining(force); err != nil {
		return nil, err
	}
	s.runs.Wait()
	return s.stopDraining, nil
}

func (s *Scheduler) startDraining(force bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !force {
		if err := s.checkIdleLocked(); err != nil {
			return err
		}
	}

	for _, stop := range s.running {
		stop(errSandboxStopped)
	}
	s.drains++
	return nil
}

func (s *Scheduler) stopDraining() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.drains--
	s.Wake()
}
