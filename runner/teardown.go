package runner

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
	"github.com/vivarium-sandbox/vivarium/internal/sys/procgroup"
	"github.com/vivarium-sandbox/vivarium/internal/vm/instance"
)

// terminateGrace is the time between SIGTERM and SIGKILL for a machine whose disk may have unsaved writes.
const terminateGrace = 2 * time.Second

// Stop shuts the guest down and ends every process of the machine. It returns nil if the machine was still running and
// has been cleaned up completely.
func (m *Machine) Stop() error {
	m.instance.End(instance.ErrStopped)
	return m.Wait()
}

// Wait returns when the machine is gone. The result is nil after [Machine.Stop], and otherwise says
// why the machine ended. A machine that fails tears itself down.
func (m *Machine) Wait() error { return m.instance.Wait() }

// Harmless returns a channel that is closed once the machine holds no port and can no longer change a
// share. That is a moment before [Machine.Wait] returns.
func (m *Machine) Harmless() <-chan struct{} { return m.harmless }

// tearDown stops a machine and frees all that it holds. It runs once for every machine, after [instance.Instance.End],
// which can come at any point of the launch. The order of the steps ensures that nothing is left behind.
func (m *Machine) tearDown() {
	inst := m.instance
	cause := context.Cause(inst.Context())
	m.meter.Close()
	m.snapshot.End(cause)

	// 1. Let the guest save its work, or note which processes have died.
	var exited []*procgroup.Member
	var grace time.Duration
	if cause == instance.ErrProcessExited {
		exited = inst.Procs.Ended() // grace stays 0, because QEMU ignores SIGTERM once its file server is gone
	} else {
		grace = m.shutDownGuest(cause)
	}

	// 2. Kill the process group. Meanwhile release the ports and shares, as soon as the file server is gone.
	if m.files != nil {
		m.files.HangUpServer()
	}
	killed := make(chan struct{})
	released := make(chan error, 1)
	go func() { released <- m.releasePortsAndShares(killed) }()
	killErr := inst.Procs.Kill(grace)
	close(killed)

	// 3. Free what this process holds.
	inst.Close()
	m.network.Wait()
	releaseErr := <-released
	scratchErr := m.scratch.Close()

	// 4. Report.
	err := errors.Join(inst.Failure(exited), killErr, releaseErr, scratchErr)
	m.auditEnd(err)
	inst.MarkDone(err)
}

// shutDownGuest asks a guest that may have unsaved work to shut down. It returns how long the
// machine's processes should then be given to exit.
func (m *Machine) shutDownGuest(cause error) time.Duration {
	stoppedByUser := cause == instance.ErrStopped && m.phase != phaseSpare
	// A setup that failed or was interrupted may have written much to a disk that is kept.
	mayHaveWork := stoppedByUser || m.phase == phaseSetup
	keepsDisk := !m.opts.isThrowaway()
	shutDownCleanly := mayHaveWork && m.instance.ShutDown(keepsDisk, m.opts.Log)
	if keepsDisk && !shutDownCleanly {
		return terminateGrace
	}
	return 0
}

// releasePortsAndShares closes the forwarded ports, and checks whether the guest's commits touch protected files. It
// first waits for the file server, the group's first process and the only one that writes to a share. The whole group
// takes much longer to end, because the kernel is slow to free a VM's memory. killed is closed once it has ended.
func (m *Machine) releasePortsAndShares(killed <-chan struct{}) error {
	defer close(m.harmless)
	if fileServer := m.instance.Procs.Leader(); fileServer != nil {
		select {
		case <-fileServer.Done():
		case <-killed:
		}
	}

	portsErr := m.network.CloseListeners()
	if m.files == nil {
		return portsErr
	}
	return errors.Join(portsErr, m.files.EndWrites())
}

func (m *Machine) auditEnd(err error) {
	m.audit.Flush()
	// The user loses nothing with an unused spare, or with a failed start from a snapshot, which is retried cold.
	if m.phase == phaseSpare || m.snapshot.Suspect() {
		return
	}
	event := audit.Event{Kind: audit.Sandbox, Action: "stopped", Subject: m.auditName()}
	if err != nil {
		event.Action = "failed"
		event.Detail, _, _ = strings.Cut(err.Error(), "\n")
	}
	m.audit.Add(event)
}
