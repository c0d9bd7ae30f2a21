package keeperclient

import (
	"context"
	"encoding/json"
	"errors"
	"io"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/pool"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// A Lease is a machine from a keeper's pool, which this process has to itself. The machine is never reused. The keeper
// tears it down when the lease's connection closes, so it cannot outlive this process.
type Lease struct {
	Machine
	privateDir string
	// response is the body of the keeper's response to Acquire, which stays open for the whole lease. events decodes
	// the [keeperapi.LeaseEvent]s in it.
	response io.Closer
	events   *json.Decoder
}

// SetPoolTemplate makes the keeper's pool keep machines booted from blueprint. The blueprint's image must have been
// built, with [runner.Blueprint.Build].
func (c Client) SetPoolTemplate(ctx context.Context, blueprint *runner.Blueprint) error {
	err := c.call(ctx, keeperapi.RouteSetPoolTemplate, blueprint.WithoutSecrets(), nil)
	if errors.Is(err, errHungUp) {
		return nil // The keeper is from an older release, and cannot read this blueprint. Leave its pool as it is.
	}
	return err
}

// Acquire leases a machine that the pool has booted from an equivalent blueprint, and starts it. The blueprint's
// secrets must have been read, with [runner.Blueprint.Realize]. If the keeper has no such machine, or there is no
// keeper, the error is [keeperapi.ErrPoolEmpty].
func (c Client) Acquire(ctx context.Context, blueprint *runner.Blueprint, progress func(string)) (*Lease, error) {
	body := pool.Request{Key: blueprint.Key(), Secrets: blueprint.Secrets()}
	response, err := c.send(ctx, request{route: keeperapi.RouteAcquire, body: body})
	if err != nil {
		return nil, keeperapi.ErrPoolEmpty
	}
	lease := &Lease{response: response, events: json.NewDecoder(response)}
	if err := lease.awaitStart(ctx, c.dir, progress); err != nil {
		_ = response.Close()
		return nil, err
	}
	return lease, nil
}

// awaitStart reads events until the machine is ready. If ctx is cancelled, it releases the lease, and returns once the
// keeper has ended that lease.
func (l *Lease) awaitStart(ctx context.Context, dir state.Dir, progress func(string)) error {
	var first keeperapi.LeaseEvent
	if err := l.events.Decode(&first); err != nil {
		return keeperapi.ErrPoolEmpty
	}
	l.Machine = Machine{dir: dir, id: first.ID}
	stopWatching := context.AfterFunc(ctx, l.release)
	defer stopWatching()

	for {
		var event keeperapi.LeaseEvent
		err := l.events.Decode(&event)
		switch { // After an error, event is empty, so the first two cases do not apply.
		case event.Progress != "":
			progress(event.Progress)
		case event.Dir != "": // The machine is ready.
			l.privateDir = event.Dir
			return nil
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case err != nil || event.Error == nil: // The stream broke, or the keeper ended the lease without a reason.
			return errPoolGone
		default:
			return event.Error.Decode()
		}
	}
}

var errPoolGone = errors.New("the VM stopped, because the sandbox that owns its pool stopped")

// release asks the keeper to end the lease. It ignores errors, because if the keeper is gone, reading the next event
// fails too.
func (l *Lease) release() { _ = l.call(context.Background(), keeperapi.RouteRelease, nil, nil) }

// Dir returns the machine's private directory.
func (l *Lease) Dir() string { return l.privateDir }

// SetPaused pauses or resumes the machine.
func (l *Lease) SetPaused(ctx context.Context, paused bool) error {
	return l.call(ctx, keeperapi.RouteSetPaused, paused, nil)
}

// Update is [runner.Machine.Update] without new secrets.
func (l *Lease) Update(ctx context.Context, sandbox *config.Sandbox) error {
	return l.call(ctx, keeperapi.RouteUpdateLease, sandbox, nil)
}

// ResourceUse returns how much CPU time, memory and disk space the machine uses.
func (l *Lease) ResourceUse(ctx context.Context) (keeperapi.ResourceUse, error) {
	var use keeperapi.ResourceUse
	err := l.call(ctx, keeperapi.RouteResourceUse, nil, &use)
	return use, err
}

// Stop ends the lease. It returns once the machine holds no port and can no longer change a share.
func (l *Lease) Stop() error {
	defer l.response.Close()
	l.release()
	// The keeper sends the lease's last event once the machine has let go of its ports and shares.
	var last keeperapi.LeaseEvent
	if err := l.events.Decode(&last); err != nil {
		return errPoolGone
	}
	return last.Error.Decode()
}
