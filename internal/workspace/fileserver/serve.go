//go:build linux

package fileserver

import (
	"encoding/gob"
	"errors"
	"io"
	"log"
	"net"
	"os"
	"os/signal"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/idlemem"
	"github.com/vivarium-sandbox/vivarium/internal/sys/reexec"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/scan"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/vhostuser"
)

// This file is the server process. Its parent, here called the runner, starts it in start.go.

// serverCommand runs this binary again as a server process. In that process, Register calls serve while the package is
// still being initialized, so serve must not rely on the package's other variables.
var serverCommand = reexec.Register("vivarium-files", serve)

// serve is the main function of a server process.
func serve([]string) error {
	log.SetOutput(io.Discard) // go-fuse logs some malformed requests to the default logger.
	// SIGTERM is ignored, because a guest that is shutting down still needs the server. The server exits when the
	// hypervisor hangs up.
	signal.Ignore(syscall.SIGTERM)

	const socketFD, historySocketFD, historyHeadFD = 3, 4, 5 // in the order in which Start passes them
	socket := os.NewFile(socketFD, "socket")
	fromRunner := gob.NewDecoder(os.Stdin)
	toRunner := gob.NewEncoder(os.Stdout) // An encoder is safe for concurrent use.
	var config serverConfig
	if err := fromRunner.Decode(&config); err != nil {
		return err
	}

	// One thread is enough: requests take turns under one lock, and waking a second thread for a request costs more than
	// answering the request. If a request blocks in a system call, Go runs the other requests on another thread.
	runtime.GOMAXPROCS(1)
	unix.Umask(0) // The guest applies its own umask.

	idlemem.Start()
	fs, mechanisms, err := confine(config)
	if err != nil {
		return errors.Join(err, toRunner.Encode(report{Error: err.Error()}))
	}
	if err := toRunner.Encode(report{Confinement: mechanisms}); err != nil {
		return err
	}
	if len(mechanisms) == 0 { // An unconfined server must not serve. The runner reports the error.
		return nil
	}
	fs.connectToRunner(toRunner, fromRunner)
	if config.HasHistory {
		fs.recordChanges(checkpoint.NewClient(os.NewFile(historySocketFD, "history"), os.NewFile(historyHeadFD, "head")))
	}

	device, err := fds.ReceiveFile(socket)
	if errors.Is(err, io.EOF) { // The socket was closed without a device, so there is nothing to serve.
		return nil
	}
	if err != nil {
		return err
	}
	return fs.serveDevice(device)
}

// connectToRunner makes the file system get its scans from the runner, and report held writes and the host's edits.
func (fs *fileSystem) connectToRunner(toRunner *gob.Encoder, fromRunner *gob.Decoder) {
	fs.requestScan = func(force bool) (scan.Result, error) {
		// A report that sets neither Edited nor Held asks for a scan.
		if err := toRunner.Encode(report{ForceScan: force}); err != nil {
			return scan.Result{}, err
		}
		var result scan.Result
		err := fromRunner.Decode(&result)
		return result, err
	}
	for _, x := range fs.exports {
		x.onHold = func(path string) {
			_ = toRunner.Encode(report{Held: path}) // If the runner is gone, this process is about to be killed.
		}
	}
	if fs.watcher != nil {
		go fs.reportEdits(func() error { return toRunner.Encode(report{Edited: true}) })
	}
}

// serveDevice answers requests until the other side is gone. The device is a vhost-user connection, or /dev/fuse,
// or a packet socket that carries the messages of a guest's own /dev/fuse.
func (fs *fileSystem) serveDevice(device *os.File) error {
	socketType, err := unix.GetsockoptInt(fdOf(device), unix.SOL_SOCKET, unix.SO_TYPE)
	if err == unix.ENOTSOCK || socketType == unix.SOCK_SEQPACKET {
		return serveFUSE(device, fs.handler())
	}

	conn, err := net.FileConn(device)
	if err := errors.Join(err, device.Close()); err != nil {
		return err
	}
	return vhostuser.Serve(conn.(*net.UnixConn), vhostuser.Device{
		Queues:     2, // virtiofs has one queue for urgent requests and one for the rest.
		MaxMessage: maxMessage,
		Handle:     fs.handler(),
	})
}
