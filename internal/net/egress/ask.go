package egress

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"

	"github.com/vivarium-sandbox/vivarium/internal/net/approval"
	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// This file keeps a connection waiting while the user decides about a name that the allowlist lacks. Until the user
// approves, the guest has only a made-up address for the name (see [aliasTable]), so no DNS query leaves the host.

// mayAskAbout reports whether the user is asked about a name if the allowlist lacks that name. A name that looks
// private is never offered. Nor is a name that starts with "-", which could pass for a flag in the command that the
// user is told to run.
func (s *Stack) mayAskAbout(name string) bool {
	settings := s.settings.Load()
	asks := s.Approvals != nil && settings.AskTimeout > 0
	isPrivate := looksInternal(name) || settings.Policy.IsPrivateName(name)
	return asks && name != "" && !isPrivate && !strings.HasPrefix(name, "-")
}

// isUndecided reports whether a destination is refused only because nobody has listed it. In that case, the verdict
// suggests adding a rule to the allow setting.
func (s *Stack) isUndecided(to netrule.Destination) bool {
	return s.mayAskAbout(to.Name) && s.decide(to).Setting == netrule.AllowSetting
}

// forwardUnlisted serves a connection that the policy does not allow yet. It completes the guest's handshake at once,
// because the guest's kernel would give up on a handshake that takes minutes, and because only an open connection can
// carry the explanation of a refusal.
func (s *Stack) forwardUnlisted(ctx context.Context, request *tcp.ForwarderRequest, to netrule.Destination) {
	select {
	case s.waitingSlots <- struct{}{}:
	default:
		s.record(to, netrule.Verdict{Reason: "too many connections"})
		request.Complete(sendReset)
		return
	}
	freeSlot := sync.OnceFunc(func() { <-s.waitingSlots })
	defer freeSlot()

	guest := acceptTCP(request)
	if guest == nil {
		return
	}
	if verdict := s.awaitDecision(ctx, to); !verdict.Allowed {
		s.record(to, verdict)
		guest.serve(ctx, func() { s.explainRefusal(guest, to, verdict) })
		return
	}

	f := s.newFlow(ctx, to)
	if f == nil {
		guest.reset()
		return
	}
	defer f.close()
	freeSlot() // The connection now counts as a flow.
	r, server, err := f.connectToServer()
	if err != nil {
		guest.reset()
		return
	}
	guest.serve(f.ctx, func() { f.relay(guest, server, r) })
}

// awaitDecision asks the user about a destination, and returns the resulting verdict. It does not ask if the
// destination is decided already, for example because the user has denied it.
func (s *Stack) awaitDecision(ctx context.Context, to netrule.Destination) netrule.Verdict {
	undecided := func() bool { return s.isUndecided(to) }
	if !undecided() {
		return s.decide(to)
	}
	subject := newEntry(to, netrule.Verdict{}).Subject() // The subject does not depend on the verdict.
	s.Audit.AddLimited("asked", audit.Event{Kind: audit.Network, Action: "waiting", Subject: subject})

	switch s.Approvals.Wait(ctx, to, s.settings.Load().AskTimeout, undecided) {
	case approval.TimedOut:
		return netrule.Verdict{Reason: "nobody approved it in time", Setting: netrule.AllowSetting}
	case approval.TooMany:
		return netrule.Verdict{Reason: "the guest has asked for too many names", Setting: netrule.AllowSetting}
	case approval.Decided: // The policy now holds the user's decision.
	}
	return s.decide(to)
}

// explainRefusal answers the guest's first request with 403, if the guest speaks HTTP or HTTPS. Otherwise it resets the
// connection.
func (s *Stack) explainRefusal(guest *guestConn, to netrule.Destination, verdict netrule.Verdict) {
	const timeout = 30 * time.Second
	webPort := netrule.IsWebPort(to.Port)
	readTimeout := timeout
	if !webPort { // The client may be waiting for the server to speak first, as in many protocols, so give up soon.
		readTimeout = time.Second
	}
	_ = guest.SetReadDeadline(time.Now().Add(readTimeout))

	buffered := bufio.NewReader(guest)
	var conn net.Conn = &readAheadConn{Conn: guest, reader: buffered}
	switch spoken := sniff(buffered, webPort); {
	case spoken == tlsProtocol && s.Authority != nil:
		conn = s.interceptTLS(conn, to.Name, "http/1.1")
	case spoken == httpProtocol: // conn can be served as it is.
	default:
		guest.reset()
		return
	}

	subject := to.Rule().String()
	rule := ""
	allowingWouldHelp := verdict.Setting == netrule.AllowSetting || verdict == netrule.Denied
	if allowingWouldHelp {
		rule = subject
	}
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Connection", "close")
			forbid(w, subject, verdict.Reason, rule)
		}),
		ErrorLog:       discardLog,
		MaxHeaderBytes: maxHeaderBytes,
		ReadTimeout:    timeout,
		WriteTimeout:   timeout,
	}
	serveConn(server, conn)
}

// forbid answers a refused request, with a text that an agent can act on. subject is what was refused, and rule is the
// entry of an allow list that would allow it, or "" if there is no such entry.
func forbid(w http.ResponseWriter, subject, reason, rule string) {
	text := fmt.Sprintf("vivarium: the sandbox refused %s: %s.", subject, reason)
	if rule != "" {
		command := termtext.Command([]string{"vivarium", "net", "allow", rule})
		text += "\nNothing in the sandbox can change that. " +
			"If you need it, ask the user to run this on the host:\n  " + command
	}
	http.Error(w, text, http.StatusForbidden)
}

// NameOf returns the name that the guest means by an address, or "" if the address is not an alias.
func (s *Stack) NameOf(addr netip.Addr) string { return s.aliases.nameOf(addr.Unmap()) }

// interceptTLS terminates the guest's TLS connection. The sandbox's authority signs a certificate for name.
func (s *Stack) interceptTLS(guest net.Conn, name string, protocols ...string) net.Conn {
	return tls.Server(guest, &tls.Config{
		NextProtos: protocols,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
			return s.Authority.CertificateFor(name)
		},
	})
}
