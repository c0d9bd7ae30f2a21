// Package httpserver owns what vivarium's servers on loopback have in common: the checks that keep web pages from using
// them, and how they start and stop.
package httpserver

import (
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"time"
)

// Serve answers requests until ctx is cancelled. It then cancels the requests that are in progress, and gives them a
// moment to clean up.
func Serve(ctx context.Context, listener net.Listener, handler http.Handler) error {
	const (
		headerTimeout   = 30 * time.Second
		shutdownTimeout = 10 * time.Second
	)
	// Each request's context derives from ctx, and also carries ctx itself as a value, for [Lifetime].
	baseCtx := context.WithValue(ctx, lifetimeKey{}, ctx)
	server := &http.Server{
		Handler:           handler,
		ReadHeaderTimeout: headerTimeout,
		BaseContext:       func(net.Listener) context.Context { return baseCtx },
	}
	server.Protocols = new(http.Protocols)
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	served := make(chan error, 1)
	go func() { served <- server.Serve(listener) }()

	select {
	case err := <-served:
		return err
	case <-ctx.Done():
	}
	shutdownCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownTimeout)
	defer cancel()
	if err := server.Shutdown(shutdownCtx); errors.Is(err, context.DeadlineExceeded) {
		return server.Close()
	}
	return nil
}

type lifetimeKey struct{}

// Lifetime returns a context that is cancelled when the server stops, but not when the client disconnects. It is for
// actions that must finish even if the user closes the browser's tab.
func Lifetime(r *http.Request) context.Context {
	if ctx, ok := r.Context().Value(lifetimeKey{}).(context.Context); ok {
		return ctx
	}
	return context.WithoutCancel(r.Context()) // The request has not come through [Serve].
}

// CheckSender returns an error if a request might have come from a web page that this server did not serve.
//
// The Host header must name loopback, which defeats DNS rebinding. Its port may be any port, because an SSH tunnel can
// change the port. The Origin header, if there is one, must name that same host and port.
func CheckSender(r *http.Request) error {
	name := (&url.URL{Host: r.Host}).Hostname()
	address, _ := netip.ParseAddr(name) // For a DNS name, this is the zero address, which is not loopback.
	if !address.IsLoopback() && !strings.EqualFold(name, "localhost") {
		return fmt.Errorf("this server answers only as localhost, and not as %q", r.Host)
	}
	if origin := r.Header.Get("Origin"); origin != "" && !strings.EqualFold(origin, "http://"+r.Host) {
		return fmt.Errorf("this server does not answer pages from %q", origin)
	}
	return nil
}

// Matches reports whether a client has sent the secret. It compares in constant time, so its timing does not reveal
// where sent and secret differ. An empty secret matches nothing.
func Matches(sent, secret string) bool {
	return secret != "" && subtle.ConstantTimeCompare([]byte(sent), []byte(secret)) == 1
}

// BearerToken returns the token in a request's Authorization header, or "".
func BearerToken(r *http.Request) string {
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		return ""
	}
	return strings.TrimSpace(token)
}
