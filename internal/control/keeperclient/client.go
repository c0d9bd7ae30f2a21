// Package keeperclient is how a command talks to the keeper of a sandbox. Package keeperapi defines the routes.
//
// The keeper of an older vivarium does not speak HTTP, and hangs up on such a request. So if a keeper hangs up, most
// methods repeat their request in the old protocol, which is in legacy.go.
package keeperclient

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// UnresponsiveHint says what to do about a keeper that does not answer.
const UnresponsiveHint = "try again in a moment; `vivarium stop --force` ends the sandbox, and keeps its work"

// A Client reaches the keeper of one sandbox. It holds no connection between requests.
// If there is no keeper, or its guest is not ready, a request fails with [keeperapi.ErrNotRunning].
type Client struct {
	// Machine is the sandbox's own machine.
	Machine
}

// For returns the client for the sandbox whose state is in dir.
func For(dir state.Dir) Client { return Client{Machine{dir: dir, id: keeperapi.MainMachine}} }

// Status returns the sandbox's status, whether or not the sandbox has a keeper. It changes nothing.
func (c Client) Status(ctx context.Context) keeperapi.Status {
	const retryInterval = 10 * time.Millisecond
	deadline := time.Now().Add(keeperapi.ResponseTimeout)
	for c.dir.KeeperAlive() {
		// Ignore the cancellation of ctx, because a cancelled request would make the keeper look unresponsive.
		status, err := c.askStatus(context.WithoutCancel(ctx))
		if err == nil {
			return status
		}
		// A live keeper has no socket just after it starts and just before it exits, so that error is worth a retry.
		lacksSocket := errors.Is(err, keeperapi.ErrNotRunning)
		if !lacksSocket || time.Now().After(deadline) {
			pid, _ := c.KeeperPID()
			return keeperapi.Status{State: keeperapi.Unresponsive, Reason: err.Error(), Keeper: pid}
		}
		time.Sleep(retryInterval)
	}

	// There is no keeper. A keeper that did not stop cleanly has left the reason in a file.
	if reason, err := os.ReadFile(c.dir.Path(state.EndingFile)); err == nil {
		return keeperapi.Status{State: keeperapi.Failed, Reason: string(reason)}
	}
	if !c.dir.WasApplied() {
		return keeperapi.Status{State: keeperapi.Absent}
	}
	return keeperapi.Status{State: keeperapi.Stopped}
}

func (c Client) askStatus(ctx context.Context) (keeperapi.Status, error) {
	var status keeperapi.Status
	err := c.call(ctx, keeperapi.RouteStatus, nil, &status)
	if errors.Is(err, errHungUp) {
		return legacyKeeper{c.dir}.status()
	}
	return status, err
}

// KeeperPID returns the ID of the process that listens on the keeper's socket, as the kernel reports it.
// vivarium never trusts a stored process ID.
func (c Client) KeeperPID() (int, error) {
	conn, err := dialSocket(c.dir)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0, err
	}

	var pid int
	var peerErr error
	controlErr := raw.Control(func(fd uintptr) { pid, peerErr = fds.PeerPID(fd) })
	if err := errors.Join(controlErr, peerErr); err != nil {
		return 0, err
	}
	if pid <= 0 { // the process is not visible in this PID namespace
		return 0, errors.New("the keeper runs in another container")
	}
	return pid, nil
}

// CheckIdle returns [keeperapi.ErrBusy] if stopping the sandbox would interrupt an agent, a task or a lease. A [Lease]
// is one command's use of a machine from the pool.
func (c Client) CheckIdle(ctx context.Context) error {
	err := c.call(ctx, keeperapi.RouteIdle, nil, nil)
	if errors.Is(err, errHungUp) {
		return legacyKeeper{c.dir}.checkIdle()
	}
	return err
}

// Drain keeps the sandbox from starting agents, tasks and leases until resume is called.
//
// If an agent, a task or a lease is running, Drain fails with [keeperapi.ErrBusy]. With force it ends whatever is
// running instead, and returns once the work of the interrupted tasks is delivered. ctx limits only that wait.
func (c Client) Drain(ctx context.Context, force bool) (resume func(), err error) {
	response, err := c.send(ctx, request{route: keeperapi.RouteDrain, body: keeperapi.DrainRequest{Force: force}})
	if errors.Is(err, errHungUp) {
		return legacyKeeper{c.dir}.drain(ctx, force)
	}
	if err != nil {
		return nil, err
	}
	return func() { _ = response.Close() }, nil // The keeper stays drained for as long as the response is open.
}

// Update changes the running sandbox without a restart. The keeper records the change.
func (c Client) Update(ctx context.Context, update keeperapi.UpdateRequest) (keeperapi.Status, error) {
	var status keeperapi.Status
	err := c.call(ctx, keeperapi.RouteUpdate, update, &status)
	if errors.Is(err, errHungUp) {
		return legacyKeeper{c.dir}.update(update)
	}
	return status, err
}

// AddTools copies the tools of a sandbox's agents into the running guest. blueprint describes the sandbox, and comes
// from [runner.Prepare].
func (c Client) AddTools(ctx context.Context, blueprint *runner.Blueprint) error {
	return c.call(ctx, keeperapi.RouteAddTools, blueprint.WithoutSecrets(), nil)
}

// CheckAgent gives the keeper the request's keys. If the agent cannot start, it returns an error that says why.
func (c Client) CheckAgent(ctx context.Context, check keeperapi.CheckAgentRequest) error {
	err := c.call(ctx, keeperapi.RouteCheckAgent, check, nil)
	if errors.Is(err, errHungUp) {
		return legacyKeeper{c.dir}.checkAgent(check)
	}
	return err
}

// RunAgent runs an agent's interactive interface with the arguments of cmd, and returns its exit status.
func (c Client) RunAgent(ctx context.Context, name string, cmd runner.Command, stdio runner.Stdio) (int, error) {
	return c.runAgent(ctx, keeperapi.RunAgentRequest{Name: name, Command: keeperapi.EncodeCommand(cmd)}, stdio)
}

// AttachAgent returns to an agent's open interface. name may be empty if only one interface is open.
func (c Client) AttachAgent(ctx context.Context, name string, cmd runner.Command, stdio runner.Stdio) (int, error) {
	run := keeperapi.RunAgentRequest{Name: name, Attach: true, Command: keeperapi.EncodeCommand(cmd)}
	return c.runAgent(ctx, run, stdio)
}

func (c Client) runAgent(ctx context.Context, run keeperapi.RunAgentRequest, stdio runner.Stdio) (int, error) {
	conn, err := c.upgrade(ctx, keeperapi.RouteRunAgent, run)
	if errors.Is(err, errHungUp) {
		conn, err = legacyKeeper{c.dir}.runAgent(run)
	}
	if err != nil {
		return 0, err
	}
	return conn.Attach(ctx, stdio)
}

// TaskChanged tells the keeper that this process has changed a task in the queue's database.
func (c Client) TaskChanged(ctx context.Context, id string) error {
	response, err := c.send(ctx, request{route: keeperapi.RouteTaskChanged, id: id})
	if errors.Is(err, errHungUp) {
		return legacyKeeper{c.dir}.wakeScheduler()
	}
	if err != nil {
		return err
	}
	return response.Close()
}

// Events returns a channel with the events of the sandbox's tasks from this moment on. The channel is
// closed when ctx is cancelled or the keeper ends. Events fails for a keeper from before the HTTP API.
func (c Client) Events(ctx context.Context, withOutput bool) (<-chan task.Event, error) {
	response, err := c.send(ctx, request{route: keeperapi.RouteEvents, query: fmt.Sprint("output=", withOutput)})
	if err != nil {
		return nil, err
	}
	stopWatching := context.AfterFunc(ctx, func() { _ = response.Close() })

	events := make(chan task.Event)
	go func() {
		defer close(events)
		defer response.Close()
		defer stopWatching()
		decoder := json.NewDecoder(response)
		for {
			var event task.Event
			if err := decoder.Decode(&event); err != nil {
				return
			}
			select {
			case events <- event:
			case <-ctx.Done():
				return
			}
		}
	}()
	return events, nil
}

// LastDestinations returns the network destinations that the guest has reached or was refused. If the sandbox is not
// running, it returns the destinations of the last guest that ran.
func (c Client) LastDestinations(ctx context.Context) ([]runner.Destination, error) {
	destinations, err := c.destinations(ctx)
	if errors.Is(err, keeperapi.ErrNotRunning) {
		return c.dir.Destinations()
	}
	return destinations, err
}

// ErrOldKeeper is the error of a request that a keeper from before the HTTP API cannot serve.
var ErrOldKeeper = hint.Wrap(errors.New("the sandbox was started by an older vivarium, which cannot do this"),
	"restart it with `vivarium stop` and `vivarium apply`")

// Forward opens or closes a port of the host that leads to the guest.
func (c Client) Forward(ctx context.Context, request keeperapi.ForwardRequest) (config.Forward, error) {
	var forward config.Forward
	var result any = &forward
	if request.Remove {
		result = nil // the response has no body
	}
	err := c.call(ctx, keeperapi.RouteForward, request, result)
	if errors.Is(err, errHungUp) {
		return forward, ErrOldKeeper
	}
	return forward, err
}

// ListeningPorts returns the TCP ports on which the guest says that it listens, or nil if the keeper cannot tell.
func (c Client) ListeningPorts(ctx context.Context) []uint16 {
	var ports []uint16
	_ = c.call(ctx, keeperapi.RouteListening, nil, &ports)
	return ports
}
