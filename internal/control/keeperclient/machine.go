package keeperclient

import (
	"context"
	"errors"

	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// A Machine is one of a keeper's machines: the sandbox's own, or a [Lease]. Its methods behave like the methods of
// [runner.Machine]. If the keeper hangs up, they try again in the protocol of an older keeper. See legacy.go.
type Machine struct {
	dir state.Dir
	id  string
}

// Exec runs a command. If it fails with [keeperapi.ErrNotRunning], it has neither read from stdio nor written to it.
func (m Machine) Exec(ctx context.Context, cmd runner.Command, stdio runner.Stdio) (int, error) {
	encoded := keeperapi.EncodeCommand(cmd)
	encoded.ReportsPID = stdio.Started != nil
	conn, err := m.upgrade(ctx, keeperapi.RouteExec, encoded)
	if errors.Is(err, errHungUp) {
		conn, err = legacyKeeper{m.dir}.exec(encoded)
	}
	if err != nil {
		return 0, err
	}
	return conn.Attach(ctx, stdio)
}

// Scripts returns a function that runs vivarium's own commands in the guest, without an audit record.
// If jail is not empty, the commands run in the jail of the running task with that ID.
func (m Machine) Scripts(jail string) transfer.ExecFunc {
	return func(ctx context.Context, args []string, stdio runner.Stdio) (int, error) {
		return m.Exec(ctx, runner.Command{Args: args, Jail: jail, Unrecorded: true}, stdio)
	}
}

// Dial makes the guest connect to a TCP port. host is the server to connect to, and "" means the guest's own loopback.
func (m Machine) Dial(ctx context.Context, host string, port uint16) (*proto.Conn, error) {
	conn, err := m.upgrade(ctx, keeperapi.RouteDial, keeperapi.DialRequest{Host: host, Port: port})
	if errors.Is(err, errHungUp) {
		return legacyKeeper{m.dir}.dial(ctx, host, port)
	}
	return conn, err
}

// EndPrograms ends every process in the guest, and leaves the guest itself running.
func (m Machine) EndPrograms(ctx context.Context) error {
	err := m.call(ctx, keeperapi.RouteEndPrograms, nil, nil)
	if errors.Is(err, errHungUp) {
		return legacyKeeper{m.dir}.endPrograms(ctx)
	}
	return err
}

// Destinations returns the destinations that the guest reached or was refused, or nil if the machine is gone.
func (m Machine) Destinations(ctx context.Context) []runner.Destination {
	destinations, _ := m.destinations(context.WithoutCancel(ctx))
	return destinations
}

func (m Machine) destinations(ctx context.Context) ([]runner.Destination, error) {
	var destinations []runner.Destination
	err := m.call(ctx, keeperapi.RouteDestinations, nil, &destinations)
	if errors.Is(err, errHungUp) {
		return legacyKeeper{m.dir}.destinations()
	}
	return destinations, err
}
