package instance

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/guest/client"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/vm/backend"
)

const (
	shutdownTimeout = 20 * time.Second
	powerOffTimeout = 10 * time.Second
)

// Start asks the backend b to start the guest's processes. The last lines of the console are kept for error messages.
func (i *Instance) Start(b backend.Backend, spec backend.Spec) error {
	spec.Console = io.MultiWriter(&i.console, spec.Console)
	spec.Fail = i.End
	vm, err := b.Start(i.Procs, spec)
	if err != nil {
		return SuggestDoctor(err)
	}
	i.VM = vm
	return nil
}

// Connect opens the control channel, and waits until the supervisor has sent greeting. A guest that was restored from a
// snapshot sent its greeting before the snapshot was taken, so pass "" for such a guest.
func (i *Instance) Connect(greeting string) error {
	channel, err := i.VM.Control(i.ctx)
	if err != nil {
		return err
	}
	stopWatching := context.AfterFunc(i.ctx, func() { _ = channel.Close() })
	defer stopWatching()

	received := make([]byte, len(greeting))
	if _, err := io.ReadFull(channel, received); err != nil {
		return i.ConnectionLost(fmt.Errorf("waiting for the guest: %w", err))
	}
	if string(received) != greeting {
		return guestError{fmt.Errorf("the guest's greeting was %q", received)}
	}
	i.Guest, err = client.New(channel)
	return err
}

// Configure sends the guest a request that is part of the launch. If the connection breaks, Configure also ends the
// instance.
func (i *Instance) Configure(request proto.Request) error {
	err := i.Guest.Do(i.ctx, request)
	if err == nil {
		return nil
	}
	err = fmt.Errorf("setting up the guest: %w", err)
	// A RemoteError is an answer from the guest, so the connection still works.
	if _, refused := errors.AsType[proto.RemoteError](err); refused {
		return err
	}
	return i.ConnectionLost(err)
}

// StartDaemons returns when the guest's daemons are serving.
func (i *Instance) StartDaemons(daemons []proto.Daemon) error {
	if len(daemons) == 0 {
		return nil
	}
	return i.Configure(proto.Request{Change: &proto.Change{Time: time.Now(), Daemons: daemons}})
}

// Monitor runs the heartbeat, and ends the instance if the guest hangs or closes its control channel.
func (i *Instance) Monitor() {
	err := i.Guest.Heartbeat(i.ctx, i.Timeout)
	if errors.Is(err, client.ErrHung) {
		i.End(guestError{err})
		return
	}
	_ = i.ConnectionLost(err)
}

// Pause freezes the guest. For a container, the error is [errors.ErrUnsupported].
func (i *Instance) Pause() error {
	vm, ok := i.VM.(backend.Pauser)
	if !ok {
		return fmt.Errorf("pausing a container: %w", errors.ErrUnsupported)
	}
	if err := vm.Pause(); err != nil {
		return err
	}
	i.Guest.SetPaused(true)
	return nil
}

// Resume undoes [Instance.Pause]. It does nothing to a guest that is not paused.
func (i *Instance) Resume() error {
	if !i.Guest.Paused() {
		return nil
	}
	defer i.Guest.SetPaused(false)
	return i.VM.(backend.Pauser).Resume() // Only a Pauser can have been paused.
}

// Usage returns how many bytes of memory and disk the guest uses.
func (i *Instance) Usage() proto.Usage {
	vm, ok := i.VM.(backend.Meter)
	if !ok {
		return i.Guest.Usage()
	}
	memory, disk := vm.Usage()
	return proto.Usage{Memory: memory, Disk: disk}
}

// ShutDown asks the guest to end its processes and flush its writes, and reports whether that succeeded.
// If keepDisk is true, ShutDown then powers the guest off. Otherwise the guest flushes only its writes to shares, and
// is left for the caller to kill.
func (i *Instance) ShutDown(keepDisk bool, log *slog.Logger) bool {
	ctx, cancel := context.WithTimeout(context.Background(), shutdownTimeout)
	defer cancel()
	go func() { // Stop waiting for the guest's answer if one of its processes exits.
		select {
		case <-i.Procs.Exited():
			cancel()
		case <-ctx.Done():
		}
	}()

	request := proto.Request{EndPrograms: true, SyncShares: true}
	if keepDisk {
		request = proto.Request{Shutdown: true}
	}
	_ = i.Resume() // if resuming fails, so does the request
	if err := i.Guest.Do(ctx, request); err != nil {
		log.Warn("the guest did not shut down", "error", err)
		return false
	}
	if keepDisk {
		i.powerOff(log)
	}
	return true
}

func (i *Instance) powerOff(log *slog.Logger) {
	ctx, cancel := context.WithTimeout(context.Background(), powerOffTimeout)
	defer cancel()
	// The VM may end before it answers, so the error is logged only if the VM keeps running.
	err := i.VM.PowerOff(ctx)
	select {
	case <-i.VM.Done():
	case <-ctx.Done():
		log.Warn("the guest did not power off", "error", err)
	}
}

// Close releases the control connection and the VM. Call it after the processes have been killed.
func (i *Instance) Close() {
	if i.Guest != nil {
		_ = i.Guest.Close()
	}
	if i.VM != nil {
		i.VM.Close()
	}
}
