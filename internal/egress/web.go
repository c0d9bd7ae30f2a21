package egress

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/vivarium-sandbox/vivarium/internal/policy"
	"github.com/vivarium-sandbox/vivarium/internal/secret"
)

// This file carries HTTP request by request: plain HTTP, to check each Host, and the
// HTTPS of a host that gets a secret, to put that in.

type webRelay struct {
	*flow
	secure    bool
	transport *http.Transport
	// h2c is for a guest that speaks HTTP/2 without TLS, as gRPC may.
	h2c *http.Transport
}

var silent = log.New(io.Discard, "", 0)

// serveWeb returns when the guest's connection has ended. far, if not nil, is used first.
func (f *flow) serveWeb(near, far net.Conn, r route) {
	var unused atomic.Pointer[net.Conn]
	if far != nil {
		unused.Store(&far)
	}
	_, secure := near.(*tls.Conn)
	const mostHeader, mostStreams = 256 << 10, 100
	w := &webRelay{flow: f, secure: secure, transport: &http.Transport{
		DisableCompression: true, ForceAttemptHTTP2: true, MaxConnsPerHost: 16,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			if conn := unused.Swap(nil); conn != nil {
				return *conn, nil
			}
			again, err := f.route()
			if err != nil {
				return nil, err
			}
			return f.dial(again)
		},
	}}
	if secure || r.proxy != nil && r.proxy.Scheme == "https" {
		w.transport.TLSClientConfig = &tls.Config{RootCAs: f.roots()}
	}
	w.h2c = w.transport.Clone()
	w.h2c.Protocols = new(http.Protocols)
	w.h2c.Protocols.SetUnencryptedHTTP2(true)
	if r.takesRequests(f.Port) && !secure {
		w.transport.Proxy, w.transport.DialContext = http.ProxyURL(r.proxy), new(net.Dialer).DialContext
		f.record(f.Destination, r.verdict)
	}
	defer w.transport.CloseIdleConnections()
	defer w.h2c.CloseIdleConnections()

	server := &http.Server{
		Handler: w, ErrorLog: silent, MaxHeaderBytes: mostHeader, Protocols: new(http.Protocols), DisableGeneralOptionsHandler: true,
		HTTP2:       &http.HTTP2Config{MaxConcurrentStreams: mostStreams},
		BaseContext: func(net.Listener) context.Context { return f.ctx },
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	serveOne(server, near)
}

// takesRequests reports whether plain HTTP goes to the proxy as requests. Most refuse a tunnel to port 80.
func (r route) takesRequests(port uint16) bool {
	return r.proxy != nil && port == 80 && !isSocks(r.proxy)
}

// serveOne runs a server on one connection, until that is closed and no handler has it.
func serveOne(server *http.Server, conn net.Conn) {
	listener := &oneConn{conn: conn, done: make(chan struct{})}
	var handling sync.RWMutex
	handler := server.Handler
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		handling.RLock()
		defer handling.RUnlock()
		handler.ServeHTTP(w, r)
	})
	server.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateClosed || state == http.StateHijacked {
			close(listener.done)
		}
	}
	_ = server.Serve(listener) // it ends with the listener's error
	handling.Lock()
	defer handling.Unlock()
}

type oneConn struct {
	conn     net.Conn
	accepted bool
	done     chan struct{}
}

func (l *oneConn) Accept() (net.Conn, error) {
	if l.accepted {
		<-l.done
		return nil, net.ErrClosed
	}
	l.accepted = true
	return l.conn, nil
}

func (l *oneConn) Close() error   { return nil }
func (l *oneConn) Addr() net.Addr { return l.conn.LocalAddr() }

// asksForItsName reports whether a name in the guest's request is the flow's own, and records it if not.
func (f *flow) asksForItsName(asked, where string) bool {
	name, valid := policy.CleanName(asked)
	if !valid || name != f.Name {
		const longest = 100
		f.record(f.Destination, policy.Verdict{Reason: fmt.Sprintf("its %s is %q", where, asked[:min(len(asked), longest)])})
	}
	return valid && name == f.Name
}

func (w *webRelay) ServeHTTP(out http.ResponseWriter, in *http.Request) {
	if asked := (&url.URL{Host: in.Host}).Hostname(); in.Host != "" && !w.asksForItsName(asked, "Host") || in.Method == http.MethodConnect {
		out.Header().Set("Connection", "close")
		http.Error(out, "vivarium: this connection is for "+w.Name+" alone", http.StatusMisdirectedRequest)
		return
	}
	// The server may answer while the guest still sends.
	_ = http.NewResponseController(out).EnableFullDuplex()
	out.Header()["Content-Type"], out.Header()["Date"] = nil, nil
	var mask secret.Mask
	relay := &httputil.ReverseProxy{
		Transport: w.transport, FlushInterval: -1, ErrorLog: silent,
		Rewrite: func(r *httputil.ProxyRequest) { mask = w.rewrite(r) },
		ModifyResponse: func(response *http.Response) error {
			if mask.Header(response.Header); len(mask) > 0 && response.StatusCode != http.StatusSwitchingProtocols {
				response.Body = mask.Body(response.Body)
			}
			return nil
		},
		ErrorHandler: func(out http.ResponseWriter, _ *http.Request, err error) {
			why := "it cannot be reached" // the error itself could quote a header
			if failure, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
				why = failure.Error()
				w.record(w.Destination, policy.Verdict{Reason: why})
			}
			http.Error(out, "vivarium: "+w.Name+": "+why, http.StatusBadGateway)
		},
	}
	if in.ProtoMajor == 2 && !w.secure {
		relay.Transport = w.h2c
	}
	relay.ServeHTTP(out, in)
	mask.Header(out.Header()) // its trailers
}

// rewrite leaves the request as the guest sent it, but for the secrets.
func (w *webRelay) rewrite(r *httputil.ProxyRequest) secret.Mask {
	to := r.Out.URL
	to.Scheme, to.Host, to.User, to.RawQuery = "http", w.hostPort(), nil, r.In.URL.RawQuery
	for name, values := range r.In.Header {
		if name == "Forwarded" || strings.HasPrefix(name, "X-Forwarded-") {
			r.Out.Header[name] = slices.Clone(values)
		}
	}
	if !w.secure {
		if w.transport.Proxy != nil { // a proxy goes where Host says, port included
			r.Out.Host = w.Name
		}
		return nil
	}
	to.Scheme = "https"
	mask := w.settings.Load().Swaps.For(w.Name, w.Port).Apply(r.Out.Header)
	if len(mask) > 0 {
		r.Out.Header.Set("Accept-Encoding", "identity") // an echo could not be seen through compression
	}
	return mask
}
