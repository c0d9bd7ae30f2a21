// Package keeperapi defines the HTTP API that a keeper serves on the Unix socket in its sandbox's state
// directory. Package keeper is the server, and package keeperclient is the client.
//
// Request and response bodies are JSON. A request that fails has an [Error] as its body. A request that
// may take long is first answered with "102 Processing", so that a client can tell a keeper that is busy
// from a keeper that hangs.
//
// A newer vivarium must be able to report on, drain and stop any older keeper. So never change the meaning
// of a route: add a new route instead.
package keeperapi

import (
	"net"
	"os"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// The routes, in the form that [http.ServeMux] takes.
const (
	// RouteStatus returns a [Status]. Every route except this one and RouteRelease fails unless the sandbox is running.
	RouteStatus = "GET /v1/status"
	// RouteIdle fails with [CodeBusy] if stopping the sandbox would interrupt an agent, a task or a lease. A lease is one
	// command's use of a machine from the pool.
	RouteIdle = "GET /v1/idle"
	// RouteDrain takes a [DrainRequest], and prepares the sandbox for a stop. Its response stays open, and no agent, task
	// or lease starts until the client closes it.
	RouteDrain = "POST /v1/drain"
	// RouteUpdate takes an [UpdateRequest], and returns a [Status].
	RouteUpdate = "PUT /v1/settings"
	// RouteAddTools takes a [runner.Blueprint], and copies the tools of its agents into the guest.
	RouteAddTools = "POST /v1/tools"
	// RouteForward takes a [ForwardRequest], and returns the config.Forward that is open.
	RouteForward = "POST /v1/forwards"
	// RouteListening returns the list of TCP ports on which the guest listens.
	RouteListening = "GET /v1/listening"

	// RouteCheckAgent takes a [CheckAgentRequest], and fails if the agent cannot start.
	RouteCheckAgent = "POST /v1/agents/check"
	// RouteRunAgent takes a [RunAgentRequest], and upgrades the connection as RouteExec does.
	RouteRunAgent = "POST /v1/agents/run"
	// RouteTaskChanged tells the keeper that the client has changed a task in the queue's database.
	RouteTaskChanged = "POST /v1/tasks/{id}/changed"
	// RouteEvents streams a line of JSON for each task.Event. With "?output=true" it also sends an event when a transcript
	// grows.
	RouteEvents = "GET /v1/events"

	// RouteSetPoolTemplate takes a [runner.Blueprint], which describes a built sandbox. The pool then keeps machines of
	// that sandbox booted.
	RouteSetPoolTemplate = "PUT /v1/pool/template"
	// RouteAcquire takes a [pool.Request], and streams a line of JSON for each [LeaseEvent].
	// The lease ends with RouteRelease, or when the client closes the response.
	RouteAcquire = "POST /v1/pool/leases"
	// RouteRelease ends a lease, and returns at once. The lease's RouteAcquire stream gets its last event when the machine
	// has released its ports and shares.
	RouteRelease = "DELETE /v1/pool/leases/{id}"
	// RouteSetPaused takes a boolean, and pauses or resumes a leased machine.
	RouteSetPaused = "PUT /v1/pool/leases/{id}/paused"
	// RouteUpdateLease takes a config.Sandbox, and gives its settings to a leased machine, as [runner.Machine.Update]
	// does.
	RouteUpdateLease = "PUT /v1/pool/leases/{id}/settings"
	// RouteResourceUse returns the [ResourceUse] of a leased machine.
	RouteResourceUse = "GET /v1/pool/leases/{id}/resources"

	// In the remaining routes, the ID is [MainMachine] or the ID of a lease.

	// RouteExec takes a [Command], and upgrades the connection to the frames of [proto.Conn.Attach].
	RouteExec = "POST /v1/machines/{id}/exec"
	// RouteDial takes a [DialRequest], and upgrades the connection to the frames of [proto.Conn.Splice].
	RouteDial = "POST /v1/machines/{id}/dial"
	// RouteEndPrograms ends every process in the guest.
	RouteEndPrograms = "POST /v1/machines/{id}/end-programs"
	// RouteDestinations returns a list of [runner.Destination].
	RouteDestinations = "GET /v1/machines/{id}/destinations"
)

const (
	// MainMachine is the ID of the sandbox's own machine.
	MainMachine = "main"
	// FramesProtocol is the value of the Upgrade header for routes that switch to the frames of package proto.
	FramesProtocol = "vivarium-frames"
	// ResponseTimeout is how long a client waits for the first byte of a response.
	ResponseTimeout = 10 * time.Second
)

// A DrainRequest is the body of [RouteDrain].
type DrainRequest struct {
	// Force interrupts whatever is running, and waits until the work of the interrupted tasks is delivered.
	Force bool `json:"force,omitempty"`
}

// An UpdateRequest is the body of [RouteUpdate]. The keeper stores Applied, and keeps the rest only in memory.
type UpdateRequest struct {
	Applied *state.Applied `json:"applied"`
	Secrets runner.Secrets `json:"secrets,omitempty"`
	Keys    secret.Keys    `json:"keys,omitempty"`
}

// A ForwardRequest is the body of [RouteForward].
type ForwardRequest struct {
	Guest uint16 `json:"guest"`
	// Host is the port on the host's loopback. If it is 0, the keeper chooses.
	Host uint16 `json:"host,omitempty"`
	// Remove closes the forwards to Guest instead of opening one.
	Remove bool `json:"remove,omitempty"`
}

// A CheckAgentRequest is the body of [RouteCheckAgent].
type CheckAgentRequest struct {
	Name string `json:"name"`
	// ForTask checks what a task needs, instead of what the agent's interactive interface needs.
	ForTask bool `json:"for_task,omitempty"`
	// Keys are added to the keeper's keys before the check.
	Keys secret.Keys `json:"keys,omitempty"`
}

// A RunAgentRequest is the body of [RouteRunAgent].
type RunAgentRequest struct {
	Name string `json:"name"`
	// Attach returns to an interface that is already open, instead of starting the agent.
	Attach  bool    `json:"attach,omitempty"`
	Command Command `json:"command"`
}

// A DialRequest is the body of [RouteDial]. An empty Host means the guest's own loopback.
type DialRequest struct {
	Host string `json:"host,omitempty"`
	Port uint16 `json:"port"`
}

// ResourceUse says how much CPU time, memory and disk space a machine uses.
type ResourceUse struct {
	// CPUTime is the total so far, as the host has measured it.
	CPUTime time.Duration `json:"cpu_ns"`
	// Memory and Disk are in bytes. In a VM, the guest reports them.
	Memory uint64 `json:"memory"`
	Disk   uint64 `json:"disk"`
}

// ResourceUseOf returns a machine's use of resources, or [ErrNotRunning] if the machine has ended.
func ResourceUseOf(machine *runner.Machine) (ResourceUse, error) {
	if !machine.Running() {
		return ResourceUse{}, ErrNotRunning
	}
	status := machine.Status()
	return ResourceUse{CPUTime: machine.CPUTime(), Memory: status.MemoryUsed, Disk: status.DiskUsed}, nil
}

// A LeaseEvent is one line of the response of [RouteAcquire]. Each event sets only one of ID, Progress, Dir and Ended,
// and the events come in that order.
type LeaseEvent struct {
	// ID is in the first event.
	ID string `json:"id,omitempty"`
	// Progress is set for each slow step of the machine's start.
	Progress string `json:"progress,omitempty"`
	// Dir is set once the machine is ready. It is the machine's private directory.
	Dir string `json:"dir,omitempty"`
	// Ended marks the last event, which has an Error if the machine could not be started.
	Ended bool   `json:"ended,omitempty"`
	Error *Error `json:"error,omitempty"`
}

// A Command is the JSON form of a [runner.Command]. Arguments and paths travel as bytes, since they need not be UTF-8.
type Command struct {
	Args              proto.Strings    `json:"args"`
	Env               proto.Strings    `json:"env"`
	DefaultEnv        proto.Strings    `json:"default_env"`
	HostDir           []byte           `json:"host_dir,omitempty"`
	InHome            bool             `json:"in_home,omitempty"`
	Root              bool             `json:"root,omitempty"`
	Terminal          *runner.Terminal `json:"terminal,omitempty"`
	Jail              string           `json:"jail,omitempty"`
	Unrecorded        bool             `json:"unrecorded,omitempty"`
	User              string           `json:"user,omitempty"`
	Dir               string           `json:"dir,omitempty"`
	HomeAlias         string           `json:"home_alias,omitempty"`
	IgnorePermissions bool             `json:"ignore_permissions,omitempty"`
	// ReportsPID means that the client wants to be told the command's process ID.
	ReportsPID bool `json:"reports_pid,omitempty"`
}

// EncodeCommand returns the JSON form of a command.
func EncodeCommand(cmd runner.Command) Command {
	return Command{
		Args:              cmd.Args,
		Env:               cmd.Env,
		DefaultEnv:        cmd.DefaultEnv,
		HostDir:           []byte(cmd.HostDir),
		InHome:            cmd.InHome,
		Root:              cmd.Root,
		Terminal:          cmd.Terminal,
		Jail:              cmd.Jail,
		Unrecorded:        cmd.Unrecorded,
		User:              cmd.User,
		Dir:               cmd.Dir,
		HomeAlias:         cmd.HomeAlias,
		IgnorePermissions: cmd.IgnorePermissions,
	}
}

// Decode undoes [EncodeCommand].
func (c Command) Decode() runner.Command {
	return runner.Command{
		Args:              c.Args,
		Env:               c.Env,
		DefaultEnv:        c.DefaultEnv,
		HostDir:           string(c.HostDir),
		InHome:            c.InHome,
		Root:              c.Root,
		Terminal:          c.Terminal,
		Jail:              c.Jail,
		Unrecorded:        c.Unrecorded,
		User:              c.User,
		Dir:               c.Dir,
		HomeAlias:         c.HomeAlias,
		IgnorePermissions: c.IgnorePermissions,
	}
}

// WithSocketAddress calls use with a short address for the keeper's socket. The kernel limits a socket's path to 107
// bytes, and the path of a home directory alone can be longer. So the address leads through an open file descriptor of
// the state directory, and is valid only during the call.
func WithSocketAddress(dir state.Dir, use func(*net.UnixAddr) error) error {
	opened, err := os.Open(dir.Root)
	if err != nil {
		return err
	}
	defer opened.Close()
	return use(&net.UnixAddr{Net: "unix", Name: fds.PathOf(opened) + "/" + state.KeeperSocket})
}
