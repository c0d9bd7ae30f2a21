package share

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/signal"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/group"
	"github.com/vivarium-sandbox/vivarium/internal/helper"
	"github.com/vivarium-sandbox/vivarium/internal/text"
	"github.com/vivarium-sandbox/vivarium/internal/vhostuser"
)

var serverHelper = helper.Register("vivarium-files", serve)

// LandlockHint says how to get Landlock.
const LandlockHint = "use Linux 5.19 or later, with `landlock` in the kernel's lsm= list"

// orders are what a server is told on its standard input.
type orders struct {
	Exports []Export `json:"exports"`
	// Namespace says that it has a mount namespace of its own.
	Namespace bool `json:"namespace"`
}

// A report is a server's one line of output: how it is confined, or why it is not.
type report struct {
	Walls []string `json:"walls"`
	Error string   `json:"error"`
}

// Start runs a file server in a group, on one end of a vhost-user socket. It
// returns once the server is confined, with the names of its walls.
func Start(g *group.Group, socket *os.File, exports []Export, log io.Writer) (walls []string, err error) {
	reports, reportEnd, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer reports.Close()
	// A host may forbid namespaces, and then the first start fails.
	var input io.WriteCloser
	var namespace bool
	for _, attr := range []*syscall.SysProcAttr{namespaces(), nil} {
		cmd := serverHelper.Command()
		cmd.Stdout, cmd.ExtraFiles, cmd.SysProcAttr = reportEnd, []*os.File{socket}, attr
		if input, err = cmd.StdinPipe(); err == nil {
			_, err = g.Start("the file server", cmd, log)
		}
		if namespace = attr != nil; err == nil {
			break
		}
	}
	if err = errors.Join(err, reportEnd.Close()); err != nil {
		return nil, err
	}
	var r report
	if err := errors.Join(json.NewEncoder(input).Encode(orders{exports, namespace}), json.NewDecoder(reports).Decode(&r)); err != nil {
		return nil, fmt.Errorf("the file server ended as it started: %w", err)
	}
	switch {
	case r.Error != "":
		return nil, errors.New("starting the file server: " + r.Error)
	case len(r.Walls) == 0:
		return nil, text.Hint(errors.New("the file server cannot be confined: this host has neither Landlock nor user namespaces"), LandlockHint)
	}
	return r.Walls, nil
}

func serve([]string) error {
	log.SetOutput(io.Discard) // go-fuse logs some of the guest's mistakes there
	// It ends when the hypervisor hangs up, and a guest that is shutting down needs it till then.
	signal.Ignore(syscall.SIGTERM)
	const socketFD = 3
	socket := os.NewFile(socketFD, "vhost-user")
	conn, err := net.FileConn(socket)
	if err = errors.Join(err, socket.Close()); err != nil {
		return err
	}
	var given orders
	if err := json.NewDecoder(os.Stdin).Decode(&given); err != nil {
		return err
	}
	unix.Umask(0) // the guest applies its own
	fs, walls, err := confine(given)
	r := report{Walls: walls}
	if err != nil {
		r.Error = err.Error()
	}
	if err = errors.Join(err, json.NewEncoder(os.Stdout).Encode(r)); err != nil || len(walls) == 0 {
		return err
	}
	const queues = 2 // one for urgent requests and one for the rest
	return vhostuser.Serve(conn.(*net.UnixConn), vhostuser.Device{Queues: queues, MaxMessage: maxMessage, Handle: fs.handler()})
}
