package subscription

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/base64"
	"io"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/net/certs"
)

// This file terminates the HTTPS connections of an agent's login command. login.go answers the requests.

// A Proxy is the HTTPS proxy of the login commands in one guest. The zero Proxy is ready for use.
type Proxy struct {
	// logins holds each running *Login, by the Proxy-Authorization header that its command sends.
	logins sync.Map
}

// proxyUser is the user name in a login's proxy URL. Only the password is secret.
const proxyUser = "login"

// Start lets a command log in to a store's issuer, until stop is called.
func (p *Proxy) Start(store Store) (login *Login, stop func(), err error) {
	authority, err := certs.NewAuthority("login")
	if err != nil {
		return nil, nil, err
	}
	login = &Login{store: store, authority: authority, password: rand.Text()}
	authorization := "Basic " + base64.StdEncoding.EncodeToString([]byte(proxyUser+":"+login.password))
	p.logins.Store(authorization, login)
	stop = func() {
		p.logins.Delete(authorization)
		login.end()
	}
	return login, stop, nil
}

// Env returns the variables that send the login command's requests to the proxy.
func (l *Login) Env() []string {
	address := "http://" + proxyUser + ":" + l.password + "@" + proto.GatewayAddress
	return []string{"HTTPS_PROXY=" + address, "https_proxy=" + address, "NO_PROXY=localhost", "no_proxy=localhost"}
}

// CA returns, as PEM, the certificate that the login command must trust.
func (l *Login) CA() []byte { return l.authority.PEM() }

// ServeHTTP answers a CONNECT request, and then one request inside the tunnel.
func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	login, ok := p.logins.Load(r.Header.Get("Proxy-Authorization"))
	if !ok {
		http.Error(w, "vivarium: no login is in progress", http.StatusForbidden)
		return
	}
	host, _, err := net.SplitHostPort(r.Host)
	if err != nil {
		http.Error(w, "vivarium: "+err.Error(), http.StatusBadRequest)
		return
	}
	conn, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	defer conn.Close()
	_ = login.(*Login).serveTunnel(r.Context(), conn, host) // The command reports a broken connection itself.
}

func (l *Login) serveTunnel(ctx context.Context, conn net.Conn, host string) error {
	if err := conn.SetDeadline(time.Now().Add(2 * issuerTimeout)); err != nil {
		return err
	}
	certificate, err := l.authority.CertificateFor(host)
	if err != nil {
		return err
	}
	if _, err := io.WriteString(conn, "HTTP/1.1 200 OK\r\n\r\n"); err != nil {
		return err
	}

	tunnel := tls.Server(conn, &tls.Config{Certificates: []tls.Certificate{*certificate}})
	defer tunnel.Close()
	request, err := http.ReadRequest(bufio.NewReader(io.LimitReader(tunnel, maxMessageSize)))
	if err != nil {
		return err
	}
	body, err := io.ReadAll(request.Body)
	if err != nil {
		return err
	}

	answer := l.answer(ctx, request.Method, "https://"+host+request.URL.Path, request.Header, body)
	reply := http.Response{
		StatusCode:    answer.status,
		ProtoMajor:    1,
		ProtoMinor:    1,
		Header:        http.Header{"Content-Type": {"application/json"}},
		Body:          io.NopCloser(bytes.NewReader(answer.body)),
		ContentLength: int64(len(answer.body)),
		Close:         true,
	}
	return reply.Write(tunnel)
}
