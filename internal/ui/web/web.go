// Package web owns the dashboard that `vivarium ui` serves: its pages, and the check of every request's token.
//
// Pages are rendered on the server, and are read-only. The script in assets/ sends their forms to package api, and
// fetches the current page again whenever the API reports a change.
//
// The token is never in a cookie, because a browser sends a host's cookies to all of its ports, and a guest serves
// pages on other ports of localhost. The script keeps the token in localStorage, which belongs to one port, and sends
// it in a header. A browser's own navigation cannot send that header. So the answer to a request without the token is
// the login page, whose script fetches the real page if it has the token.
package web

import (
	"crypto/rand"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/control/overview"
	"github.com/vivarium-sandbox/vivarium/internal/ui/api"
	"github.com/vivarium-sandbox/vivarium/internal/ui/httpserver"
)

// tokenParameter is the query parameter of a login link.
const tokenParameter = "token"

// A Server serves the dashboard and the API.
type Server struct {
	token    string
	overview *overview.Overview
	renderer *renderer
	api      http.Handler
	pages    http.Handler
	// tickets maps each unused ticket to the time.Time at which it expires.
	tickets sync.Map
}

// NewServer returns a server that requires a token.
func NewServer(o *overview.Overview, token string) (*Server, error) {
	renderer, err := newRenderer()
	if err != nil {
		return nil, err
	}
	s := &Server{token: token, overview: o, renderer: renderer, api: api.NewHandler(o)}
	s.pages = s.routePages()
	return s, nil
}

// NewTicket returns a single-use substitute for the token in a login link. It expires after a few minutes. Use a ticket
// when starting a browser, because other users of the host can read the browser's command line.
func (s *Server) NewTicket() string {
	const lifetime = 5 * time.Minute
	ticket := rand.Text()
	s.tickets.Store(ticket, time.Now().Add(lifetime))
	return ticket
}

// ServeHTTP implements [http.Handler].
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.setSecurityHeaders(w.Header())
	if err := httpserver.CheckSender(r); err != nil {
		api.WriteError(w, api.Error{Code: api.CodeForbidden, Message: err.Error()})
		return
	}

	isAPI := strings.HasPrefix(r.URL.Path, "/api/")
	hasToken := httpserver.Matches(httpserver.BearerToken(r), s.token)
	switch {
	case isAPI && hasToken:
		s.api.ServeHTTP(w, r)
	case isAPI:
		w.Header().Set("WWW-Authenticate", "Bearer")
		api.WriteError(w, api.Error{
			Code:    api.CodeUnauthorized,
			Message: "the token is missing or wrong",
			Hint:    "send the token that the server has printed, as `Authorization: Bearer TOKEN`",
		})
	case hasToken || s.redeemLogin(r):
		s.pages.ServeHTTP(w, r)
	default:
		w.Header().Set("WWW-Authenticate", "Bearer")
		s.renderer.write(w, http.StatusUnauthorized, document{page: page{Title: "Sign in", template: "login"}, Whole: true})
	}
}

// redeemLogin reports whether a request comes from a valid login link. It uses up the link's ticket, if it has one.
func (s *Server) redeemLogin(r *http.Request) bool {
	sent := r.URL.Query().Get(tokenParameter)
	expiry, isTicket := s.tickets.LoadAndDelete(sent)
	isValidTicket := isTicket && time.Now().Before(expiry.(time.Time))
	return isValidTicket || httpserver.Matches(sent, s.token)
}

func (s *Server) setSecurityHeaders(header http.Header) {
	header.Set("Content-Security-Policy", s.renderer.policy)
	header.Set("X-Frame-Options", "DENY")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Cross-Origin-Opener-Policy", "same-origin")
	header.Set("Cross-Origin-Resource-Policy", "same-origin")
	header.Set("Referrer-Policy", "same-origin")
	header.Set("Cache-Control", "no-store")
}
