// Package portforward owns the ports on which the host listens on behalf of a sandbox.
package portforward

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// A Set holds the open port forwards of one sandbox.
type Set struct {
	connect func(conn *net.TCPConn, guestPort uint16)

	mu   sync.Mutex
	open []*openPort
}

// An openPort is one forward that the host is listening for.
type openPort struct {
	// requested is the forward as it was configured, in which a Host of 0 asks for any free port.
	requested config.Forward
	// number is the host port that the forward got.
	number    uint16
	listeners []*net.TCPListener
}

// NewSet returns an empty Set, which will call connect in a new goroutine for each connection that it accepts.
func NewSet(connect func(conn *net.TCPConn, guestPort uint16)) *Set { return &Set{connect: connect} }

// Update opens and closes ports until the set has exactly the wanted forwards. A forward that has not changed keeps its
// port. If a forward cannot be opened, Update restores the previous forwards on their previous ports.
func (s *Set) Update(wanted []config.Forward) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	// Both lists hold the open forwards in the same order: previous as configured, and previousPorts with actual ports.
	previousPorts := s.ports()
	var previous []config.Forward
	for _, p := range s.open {
		previous = append(previous, p.requested)
	}

	if err := s.update(wanted, wanted); err != nil {
		restoreErr := s.update(previous, previousPorts)
		return errors.Join(err, restoreErr)
	}
	return nil
}

// update closes the forwards that are not wanted, and opens the wanted forwards that are missing. The caller holds
// s.mu.
//
// It opens wanted[i] on the address and port of listenOn[i]. The two differ only when Update restores a forward that
// asked for any free port, and must get its previous port back.
func (s *Set) update(wanted, listenOn []config.Forward) error {
	s.remove(func(open config.Forward) bool { return !slices.Contains(wanted, open) })
	for i, forward := range wanted {
		if s.isOpen(forward) {
			continue
		}
		if _, err := s.add(forward, listenOn[i]); err != nil {
			return err
		}
	}
	return nil
}

// add opens a forward on the address and port of listenOn, and returns the port that it got. The caller holds s.mu.
func (s *Set) add(forward, listenOn config.Forward) (uint16, error) {
	p, err := listen(listenOn)
	if err != nil {
		return 0, err
	}
	p.requested = forward
	s.open = append(s.open, p)
	for _, listener := range p.listeners {
		go s.accept(listener, forward.Guest)
	}
	return p.number, nil
}

// remove closes each forward for which matches returns true. The caller holds s.mu.
func (s *Set) remove(matches func(config.Forward) bool) {
	var kept []*openPort
	for _, p := range s.open {
		if matches(p.requested) {
			p.close()
		} else {
			kept = append(kept, p)
		}
	}
	s.open = kept
}

// Add opens one more forward, and returns the forward with the port that it got.
func (s *Set) Add(forward config.Forward) (config.Forward, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	port, err := s.add(forward, forward)
	forward.Host = port
	return forward, err
}

// RemoveFunc closes each forward for which matches returns true.
func (s *Set) RemoveFunc(matches func(config.Forward) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.remove(matches)
}

func (s *Set) isOpen(forward config.Forward) bool {
	return slices.ContainsFunc(s.open, func(p *openPort) bool { return p.requested == forward })
}

// Ports returns the open forwards, each with Host set to the port that it got.
func (s *Set) Ports() []config.Forward {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ports()
}

// ports is [Set.Ports] for a caller that holds s.mu.
func (s *Set) ports() []config.Forward {
	var forwards []config.Forward
	for _, p := range s.open {
		forward := p.requested
		forward.Host = p.number
		forwards = append(forwards, forward)
	}
	return forwards
}

// Close closes every port, and checks that each port is free again.
func (s *Set) Close() error {
	forwards := s.Ports()
	errs := []error{s.Update(nil)} // With no forward wanted, Update closes them all.
	for _, forward := range forwards {
		errs = append(errs, CheckFree(forward))
	}
	return errors.Join(errs...)
}

// CheckFree returns the error that opening a forward would give, or nil if the forward can be opened.
func CheckFree(forward config.Forward) error {
	p, err := listen(forward)
	if err != nil {
		return err
	}
	p.close()
	return nil
}

// accept passes each connection to s.connect, until the listener is closed.
func (s *Set) accept(listener *net.TCPListener, guestPort uint16) {
	for {
		conn, err := listener.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // The process is out of descriptors for now.
			time.Sleep(100 * time.Millisecond)
			continue
		}
		go s.connect(conn, guestPort)
	}
}

func (p *openPort) close() {
	for _, listener := range p.listeners {
		_ = listener.Close()
	}
}

// listen opens the host's port of a forward. A forward without an address listens on the same port of both loopback
// addresses, because a client that dials "localhost" may try either address.
func listen(forward config.Forward) (*openPort, error) {
	addr := forward.Address
	if !addr.IsValid() {
		addr = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	first, err := listenTCP(addr, forward.Host)
	if err != nil {
		return nil, explainListenError(forward, err)
	}
	p := &openPort{
		number:    first.Addr().(*net.TCPAddr).AddrPort().Port(),
		listeners: []*net.TCPListener{first},
	}
	if forward.Address.IsValid() {
		return p, nil
	}

	second, err := listenTCP(netip.IPv6Loopback(), p.number)
	switch {
	case err == nil:
		p.listeners = append(p.listeners, second)
		return p, nil
	case !errors.Is(err, syscall.EADDRINUSE): // The host has no IPv6.
		return p, nil
	case forward.Host == 0: // The port that the kernel chose is free only for IPv4, so try another port.
		p.close()
		return listen(forward)
	default:
		p.close()
		return nil, explainListenError(forward, err)
	}
}

func listenTCP(addr netip.Addr, port uint16) (*net.TCPListener, error) {
	network := "tcp"
	if addr.Is4() {
		network = "tcp4" // With "tcp", 0.0.0.0 would open every IPv6 address too.
	}
	return net.ListenTCP(network, net.TCPAddrFromAddrPort(netip.AddrPortFrom(addr, port)))
}

// A PortInUseError says which process is already listening on a forward's port.
type PortInUseError struct {
	Forward config.Forward
	// Holder is the name of the listening process, or "" if that process belongs to another user.
	Holder string
	PID    int
}

func (e PortInUseError) Error() string {
	holder := "a process of another user"
	if e.Holder != "" {
		holder = fmt.Sprintf("%s (pid %d)", termtext.Line(e.Holder), e.PID)
	}
	return fmt.Sprintf("forward %q: port %d is in use by %s", e.Forward.Name, e.Forward.Host, holder)
}

// explainListenError adds the forward's name and a hint to an error from listening.
func explainListenError(forward config.Forward, err error) error {
	if errors.Is(err, syscall.EADDRINUSE) {
		name, pid := findHolder(forward.Host)
		inUse := PortInUseError{Forward: forward, Holder: name, PID: pid}
		return hint.Wrap(inUse, "free the port, or remove `host` to get a free one")
	}

	fix := "give an `address` that this host has"
	if errors.Is(err, syscall.EACCES) {
		fix = "ports below 1024 need root: choose a higher `host`"
	}
	return hint.Wrap(fmt.Errorf("forward %q: %w", forward.Name, err), fix)
}
