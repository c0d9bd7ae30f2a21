package keeper

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// This file has the handlers that act on a machine.

// machineFor returns the machine that a request's path names.
func (k *keeper) machineFor(r *http.Request) (*runner.Machine, error) {
	id := r.PathValue("id")
	if id == keeperapi.MainMachine {
		return k.machine.Load(), nil
	}
	if leased := k.pool.Machine(id); leased != nil {
		return leased, nil
	}
	return nil, keeperapi.ErrNotRunning
}

func (k *keeper) handleExec(w http.ResponseWriter, r *http.Request) error {
	machine, err := k.machineFor(r)
	if err != nil {
		return err
	}
	request, err := readJSON[keeperapi.Command](r)
	if err != nil {
		return err
	}

	cmd := request.Decode()
	return serveCommand(w, func(ctx context.Context, stdio runner.Stdio) (int, error) {
		// List the user's commands in the sandbox's own machine, so that apply can say what a restart would interrupt.
		isUsersCommand := !cmd.Unrecorded
		if isUsersCommand && machine == k.machine.Load() {
			unlist := k.commands.add(cmd.Args)
			defer unlist()
		}
		if !request.ReportsPID {
			stdio.Started = nil // Started would send the client the command's process ID.
		}
		return machine.Exec(ctx, cmd, stdio)
	})
}

func (k *keeper) handleDial(w http.ResponseWriter, r *http.Request) error {
	machine, err := k.machineFor(r)
	if err != nil {
		return err
	}
	request, err := readJSON[keeperapi.DialRequest](r)
	if err != nil {
		return err
	}

	acknowledge(w)
	guestConn, err := machine.Dial(request.Host, request.Port)
	if err != nil {
		return err
	}
	clientConn, err := upgrade(w)
	if err != nil {
		return errors.Join(err, guestConn.Close())
	}
	clientConn.Relay(guestConn)
	return nil
}

func (k *keeper) handleEndPrograms(w http.ResponseWriter, r *http.Request) error {
	machine, err := k.machineFor(r)
	if err != nil {
		return err
	}
	acknowledge(w)
	return machine.EndPrograms(r.Context())
}

func (k *keeper) handleDestinations(w http.ResponseWriter, r *http.Request) error {
	machine, err := k.machineFor(r)
	if err != nil {
		return err
	}
	writeJSON(w, http.StatusOK, machine.Destinations(r.Context()))
	return nil
}

func (k *keeper) handleAddTools(w http.ResponseWriter, r *http.Request) error {
	blueprint, err := readJSON[runner.Blueprint](r)
	if err != nil {
		return err
	}
	acknowledge(w)
	return k.machine.Load().AddTools(k.ctx, blueprint)
}

// handleUpdate changes the settings of the running sandbox, without a restart. It records the change as applied once
// the change is in force on the host, even if the guest fails to apply its part.
func (k *keeper) handleUpdate(w http.ResponseWriter, r *http.Request) error {
	request, err := readJSON[keeperapi.UpdateRequest](r)
	if err != nil {
		return err
	}
	if request.Applied == nil || request.Applied.Sandbox == nil {
		return keeperapi.NewError(keeperapi.CodeBadRequest, errors.New("the update has no sandbox"))
	}

	// The context is not the request's, so that the update completes even if the client leaves. The timeout is a little
	// shorter than the client's, so that the client gets the keeper's error if the guest hangs.
	ctx, cancel := context.WithTimeout(context.Background(), keeperapi.ResponseTimeout-time.Second)
	defer cancel()
	machine := k.machine.Load()
	updateErr := machine.Update(ctx, request.Applied.Sandbox, request.Secrets)
	inForceOnHost := updateErr == nil || errors.Is(updateErr, runner.ErrGuestUnchanged)
	if !inForceOnHost {
		return updateErr
	}
	if err := k.updateAgents(machine, request.Applied.Sandbox, request.Keys); err != nil {
		return err
	}

	k.log.Info("applied")
	if err := errors.Join(updateErr, k.dir.SaveApplied(request.Applied)); err != nil {
		return err
	}
	writeJSON(w, http.StatusOK, k.status())
	return nil
}
