package egress

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpproxy"
	"golang.org/x/net/proxy"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// A proxyFunc returns the host's proxy for a URL, or nil for a direct connection. The function itself is nil if the
// host has no proxy.
type proxyFunc func(*url.URL) (*url.URL, error)

// defaultProxyPorts has the default port of each supported scheme of proxy.
var defaultProxyPorts = map[string]string{"http": "80", "https": "443", "socks5": "1080", "socks5h": "1080"}

// CheckProxy returns the error that [New] would give for the proxy settings in this process's environment.
func CheckProxy() error {
	_, err := proxyFromEnvironment()
	return err
}

// ProxyFor returns the host's proxy for a URL, or nil if connections to the URL are direct.
func ProxyFor(target *url.URL) (*url.URL, error) {
	proxyOf, err := proxyFromEnvironment()
	if err != nil {
		return nil, err
	}
	if proxyOf == nil {
		return nil, nil
	}
	return proxyOf(target)
}

// proxyFromEnvironment reads the host's proxy settings. A malformed setting is an error, because ignoring it would
// silently send connections past the proxy.
func proxyFromEnvironment() (proxyFunc, error) {
	settings := httpproxy.FromEnvironment()
	settings.CGI = false // In CGI mode, httpproxy refuses to use HTTP_PROXY.
	httpsProxy := cmp.Or(settings.HTTPSProxy, os.Getenv("ALL_PROXY"), os.Getenv("all_proxy"))
	httpProxy := cmp.Or(settings.HTTPProxy, httpsProxy)

	var err error
	settings.HTTPSProxy, err = normalizeProxyURL(httpsProxy)
	if err != nil {
		return nil, err
	}
	settings.HTTPProxy, err = normalizeProxyURL(httpProxy)
	if err != nil {
		return nil, err
	}

	// HTTPProxy falls back to HTTPSProxy above, so an empty HTTPProxy means that there is no proxy for HTTP or HTTPS.
	if settings.HTTPProxy == "" {
		return nil, nil
	}
	return settings.ProxyFunc(), nil
}

// normalizeProxyURL checks the value of a proxy variable, and adds the default scheme. A blank value becomes "".
func normalizeProxyURL(value string) (string, error) {
	value = strings.TrimSpace(value)
	if value == "" {
		return "", nil
	}
	if !strings.Contains(value, "://") {
		value = "http://" + value
	}

	parsed, err := url.Parse(value)
	if err != nil || defaultProxyPorts[parsed.Scheme] == "" || parsed.Hostname() == "" {
		// The error does not quote the value, which may hold a password.
		return "", hint.Wrap(
			errors.New("HTTPS_PROXY, HTTP_PROXY or ALL_PROXY is not the address of an http, https or socks5 proxy"),
			"write it as http://proxy.example.com:3128",
		)
	}
	return value, nil
}

// choose returns the proxy for a destination, or nil if the connection is direct. Every port but 80 counts as HTTPS.
func (p proxyFunc) choose(d netrule.Destination) *url.URL {
	if p == nil {
		return nil
	}
	host := cmp.Or(d.Name, d.Addr.String())
	target := &url.URL{Scheme: "https", Host: net.JoinHostPort(host, strconv.Itoa(int(d.Port)))}
	if d.Port == 80 {
		target.Scheme = "http"
	}
	proxyURL, _ := p(target) // p fails only in httpproxy's CGI mode, which proxyFromEnvironment switches off.
	return proxyURL
}

func isSOCKS(proxyURL *url.URL) bool { return strings.HasPrefix(proxyURL.Scheme, "socks") }

// proxyCredential returns a proxy's user and password, encoded as Basic authentication sends them.
func proxyCredential(proxyURL *url.URL) string {
	password, _ := proxyURL.User.Password()
	return base64.StdEncoding.EncodeToString([]byte(proxyURL.User.Username() + ":" + password))
}

// dialThroughProxy opens a tunnel through a proxy to target, which has the form "host:port".
func (s *Stack) dialThroughProxy(ctx context.Context, proxyURL *url.URL, target string) (net.Conn, error) {
	port := cmp.Or(proxyURL.Port(), defaultProxyPorts[proxyURL.Scheme])
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", net.JoinHostPort(proxyURL.Hostname(), port))
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	defer stop()

	var tunnel net.Conn
	switch {
	case isSOCKS(proxyURL):
		tunnel, err = socksConnect(conn, proxyURL, target)
	case proxyURL.Scheme == "https":
		tlsConn := tls.Client(conn, &tls.Config{ServerName: proxyURL.Hostname(), RootCAs: s.roots()})
		tunnel, err = httpConnect(tlsConn, proxyURL, target)
	default:
		tunnel, err = httpConnect(conn, proxyURL, target)
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return tunnel, nil
}

// socksConnect asks the SOCKS proxy at the other end of conn for a tunnel to target.
func socksConnect(conn net.Conn, proxyURL *url.URL, target string) (net.Conn, error) {
	socks, err := proxy.FromURL(proxyURL, existingConnDialer{conn})
	if err != nil {
		return nil, err
	}
	// Dial performs the SOCKS handshake on conn, which is the tunnel from then on.
	if _, err := socks.Dial("tcp", target); err != nil {
		return nil, err
	}
	return conn, nil
}

// An existingConnDialer is a dialer that returns a connection which is already open.
type existingConnDialer struct{ conn net.Conn }

func (d existingConnDialer) Dial(string, string) (net.Conn, error) { return d.conn, nil }

// httpConnect asks the HTTP proxy at the other end of conn for a tunnel to target.
func httpConnect(conn net.Conn, proxyURL *url.URL, target string) (net.Conn, error) {
	request := &http.Request{
		Method: http.MethodConnect,
		URL:    &url.URL{Opaque: target},
		Host:   target,
		Header: http.Header{"User-Agent": {"vivarium"}},
	}
	if proxyURL.User != nil {
		request.Header.Set("Proxy-Authorization", "Basic "+proxyCredential(proxyURL))
	}
	if err := request.Write(conn); err != nil {
		return nil, err
	}

	reader := bufio.NewReader(conn)
	response, err := http.ReadResponse(reader, request) //nolint:bodyclose // The response's body is the tunnel.
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("the proxy said %s", response.Status)
	}
	// The reader may already hold the server's first bytes.
	return &readAheadConn{Conn: conn, reader: reader}, nil
}
