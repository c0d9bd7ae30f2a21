// Package jail owns the jails of a guest: their file systems, their resource limits and their processes. Each task runs
// in a jail.
//
// The [Manager] runs in the supervisor, outside the jails. Each jail has an init process, which starts the task's
// commands. The init is the supervisor's binary, started again with no more rights than the task. The init answers
// requests and never makes any, so a task has no way to reach the supervisor.
package jail

import (
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

var errNotRunning = errors.New("the task is not running")

// A Manager serves the host's requests about jails.
type Manager struct {
	launcher *pid1.Launcher

	mu sync.Mutex
	// open holds the open jails by ID.
	open map[string]*jail
}

// NewManager returns a Manager with no jails, which starts its processes through launcher.
func NewManager(launcher *pid1.Launcher) *Manager {
	return &Manager{launcher: launcher, open: map[string]*jail{}}
}

// Open creates a jail's cgroup and file systems. No process starts in the jail until the first [Manager.Exec].
func (m *Manager) Open(spec *proto.Jail) error {
	const discardFiles = false            // A jail that fails to open keeps its files from earlier boots.
	processes, err := newProcessSet(spec) // Even after an error, tearDown needs the set, to remove it.
	j := &jail{
		Jail:      spec,
		launcher:  m.launcher,
		processes: processes,
		syscalls:  map[int]string{},
	}
	if err != nil {
		return errors.Join(err, j.tearDown(discardFiles))
	}
	if err := j.mountRootfs(); err != nil {
		return errors.Join(err, j.tearDown(discardFiles))
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	m.open[j.ID] = j
	return nil
}

// Exec runs a command in the jail that the request names. It forwards the request to the jail's init, and then relays
// conn to the init until the command ends.
func (m *Manager) Exec(conn *proto.Conn, request proto.Request) error {
	j := m.find(request.Exec.Jail)
	if j == nil {
		return conn.SendMessage(proto.ReplyTo(errNotRunning))
	}
	initConn, err := j.connectToInit()
	if err != nil {
		return conn.SendMessage(proto.ReplyTo(err))
	}

	request.Exec.Jail = "" // The init is already inside the jail.
	if err := initConn.SendMessage(request); err != nil {
		_ = initConn.Close()
		return conn.SendMessage(proto.ReplyTo(err))
	}
	conn.Relay(initConn)
	return nil
}

// Stop kills a jail's commands, and closes the jail if the request says so. The reply reports the limits that the
// commands have hit.
func (m *Manager) Stop(request *proto.StopJail) proto.Reply {
	var j *jail
	if request.Close {
		j = m.remove(request.ID)
	} else {
		j = m.find(request.ID)
	}
	if j == nil {
		return proto.ReplyTo(errNotRunning)
	}

	limits, err := j.stop(request)
	reply := proto.ReplyTo(err)
	reply.Limits = limits
	return reply
}

// KillAll kills the processes of every jail that has a cgroup. A jail in a container has no cgroup, and ends when the
// supervisor ends the guest's other processes. KillAll does not take the jails' locks, because a hung jail may be
// holding its lock.
func (m *Manager) KillAll() {
	for _, j := range m.list() {
		if c, ok := j.processes.(cgroup); ok {
			_ = c.write("cgroup.kill", "1") // The jail may have just been closed.
		}
	}
}

// find returns the open jail with the given ID, or nil.
func (m *Manager) find(id string) *jail {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.open[id]
}

// remove is like find, but also forgets the jail, so that no later request finds it.
func (m *Manager) remove(id string) *jail {
	m.mu.Lock()
	defer m.mu.Unlock()
	j := m.open[id]
	delete(m.open, id)
	return j
}

func (m *Manager) list() []*jail {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.open))
}
