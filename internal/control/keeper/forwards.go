package keeper

import (
	"fmt"
	"net"
	"net/http"
	"slices"
	"strconv"
	"sync"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/net/portforward"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// extraForwards holds the ports that `vivarium forward` has opened. They are in no configuration, so they survive an
// apply, and close when the machine ends.
type extraForwards struct {
	machine *runner.Machine
	// mu lets one change happen at a time.
	mu  sync.Mutex
	set *portforward.Set
}

func newExtraForwards(machine *runner.Machine) *extraForwards {
	connect := func(hostConn *net.TCPConn, guestPort uint16) {
		defer hostConn.Close()
		guestConn, err := machine.Dial("" /* the guest's loopback */, guestPort)
		if err != nil {
			_ = hostConn.SetLinger(0) // The client then gets a reset, as it would from a closed port.
			return
		}
		guestConn.Splice(hostConn)
	}
	return &extraForwards{machine: machine, set: portforward.NewSet(connect)}
}

// open forwards a port of the host's loopback to a port of the guest. If such a forward is open already, open returns
// that one. If hostPort is 0, open chooses the port: the guest's port number if that is free on the host, or else any
// free port.
func (e *extraForwards) open(guestPort, hostPort uint16) (config.Forward, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	fits := func(f config.Forward) bool { return f.Guest == guestPort && (hostPort == 0 || f.Host == hostPort) }
	existing := slices.Concat(e.machine.Status().Ports, e.set.Ports())
	if i := slices.IndexFunc(existing, fits); i >= 0 {
		return existing[i], nil
	}

	forward := config.Forward{Name: strconv.Itoa(int(guestPort)), Guest: guestPort, Host: hostPort}
	if hostPort == 0 && portforward.CheckFree(config.Forward{Host: guestPort}) == nil {
		forward.Host = guestPort
	}
	opened, err := e.set.Add(forward)
	if err != nil {
		return opened, hint.Wrap(err, "choose another port with --host-port, or leave the flag out to get a free one")
	}
	return opened, nil
}

// close closes every extra forward to a port of the guest.
func (e *extraForwards) close(guestPort uint16) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	leadsToPort := func(f config.Forward) bool { return f.Guest == guestPort }
	switch {
	case slices.ContainsFunc(e.set.Ports(), leadsToPort):
		e.set.RemoveFunc(leadsToPort)
		return nil
	case slices.ContainsFunc(e.machine.Status().Ports, leadsToPort):
		return hint.Wrap(fmt.Errorf("port %d is forwarded by the sandbox's configuration", guestPort),
			"remove its forward block, and run `vivarium apply`")
	}
	return hint.Wrap(fmt.Errorf("port %d of the guest is not forwarded", guestPort),
		"`vivarium status` lists the forwards")
}

func (k *keeper) handleForward(w http.ResponseWriter, r *http.Request) error {
	request, err := readJSON[keeperapi.ForwardRequest](r)
	if err != nil {
		return err
	}
	if request.Remove {
		return k.forwards.close(request.Guest)
	}
	forward, err := k.forwards.open(request.Guest, request.Host)
	if err != nil {
		return err
	}
	writeJSON(w, http.StatusOK, forward)
	return nil
}

func (k *keeper) handleListening(w http.ResponseWriter, r *http.Request) error {
	writeJSON(w, http.StatusOK, k.machine.Load().ListeningPorts(r.Context()))
	return nil
}
