package testenv

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/miekg/dns"
)

// zone lists the records that the DNS server at [Router] serves.
var zone = []string{
	"internet.test. A " + Internet4,
	"internet.test. TXT hello",
	"six.test. AAAA " + Internet6,
	"private.test. A " + Private4,
	"private6.test. AAAA " + Private6,
	"api.github.com. A " + Internet4,
	"api.anthropic.com. A " + Internet4,
	"platform.claude.com. A " + Internet4,
	"auth.openai.com. A " + Internet4,
	"chatgpt.com. A " + Internet4,
	"mixed.test. A " + Private4,
	"mixed.test. A " + Internet4,
}

// RegistryNames are the names of package registries and forges that resolve to [Internet4].
var RegistryNames = []string{
	"crates.io", "deb.debian.org", "files.pythonhosted.org", "github.com", "index.crates.io", "proxy.golang.org",
	"pypi.org", "registry.npmjs.org", "repo.maven.apache.org", "static.crates.io", "storage.googleapis.com",
}

// httpHandlers maps a name to the [http.Handler] that serves it on port 80.
var httpHandlers sync.Map

// HandleHTTP makes handler serve the plain HTTP requests for a name, until remove is called.
func HandleHTTP(name string, handler http.Handler) (remove func()) {
	httpHandlers.Store(name, handler)
	return func() { httpHandlers.Delete(name) }
}

// wildcardSuffix ends the names that resolve to [Internet4] without being listed in the zone.
const wildcardSuffix = ".example.test."

// queriedNames is the set of names that the DNS server has been asked about.
var queriedNames sync.Map

// WasLookedUp reports whether the DNS server at [Router] has been asked about a name that contains part.
func WasLookedUp(part string) bool {
	for name := range queriedNames.Range {
		if strings.Contains(name.(string), part) {
			return true
		}
	}
	return false
}

// startServers starts the HTTP, echo and DNS servers in the calling thread's network namespace.
func startServers() {
	web, err := net.Listen("tcp", ":80")
	ExitOnError(err)
	go func() { ExitOnError(http.Serve(web, http.HandlerFunc(serveHTTP))) }()

	echo, err := net.Listen("tcp", ":7")
	ExitOnError(err)
	go echoTCP(echo)

	for _, address := range []string{Internet4, Internet6, Private4, Private6, Router} {
		conn, err := net.ListenPacket("udp", net.JoinHostPort(address, "7"))
		ExitOnError(err)
		go echoUDP(conn)
	}

	resolver, err := net.ListenPacket("udp", Router+":53")
	ExitOnError(err)
	go func() { ExitOnError(dns.ActivateAndServe(nil, resolver, dns.HandlerFunc(serveDNS))) }()
}

// serveHTTP uses the handler that [HandleHTTP] has set for the request's host, if any. Otherwise it answers /?zeros=N
// with N zero bytes, and any other request with the address that the request arrived at.
func serveHTTP(w http.ResponseWriter, r *http.Request) {
	if handler, found := httpHandlers.Load(r.Host); found {
		handler.(http.Handler).ServeHTTP(w, r)
		return
	}
	remaining, err := strconv.ParseInt(r.URL.Query().Get("zeros"), 10, 64)
	if err != nil {
		_, _ = fmt.Fprintf(w, "hello from %s\n", r.Context().Value(http.LocalAddrContextKey))
		return
	}

	const chunkSize = 1 << 20
	w.Header().Set("Content-Length", fmt.Sprint(remaining))
	chunk := make([]byte, chunkSize)
	for remaining > 0 && r.Context().Err() == nil {
		_, _ = w.Write(chunk[:min(remaining, chunkSize)])
		remaining -= chunkSize
	}
}

func echoTCP(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		ExitOnError(err)
		go func() {
			defer conn.Close()
			_, _ = io.Copy(conn, conn)
		}()
	}
}

func echoUDP(conn net.PacketConn) {
	datagram := make([]byte, 1<<16)
	for {
		size, from, err := conn.ReadFrom(datagram)
		ExitOnError(err)
		_, _ = conn.WriteTo(datagram[:size], from)
	}
}

func serveDNS(w dns.ResponseWriter, query *dns.Msg) {
	question := query.Question[0] // The library refuses a query that does not have exactly one question.
	name := strings.ToLower(question.Name)
	queriedNames.Store(name, true)

	records := zone
	if strings.HasSuffix(name, wildcardSuffix) || slices.Contains(RegistryNames, strings.TrimSuffix(name, ".")) {
		records = []string{name + " A " + Internet4}
	}

	reply := new(dns.Msg).SetRcode(query, dns.RcodeNameError)
	reply.RecursionAvailable = true
	for _, line := range records {
		record, err := dns.NewRR(line)
		ExitOnError(err)
		if !strings.EqualFold(record.Header().Name, question.Name) {
			continue
		}
		reply.Rcode = dns.RcodeSuccess // The name exists, even if it has no record of the requested type.
		if record.Header().Rrtype == question.Qtype {
			reply.Answer = append(reply.Answer, record)
		}
	}
	_ = w.WriteMsg(reply)
}
