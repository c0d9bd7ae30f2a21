package egress

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"strings"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sync/errgroup"
)

const (
	dnsTimeout = 10 * time.Second
	// dnsIdle is short because each lookup comes from a new port, as a new flow.
	dnsIdle    = 2 * time.Second
	maxQuery   = 4096
	answerTTL  = 30 // seconds; the host's resolver does not tell us the real one
	maxPending = 4
)

// serveDNS answers the queries on one flow of the guest's, until it falls idle.
func serveDNS(ctx context.Context, conn net.Conn, stream bool) {
	var pending errgroup.Group
	pending.SetLimit(maxPending)
	defer func() { _ = pending.Wait() }()
	buffer := make([]byte, maxQuery)
	for {
		_ = conn.SetDeadline(time.Now().Add(dnsIdle + dnsTimeout))
		_ = conn.SetReadDeadline(time.Now().Add(dnsIdle))
		size, err := readQuery(conn, buffer, stream)
		query := new(dns.Msg)
		if err != nil || query.Unpack(buffer[:size]) != nil {
			return
		}
		pending.Go(func() error {
			reply := answer(ctx, query)
			if !stream {
				limit := dns.MinMsgSize
				if extension := query.IsEdns0(); extension != nil {
					limit = int(extension.UDPSize())
				}
				reply.Truncate(limit)
			}
			packed, err := reply.Pack()
			if err != nil {
				return err
			}
			if stream {
				packed = append(binary.BigEndian.AppendUint16(nil, uint16(len(packed))), packed...)
			}
			_, err = conn.Write(packed)
			return err
		})
	}
}

func readQuery(conn net.Conn, buffer []byte, stream bool) (int, error) {
	if !stream {
		return conn.Read(buffer)
	}
	if _, err := io.ReadFull(conn, buffer[:2]); err != nil {
		return 0, err
	}
	return io.ReadFull(conn, buffer[:min(len(buffer), int(binary.BigEndian.Uint16(buffer)))])
}

// answer asks the question anew. The guest's own message is never passed on: the
// host's resolver is often on the LAN, and would also take updates and transfers.
func answer(ctx context.Context, query *dns.Msg) *dns.Msg {
	ctx, cancel := context.WithTimeout(ctx, dnsTimeout)
	defer cancel()
	reply := new(dns.Msg).SetReply(query)
	reply.RecursionAvailable = true
	if query.Opcode != dns.OpcodeQuery || len(query.Question) != 1 || query.Question[0].Qclass != dns.ClassINET {
		reply.Rcode = dns.RcodeNotImplemented
		return reply
	}
	switch question := query.Question[0]; question.Qtype {
	case dns.TypeA, dns.TypeAAAA:
		reply.Answer, reply.Rcode = lookUpAddresses(ctx, question)
	case dns.TypePTR: // a sweep of these would map the LAN
		reply.Rcode = dns.RcodeNameError
	case dns.TypeAXFR, dns.TypeIXFR, dns.TypeANY:
		reply.Rcode = dns.RcodeRefused
	default:
		reply.Answer, reply.Rcode = askNameServers(ctx, question)
	}
	return reply
}

// lookUpAddresses uses the host's own resolver, so that its hosts file and a
// VPN's names give the guest what they give the host.
func lookUpAddresses(ctx context.Context, question dns.Question) (records []dns.RR, rcode int) {
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", strings.TrimSuffix(question.Name, "."))
	if failure, ok := errors.AsType[*net.DNSError](err); ok && failure.IsNotFound {
		return nil, dns.RcodeNameError
	} else if err != nil {
		return nil, dns.RcodeServerFailure
	}
	head := dns.RR_Header{Name: question.Name, Rrtype: question.Qtype, Class: dns.ClassINET, Ttl: answerTTL}
	for _, addr := range addrs {
		if addr = addr.Unmap(); addr.Is4() && question.Qtype == dns.TypeA {
			records = append(records, &dns.A{Hdr: head, A: addr.AsSlice()})
		} else if addr.Is6() && question.Qtype == dns.TypeAAAA {
			records = append(records, &dns.AAAA{Hdr: head, AAAA: addr.AsSlice()})
		}
	}
	return records, dns.RcodeSuccess
}

func askNameServers(ctx context.Context, question dns.Question) (records []dns.RR, rcode int) {
	settings, err := dns.ClientConfigFromFile("/etc/resolv.conf")
	if err != nil {
		return nil, dns.RcodeServerFailure
	}
	query := new(dns.Msg).SetQuestion(question.Name, question.Qtype)
	for _, server := range settings.Servers {
		for _, network := range []string{"udp", "tcp"} {
			reply, _, err := (&dns.Client{Net: network}).ExchangeContext(ctx, query, net.JoinHostPort(server, settings.Port))
			if err != nil {
				break
			} else if !reply.Truncated {
				return reply.Answer, reply.Rcode
			}
		}
	}
	return nil, dns.RcodeServerFailure
}
