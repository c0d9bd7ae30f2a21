package egress

import (
	"net"
	"net/http"
	"sync"
)

// serveConn runs an HTTP server on a single connection. It returns once the server has let go of the connection and
// every handler has returned. It replaces the server's Handler and ConnState.
func serveConn(server *http.Server, conn net.Conn) {
	// Each running handler holds a read lock, so taking the write lock waits for all handlers.
	var handlers sync.RWMutex
	handler := server.Handler
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		handlers.RLock()
		defer handlers.RUnlock()
		handler.ServeHTTP(w, r)
	})

	listener := &singleConnListener{conn: conn, done: make(chan struct{})}
	server.ConnState = func(_ net.Conn, state http.ConnState) {
		// A connection reaches only one of these two final states, so done is closed once.
		if state == http.StateClosed || state == http.StateHijacked {
			close(listener.done)
		}
	}
	_ = server.Serve(listener) // Serve always returns the listener's net.ErrClosed.

	handlers.Lock() // This waits for the handlers that are still running.
	defer handlers.Unlock()
}

// A singleConnListener accepts one connection. Its next Accept blocks until done is closed, and then fails.
type singleConnListener struct {
	conn     net.Conn
	accepted bool
	done     chan struct{}
}

func (l *singleConnListener) Accept() (net.Conn, error) {
	if l.accepted {
		<-l.done
		return nil, net.ErrClosed
	}
	l.accepted = true
	return l.conn, nil
}

func (l *singleConnListener) Close() error   { return nil }
func (l *singleConnListener) Addr() net.Addr { return l.conn.LocalAddr() }
