package supervisor

import (
	"fmt"
	"log"
	"os"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// startDaemon starts a daemon, returns once it is ready, and restarts it whenever it exits after that. If the daemon
// exits before it is ready, startDaemon returns an error, because a restarted daemon would only exit again.
func (s *supervisor) startDaemon(daemon proto.Daemon) error {
	output, err := os.OpenFile("/var/log/"+daemon.Name+".log", os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	stdin, err := os.Open(os.DevNull)
	if err != nil {
		return err
	}

	child, err := s.launcher.StartHelper(daemon.Args, stdin, output)
	if err != nil {
		return err
	}
	if err := s.waitUntilReady(daemon, child, output); err != nil {
		return err
	}
	go s.keepRunning(daemon, child, stdin, output)
	return nil
}

// waitUntilReady repeats the daemon's readiness command until that command succeeds or the daemon exits.
func (s *supervisor) waitUntilReady(daemon proto.Daemon, child pid1.Child, output *os.File) error {
	for {
		if err := s.launcher.RunStep(proto.Step{Args: daemon.Ready}); err == nil {
			return nil
		}
		select {
		case status := <-child.Status:
			return fmt.Errorf("%s ended with status %d:\n%s", daemon.Name, status, pid1.LastLines(output))
		case <-time.After(time.Second):
		}
	}
}

// keepRunning restarts a daemon each time it exits, until the guest shuts down or the daemon cannot be started.
func (s *supervisor) keepRunning(daemon proto.Daemon, child pid1.Child, stdin, output *os.File) {
	const restartDelay = 2 * time.Second
	for {
		status := <-child.Status
		time.Sleep(restartDelay)
		if s.launcher.Stopping.Err() != nil {
			return
		}

		log.Printf("%s ended with status %d; starting it again", daemon.Name, status)
		var err error
		child, err = s.launcher.StartHelper(daemon.Args, stdin, output)
		if err != nil {
			log.Print(err)
			return
		}
	}
}
