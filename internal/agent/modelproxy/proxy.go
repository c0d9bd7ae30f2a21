// Package modelproxy forwards model calls from a guest to their providers. Users know this proxy as "the gateway",
// which is also what its messages call it.
//
// The guest holds only a token, which is valid for nothing but model calls. The proxy replaces the token with the real
// key, counts what each call uses, and enforces budgets.
package modelproxy

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
)

// A Proxy is the [http.Handler] that serves the model calls of one guest. Each path starts with the name of a
// provider's API, as in /anthropic/v1/messages.
type Proxy struct {
	audit     *audit.Log
	record    func(Call)
	transport func() *http.Transport
	// memory bounds the bytes of all request bodies that the proxy holds.
	memory *semaphore.Weighted

	mu sync.Mutex
	// sessions holds the sessions that have not been revoked, by token.
	sessions map[string]*Session
}

// New returns a proxy whose own connections honour the host's HTTP proxy and CA certificates. The proxy calls record
// for each model call that may have cost something.
func New(auditLog *audit.Log, record func(Call)) *Proxy {
	return &Proxy{
		audit:     auditLog,
		record:    record,
		transport: sync.OnceValue(func() *http.Transport { return newTransport(pingTimeout) }),
		memory:    semaphore.NewWeighted(maxRequestMemory),
		sessions:  map[string]*Session{},
	}
}

// Transport returns the transport with which the proxy reaches the providers.
func (p *Proxy) Transport() http.RoundTripper { return p.transport() }

// authenticate returns the session whose token the request carries, or nil. If there is a session, the caller must call
// session.calls.Done when the request is over.
func (p *Proxy) authenticate(r *http.Request) *Session {
	p.mu.Lock()
	defer p.mu.Unlock()
	session := p.sessions[tokenOf(r)]
	if session != nil {
		session.calls.Add(1)
	}
	return session
}

// ServeHTTP checks that a request is a model call with a valid token, and forwards it.
func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	// Claude Code sends this request without a token, only to open a connection early.
	if r.Method == http.MethodHead && r.URL.Path == "/anthropic/api/hello" {
		return
	}
	session := p.authenticate(r)
	if session == nil {
		p.refuse(w, r, Client{}, http.StatusForbidden, "this is not the token of a running agent")
		return
	}
	defer session.calls.Done()

	provider, rest, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
	route, ok := session.route(provider)
	if !ok {
		p.refuse(w, r, session.Client, http.StatusForbidden, "this token is not for that provider")
		return
	}
	if r.Header.Get("Upgrade") != "" { // After this answer, Codex falls back to plain HTTP.
		writeError(w, http.StatusUpgradeRequired, "the gateway does not support WebSocket")
		return
	}

	x := &exchange{session: session, route: route, api: apis[provider], path: "/" + rest}
	if !x.api.allows(r.Method + " " + x.path) {
		p.refuse(w, r, session.Client, http.StatusForbidden, "this token is good only for model calls")
		return
	}
	// If the provider's configured address is not a URL, fail now, before the body is read.
	if _, err := route.Key.URL(route.APIName(), x.path); err != nil {
		writeError(w, http.StatusForbidden, err.Error())
		return
	}
	p.serveCall(w, r, x)
}

// serveCall waits until the session may start another call, reads the request's body, and forwards the call.
func (p *Proxy) serveCall(w http.ResponseWriter, r *http.Request, x *exchange) {
	session := x.session
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	stop := abortWhenDone(session.ctx, w, cancel)
	defer stop()
	r = r.WithContext(ctx)

	if err := session.slots.Acquire(ctx, 1); err != nil { // The client has hung up, or the session has been revoked.
		return
	}
	defer session.slots.Release(1)

	body, release, err := p.readBody(session, r)
	if err != nil {
		p.reportBodyError(w, r, session.Client, err)
		return
	}
	defer release()
	if x.route.NoHostedTools {
		body, err = removeHostedTools(x.route.APIName(), x.path, r.Header, body)
		if err != nil {
			p.refuse(w, r, session.Client, http.StatusForbidden, err.Error())
			return
		}
	}
	x.body = body
	if x.route.Refresher != nil {
		x.route.Key, err = x.route.Refresher.Key(ctx)
		if err != nil {
			p.refuse(w, r, session.Client, http.StatusForbidden, err.Error())
			return
		}
	}

	methodAndPath := r.Method + " " + x.path
	if !x.api.billed().MatchString(methodAndPath) {
		x.forward(w, r)
		return
	}
	if session.Prompted != nil {
		if prompt := newPrompt(r.Header, body); prompt != "" {
			session.Prompted(prompt)
		}
	}
	p.serveBilledCall(w, r, x, x.api.modelOf(methodAndPath, body))
}

// serveBilledCall waits until the budget has room for a call to model, forwards the call, and charges for it.
func (p *Proxy) serveBilledCall(w http.ResponseWriter, r *http.Request, x *exchange, model string) {
	session := x.session
	size := int64(len(x.body))
	if r.Header.Get("Content-Encoding") != "" { // A compressed body's real size is unknown, so assume the largest.
		size = maxRequestSize
	}

	reserved, err := session.budget.reserve(r.Context(), worstCase(x.route.Provider, size))
	if budgetErr, ok := errors.AsType[BudgetError](err); ok {
		// The status is 402 and not 429, because agents would keep retrying after a 429.
		p.refuse(w, r, session.Client, http.StatusPaymentRequired, budgetErr.Error())
		session.Spent(budgetErr)
		return
	}
	if err != nil { // The client has hung up, or the session has been revoked.
		return
	}

	x.meter = &meter{
		api:            x.api,
		provider:       x.route.Provider,
		reservation:    reserved,
		requestedModel: model,
		call:           Call{Agent: session.Agent, Task: session.Task, Provider: x.route.Name, Model: model},
	}
	defer x.finishBilling() // This is deferred because httputil.ReverseProxy panics when a stream breaks.
	x.forward(w, r)
}

// abortWhenDone calls cancel and interrupts the request's reads and writes when ctx is done. That ends the request even
// if its client neither writes nor reads. The handler must call stop before it returns.
func abortWhenDone(ctx context.Context, w http.ResponseWriter, cancel func()) (stop func()) {
	aborted := make(chan struct{})
	preventAbort := context.AfterFunc(ctx, func() {
		defer close(aborted)
		cancel()
		controller := http.NewResponseController(w)
		longAgo := time.Unix(1, 0)
		_ = controller.SetReadDeadline(longAgo)
		_ = controller.SetWriteDeadline(longAgo)
	})
	return func() {
		prevented := preventAbort()
		if !prevented { // The abort has started, and must finish with w before the handler returns.
			<-aborted
		}
	}
}

// reportBodyError answers a request whose body could not be read.
func (p *Proxy) reportBodyError(w http.ResponseWriter, r *http.Request, client Client, err error) {
	switch {
	case errors.Is(err, errRequestTooLarge):
		p.refuse(w, r, client, http.StatusRequestEntityTooLarge, err.Error())
	case errors.Is(err, errNoMemory):
		p.refuse(w, r, client, http.StatusServiceUnavailable, err.Error())
	default:
		writeError(w, http.StatusBadRequest, err.Error())
	}
}

// refuse answers with an error, and records the refusal in the audit log.
func (p *Proxy) refuse(w http.ResponseWriter, r *http.Request, client Client, status int, reason string) {
	p.audit.AddLimited(client.Task, audit.Event{
		Kind:    audit.Model,
		Agent:   client.Agent,
		Task:    client.Task,
		Action:  "refused",
		Subject: r.Method + " " + r.URL.Path,
		Detail:  reason,
	})
	writeError(w, status, reason)
}

// writeError answers with a JSON error that the client libraries of all three providers can read.
func writeError(w http.ResponseWriter, status int, reason string) {
	const format = `{"type":"error","error":{"type":"gateway_error","code":%d,"message":%s}}` + "\n"
	message, _ := json.Marshal("vivarium: " + reason) // Encoding a string cannot fail.
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_, _ = fmt.Fprintf(w, format, status, message)
}
