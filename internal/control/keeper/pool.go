package keeper

import (
	"context"
	"crypto/rand"
	"net/http"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/pool"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// This file has the handlers for the pool, which keeps machines booted ahead of time. A client leases such a machine
// for one command. The pool's template is the blueprint, or built sandbox, from which the pool boots its machines.

func (k *keeper) handleSetPoolTemplate(_ http.ResponseWriter, r *http.Request) error {
	blueprint, err := readJSON[runner.Blueprint](r)
	if err != nil {
		return err
	}
	// An apply may have changed the sandbox since the client built the blueprint. Ignore a blueprint that does not match
	// the last apply.
	applied, _ := k.dir.Applied()
	if applied != nil && blueprint.Generates(applied.Files) {
		k.pool.SetTemplate(blueprint)
	}
	return nil
}

// handleAcquire leases a machine from the pool to the client. The response stays open for as long as the lease lasts.
func (k *keeper) handleAcquire(w http.ResponseWriter, r *http.Request) error {
	request, err := readJSON[pool.Request](r)
	if err != nil {
		return err
	}
	ctx, endLease := context.WithCancel(r.Context())
	defer endLease()
	id := rand.Text()
	k.leases.Store(id, endLease)
	defer k.leases.Delete(id)
	writeLine(w, keeperapi.LeaseEvent{ID: id})

	progress := func(message string) { writeLine(w, keeperapi.LeaseEvent{Progress: message}) }
	lease, err := k.pool.Acquire(ctx, id, *request, progress)
	if err != nil {
		writeLine(w, keeperapi.LeaseEvent{Ended: true, Error: keeperapi.EncodeError(err)})
		return nil // The response has begun, so the error goes in an event.
	}
	writeLine(w, keeperapi.LeaseEvent{Dir: lease.Machine.Dir()}) // The machine is ready.
	<-lease.Released()
	writeLine(w, keeperapi.LeaseEvent{Ended: true})
	return nil
}

// handleRelease ends a lease. It works even while the sandbox is stopping, so that the client need not wait for a slow
// shutdown.
func (k *keeper) handleRelease(_ http.ResponseWriter, r *http.Request) {
	if endLease, ok := k.leases.Load(r.PathValue("id")); ok {
		endLease.(context.CancelFunc)()
	}
}

// leasedMachine returns the machine of the lease that a request's path names.
func (k *keeper) leasedMachine(r *http.Request) (*runner.Machine, error) {
	machine := k.pool.Machine(r.PathValue("id"))
	if machine == nil {
		return nil, keeperapi.ErrNotRunning
	}
	return machine, nil
}

func (k *keeper) handleSetPaused(_ http.ResponseWriter, r *http.Request) error {
	machine, err := k.leasedMachine(r)
	if err != nil {
		return err
	}
	paused, err := readJSON[bool](r)
	if err != nil {
		return err
	}
	if *paused {
		return machine.Pause()
	}
	return machine.Resume()
}

func (k *keeper) handleUpdateLease(w http.ResponseWriter, r *http.Request) error {
	machine, err := k.leasedMachine(r)
	if err != nil {
		return err
	}
	sandbox, err := readJSON[config.Sandbox](r)
	if err != nil {
		return err
	}
	acknowledge(w)
	return machine.Update(r.Context(), sandbox, nil /* secrets */)
}

func (k *keeper) handleResourceUse(w http.ResponseWriter, r *http.Request) error {
	machine, err := k.leasedMachine(r)
	if err != nil {
		return err
	}
	use, err := keeperapi.ResourceUseOf(machine)
	if err != nil {
		return err
	}
	writeJSON(w, http.StatusOK, use)
	return nil
}
