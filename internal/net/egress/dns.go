package egress

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sync/errgroup"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
)

const (
	dnsTimeout = 10 * time.Second
	// dnsIdleTimeout is short because each lookup comes from a new port, and so is a new flow.
	dnsIdleTimeout = 2 * time.Second
	maxQuerySize   = 4096
	// maxPendingQueries bounds the queries of one flow that are being answered at the same time.
	maxPendingQueries = 4
	// answerTTL, in seconds, is given to every address, because the host's resolver does not report the real TTL.
	answerTTL = 30
)

// serveDNS answers the guest's queries on one flow, until the flow is idle.
func (s *Stack) serveDNS(ctx context.Context, conn net.Conn, overTCP bool) {
	var pending errgroup.Group
	pending.SetLimit(maxPendingQueries)
	defer func() { _ = pending.Wait() }()

	buf := make([]byte, maxQuerySize)
	for {
		// Writes get a later deadline than reads, because a reply has to wait for its lookup.
		_ = conn.SetDeadline(time.Now().Add(dnsIdleTimeout + dnsTimeout))
		_ = conn.SetReadDeadline(time.Now().Add(dnsIdleTimeout))
		size, err := readQuery(conn, buf, overTCP)
		if err != nil {
			return
		}
		query := new(dns.Msg)
		if err := query.Unpack(buf[:size]); err != nil {
			return
		}

		pending.Go(func() error {
			return writeReply(conn, query, s.answer(ctx, query), overTCP)
		})
	}
}

// readQuery reads one query into buf, and returns its size. Over TCP, a message has a two-byte length before it.
func readQuery(conn net.Conn, buf []byte, overTCP bool) (int, error) {
	if !overTCP {
		return conn.Read(buf)
	}
	if _, err := io.ReadFull(conn, buf[:2]); err != nil {
		return 0, err
	}
	size := min(len(buf), int(binary.BigEndian.Uint16(buf)))
	return io.ReadFull(conn, buf[:size])
}

// writeReply sends the reply to a query. Over UDP, it truncates the reply to the size that the query accepts.
func writeReply(conn net.Conn, query, reply *dns.Msg, overTCP bool) error {
	if !overTCP {
		reply.Truncate(maxUDPReplySize(query))
	}
	packed, err := reply.Pack()
	if err != nil {
		return err
	}
	if overTCP {
		packed = append(binary.BigEndian.AppendUint16(nil, uint16(len(packed))), packed...)
	}
	_, err = conn.Write(packed)
	return err
}

func maxUDPReplySize(query *dns.Msg) int {
	edns := query.IsEdns0()
	if edns == nil {
		return dns.MinMsgSize
	}
	return int(edns.UDPSize())
}

// answer returns the reply to a query. The host's name server is often on the LAN, and might obey an update or a zone
// transfer from the guest. So the guest's own message is never forwarded: at most, its question is copied into a new
// message.
func (s *Stack) answer(ctx context.Context, query *dns.Msg) *dns.Msg {
	ctx, cancel := context.WithTimeout(ctx, dnsTimeout)
	defer cancel()

	reply := new(dns.Msg).SetReply(query)
	reply.RecursionAvailable = true
	if query.Opcode != dns.OpcodeQuery || len(query.Question) != 1 || query.Question[0].Qclass != dns.ClassINET {
		reply.Rcode = dns.RcodeNotImplemented
		return reply
	}
	reply.Answer, reply.Rcode = s.answerQuestion(ctx, query.Question[0])
	return reply
}

// answerQuestion applies the policy to one question. The order of its cases matters.
func (s *Stack) answerQuestion(ctx context.Context, question dns.Question) (records []dns.RR, rcode int) {
	const noPort = 0 // A lookup has no port. Swaps.For then matches any port, and Policy.Denies assumes port 443.
	settings := s.settings.Load()
	qtype := question.Qtype
	wantsAddress := qtype == dns.TypeA || qtype == dns.TypeAAAA
	name, valid := netrule.CleanName(question.Name)
	listed := settings.Policy.HasName(name)
	// The host must know which name a connection is for if a rule lists the name, if the name receives a secret, or if
	// there is a proxy. The guest then gets a made-up address in place of the real address; see [aliasTable].
	aliased := valid && (listed || len(settings.Swaps.For(name, noPort)) > 0 || s.proxy != nil)

	switch {
	case qtype == dns.TypeAXFR, qtype == dns.TypeIXFR, qtype == dns.TypeANY:
		return nil, dns.RcodeRefused

	case name == netrule.HostName, name == netrule.DockerHostName:
		return addressRecords(question, netrule.Gateway4), dns.RcodeSuccess

	case qtype == dns.TypePTR: // A sweep of reverse lookups would map the LAN.
		return nil, dns.RcodeNameError

	case !valid && name != "": // The empty name is the root zone, about which the guest may ask.
		return nil, dns.RcodeNameError

	case name == netrule.Host && qtype == dns.TypeA:
		// The name "host" means the host only in a rule. Record a refusal that tells the user which name works in the guest.
		s.record(netrule.Destination{Name: name}, netrule.Verdict{Reason: "in the guest, the host is " + netrule.HostName})
		return nil, dns.RcodeNameError

	case settings.Policy.Allowlist && !listed && s.mayAskAbout(name):
		// The user is asked once the guest connects. Until then, the name has an alias and no other record.
		return addressRecords(question, s.aliases.addrOf(name)), dns.RcodeSuccess

	case settings.Policy.Denies(name, noPort) && !wantsAddress: // Answer with no records, and ask no name server.
		return nil, dns.RcodeSuccess

	case settings.Policy.Allowlist && !listed:
		// Clients ask for A and AAAA records together, and the pair should count as one refusal.
		if valid && qtype != dns.TypeAAAA {
			verdict := netrule.Verdict{Reason: "not in " + netrule.AllowSetting, Setting: netrule.AllowSetting}
			s.record(netrule.Destination{Name: name}, verdict)
		}
		return nil, dns.RcodeNameError

	case aliased && wantsAddress:
		return addressRecords(question, s.aliases.addrOf(name)), dns.RcodeSuccess

	case aliased && (qtype == dns.TypeHTTPS || qtype == dns.TypeSVCB):
		// Answer with no records. HTTPS and SVCB records hold real addresses, which would let a client bypass the alias. They
		// also hold keys, which would let a client encrypt the server name (SNI) that the host checks.
		return nil, dns.RcodeSuccess

	case wantsAddress:
		const proxied = false // With a proxy, the name would have an alias.
		addrs, err := s.resolver.lookUp(name, proxied)
		return addressRecords(question, addrs...), rcodeOf(err)

	default:
		return askNameServers(ctx, question)
	}
}

// rcodeOf returns the response code for the result of a lookup.
func rcodeOf(err error) int {
	if err == nil {
		return dns.RcodeSuccess
	}
	if dnsErr, ok := errors.AsType[*net.DNSError](err); ok && dnsErr.IsNotFound {
		return dns.RcodeNameError
	}
	return dns.RcodeServerFailure
}

// addressRecords returns a record for each address of the family that the question asks for.
func addressRecords(question dns.Question, addrs ...netip.Addr) []dns.RR {
	hdr := dns.RR_Header{Name: question.Name, Rrtype: question.Qtype, Class: dns.ClassINET, Ttl: answerTTL}
	var records []dns.RR
	for _, addr := range addrs {
		switch {
		case addr.Is4() && question.Qtype == dns.TypeA:
			records = append(records, &dns.A{Hdr: hdr, A: addr.AsSlice()})
		case addr.Is6() && question.Qtype == dns.TypeAAAA:
			records = append(records, &dns.AAAA{Hdr: hdr, AAAA: addr.AsSlice()})
		}
	}
	return records
}

// askNameServers puts a question to the host's name servers in turn. It repeats the question over TCP if a server's
// answer over UDP is truncated.
func askNameServers(ctx context.Context, question dns.Question) (records []dns.RR, rcode int) {
	resolvConf, err := dns.ClientConfigFromFile("/etc/resolv.conf")
	if err != nil {
		return nil, dns.RcodeServerFailure
	}

	query := new(dns.Msg).SetQuestion(question.Name, question.Qtype)
	for _, server := range resolvConf.Servers {
		for _, network := range []string{"udp", "tcp"} {
			client := &dns.Client{Net: network}
			reply, _, err := client.ExchangeContext(ctx, query, net.JoinHostPort(server, resolvConf.Port))
			if err != nil {
				break // Try the next server.
			}
			if !reply.Truncated {
				return reply.Answer, reply.Rcode
			}
		}
	}
	return nil, dns.RcodeServerFailure
}
