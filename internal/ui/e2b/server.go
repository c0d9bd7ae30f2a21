// Package e2b owns the server behind `vivarium serve --e2b`. It speaks the protocols of E2B's SDKs, and translates them
// to package ondemand:
//
//   - a REST API that creates and manages sandboxes, in rest.go
//   - the protocol of E2B's daemon "envd", for processes and files: Connect with JSON, and the path /files
//   - the code interpreter's protocol, in interpreter.go
//   - a proxy to the guest's other ports, in proxy.go
//
// A request for one sandbox names the sandbox and a port, either in two headers or in a host such as 8000-ID.localhost.
package e2b

import (
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync"

	"github.com/vivarium-sandbox/vivarium/internal/control/ondemand"
	"github.com/vivarium-sandbox/vivarium/internal/ui/httpserver"
)

const (
	// envdPort and interpreterPort are where E2B's own daemons would listen. This server answers in their place.
	envdPort        = 49983
	interpreterPort = 49999
	// envdVersion tells an SDK which features it may use.
	envdVersion = "0.6.4"

	apiKeyHeader       = "X-Api-Key"
	sandboxHeader      = "E2b-Sandbox-Id"
	portHeader         = "E2b-Sandbox-Port"
	accessTokenHeader  = "X-Access-Token"
	trafficTokenHeader = "E2b-Traffic-Access-Token"
)

// NewKey returns a random API key in the form that the SDKs check for.
func NewKey() string {
	var random [20]byte
	_, _ = rand.Read(random[:]) // It never fails.
	return "e2b_" + hex.EncodeToString(random[:])
}

// A Server answers E2B's SDKs.
type Server struct {
	manager *ondemand.Manager
	key     string
	// other gets the requests that are not for E2B's protocols. It does its own authentication.
	other http.Handler

	rest, envd, interpreter http.Handler
	// sessions maps each *ondemand.Sandbox that has been used to its *session.
	sessions sync.Map
}

// NewServer returns a server whose REST API requires key. It passes requests that are not for E2B to other.
func NewServer(manager *ondemand.Manager, key string, other http.Handler) *Server {
	s := &Server{manager: manager, key: key, other: other, envd: routeEnvd(), interpreter: routeInterpreter()}
	s.rest = s.routeREST()
	return s
}

// ServeHTTP implements [http.Handler].
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	label, isSubdomain := strings.CutSuffix(strings.ToLower((&url.URL{Host: r.Host}).Hostname()), ".localhost")
	if isSubdomain {
		// These requests skip CheckSender, which would refuse such a host name. To a browser, each PORT-ID.localhost is a
		// separate origin, so a page that the guest serves there has no access to any other origin.
		port, id, _ := strings.Cut(label, "-")
		s.serveSandbox(w, r, id, port)
		return
	}
	if err := httpserver.CheckSender(r); err != nil {
		writeError(w, statusError{http.StatusForbidden, err})
		return
	}

	key := r.Header.Get(apiKeyHeader)
	switch {
	case r.Header.Get(sandboxHeader) != "":
		s.serveSandbox(w, r, r.Header.Get(sandboxHeader), r.Header.Get(portHeader))
	case r.URL.Path == filesPath:
		s.serveSignedFile(w, r)
	case key == "" || strings.HasPrefix(r.URL.Path, "/api/"): // The request is for vivarium's dashboard or its own API.
		s.other.ServeHTTP(w, r)
	case httpserver.Matches(key, s.key):
		s.rest.ServeHTTP(w, r)
	default:
		writeError(w, statusError{http.StatusUnauthorized, errors.New("the API key is not this server's")})
	}
}

// serveSandbox answers a request for a port of a sandbox.
func (s *Server) serveSandbox(w http.ResponseWriter, r *http.Request, id, writtenPort string) {
	port, err := strconv.ParseUint(writtenPort, 10, 16)
	if err != nil || port == 0 {
		writeError(w, statusError{http.StatusBadRequest, errors.New("the request names no port of the sandbox")})
		return
	}
	sandbox, err := s.manager.Find(id)
	if err != nil {
		writeError(w, statusError{http.StatusBadGateway, err})
		return
	}

	// E2B has an access token and a traffic token, but here both are sandbox.Token. Either header is enough, because some
	// calls of the SDKs send only one of them.
	hasToken := httpserver.Matches(r.Header.Get(accessTokenHeader), sandbox.Token) ||
		httpserver.Matches(r.Header.Get(trafficTokenHeader), sandbox.Token)
	isDaemonPort := port == envdPort || port == interpreterPort
	switch {
	case !hasToken && port == envdPort && r.URL.Path == filesPath: // A signature in the URL can replace the token.
		s.serveSignedFile(w, r)
	case !hasToken && isDaemonPort:
		writeError(w, statusError{http.StatusUnauthorized, errors.New("the sandbox's access token is missing or wrong")})
	case !hasToken && sandbox.Spec.PrivatePorts:
		writeError(w, statusError{http.StatusForbidden, errors.New("the sandbox's ports need its traffic access token")})

	// From here on, the request has the token or needs none.
	case port == envdPort && r.URL.Path == healthPath && sandbox.State().Paused:
		// serveRunning could resume the sandbox, which a health check must not do.
		writeNotRunning(w, ondemand.ErrPaused)
	case port == envdPort:
		s.serveRunning(w, r, sandbox, s.envd)
	case port == interpreterPort:
		s.serveRunning(w, r, sandbox, s.interpreter)
	default:
		// A client may send the API key with every request, and the key must not reach the guest.
		if httpserver.Matches(r.Header.Get(apiKeyHeader), s.key) {
			r.Header.Del(apiKeyHeader)
		}
		s.serveRunning(w, r, sandbox, proxyTo(sandbox, uint16(port)))
	}
}

// serveRunning calls a handler that needs a sandbox to be running. The handler gets the sandbox from [sessionOf].
func (s *Server) serveRunning(w http.ResponseWriter, r *http.Request, sandbox *ondemand.Sandbox, handler http.Handler) {
	if err := sandbox.EnsureRunning(); err != nil {
		writeNotRunning(w, err)
		return
	}
	handler.ServeHTTP(w, r.WithContext(s.withSession(r.Context(), sandbox)))
}

func writeNotRunning(w http.ResponseWriter, cause error) {
	// The SDKs look for the words "was not found".
	writeError(w, statusError{http.StatusBadGateway, fmt.Errorf("a running sandbox was not found: %w", cause)})
}
