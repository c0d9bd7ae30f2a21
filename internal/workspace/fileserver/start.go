//go:build linux

package fileserver

import (
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/procgroup"
)

// This file starts a server process and talks to it. It runs in the server's parent. The server's side is in serve.go.

// A serverConfig is the first message on a server's standard input. Every later message is a [scan.Result].
// Paths need not be UTF-8, so the messages in both directions are encoded with gob.
type serverConfig struct {
	Exports []proto.Export
	// Namespace says that the server was started in a mount namespace of its own.
	Namespace bool
	// HasHistory says that the server has inherited the files of a [checkpoint.Connection].
	HasHistory bool
}

// A report is a message on a server's standard output. The first report sets Confinement or Error.
// Each later report sets Edited or Held, or else asks for a scan.
type report struct {
	// Confinement names the mechanisms that confine the server.
	Confinement []string
	// Error says why the server could not start.
	Error string
	// Edited says that the host has changed a live export.
	Edited bool
	// Held is the host's path of a write that is being held for the user's review.
	Held string
	// ForceScan says that a cached result will not do for the scan.
	ForceScan bool
}

// Start runs a file server in a process group. The server waits to receive its device over socket. The device is one
// end of a vhost-user connection or a mounted /dev/fuse. Start waits until the server is confined, and returns the
// names of the mechanisms that confine the server.
func Start(group *procgroup.Group, socket *os.File, exports []proto.Export, callbacks Callbacks) ([]string, error) {
	output, outputWriter, err := os.Pipe()
	if err != nil {
		return nil, err
	}

	files := []*os.File{socket}
	if callbacks.History != nil {
		files = append(files, callbacks.History.Socket, callbacks.History.Head)
	}

	// A host may forbid namespaces. If the first attempt fails, the second starts the server without them.
	config := serverConfig{Exports: exports, Namespace: true, HasHistory: callbacks.History != nil}
	input, err := startProcess(group, namespaceAttr(), files, outputWriter, callbacks.Log)
	if err != nil {
		config.Namespace = false
		input, err = startProcess(group, nil, files, outputWriter, callbacks.Log)
	}
	if err := errors.Join(err, outputWriter.Close()); err != nil {
		_ = output.Close()
		return nil, err
	}

	toServer := gob.NewEncoder(input)
	fromServer := gob.NewDecoder(output)
	mechanisms, err := handshake(toServer, fromServer, config)
	if err != nil {
		_ = output.Close()
		return nil, err
	}

	go func() {
		defer output.Close()
		callbacks.answerReports(toServer, fromServer)
	}()
	return mechanisms, nil
}

// startProcess starts a server process, and returns the process's standard input.
func startProcess(
	group *procgroup.Group, attr *syscall.SysProcAttr, files []*os.File, stdout *os.File, log io.Writer,
) (io.Writer, error) {
	cmd := serverCommand.Command()
	cmd.Stdout = stdout
	cmd.ExtraFiles = files
	cmd.SysProcAttr = attr
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	if _, err := group.Start("the file server", cmd, log); err != nil {
		return nil, err
	}
	return stdin, nil
}

// handshake sends a new server its configuration, and returns the names of the mechanisms that confine the server.
func handshake(toServer *gob.Encoder, fromServer *gob.Decoder, config serverConfig) ([]string, error) {
	var first report
	if err := errors.Join(toServer.Encode(config), fromServer.Decode(&first)); err != nil {
		return nil, fmt.Errorf("the file server exited during startup: %w", err)
	}
	if first.Error != "" {
		return nil, errors.New("starting the file server: " + first.Error)
	}
	if len(first.Confinement) == 0 {
		err := errors.New("the file server cannot be confined: this host has neither Landlock nor user namespaces")
		return nil, hint.Wrap(err, LandlockHint)
	}
	return first.Confinement, nil
}

// answerReports calls the callback for each of a server's reports, until the server exits.
func (c Callbacks) answerReports(toServer *gob.Encoder, fromServer *gob.Decoder) {
	for {
		var r report
		if err := fromServer.Decode(&r); err != nil {
			return
		}

		switch {
		case r.Edited:
			c.Edited()
		case r.Held != "":
			c.Held(r.Held)
		default: // The report asks for a scan.
			if err := toServer.Encode(c.Scan(r.ForceScan)); err != nil {
				return
			}
		}
	}
}
