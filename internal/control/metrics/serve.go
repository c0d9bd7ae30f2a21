package metrics

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

const requestTimeout = 30 * time.Second

// Listen opens a TCP listener for [Set.Serve]. An address that is only a port means that port on 127.0.0.1.
func Listen(address string) (net.Listener, error) {
	port := strings.TrimPrefix(address, ":")
	isOnlyPort := !strings.Contains(port, ":") // as in "9100" or ":9100"
	if isOnlyPort {
		address = "127.0.0.1:" + port
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, hint.Wrap(fmt.Errorf("serving metrics: %w", err),
			"give another port, or ADDRESS:PORT, with --listen (for a worker, with --metrics)")
	}
	return listener, nil
}

// Serve answers at /metrics until ctx is cancelled. For each request, it reads the sandboxes that list returns. If a
// sandbox cannot be read, Serve calls warn and still serves the metrics of the other sandboxes.
func (s *Set) Serve(ctx context.Context, listener net.Listener, list func() ([]Source, error), warn func(error)) error {
	exporter := promhttp.HandlerFor(s.registry, promhttp.HandlerOpts{})
	mux := http.NewServeMux()
	mux.HandleFunc("GET /metrics", func(w http.ResponseWriter, r *http.Request) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if err := s.refresh(r.Context(), list); err != nil {
			warn(err)
		}
		exporter.ServeHTTP(w, r)
	})

	server := &http.Server{Handler: mux, ReadHeaderTimeout: requestTimeout, WriteTimeout: requestTimeout}
	stopWatching := context.AfterFunc(ctx, func() { _ = server.Close() })
	defer stopWatching()

	err := server.Serve(listener)
	if ctx.Err() != nil {
		return nil
	}
	return err
}

// ServeHost serves the metrics of all the user's sandboxes until ctx is cancelled.
func ServeHost(ctx context.Context, address string, progress func(string)) error {
	listener, err := Listen(address)
	if err != nil {
		return err
	}
	progress(fmt.Sprintf("Serving http://%s/metrics", listener.Addr()))
	warn := func(err error) { progress(fmt.Sprint("warning: ", err)) }
	return New().Serve(ctx, listener, hostSources, warn)
}

// hostSources lists the user's sandboxes. It leaves out the sandboxes of fleet workers, because a worker serves its own
// metrics.
func hostSources() ([]Source, error) {
	workersDir, err := hostfs.WorkersDir()
	if err != nil {
		return nil, err
	}

	dirs, err := state.All()
	var sources []Source
	for _, dir := range dirs {
		if hostfs.Within(dir.Config, workersDir) {
			continue
		}
		status := keeperclient.For(dir).Status(context.Background())
		source := Source{Dir: dir, Repository: filepath.Dir(dir.Config), State: status.State}
		applied, _ := dir.Applied()
		if applied != nil && source.State == keeperapi.Running {
			source.Memory = applied.Sandbox.Memory
		}
		sources = append(sources, source)
	}
	return sources, err
}
