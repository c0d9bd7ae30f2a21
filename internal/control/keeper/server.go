package keeper

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"sync"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// This file is the HTTP plumbing of the keeper's API. The handlers are in the other files, by topic.

// A handler serves one route. It returns an error only if it has not begun its response.
type handler func(w http.ResponseWriter, r *http.Request) error

func (k *keeper) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc(keeperapi.RouteStatus, func(w http.ResponseWriter, _ *http.Request) {
		writeJSON(w, http.StatusOK, k.status())
	})
	mux.HandleFunc(keeperapi.RouteRelease, k.handleRelease)
	for route, handle := range map[string]handler{
		keeperapi.RouteIdle:            k.handleIdle,
		keeperapi.RouteDrain:           k.handleDrain,
		keeperapi.RouteUpdate:          k.handleUpdate,
		keeperapi.RouteAddTools:        k.handleAddTools,
		keeperapi.RouteForward:         k.handleForward,
		keeperapi.RouteListening:       k.handleListening,
		keeperapi.RouteCheckAgent:      k.handleCheckAgent,
		keeperapi.RouteRunAgent:        k.handleRunAgent,
		keeperapi.RouteTaskChanged:     k.handleTaskChanged,
		keeperapi.RouteEvents:          k.handleEvents,
		keeperapi.RouteSetPoolTemplate: k.handleSetPoolTemplate,
		keeperapi.RouteAcquire:         k.handleAcquire,
		keeperapi.RouteSetPaused:       k.handleSetPaused,
		keeperapi.RouteUpdateLease:     k.handleUpdateLease,
		keeperapi.RouteResourceUse:     k.handleResourceUse,
		keeperapi.RouteExec:            k.handleExec,
		keeperapi.RouteDial:            k.handleDial,
		keeperapi.RouteEndPrograms:     k.handleEndPrograms,
		keeperapi.RouteDestinations:    k.handleDestinations,
	} {
		mux.Handle(route, k.whileRunning(handle))
	}
	return mux
}

// whileRunning refuses a request unless the sandbox is running, and sends the handler's error to the client.
func (k *keeper) whileRunning(handle handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if k.machine.Load() == nil || k.stopping.Load() {
			writeError(w, keeperapi.ErrNotRunning)
			return
		}
		if err := handle(w, r); err != nil {
			writeError(w, err)
		}
	}
}

// startServer serves the API on the sandbox's socket, until shutDown is called.
func (k *keeper) startServer() (shutDown func(), err error) {
	var listener *net.UnixListener
	err = keeperapi.WithSocketAddress(k.dir, func(address *net.UnixAddr) (err error) {
		listener, err = net.ListenUnix("unix", address)
		return err
	})
	if err != nil {
		return nil, err
	}
	// On Close, a listener normally unlinks the path that it was given. That path leads through a file descriptor, which
	// WithSocketAddress has already closed. So shutDown removes the socket by its real path instead.
	listener.SetUnlinkOnClose(false)

	// http.Server.Shutdown would not wait for upgraded connections, so the keeper counts its handlers itself. Each running
	// handler holds a read lock, so taking the write lock waits for them all.
	var handlers sync.RWMutex
	routes := k.routes()
	server := &http.Server{
		ErrorLog: slog.NewLogLogger(k.log.Handler(), slog.LevelError),
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			handlers.RLock()
			defer handlers.RUnlock()
			routes.ServeHTTP(w, r)
		}),
	}
	go func() { _ = server.Serve(listener) }()

	return func() {
		k.stopping.Store(true)
		_ = listener.Close()
		_ = os.Remove(k.dir.Path(state.KeeperSocket))
		close(k.closing)
		waitForHandlers(&handlers)
	}, nil
}

// waitForHandlers gives the handlers a moment to tell their clients why their commands ended.
func waitForHandlers(handlers *sync.RWMutex) {
	const timeout = time.Second
	finished := make(chan struct{})
	go func() {
		handlers.Lock()
		defer handlers.Unlock()
		close(finished)
	}()
	select {
	case <-finished:
	case <-time.After(timeout):
	}
}

// readJSON decodes the body of a request. It reads the body to its end, because only then does
// net/http notice a client that hangs up, and cancel the request's context.
func readJSON[T any](r *http.Request) (*T, error) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return nil, keeperapi.NewError(keeperapi.CodeBadRequest, err)
	}
	var value T
	if err := json.Unmarshal(body, &value); err != nil {
		return nil, keeperapi.NewError(keeperapi.CodeBadRequest, err)
	}
	return &value, nil
}

// writeJSON sends a response with a JSON body. Like the other writing functions in this file, it ignores errors,
// because a write fails only if the client has left.
func writeJSON(w http.ResponseWriter, status int, value any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	writeLine(w, value)
}

func writeError(w http.ResponseWriter, err error) {
	encoded := keeperapi.EncodeError(err)
	writeJSON(w, encoded.HTTPStatus(), encoded)
}

// writeLine writes one line of JSON, and flushes it.
func writeLine(w http.ResponseWriter, value any) {
	_ = json.NewEncoder(w).Encode(value)
	flush(w)
}

// flush sends what has been written so far, starting with the response's header.
func flush(w http.ResponseWriter) { _ = http.NewResponseController(w).Flush() }

// acknowledge tells the client that the keeper is working on a request whose response may take long.
func acknowledge(w http.ResponseWriter) { w.WriteHeader(http.StatusProcessing) }

// upgrade switches the request's connection from HTTP to the frames of package proto. The caller closes the result.
func upgrade(w http.ResponseWriter) (*proto.Conn, error) {
	// Hijack's read buffer is empty and can be ignored, because a client sends no frame before it has read the response.
	conn, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return nil, err
	}
	_, _ = fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\n",
		keeperapi.FramesProtocol)
	return proto.NewTrustedConn(conn), nil
}

// serveCommand upgrades the request's connection, and connects run to the client's standard streams.
// run's context is cancelled if the client goes away.
func serveCommand(w http.ResponseWriter, run func(context.Context, runner.Stdio) (int, error)) error {
	conn, err := upgrade(w)
	if err != nil {
		return err
	}
	defer conn.Close()
	_ = conn.Serve(context.Background(), run)
	return nil
}
