package runner

import (
	"context"
	"fmt"
	"maps"
	"net"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/net/sshkey"
	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/meter"
	"github.com/vivarium-sandbox/vivarium/internal/vm/executor"
	"github.com/vivarium-sandbox/vivarium/internal/vm/instance"
	"github.com/vivarium-sandbox/vivarium/internal/vm/network"
	"github.com/vivarium-sandbox/vivarium/internal/vm/programs"
	"github.com/vivarium-sandbox/vivarium/internal/vm/restore"
	"github.com/vivarium-sandbox/vivarium/internal/vm/spec"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/session"
)

// A Machine is a running sandbox. Its methods are safe for concurrent use.
type Machine struct {
	spec     *spec.Resolved
	opts     Options
	audit    *audit.Log
	instance *instance.Instance
	network  *network.Network
	meter    *meter.Sampler
	// snapshot is nil for a cold boot.
	snapshot *restore.Attempt
	// harmless is the channel that [Machine.Harmless] returns. It is closed once the ports and shares are released.
	harmless chan struct{}

	// The launch sets the remaining fields in this order. If the launch fails, the later fields are still zero.
	scratch   *hostfs.Scratch // only for a throwaway machine
	disk      programs.Disk
	files     *session.Session
	setupDue  bool
	deployKey sshkey.Key
	executor  *executor.Executor
	warning   string
	services  *programs.Services

	// phase tells the teardown how far the launch got.
	phase phase
}

// Exec runs a command and returns its exit status. The status is 128+N if signal N ended the command,
// and 127 if the command was not found. If ctx is cancelled, the command is ended.
func (m *Machine) Exec(ctx context.Context, cmd Command, stdio Stdio) (int, error) {
	return m.executor.Run(ctx, executor.Command(cmd), stdio)
}

// Dial makes the guest connect to a TCP port. The guest resolves host, and "" means the guest's own loopback.
func (m *Machine) Dial(host string, port uint16) (*Conn, error) {
	return m.instance.Guest.Dial(host, port)
}

// Gateway returns a listener for the connections that the guest's processes open to the host over the control channel.
// Closing the listener ends the machine.
func (m *Machine) Gateway() net.Listener { return m.instance.Guest.Listener() }

// Update applies the settings of sandbox that can change without a restart: its forwards, what its network
// may reach, its agents, and the environment of later commands. secrets may have new values for the
// secrets that the machine was started with. The caller must have approved any new grant.
func (m *Machine) Update(ctx context.Context, sandbox *config.Sandbox, secrets Secrets) error {
	before := m.dotenvs()
	if err := m.executor.Settings.Update(ctx, sandbox, secrets); err != nil {
		return err
	}
	changed := m.dotenvs()
	maps.DeleteFunc(changed, func(name, text string) bool { return before[name] == text })
	if err := m.files.PlaceReplacements(ctx, m.executor.AsUser(), changed); err != nil {
		return fmt.Errorf("%w: %w", ErrGuestUnchanged, err)
	}
	return nil
}

// AddTools gives the guest any missing tools that the agents of b need. b is a prepared blueprint of the same sandbox,
// with more agents. The caller must have approved any new grant.
func (m *Machine) AddTools(ctx context.Context, b *Blueprint) error {
	return m.executor.Tools.Add(ctx, &b.spec, m.instance.Guest, m.executor.AsUser())
}

// Lacks returns an error if any of the packages is missing from the guest. That happens with the "host" image, which
// reuses the host's software, if an agent is not installed on the host.
func (m *Machine) Lacks(packages ...string) error { return m.executor.Tools.Require(packages...) }

// EndPrograms ends every process in the guest, as the first half of [Machine.Stop] does, and leaves the
// guest itself running. After that, nothing changes the guest's files except the caller's own commands.
func (m *Machine) EndPrograms(ctx context.Context) error {
	m.services.StopRestarting()
	return m.instance.Guest.Do(ctx, proto.Request{EndPrograms: true})
}

// Running returns true until the machine begins to end, or [Machine.EndPrograms] is called.
func (m *Machine) Running() bool { return !m.services.Stopping() }

// Pause freezes the guest, which then uses no CPU. For a container, the error is [errors.ErrUnsupported].
func (m *Machine) Pause() error { return m.instance.Pause() }

// Resume undoes [Machine.Pause].
func (m *Machine) Resume() error { return m.instance.Resume() }

// CPUTime returns how much CPU time the machine's processes have used on the host.
func (m *Machine) CPUTime() time.Duration { return m.instance.Procs.CPUTime() }

// Dir returns the machine's private directory: [Options.Dir], or a temporary directory for a throwaway machine.
func (m *Machine) Dir() string {
	if m.scratch != nil {
		return m.scratch.Dir
	}
	return m.opts.Dir
}

// History returns the directories of git objects that a jail's clone can borrow from. It maps each directory's path in
// the guest to its path on the host. It is unrelated to [Options.History].
func (m *Machine) History() map[string]string { return m.files.GitAlternates() }

// Destinations returns the destinations that the guest reached, followed by the destinations that were refused.
// Refusals by the guest's own firewall are reported by the guest, which may lie.
func (m *Machine) Destinations(ctx context.Context) []Destination {
	return m.network.Destinations(ctx, m.executor.AsRoot())
}

// ListeningPorts returns the TCP ports on which the guest listens. The guest reports them, and may lie.
func (m *Machine) ListeningPorts(ctx context.Context) []uint16 { return m.network.ListeningPorts(ctx) }

// Status returns the machine's current status.
func (m *Machine) Status() Status {
	usage := m.instance.Usage()
	status := Status{
		Backend:    m.spec.Sandbox.Backend(),
		Accel:      m.spec.Built.Boot.Accel,
		Group:      m.instance.Procs.ID(),
		Responding: m.instance.Guest.Responding(),
		Ports:      m.network.Ports(),
		MemoryUsed: usage.Memory,
		DiskUsed:   usage.Disk,
		Warning:    m.warning,
	}
	for _, service := range m.services.Statuses() {
		status.Services = append(status.Services, ServiceStatus(service))
	}
	if m.deployKey.Signer != nil {
		status.DeployKey = m.deployKey.Line()
	}
	return status
}
