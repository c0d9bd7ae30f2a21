// Package hostport opens loopback ports that no guest may reach, whatever the guest's network settings allow.
//
// A server reserves its port by also listening on an abstract Unix socket that is named for the port. Like the port,
// such a socket is visible to every user in the same network namespace. It disappears when the server's process exits.
package hostport

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"strings"
	"syscall"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

func reservationOf(port uint16) string { return fmt.Sprint("@vivarium/reserved-port/", port) }

// IsReserved reports whether an address is a port that [Listen] has opened. To connect on a guest's behalf, connect
// first, and then hang up if IsReserved is true. In the other order, the port could become reserved after the check.
func IsReserved(address netip.AddrPort) bool {
	if !address.Addr().Unmap().IsLoopback() {
		return false
	}
	conn, err := net.Dial("unixgram", reservationOf(address.Port()))
	if err != nil {
		// Only ECONNREFUSED proves that there is no reservation. After any other error, the port counts as reserved.
		isFree := errors.Is(err, syscall.ECONNREFUSED)
		return !isFree
	}
	_ = conn.Close()
	return true
}

// Listen reserves a port on loopback, and listens on it. address is HOST:PORT, or only a port. Port 0 means any free
// port. Closing the listener ends the reservation.
func Listen(address string) (net.Listener, error) {
	if runtime.GOOS != "linux" {
		return nil, errors.New("sandboxes run only on Linux")
	}
	wanted, err := parse(address)
	if err != nil {
		return nil, err
	}

	// A reservation needs the port's number, so a trial listener first finds a free port. That listener cannot be kept: a
	// guest could connect to it before the port is reserved.
	trial, err := listenTCP(wanted)
	if err != nil {
		return nil, err
	}
	chosen := trial.Addr().(*net.TCPAddr).AddrPort()
	if err := trial.Close(); err != nil {
		return nil, err
	}

	reservation, err := net.ListenPacket("unixgram", reservationOf(chosen.Port()))
	if err != nil {
		return nil, fmt.Errorf("reserving port %d: %w", chosen.Port(), err)
	}
	listener, err := listenTCP(chosen)
	if err != nil {
		return nil, errors.Join(err, reservation.Close())
	}
	return reservedListener{Listener: listener, reservation: reservation}, nil
}

func listenTCP(address netip.AddrPort) (net.Listener, error) {
	listener, err := net.Listen("tcp", address.String())
	return listener, hint.Wrap(err, "choose another port with --listen; port 0 means any free port")
}

// parse reads an address of the form "IP:PORT", "localhost:PORT", ":PORT" or "PORT". The last three mean 127.0.0.1.
func parse(address string) (netip.AddrPort, error) {
	withHost := address
	rest := strings.TrimPrefix(strings.TrimPrefix(address, "localhost"), ":")
	if isOnlyPort := !strings.Contains(rest, ":"); isOnlyPort {
		withHost = "127.0.0.1:" + rest
	}
	parsed, err := netip.ParseAddrPort(withHost)
	if err != nil {
		return parsed, hint.Wrap(fmt.Errorf("%q is not an address to listen on", address),
			"write a port, such as 4980, or an address and a port, such as 127.0.0.1:4980")
	}
	if !parsed.Addr().IsLoopback() {
		return parsed, hint.Wrap(
			fmt.Errorf("%s is not on loopback, and the server's token would cross the network unencrypted", address),
			"listen on 127.0.0.1, and connect from another machine through `ssh -L PORT:127.0.0.1:PORT`")
	}
	return parsed, nil
}

type reservedListener struct {
	net.Listener
	reservation net.PacketConn
}

func (l reservedListener) Close() error {
	return errors.Join(l.Listener.Close(), l.reservation.Close())
}
