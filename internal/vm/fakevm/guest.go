package fakevm

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/vm/backend"
)

// EchoPort is the only port on which a fake guest accepts a connection. The guest sends back whatever it receives on
// that port.
const EchoPort = 7

// A guest is a fake VM with its supervisor. It implements [backend.Guest], [backend.Pauser] and [backend.Saver].
type guest struct {
	hostEnd, guestEnd net.Conn
	// nic is the guest's end of its network, or nil. The host's network stack runs for as long as nic is open.
	nic net.Conn

	// ctx is cancelled when the guest is powered off.
	ctx      context.Context
	powerOff context.CancelFunc
	// hung makes the guest stop answering.
	hung atomic.Bool

	mu      sync.Mutex
	console io.Writer
	// running maps the signal channel of each running command to the ID of the command's jail, or to "".
	running map[chan syscall.Signal]string
}

func startGuest(s backend.Spec) (*guest, error) {
	g := &guest{console: s.Console, running: map[chan syscall.Signal]string{}}
	if s.Network != nil {
		nic, err := net.FileConn(s.Network)
		if err != nil {
			return nil, err
		}
		g.nic = nic
	}
	g.hostEnd, g.guestEnd = net.Pipe()
	g.ctx, g.powerOff = context.WithCancel(context.Background())

	greeting := proto.Greeting
	if s.Incoming { // A restored guest sent its greeting before its snapshot was taken.
		greeting = ""
	}
	go g.serve(greeting)
	return g, nil
}

// Pause, Resume, Save and Restore are stubs, because a fake guest has no CPU to stop and no state to save.

func (g *guest) Control(context.Context) (io.ReadWriteCloser, error) { return g.hostEnd, nil }
func (g *guest) Done() <-chan struct{}                               { return g.ctx.Done() }
func (g *guest) Pause() error                                        { return nil }
func (g *guest) Resume() error                                       { return nil }
func (g *guest) Save() ([]byte, error)                               { return []byte("fake devices"), nil }

func (g *guest) Restore([]byte) error {
	if os.Getenv(FailureVariable) == "restore" {
		return errors.New("the fake guest was told not to restore")
	}
	return nil
}

func (g *guest) PowerOff(context.Context) error {
	g.Close()
	return nil
}

func (g *guest) Close() {
	g.powerOff()
	_ = g.guestEnd.Close()
	if g.nic != nil {
		_ = g.nic.Close()
	}
}

func (g *guest) serve(greeting string) {
	if greeting != "" {
		_, _ = io.WriteString(g.guestEnd, greeting) // if this fails, so does the session
	}
	session, err := proto.GuestSession(g.guestEnd)
	if err != nil {
		return
	}
	defer session.Close()
	for {
		conn, err := session.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			for { // A heartbeat's stream carries many requests.
				if err := g.handle(session, conn); err != nil {
					return
				}
			}
		}()
	}
}

// handle answers the next request on a stream. It returns an error, such as io.EOF, once the stream is finished. A
// request that handle does not know is recorded, and answered with success.
func (g *guest) handle(session *proto.Session, conn *proto.Conn) error {
	var request proto.Request
	if err := conn.ReceiveMessage(&request); err != nil {
		return err
	}
	if g.hung.Load() {
		<-g.ctx.Done()
		return g.ctx.Err()
	}
	if !request.Heartbeat.IsZero() {
		return conn.SendMessage(proto.Reply{Usage: proto.Usage{Memory: 1 << 20, Disk: 2 << 20}})
	}

	g.record(request)
	switch {
	case request.Exec != nil:
		_ = conn.Serve(g.ctx, func(ctx context.Context, stdio proto.Stdio) (int, error) {
			return g.exec(ctx, session, request.Exec, stdio), nil
		})
		return io.EOF
	case request.Dial != 0:
		return echo(conn, request.Dial)
	case request.Frames:
		_ = conn.SendMessage(proto.Reply{})
		_, _ = io.Copy(io.Discard, conn.Stream())
		return io.EOF
	case request.EndPrograms || request.Shutdown:
		g.signal(syscall.SIGTERM, "")
	case request.StopJail != nil:
		g.signal(syscall.SIGKILL, request.StopJail.ID)
	}
	return conn.SendMessage(proto.Reply{})
}

func (g *guest) record(request proto.Request) {
	g.mu.Lock()
	defer g.mu.Unlock()
	_ = json.NewEncoder(g.console).Encode(request)
}

// signal sends a signal to the commands in a jail, or to every command if jail is empty.
func (g *guest) signal(sig syscall.Signal, jail string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for signals, commandJail := range g.running {
		if jail == "" || jail == commandJail {
			signals <- sig // This cannot block: the channel has room for one signal, and gets no other.
			delete(g.running, signals)
		}
	}
}

// echo answers the host's request to dial a port of the guest. It refuses every port but [EchoPort].
func echo(conn *proto.Conn, port uint16) error {
	if port != EchoPort {
		return conn.SendMessage(proto.Reply{Error: "connection refused"})
	}
	if err := conn.SendMessage(proto.Reply{}); err != nil {
		return err
	}
	for {
		kind, payload, err := conn.Receive()
		if err != nil {
			return err
		}
		if err := conn.Send(kind, payload); err != nil {
			return err
		}
	}
}
