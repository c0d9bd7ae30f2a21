package programs

import (
	"context"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/vm/executor"
)

// A service that fails is restarted after a delay, which doubles with each failure.
const (
	firstRestartDelay = 500 * time.Millisecond
	maxRestartDelay   = 30 * time.Second
	// steadyRuntime resets the delay: if a service ran for longer than this before it failed, the delay goes back to
	// firstRestartDelay.
	steadyRuntime = time.Minute
)

// A ServiceStatus has the same fields as runner.ServiceStatus, which documents them.
type ServiceStatus struct {
	Name     string
	State    string
	Restarts int
}

// Services keeps the services of one guest running.
type Services struct {
	executor *executor.Executor
	// ctx is cancelled when no service may be restarted any more.
	ctx    context.Context
	cancel context.CancelFunc

	mu       sync.Mutex
	statuses []ServiceStatus
}

// StartServices starts each of the sandbox's services. output returns the log of the service with a given name.
func StartServices(e *executor.Executor, output func(name string) io.Writer) *Services {
	s := &Services{executor: e}
	s.ctx, s.cancel = context.WithCancel(e.Instance.Context())

	declared := e.Config.Spec.Sandbox.Services
	for _, service := range declared {
		s.statuses = append(s.statuses, ServiceStatus{Name: service.Name, State: "running"})
	}
	for index, service := range declared {
		go func() { s.keepRunning(index, service.Command, output(service.Name)) }()
	}
	return s
}

// StopRestarting turns off restarts. It does not end a service that is running.
func (s *Services) StopRestarting() { s.cancel() }

// Stopping reports whether the instance is ending, or [Services.StopRestarting] has been called.
func (s *Services) Stopping() bool { return s.ctx.Err() != nil }

// Statuses returns the status of each service, in the order of the sandbox's configuration.
func (s *Services) Statuses() []ServiceStatus {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.statuses)
}

func (s *Services) setState(index int, state string, restarts int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.statuses[index].State = state
	s.statuses[index].Restarts = restarts
}

// keepRunning runs the service of s.statuses[index], and restarts it after each failure. A service that exits with
// status 0 is not restarted.
func (s *Services) keepRunning(index int, args []string, output io.Writer) {
	delay := firstRestartDelay
	for restarts := 0; ; restarts++ {
		s.setState(index, "running", restarts)
		started := time.Now()
		err := s.runOnce(args, output)
		if err == nil || s.Stopping() {
			s.setState(index, "done", restarts)
			return
		}

		if time.Since(started) > steadyRuntime {
			delay = firstRestartDelay
		}
		s.setState(index, "waiting", restarts)
		_, _ = fmt.Fprintf(output, "vivarium: %v; it starts again in %s\n", err, delay)
		select {
		case <-time.After(delay):
		case <-s.ctx.Done():
			return
		}
		delay = min(2*delay, maxRestartDelay)
	}
}

func (s *Services) runOnce(args []string, output io.Writer) error {
	// The context is never cancelled: it is the guest's shutdown that ends the service, so its last output is not lost.
	status, err := s.executor.RunService(context.Background(), args, proto.Stdio{Stdout: output, Stderr: output})
	if err != nil {
		return err
	}
	if status != 0 {
		return fmt.Errorf("it ended with status %d", status)
	}
	return nil
}
