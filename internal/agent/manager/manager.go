// Package manager runs coding agents in one machine, either interactively or for a task.
//
// It gives each running agent a token for the model proxy, the files that its home directory needs, and a way to ask
// the user questions. What differs between kinds of agent is in package driver.
package manager

import (
	"io"
	"log"
	"maps"
	"net/http"
	"sync"
	"time"

	"golang.org/x/net/netutil"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/ask"
	"github.com/vivarium-sandbox/vivarium/internal/agent/modelproxy"
	"github.com/vivarium-sandbox/vivarium/internal/agent/subscription"
	"github.com/vivarium-sandbox/vivarium/internal/agent/term"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// A Manager runs the agents of one machine.
type Manager struct {
	Machine *runner.Machine
	Audit   *audit.Log
	// SubscriptionDir holds the agents' subscription logins. It is the sandbox's own state directory, unless the caller
	// of [New] replaces it before the first agent starts.
	SubscriptionDir StateDir

	stateDir  StateDir
	proxy     *modelproxy.Proxy
	questions ask.Server
	logins    subscription.Proxy
	renewals  keyRenewals

	mu      sync.Mutex
	sandbox *config.Sandbox
	keys    secret.Keys
	// terminals holds the terminal of each interactive agent that has a terminal, by the agent's name.
	terminals map[string]*term.Terminal
	// pipedRuns counts the interactive runs that have no terminal, by the agent's name.
	pipedRuns map[string]int
	// draining means that no interactive agent may start.
	draining bool
	// terminalRuns counts the agents that are still running on a terminal.
	terminalRuns sync.WaitGroup
}

// A StateDir is the state directory of the sandbox that the agents belong to.
type StateDir interface {
	// Path returns the path of a file in the directory.
	Path(name string) string
	// Has reports whether the directory has a file.
	Has(name string) bool
	// Audit returns the sandbox's audit log.
	Audit() *audit.Log
	// History returns the sandbox's undo history.
	History() checkpoint.Store
}

// New returns a Manager that serves its agents' model calls and questions for as long as the machine runs.
// It calls recordCall for each model call.
func New(
	machine *runner.Machine, stateDir StateDir, sandbox *config.Sandbox, keys secret.Keys,
	recordCall func(modelproxy.Call),
) *Manager {
	auditLog := stateDir.Audit()
	m := &Manager{
		Machine:         machine,
		Audit:           auditLog,
		SubscriptionDir: stateDir,
		stateDir:        stateDir,
		proxy:           modelproxy.New(auditLog, recordCall),
		keys:            secret.Keys{},
		terminals:       map[string]*term.Terminal{},
		pipedRuns:       map[string]int{},
	}
	m.Update(sandbox, keys)
	go m.serveGuest()
	return m
}

// serveGuest answers the HTTP requests of the guest's agents until the machine ends.
func (m *Manager) serveGuest() {
	const (
		maxConnections = 512
		maxHeaderBytes = 64 << 10
	)
	mux := http.NewServeMux()
	mux.Handle("/", m.proxy)
	mux.HandleFunc("POST /ask", m.questions.ServeQuestion)
	mux.HandleFunc("POST /mcp", m.questions.ServeMCP)
	route := func(w http.ResponseWriter, r *http.Request) {
		// An agent's login command uses this server as its HTTPS proxy. A ServeMux cannot match CONNECT, which has no path.
		if r.Method == http.MethodConnect {
			m.logins.ServeHTTP(w, r)
			return
		}
		mux.ServeHTTP(w, r)
	}
	server := &http.Server{
		Handler:           http.HandlerFunc(route),
		MaxHeaderBytes:    maxHeaderBytes,
		ReadHeaderTimeout: time.Minute,
		IdleTimeout:       10 * time.Minute,
		ErrorLog:          log.New(io.Discard, "", 0),
	}

	_ = server.Serve(netutil.LimitListener(m.Machine.Gateway(), maxConnections)) // the listener ends with the machine
	m.Audit.Flush()
}

// Update adds to the Manager's keys. Unless sandbox is nil, it also replaces the settings for agents that start later.
func (m *Manager) Update(sandbox *config.Sandbox, keys secret.Keys) {
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.Copy(m.keys, keys)
	if sandbox != nil {
		m.sandbox = sandbox
	}
}

// Sandbox returns the sandbox's current settings.
func (m *Manager) Sandbox() *config.Sandbox {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.sandbox
}
