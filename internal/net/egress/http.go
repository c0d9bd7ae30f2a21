package egress

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
)

// An httpRelay forwards the HTTP requests on one connection of the guest. It checks the Host header of each request,
// and applies the request rules. It serves all plain HTTP, and HTTPS to a server that has request rules or receives a
// secret.
type httpRelay struct {
	*flow
	// isTLS is true if the guest's connection is intercepted HTTPS.
	isTLS bool
	// requestProxy is the host's proxy, to which plain HTTP requests are sent. It is nil for a direct or tunnelled
	// connection.
	requestProxy *url.URL

	// defaultTransport uses HTTP/2 if TLS negotiates it, and otherwise HTTP/1.
	defaultTransport *http.Transport
	// http1Transport is for protocol upgrades, which need HTTP/1.
	http1Transport *http.Transport
	// h2cTransport is for HTTP/2 without TLS, which gRPC may speak.
	h2cTransport *http.Transport
}

var (
	discardLog  = log.New(io.Discard, "", 0)
	http2Config = &http.HTTP2Config{
		MaxConcurrentStreams:          maxHTTP2Streams,
		MaxReceiveBufferPerStream:     maxTCPBuffer,
		MaxReceiveBufferPerConnection: 4 * maxTCPBuffer,
	}
)

type dialFunc func(ctx context.Context, network, address string) (net.Conn, error)

// relayHTTP forwards the guest's requests, and returns when the guest's connection has ended. server is a connection
// to the server that is already open, or nil. Further connections are dialled as the requests need them.
func (f *flow) relayHTTP(guest, server net.Conn, r route) {
	_, isTLS := guest.(*tls.Conn)
	relay := &httpRelay{flow: f, isTLS: isTLS}
	dial := f.redialer(server)
	if r.proxiesRequests(f.Port) && !isTLS {
		relay.requestProxy = r.proxy
		// The transport dials only the proxy. That bypasses flow.dial, which would otherwise record the flow.
		dial = new(net.Dialer).DialContext
		f.record(f.Destination, r.verdict)
	}

	relay.defaultTransport = relay.newTransport(dial)
	relay.defaultTransport.Protocols.SetHTTP1(true)
	relay.defaultTransport.Protocols.SetHTTP2(true)
	defer relay.defaultTransport.CloseIdleConnections()

	relay.http1Transport = relay.newTransport(dial)
	relay.http1Transport.Protocols.SetHTTP1(true)
	defer relay.http1Transport.CloseIdleConnections()

	relay.h2cTransport = relay.newTransport(dial)
	relay.h2cTransport.Protocols.SetUnencryptedHTTP2(true)
	defer relay.h2cTransport.CloseIdleConnections()

	serveConn(relay.newServer(), guest)
}

// redialer returns a dial function that reaches only the flow's own destination, whatever address it is given. If first
// is not nil, the function's first call returns that connection. Every other call checks the policy again and opens a
// new connection.
func (f *flow) redialer(first net.Conn) dialFunc {
	var unused atomic.Pointer[net.Conn]
	if first != nil {
		unused.Store(&first)
	}
	return func(context.Context, string, string) (net.Conn, error) {
		conn := unused.Swap(nil)
		if conn != nil {
			return *conn, nil
		}
		r, err := f.findRoute()
		if err != nil {
			return nil, err
		}
		return f.dial(r)
	}
}

// newTransport returns a transport to the server, with no protocol enabled yet.
func (h *httpRelay) newTransport(dial dialFunc) *http.Transport {
	transport := &http.Transport{
		DialContext:        dial,
		Proxy:              http.ProxyURL(h.requestProxy),
		DisableCompression: true,
		Protocols:          new(http.Protocols),
		HTTP2:              http2Config,
	}
	proxyUsesTLS := h.requestProxy != nil && h.requestProxy.Scheme == "https"
	if h.isTLS || proxyUsesTLS {
		transport.TLSClientConfig = &tls.Config{RootCAs: h.roots()}
	}
	return transport
}

// newServer returns the server that reads the guest's requests.
func (h *httpRelay) newServer() *http.Server {
	protocols := new(http.Protocols)
	protocols.SetHTTP1(true)
	protocols.SetHTTP2(true)
	protocols.SetUnencryptedHTTP2(true)
	return &http.Server{
		Handler:                      h,
		ErrorLog:                     discardLog,
		MaxHeaderBytes:               maxHeaderBytes,
		Protocols:                    protocols,
		DisableGeneralOptionsHandler: true,
		HTTP2:                        http2Config,
		BaseContext:                  func(net.Listener) context.Context { return h.ctx },
	}
}

// ServeHTTP checks one request of the guest, and forwards it.
func (h *httpRelay) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if !h.allows(r) {
		w.Header().Set("Connection", "close")
		http.Error(w, "vivarium: this connection is for "+h.Name+" alone", http.StatusMisdirectedRequest)
		return
	}
	select {
	case h.requestSlots <- struct{}{}:
		defer func() { <-h.requestSlots }()
	default:
		http.Error(w, "vivarium: too many requests at once", http.StatusServiceUnavailable)
		return
	}

	// After an upgrade to HTTP/2, the relay could not check the requests that follow.
	upgrades := strings.ToLower(strings.Join(r.Header["Upgrade"], ","))
	if strings.Contains(upgrades, "h2c") {
		r.Header.Del("Upgrade")
	}
	if h.authorizeRequest(w, r) {
		h.forward(w, r)
	}
}

// allows reports whether a request may be forwarded. The guest connected to one name, so allows refuses a request that
// could make a server or a proxy serve a different name. It also refuses one that could reveal the proxy's credential.
func (h *httpRelay) allows(r *http.Request) bool {
	hostname := (&url.URL{Host: r.Host}).Hostname()
	if r.Host != "" && !h.checkName(hostname, "Host") {
		return false
	}
	targetIsNotAPath := r.URL.Opaque != "" || r.Method == http.MethodConnect
	if targetIsNotAPath {
		return false
	}
	// The response to TRACE echoes the request, including the Proxy-Authorization header that the transport adds.
	revealsProxyCredential := r.Method == http.MethodTrace && h.requestProxy != nil
	return !revealsProxyCredential
}

// forward sends a request to the server, and copies the response to the guest with every secret masked.
func (h *httpRelay) forward(w http.ResponseWriter, r *http.Request) {
	// The server may answer while the guest is still sending.
	_ = http.NewResponseController(w).EnableFullDuplex()
	// A nil value keeps net/http from adding a header that the server did not send.
	w.Header()["Content-Type"] = nil
	w.Header()["Date"] = nil

	var mask secret.Mask // Rewrite sets mask, before any response arrives.
	secretIsRestricted := len(h.limitsOn(r)) > 0
	reverseProxy := &httputil.ReverseProxy{
		Transport: h.transportFor(r),
		ErrorLog:  discardLog,
		Rewrite:   func(request *httputil.ProxyRequest) { mask = h.rewrite(request) },
		ModifyResponse: func(response *http.Response) error {
			if secretIsRestricted { // A session cookie would let the guest bypass the rules that restrict the secret.
				response.Header.Del("Set-Cookie")
			}
			mask.Header(response.Header)
			if len(mask) > 0 {
				response.Body = mask.Body(response.Body)
			}
			return nil
		},
		ErrorHandler: h.reportFailure,
	}
	reverseProxy.ServeHTTP(maskingWriter{ResponseWriter: w, mask: &mask}, r)
	mask.Header(w.Header()) // The header now holds the response's trailers.
}

func (h *httpRelay) transportFor(r *http.Request) *http.Transport {
	switch {
	case r.Header.Get("Upgrade") != "":
		return h.http1Transport
	case r.ProtoMajor == 2 && !h.isTLS && h.requestProxy == nil:
		return h.h2cTransport
	default:
		return h.defaultTransport
	}
}

// reportFailure tells the guest that its request could not be forwarded. It shows only certificate errors, because any
// other error could quote a header that holds a secret.
func (h *httpRelay) reportFailure(w http.ResponseWriter, _ *http.Request, err error) {
	reason := "it cannot be reached"
	if certErr, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		reason = certErr.Error()
		h.record(h.Destination, netrule.Verdict{Reason: reason})
	}
	http.Error(w, "vivarium: "+h.Name+": "+reason, http.StatusBadGateway)
}

// rewrite addresses the outgoing request and inserts the secrets, and otherwise leaves the request as the guest sent
// it. It returns the mask that hides those secrets, or the proxy's credential, in the response.
func (h *httpRelay) rewrite(r *httputil.ProxyRequest) secret.Mask {
	r.Out.URL = &url.URL{
		Scheme:     "http",
		Host:       h.hostPort(),
		Path:       r.In.URL.Path,
		RawPath:    r.In.URL.RawPath,
		RawQuery:   r.In.URL.RawQuery,
		ForceQuery: r.In.URL.ForceQuery,
	}
	// Restore the Forwarded and X-Forwarded-* headers, which ReverseProxy has removed.
	for name, values := range r.In.Header {
		if name == "Forwarded" || strings.HasPrefix(name, "X-Forwarded-") {
			r.Out.Header[name] = slices.Clone(values)
		}
	}

	if h.requestProxy != nil {
		r.Out.Host = h.Name // A proxy connects to whatever Host says, including its port.
		var mask secret.Mask
		return mask.With(proxyCredential(h.requestProxy))
	}
	if !h.isTLS { // Secrets are never sent over plain HTTP.
		return nil
	}

	r.Out.URL.Scheme = "https"
	swaps := h.settings.Load().Swaps.For(h.Name, h.Port)
	if len(swaps) == 0 {
		return nil
	}
	// A secret that the server echoes could not be masked in a compressed response.
	r.Out.Header.Set("Accept-Encoding", "identity")
	r.Out.Header.Del("Sec-WebSocket-Extensions")
	return swaps.Apply(r.Out.Header)
}

// A maskingWriter masks secrets in the headers of every response, including the interim (1xx) responses that
// ModifyResponse never sees.
type maskingWriter struct {
	http.ResponseWriter
	mask *secret.Mask
}

func (w maskingWriter) WriteHeader(status int) {
	w.mask.Header(w.Header())
	w.ResponseWriter.WriteHeader(status)
}

func (w maskingWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
