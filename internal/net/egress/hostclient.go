package egress

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"sync"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/net/certs"
	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// NewHostTransport returns a transport for the host's requests to a server that the user has chosen. It uses the host's
// proxy, and trusts the same certificate authorities as the guest's traffic does.
func NewHostTransport() *http.Transport {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.Proxy = func(r *http.Request) (*url.URL, error) { return ProxyFor(r.URL) }
	transport.TLSClientConfig = &tls.Config{RootCAs: certs.Pool(certs.Extra())}
	return transport
}

// A GuardedTransport sends the host's HTTP requests to URLs that come from a project's files, for example to pull an
// image. A project's file must not be able to use the host as a proxy into the host's own networks. So each request,
// including each redirect, needs permission to go to a private address, and may use plain HTTP only on loopback.
type GuardedTransport struct {
	allowPrivate    func(hostPort string) error
	direct, proxied *http.Transport
	// loadRoots runs at the first request. Reading the certificates takes time, and a cached image needs no request.
	loadRoots sync.Once
}

// checkedAddrs is the context key for the addresses that a request may connect to.
type checkedAddrs struct{}

// NewGuardedTransport returns a transport that calls allowPrivate before a request to a private address, and refuses
// the request if that returns an error.
func NewGuardedTransport(allowPrivate func(hostPort string) error) *GuardedTransport {
	direct := http.DefaultTransport.(*http.Transport).Clone()
	direct.ResponseHeaderTimeout = time.Minute
	direct.DisableCompression = true
	direct.TLSClientConfig = &tls.Config{}
	proxied := direct.Clone()
	proxied.Proxy = func(r *http.Request) (*url.URL, error) { return ProxyFor(r.URL) }

	direct.Proxy = nil
	// Dial the addresses that RoundTrip has checked. A second lookup of the name could return different addresses.
	direct.DialContext = func(ctx context.Context, _, hostPort string) (net.Conn, error) {
		_, portText, _ := net.SplitHostPort(hostPort)
		port, err := net.LookupPort("tcp", portText)
		if err != nil {
			return nil, err
		}
		addrs := ctx.Value(checkedAddrs{}).([]netip.Addr)
		ctx, cancel := context.WithTimeout(ctx, dialTimeout)
		defer cancel()
		return dialParallel(ctx, addrs, uint16(port))
	}
	return &GuardedTransport{allowPrivate: allowPrivate, direct: direct, proxied: proxied}
}

// RoundTrip implements [http.RoundTripper].
func (t *GuardedTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	t.loadRoots.Do(func() {
		roots := certs.Pool(certs.Extra())
		t.direct.TLSClientConfig.RootCAs = roots
		t.proxied.TLSClientConfig.RootCAs = roots
	})
	ctx, host := request.Context(), request.URL.Hostname()
	proxyURL, err := ProxyFor(request.URL)
	if err != nil {
		return nil, err
	}
	addrs, lookupErr := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if lookupErr != nil && proxyURL == nil { // A proxy may be able to resolve a name that the host cannot.
		return nil, lookupErr
	}
	for i := range addrs {
		addrs[i] = addrs[i].Unmap()
	}

	isRemote := func(addr netip.Addr) bool { return !addr.IsLoopback() }
	onlyLoopback := len(addrs) > 0 && !slices.ContainsFunc(addrs, isRemote)
	if request.URL.Scheme != "https" && !onlyLoopback {
		return nil, hint.Wrap(fmt.Errorf("%s would be reached by plain HTTP, which only loopback may use", request.URL.Host),
			"serve it by HTTPS, with a certificate that this host trusts")
	}

	private, err := anyPrivate(addrs)
	if err != nil {
		return nil, err
	}
	// If the lookup failed, only the proxy can resolve the name. The name's form is then the only sign that its address
	// may be private.
	mayBePrivate := lookupErr != nil && looksInternal(host)
	if private || mayBePrivate {
		if err := t.allowPrivate(request.URL.Host); err != nil {
			return nil, err
		}
	}
	if proxyURL != nil && !private { // A private address is reached directly, even if there is a proxy.
		return t.proxied.RoundTrip(request)
	}
	return t.direct.RoundTrip(request.WithContext(context.WithValue(ctx, checkedAddrs{}, addrs)))
}

// CloseIdleConnections closes the connections that no request is using.
func (t *GuardedTransport) CloseIdleConnections() {
	t.direct.CloseIdleConnections()
	t.proxied.CloseIdleConnections()
}

// anyPrivate reports whether any address is off the public internet, or on one of the host's own networks.
func anyPrivate(addrs []netip.Addr) (bool, error) {
	local, err := hostPrefixes()
	if err != nil {
		return false, err
	}
	return slices.ContainsFunc(addrs, func(a netip.Addr) bool { return !netrule.ClassifyAddr(a, local).Allowed }), nil
}

// IsPlainlyPrivate reports whether a host is "localhost" or a private IP address. It makes no DNS lookup.
func IsPlainlyPrivate(host string) bool {
	addr, err := netip.ParseAddr(host)
	if err != nil {
		return host == "localhost"
	}
	private, _ := anyPrivate([]netip.Addr{addr.Unmap()})
	return private
}
