// Package gateway takes model calls from a guest to their providers. The guest holds a token,
// which is good for model calls alone. The gateway puts the key in its place, counts what each
// call uses, and enforces budgets.
package gateway

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/tidwall/gjson"

	"github.com/vivarium-sandbox/vivarium/internal/audit"
	"github.com/vivarium-sandbox/vivarium/internal/certs"
)

// A Gateway is an [http.Handler] for the paths /PROVIDER/...
type Gateway struct {
	audit     *audit.Log
	record    func(Call)
	transport func() *http.Transport

	mu     sync.Mutex
	passes map[string]*Pass
}

// New returns a gateway that honours the host's proxy and certificates. It calls record for
// each call that may have cost something.
func New(trail *audit.Log, record func(Call)) *Gateway {
	const idleConnections = 64
	return &Gateway{audit: trail, record: record, passes: map[string]*Pass{}, transport: sync.OnceValue(func() *http.Transport {
		t := http.DefaultTransport.(*http.Transport).Clone()
		t.TLSClientConfig = &tls.Config{RootCAs: certs.Pool(certs.Extra())}
		t.DisableCompression, t.MaxIdleConnsPerHost = true, idleConnections // a compressor holds events back
		return t
	})}
}

// admit returns the pass of a request, or nil. The caller ends its call.
func (g *Gateway) admit(r *http.Request) *Pass {
	g.mu.Lock()
	defer g.mu.Unlock()
	p := g.passes[tokenOf(r)]
	if p != nil {
		p.calls.Add(1)
	}
	return p
}

func (g *Gateway) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	event := audit.Event{Kind: audit.Model, Action: "refused", Subject: r.Method + " " + r.URL.Path}
	refuse := func(status int, why string) {
		event.Detail = why
		g.audit.AddLimited(event.Task, event)
		writeError(w, status, why)
	}
	p := g.admit(r)
	if p == nil {
		refuse(http.StatusForbidden, "this is not the token of a running agent")
		return
	}
	defer p.calls.Done()
	event.Agent, event.Task = p.Agent, p.Task
	name, path, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
	route, routed := p.route(name)
	a, line := apis[name], r.Method+" /"+path
	switch {
	case !routed:
		refuse(http.StatusForbidden, "this token is not for that provider")
		return
	case r.Header.Get("Upgrade") != "": // Codex then does without
		writeError(w, http.StatusUpgradeRequired, "the gateway takes no WebSocket")
		return
	case !a.billed.MatchString(line) && !a.free.MatchString(line):
		refuse(http.StatusForbidden, "this token is good only for model calls")
		return
	}
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	defer cutWith(p.valid, w, cancel)()
	select {
	case p.turns <- struct{}{}:
		defer func() { <-p.turns }()
	case <-ctx.Done():
		return
	}
	if why := p.overdrawn(); why != "" {
		refuse(http.StatusPaymentRequired, string(why)) // on 429, agents would keep trying
		p.Spent(why)
		return
	}
	g.forward(w, r.WithContext(ctx), &exchange{route: route, path: "/" + path, meter: meter{api: a, provider: route.Provider, pass: p}})
}

// cutWith ends a request when ctx ends, even if its client neither writes nor reads. The
// handler calls the result before it returns.
func cutWith(ctx context.Context, w http.ResponseWriter, cancel func()) (finish func()) {
	cut := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(cut)
		cancel()
		control := http.NewResponseController(w)
		_, _ = control.SetReadDeadline(time.Unix(1, 0)), control.SetWriteDeadline(time.Unix(1, 0))
	})
	return func() {
		if !stop() {
			<-cut
		}
	}
}

// An exchange is a call under way.
type exchange struct {
	meter
	route Route
	path  string
	// status is zero until the provider answers. unreached says that it cannot have had the call.
	status    int
	unreached bool
}

var quiet = log.New(io.Discard, "", 0)

func (g *Gateway) forward(w http.ResponseWriter, r *http.Request, x *exchange) {
	const largestRequest, start = 128 << 20, 1024
	base, err := url.Parse(x.route.Key.BaseURL)
	if err != nil || base.Host == "" {
		writeError(w, http.StatusForbidden, "the host's "+x.api.urlVariable+" is not a URL")
		return
	}
	body := bufio.NewReader(countedBody{http.MaxBytesReader(w, r.Body, largestRequest), &x.sent})
	head, _ := body.Peek(start) // agents name the model first, and the response names it anyway
	r.Body, x.asked = io.NopCloser(body), gjson.GetBytes(head, "model").Str
	match := x.api.billed.FindStringSubmatch(r.Method + " " + x.path)
	if i := x.api.billed.SubexpIndex("model"); match != nil && i > 0 {
		x.asked = match[i]
	}
	x.call = Call{Agent: x.pass.Agent, Task: x.pass.Task, Provider: x.route.Name, Model: x.asked}
	if match != nil {
		defer g.conclude(x) // the proxy panics when a stream breaks
	}
	(&httputil.ReverseProxy{
		Transport: g.transport(), FlushInterval: -1, ErrorLog: quiet,
		Rewrite: func(r *httputil.ProxyRequest) { x.api.address(r.Out, base, x.path, x.route.Key) },
		ModifyResponse: func(response *http.Response) error {
			response.Header.Del("Set-Cookie")
			if x.status = response.StatusCode; x.status >= http.StatusMultipleChoices {
				return withoutKey(response, x.route.Key.Value)
			} else if match != nil {
				x.isStream = strings.HasPrefix(response.Header.Get("Content-Type"), "text/event-stream")
				x.ReadCloser, response.Body = response.Body, &x.meter
			}
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, err error) {
			if _, dialling := errors.AsType[*net.OpError](err); dialling || r.Context().Err() == nil {
				x.unreached = true
			}
			writeError(w, http.StatusBadGateway, fmt.Sprintf("cannot reach %s: %v", base.Host, err))
		},
	}).ServeHTTP(w, r)
}

func (g *Gateway) conclude(x *exchange) {
	event := audit.Event{Kind: audit.Model, Agent: x.call.Agent, Task: x.call.Task, Action: "failed", Subject: x.call.Provider + " " + x.call.Model}
	if x.unreached || x.status >= http.StatusMultipleChoices {
		event.Detail = cmp.Or(http.StatusText(x.status), "no answer")
		g.audit.AddLimited(event.Task, event)
		return
	}
	x.settle(!strings.Contains(strings.ToLower(x.path), "embed"))
	// The guest's next request may be waiting on this connection.
	x.pass.calls.Go(func() {
		event.Action, event.Detail = "called", fmt.Sprintf("%d tokens in, %d out", x.call.Total()-x.call.Output, x.call.Output)
		g.audit.AddLimited(event.Task, event)
		g.record(x.call)
	})
}

// withoutKey leaves an error as it is, unless it repeats the key.
func withoutKey(response *http.Response, key []byte) error {
	const largest, mask = 1 << 20, "[the key]"
	defer response.Body.Close()
	body, err := io.ReadAll(io.LimitReader(response.Body, largest))
	body = bytes.ReplaceAll(body, key, []byte(mask))
	response.Body, response.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
	response.Header.Set("Content-Length", fmt.Sprint(len(body)))
	for _, values := range response.Header {
		for i := range values {
			values[i] = strings.ReplaceAll(values[i], string(key), mask)
		}
	}
	return err
}

// writeError answers in a shape that the clients of all three providers read.
func writeError(w http.ResponseWriter, status int, why string) {
	message, _ := json.Marshal("vivarium: " + why) // a string cannot fail
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_, _ = fmt.Fprintf(w, `{"type":"error","error":{"type":"gateway_error","code":%d,"message":%s}}`+"\n", status, message)
}
