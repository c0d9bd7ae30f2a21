package keeper

import (
	"net/http"

	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
)

// A drainable is a part of the keeper that starts work, such as tasks or leases. A restart would interrupt that work.
type drainable interface {
	// CheckIdle returns an error if any work is running. The error names that work.
	CheckIdle() error
	// Drain keeps new work from starting until resume is called. Without force, it fails if work is running, as CheckIdle
	// does.
	Drain(force bool) (resume func(), err error)
}

func (k *keeper) drainables() []drainable {
	agents := k.agents.Load()
	if agents == nil {
		return []drainable{k.pool}
	}
	return []drainable{k.pool, agents.manager, agents.scheduler}
}

func (k *keeper) handleIdle(w http.ResponseWriter, _ *http.Request) error {
	acknowledge(w)
	for _, part := range k.drainables() {
		if err := part.CheckIdle(); err != nil {
			return keeperapi.NewError(keeperapi.CodeBusy, err)
		}
	}
	return nil
}

// handleDrain keeps new work from starting for as long as its response stays open. Work starts again when the client
// hangs up, so a client that crashes cannot leave the keeper drained.
func (k *keeper) handleDrain(w http.ResponseWriter, r *http.Request) error {
	request, err := readJSON[keeperapi.DrainRequest](r)
	if err != nil {
		return err
	}
	acknowledge(w)
	if request.Force {
		k.thawMachine()
	}
	for _, part := range k.drainables() {
		resume, err := part.Drain(request.Force)
		if err != nil {
			return keeperapi.NewError(keeperapi.CodeBusy, err)
		}
		defer resume() // Every part stays drained until this handler returns.
	}

	flush(w) // The response's header tells the client that the keeper is drained.
	select {
	case <-r.Context().Done():
	case <-k.closing:
	}
	return nil
}
