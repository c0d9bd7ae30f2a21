package session

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/guest/client"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/procgroup"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/fileserver"
)

// StartServer starts the file server in a process group, and returns a socket to the server. Over that socket, a
// backend sends the server its device: the descriptor on which the guest's file requests arrive. exports lists
// everything that the guest may see, including the guest's image.
//
// A process group is set up to die with vivarium only after its first member has started. If vivarium dies before that
// is done, the first member must exit by itself, and only the server does so. The server must therefore be the first
// member, and is started even if it has nothing to serve.
func (s *Session) StartServer(procs *procgroup.Group, exports []proto.Export, output io.Writer) (*os.File, error) {
	serverEnd, ourEnd, err := fds.SocketPair()
	if err != nil {
		return nil, err
	}
	defer serverEnd.Close()
	s.serverSocket = ourEnd

	history, err := s.connectHistory()
	if err != nil {
		return nil, fmt.Errorf("opening the undo history: %w", err)
	}
	if history != nil {
		defer history.Close()
	}

	confinement, err := fileserver.Start(procs, serverEnd, exports, fileserver.Callbacks{
		Scan:    s.scanForServer,
		Edited:  s.noteEdit,
		Held:    s.noteHeld,
		History: history,
		Log:     output,
	})
	if err != nil {
		return nil, err
	}
	s.opts.Log.Info("file server started", "confinement", strings.Join(confinement, ", "))
	return ourEnd, nil
}

// HangUpServer closes the file server's socket. A server that was never sent a device then exits.
func (s *Session) HangUpServer() { _ = s.serverSocket.Close() }

func (s *Session) noteHeld(path string) {
	s.opts.Audit.AddLimited("", audit.Event{Kind: audit.Held, Action: "held", Subject: path})
}

// noteEdit tells [Session.ReplayEdits] that the host has changed a share. It never blocks, so that a slow guest cannot
// hold up the file server.
func (s *Session) noteEdit() {
	select {
	case s.edits <- struct{}{}:
	default:
	}
}

// ReplayEdits wakes the guest's file watchers whenever the host changes a share. It asks the supervisor, vivarium's
// process in the guest, to replay the changes there as file events. It runs until ctx is cancelled.
func (s *Session) ReplayEdits(ctx context.Context, guest *client.Client) {
	// A backend that shares files by descriptor, such as gVisor, raises a file event only if the file is really opened for
	// writing. Such a backend cannot replay the host's edits.
	if s.opts.Capabilities.SharesByFD {
		return
	}
	for {
		select {
		case <-s.edits:
			_ = guest.Do(ctx, proto.Request{ReplayEvents: true}) // the heartbeat notices a guest that is gone
		case <-ctx.Done():
			return
		}
	}
}
