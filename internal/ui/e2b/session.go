package e2b

import (
	"context"
	"encoding/base64"
	"net/http"
	"strings"
	"sync"

	"github.com/vivarium-sandbox/vivarium/internal/control/ondemand"
)

// A session is a sandbox, with the state that this server keeps for it between requests.
type session struct {
	*ondemand.Sandbox
	// watchers maps the ID of each watcher that a client polls to its *watcher.
	watchers sync.Map
	contexts contextTable
}

type sessionKey struct{}

// withSession returns a context that carries a sandbox's session. The session is created on first use, and dropped when
// the sandbox ends.
func (s *Server) withSession(ctx context.Context, sandbox *ondemand.Sandbox) context.Context {
	stored, existed := s.sessions.LoadOrStore(sandbox, &session{Sandbox: sandbox})
	if !existed {
		context.AfterFunc(sandbox.Context(), func() { s.sessions.Delete(sandbox) })
	}
	return context.WithValue(ctx, sessionKey{}, stored)
}

// sessionOf returns the session that [Server.withSession] has put in ctx.
func sessionOf(ctx context.Context) *session { return ctx.Value(sessionKey{}).(*session) }

// userOf returns the guest user that a request wants to act as, or "". The SDKs send it as the user name in HTTP Basic
// authentication.
func userOf(header http.Header) string {
	decoded, _ := base64.StdEncoding.DecodeString(strings.TrimPrefix(header.Get("Authorization"), "Basic "))
	name, _, _ := strings.Cut(string(decoded), ":")
	return name
}
