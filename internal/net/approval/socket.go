package approval

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// This file carries the user's decisions to a sandbox's running machines, which are its VMs or containers. The
// decisions cannot go through the sandbox's keeper, because a machine may belong to a `vivarium run`, or be building an
// image. So each machine has a socket of its own, which takes one message per connection.

// callTimeout bounds one message and its answer.
const callTimeout = 15 * time.Second

// A Machine is what a socket gives access to.
type Machine interface {
	Pending(ctx context.Context) []Request
	// Allow adds an entry to the allow list, and Deny refuses a name. Both last until the machine stops.
	Allow(ctx context.Context, entry string) error
	Deny(ctx context.Context, name string) error
}

// A message with neither field only asks for the pending requests.
type message struct {
	Allow string `json:"allow,omitempty"`
	Deny  string `json:"deny,omitempty"`
}

type answer struct {
	Pending []Request `json:"pending,omitempty"`
	Error   string    `json:"error,omitempty"`
	Hint    string    `json:"hint,omitempty"`
}

// Listen serves a machine on a new socket in dir, until stop is called.
func Listen(dir string, machine Machine) (stop func(), err error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	opened, err := lockAndSweep(dir)
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("unix", shortPath(opened, rand.Text()+".sock"))
	if err != nil {
		return nil, errors.Join(err, opened.Close())
	}

	_ = syscall.Flock(int(opened.Fd()), syscall.LOCK_UN) // The socket is listening, so other processes may sweep again.

	go accept(listener, machine)
	return func() {
		_ = listener.Close() // This removes the socket, by a path that needs the directory to be open.
		_ = opened.Close()
	}, nil
}

// shortPath returns a path to the socket name in dir. The path goes through dir's file descriptor, so it fits the
// kernel's limit of 107 bytes however long the directory's own path is.
func shortPath(dir *os.File, name string) string { return fds.PathOf(dir) + "/" + name }

// RemoveStaleSockets removes from dir the sockets of machines that were killed.
func RemoveStaleSockets(dir string) {
	if opened, err := lockAndSweep(dir); err == nil {
		_ = opened.Close()
	}
}

// lockAndSweep opens and locks a directory, and removes each socket in it on which nobody listens. It returns the
// directory still locked. A new socket looks stale between bind and listen, so [Listen] holds the lock until then, to
// keep other processes from removing the socket.
func lockAndSweep(path string) (*os.File, error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(dir.Fd()), syscall.LOCK_EX); err != nil {
		return nil, errors.Join(err, dir.Close())
	}

	entries, _ := dir.ReadDir(0)
	for _, entry := range entries {
		conn, err := net.Dial("unix", shortPath(dir, entry.Name()))
		if err == nil {
			_ = conn.Close()
		}
		if errors.Is(err, syscall.ECONNREFUSED) {
			_ = os.Remove(filepath.Join(dir.Name(), entry.Name()))
		}
	}
	return dir, nil
}

func accept(listener net.Listener, machine Machine) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // The process is out of descriptors for now.
			time.Sleep(100 * time.Millisecond)
			continue
		}
		go serve(conn, machine)
	}
}

func serve(conn net.Conn, machine Machine) {
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(callTimeout))
	var received message
	if err := json.NewDecoder(conn).Decode(&received); err != nil {
		return
	}

	// This timeout is shorter than the client's, so that if the guest hangs, the client still gets an error that says so.
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout/2)
	defer cancel()
	var result answer
	var err error
	switch {
	case received.Allow != "":
		err = machine.Allow(ctx, received.Allow)
	case received.Deny != "":
		err = machine.Deny(ctx, received.Deny)
	default:
		result.Pending = machine.Pending(ctx)
	}
	if err != nil {
		result = answer{Error: err.Error(), Hint: hint.Of(err)}
	}
	_ = json.NewEncoder(conn).Encode(result)
}

// ErrNoMachine means that no machine of the sandbox is running with a network that vivarium filters.
var ErrNoMachine = errors.New("no machine of the sandbox is running")

// A Client reaches every running machine that listens in a directory.
type Client struct{ Dir string }

// Pending returns the requests of all machines, oldest first. Even if one machine fails, it returns the requests of the
// others.
func (c Client) Pending() ([]Request, error) {
	requests, err := c.broadcast(message{})
	if errors.Is(err, ErrNoMachine) {
		return nil, nil
	}
	slices.SortStableFunc(requests, func(a, b Request) int { return a.Since.Compare(b.Since) })
	return requests, err
}

// Allow calls [Machine.Allow] on every machine.
func (c Client) Allow(entry string) error {
	_, err := c.broadcast(message{Allow: entry})
	return err
}

// Deny calls [Machine.Deny] on every machine.
func (c Client) Deny(name string) error {
	_, err := c.broadcast(message{Deny: name})
	return err
}

// broadcast sends a message to every machine, even if some fail. It returns the pending requests from all answers,
// together with the first error.
func (c Client) broadcast(m message) ([]Request, error) {
	dir, err := os.Open(c.Dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, ErrNoMachine
	}
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(0)
	if err != nil {
		return nil, err
	}

	var requests []Request
	var firstErr error
	foundMachine := false
	for _, name := range names {
		pending, err := call(shortPath(dir, name), m)
		if errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, fs.ErrNotExist) { // The machine is gone.
			continue
		}
		foundMachine = true
		requests = append(requests, pending...)
		if firstErr == nil {
			firstErr = err
		}
	}
	if !foundMachine {
		return nil, ErrNoMachine
	}
	return requests, firstErr
}

func call(socket string, m message) ([]Request, error) {
	conn, err := net.Dial("unix", socket)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(callTimeout))

	var received answer
	sendErr := json.NewEncoder(conn).Encode(m)
	if sendErr != nil || json.NewDecoder(conn).Decode(&received) != nil {
		return nil, hint.Wrap(errors.New("a machine of the sandbox did not answer"), "try again")
	}
	if received.Error != "" {
		return nil, hint.Wrap(errors.New(received.Error), received.Hint)
	}
	return received.Pending, nil
}
