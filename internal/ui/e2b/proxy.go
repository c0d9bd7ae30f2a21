package e2b

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/control/ondemand"
)

// proxyTo returns a handler that passes HTTP requests, including WebSocket upgrades, to a port of a guest.
func proxyTo(sandbox *ondemand.Sandbox, port uint16) http.Handler {
	const maxHeaderSize = 1 << 20
	return &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme = "http"
			r.Out.URL.Host = fmt.Sprint("localhost:", port)
			if sandbox.Spec.PortHost != "" {
				r.Out.Host = strings.ReplaceAll(sandbox.Spec.PortHost, "${PORT}", fmt.Sprint(port))
			}
			// The sandbox's token is for this server, and must not reach the guest.
			for _, name := range []string{accessTokenHeader, trafficTokenHeader} {
				if r.Out.Header.Get(name) == sandbox.Token {
					r.Out.Header.Del(name)
				}
			}
		},
		Transport: &http.Transport{
			DialContext:            func(ctx context.Context, _, _ string) (net.Conn, error) { return sandbox.Dial(ctx, port) },
			DisableKeepAlives:      true,
			DisableCompression:     true,
			MaxResponseHeaderBytes: maxHeaderSize,
		},
		FlushInterval: -1, // flush after every write
		ErrorLog:      log.New(io.Discard, "", 0),
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			// The SDKs look for the words "port is not open".
			writeError(w, statusError{http.StatusBadGateway, fmt.Errorf("the sandbox runs, but its port is not open: %w", err)})
		},
	}
}
