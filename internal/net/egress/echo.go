package egress

import (
	"slices"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
)

// This file parses the guest's ICMP echo requests, and builds the frames that answer them. The gVisor stack cannot be
// left to answer pings, because it accepts packets for every address and so would answer every request itself.

const (
	icmpHeaderSize = 8
	hopLimit       = 64
)

// An echoRequest is a ping that the guest has sent.
type echoRequest struct {
	sender   tcpip.LinkAddress
	from, to tcpip.Address
	// packet is the whole IP packet.
	packet []byte
	// message is the ICMP message at the end of packet. It has at least icmpHeaderSize bytes, and starts with its type.
	message []byte
}

// parseEchoRequest parses an Ethernet frame that holds a whole echo request, and reports false for any other frame. The
// result has its own copy of the bytes.
func parseEchoRequest(frame []byte) (echoRequest, bool) {
	if len(frame) < header.EthernetMinimumSize {
		return echoRequest{}, false
	}
	packet := frame[header.EthernetMinimumSize:]

	var ip header.Network
	var headerSize int
	var requestType byte
	switch header.Ethernet(frame).Type() {
	case header.IPv4ProtocolNumber:
		v4 := header.IPv4(packet)
		if !v4.IsValid(len(packet)) || v4.TransportProtocol() != header.ICMPv4ProtocolNumber {
			return echoRequest{}, false
		}
		isFragment := v4.More() || v4.FragmentOffset() != 0
		if isFragment {
			return echoRequest{}, false
		}
		ip = v4
		headerSize = int(v4.HeaderLength())
		requestType = byte(header.ICMPv4Echo)
	case header.IPv6ProtocolNumber:
		v6 := header.IPv6(packet)
		if !v6.IsValid(len(packet)) || v6.NextHeader() != uint8(header.ICMPv6ProtocolNumber) {
			return echoRequest{}, false
		}
		ip = v6
		headerSize = header.IPv6MinimumSize
		requestType = byte(header.ICMPv6EchoRequest)
	default:
		return echoRequest{}, false
	}

	message := ip.Payload()
	if len(message) < icmpHeaderSize || message[0] != requestType {
		return echoRequest{}, false
	}
	packet = slices.Clone(packet[:headerSize+len(message)])
	return echoRequest{
		sender:  header.Ethernet(frame).SourceAddress(),
		from:    ip.SourceAddress(),
		to:      ip.DestinationAddress(),
		packet:  packet,
		message: packet[headerSize:],
	}, true
}

func (r echoRequest) isIPv4() bool { return r.to.Len() == header.IPv4AddressSize }

// isForGateway reports whether the request is for the guest's default gateway. The gVisor stack answers such a request.
func (r echoRequest) isForGateway() bool {
	return toAddr(r.to) == netrule.Gateway4 || toAddr(r.to) == netrule.Gateway6
}

// reply returns the frame with an echo reply that appears to come from the request's destination.
func (r echoRequest) reply() []byte {
	message := slices.Clone(r.message)
	message[0] = byte(header.ICMPv6EchoReply)
	if r.isIPv4() {
		message[0] = byte(header.ICMPv4EchoReply)
	}
	return r.frameToSender(r.to, message)
}

// prohibited returns the frame with the ICMP error for a request that the policy refuses.
func (r echoRequest) prohibited() []byte {
	return r.unreachable(header.ICMPv4AdminProhibited, header.ICMPv6Prohibited)
}

// undeliverable returns the frame with the ICMP error for a request that the host could not deliver.
func (r echoRequest) undeliverable() []byte {
	return r.unreachable(header.ICMPv4HostUnreachable, header.ICMPv6AddressUnreachable)
}

// unreachable returns the frame with a "destination unreachable" error from the guest's default gateway.
func (r echoRequest) unreachable(code4 header.ICMPv4Code, code6 header.ICMPv6Code) []byte {
	// The sender matches an error to its request by the headers that the error quotes.
	ipHeaderSize := len(r.packet) - len(r.message)
	quoted := r.packet[:ipHeaderSize+icmpHeaderSize]
	message := append(make([]byte, icmpHeaderSize), quoted...)
	if r.isIPv4() {
		message[0] = byte(header.ICMPv4DstUnreachable)
		message[1] = byte(code4)
		return r.frameToSender(tcpip.AddrFrom4(netrule.Gateway4.As4()), message)
	}
	message[0] = byte(header.ICMPv6DstUnreachable)
	message[1] = byte(code6)
	return r.frameToSender(tcpip.AddrFrom16(netrule.Gateway6.As16()), message)
}

// frameToSender fills in the checksum of an ICMP message, and wraps the message in a frame to the request's sender.
func (r echoRequest) frameToSender(source tcpip.Address, message []byte) []byte {
	if r.isIPv4() {
		header.ICMPv4(message).SetChecksum(header.ICMPv4Checksum(message, 0))
		ip := ipv4Header(source, r.from, len(message))
		return slices.Concat(ethernetHeader(r.sender, header.IPv4ProtocolNumber), ip, message)
	}
	checksum := header.ICMPv6Checksum(header.ICMPv6ChecksumParams{Header: message, Src: source, Dst: r.from})
	header.ICMPv6(message).SetChecksum(checksum)
	ip := ipv6Header(source, r.from, len(message))
	return slices.Concat(ethernetHeader(r.sender, header.IPv6ProtocolNumber), ip, message)
}

func ethernetHeader(to tcpip.LinkAddress, protocol tcpip.NetworkProtocolNumber) []byte {
	h := make(header.Ethernet, header.EthernetMinimumSize)
	h.Encode(&header.EthernetFields{SrcAddr: gatewayMAC, DstAddr: to, Type: protocol})
	return h
}

// ipv4Header returns the IPv4 header for an ICMP message of messageSize bytes.
func ipv4Header(from, to tcpip.Address, messageSize int) []byte {
	h := make(header.IPv4, header.IPv4MinimumSize)
	h.Encode(&header.IPv4Fields{
		TotalLength: uint16(len(h) + messageSize),
		TTL:         hopLimit,
		Protocol:    uint8(header.ICMPv4ProtocolNumber),
		SrcAddr:     from,
		DstAddr:     to,
	})
	h.SetChecksum(^h.CalculateChecksum())
	return h
}

// ipv6Header returns the IPv6 header for an ICMP message of messageSize bytes.
func ipv6Header(from, to tcpip.Address, messageSize int) []byte {
	h := make(header.IPv6, header.IPv6MinimumSize)
	h.Encode(&header.IPv6Fields{
		PayloadLength:     uint16(messageSize),
		HopLimit:          hopLimit,
		TransportProtocol: header.ICMPv6ProtocolNumber,
		SrcAddr:           from,
		DstAddr:           to,
	})
	return h
}
