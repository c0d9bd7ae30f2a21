package egress

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net/netip"
	"sync"

	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/link/channel"
	"gvisor.dev/gvisor/pkg/tcpip/link/ethernet"
	"gvisor.dev/gvisor/pkg/tcpip/network/arp"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv4"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv6"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/icmp"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/tcpip/transport/udp"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
)

// This file connects the guest's Ethernet frames to gVisor's network stack.

const (
	nicID        = 1
	gatewayMAC   = tcpip.LinkAddress("\x52\x55\x0a\x00\x02\x02")
	maxFrameSize = netrule.MTU + header.EthernetMinimumSize
)

// Serve runs the network of the guest at the other end of link, until link fails or ctx is cancelled. Each Ethernet
// frame on link has its length before it, as four big-endian bytes.
func (s *Stack) Serve(ctx context.Context, link io.ReadWriteCloser) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = link.Close() })

	nic := channel.New(maxQueuedFrames, maxFrameSize, gatewayMAC)
	// The frames never leave memory, so their checksums need not be checked.
	nic.LinkEPCapabilities = stack.CapabilityRXChecksumOffload
	netstack := s.newNetstack(ctx)
	defer netstack.Destroy()
	if err := configureNetstack(netstack, nic); err != nil {
		return err
	}

	var sending sync.WaitGroup
	sending.Go(func() { sendFrames(ctx, nic, link) })
	err := s.receiveFrames(ctx, link, nic)
	cancel()
	sending.Wait()
	return err
}

// newNetstack returns a gVisor stack that hands each new TCP or UDP flow to s.
func (s *Stack) newNetstack(ctx context.Context) *stack.Stack {
	netstack := stack.New(stack.Options{
		NetworkProtocols: []stack.NetworkProtocolFactory{ipv4.NewProtocol, ipv6.NewProtocol, arp.NewProtocol},
		TransportProtocols: []stack.TransportProtocolFactory{
			tcp.NewProtocol, udp.NewProtocol, icmp.NewProtocol4, icmp.NewProtocol6,
		},
	})

	tcpForwarder := tcp.NewForwarder(netstack, maxTCPBuffer, maxHandshakes, func(request *tcp.ForwarderRequest) {
		s.forwardTCP(ctx, request)
	})
	netstack.SetTransportProtocolHandler(tcp.ProtocolNumber, tcpForwarder.HandlePacket)

	udpForwarder := udp.NewForwarder(netstack, func(request *udp.ForwarderRequest) bool {
		return s.forwardUDP(ctx, request)
	})
	netstack.SetTransportProtocolHandler(udp.ProtocolNumber, udpForwarder.HandlePacket)
	return netstack
}

// configureNetstack attaches nic to a gVisor stack, and makes that stack the guest's default gateway.
func configureNetstack(netstack *stack.Stack, nic *channel.Endpoint) error {
	const minTCPBuffer = 4096
	sack := tcpip.TCPSACKEnabled(true)
	receiveBuffer := tcpip.TCPReceiveBufferSizeRangeOption{Min: minTCPBuffer, Default: maxTCPBuffer, Max: maxTCPBuffer}
	sendBuffer := tcpip.TCPSendBufferSizeRangeOption{Min: minTCPBuffer, Default: maxTCPBuffer, Max: maxTCPBuffer}

	results := []tcpip.Error{
		netstack.CreateNIC(nicID, ethernet.New(nic)),
		// Together, these two settings let the stack receive and send as any address.
		netstack.SetPromiscuousMode(nicID, true),
		netstack.SetSpoofing(nicID, true),
		netstack.SetTransportProtocolOption(tcp.ProtocolNumber, &sack),
		netstack.SetTransportProtocolOption(tcp.ProtocolNumber, &receiveBuffer),
		netstack.SetTransportProtocolOption(tcp.ProtocolNumber, &sendBuffer),
		addAddress(netstack, ipv4.ProtocolNumber, netrule.Gateway4),
		addAddress(netstack, ipv6.ProtocolNumber, netrule.Gateway6),
	}
	netstack.SetRouteTable([]tcpip.Route{
		{Destination: header.IPv4EmptySubnet, NIC: nicID},
		{Destination: header.IPv6EmptySubnet, NIC: nicID},
	})
	for _, err := range results {
		if err != nil {
			return fmt.Errorf("configuring the network stack: %s", err)
		}
	}
	return nil
}

func addAddress(netstack *stack.Stack, protocol tcpip.NetworkProtocolNumber, addr netip.Addr) tcpip.Error {
	address := tcpip.ProtocolAddress{
		Protocol:          protocol,
		AddressWithPrefix: tcpip.AddrFromSlice(addr.AsSlice()).WithPrefix(),
	}
	return netstack.AddProtocolAddress(nicID, address, stack.AddressProperties{})
}

// receiveFrames reads the guest's frames until link fails. It skips frames that are too large.
func (s *Stack) receiveFrames(ctx context.Context, link io.Reader, nic *channel.Endpoint) error {
	in := bufio.NewReaderSize(link, 2*maxFrameSize)
	buf := make([]byte, maxFrameSize)
	for {
		var length [4]byte
		if _, err := io.ReadFull(in, length[:]); err != nil {
			return err
		}
		size := int64(binary.BigEndian.Uint32(length[:]))
		if size > maxFrameSize {
			if _, err := io.CopyN(io.Discard, in, size); err != nil {
				return err
			}
			continue
		}

		if _, err := io.ReadFull(in, buf[:size]); err != nil {
			return err
		}
		s.handleFrame(ctx, nic, buf[:size])
	}
}

// handleFrame forwards a ping, and gives other frames to the gVisor stack. It keeps no reference to frame.
func (s *Stack) handleFrame(ctx context.Context, nic *channel.Endpoint, frame []byte) {
	if request, ok := parseEchoRequest(frame); ok && !request.isForGateway() {
		s.forwardPing(ctx, request, func(answer []byte) { enqueueFrame(nic, answer) })
		return
	}
	if !isForNetstack(frame) {
		return
	}
	packet := stack.NewPacketBuffer(stack.PacketBufferOptions{Payload: buffer.MakeWithData(frame)})
	nic.InjectInbound(0, packet) // The Ethernet layer reads the protocol from the frame.
	packet.DecRef()
}

// isForNetstack reports whether a frame may be given to the gVisor stack. That stack answers for every address, so two
// kinds of frame must not reach it:
//
//   - An ARP probe for the guest's own address. The stack's answer would tell the guest that the address is taken.
//   - A ping to a remote server. The stack would answer in the server's place. [Stack.handleFrame] forwards whole pings
//     itself, but a fragmented ping gets this far.
func isForNetstack(frame []byte) bool {
	if len(frame) < header.EthernetMinimumSize {
		return false
	}
	packet := frame[header.EthernetMinimumSize:]

	switch header.Ethernet(frame).Type() {
	case header.ARPProtocolNumber:
		request := header.ARP(packet)
		if !request.IsValid() {
			return false
		}
		return netip.AddrFrom4([4]byte(request.ProtocolAddressTarget())) != netrule.Guest4.Addr()

	case header.IPv4ProtocolNumber:
		ip := header.IPv4(packet)
		if len(ip) < header.IPv4MinimumSize {
			return false
		}
		isICMP := ip.TransportProtocol() == header.ICMPv4ProtocolNumber
		isRemoteICMP := isICMP && toAddr(ip.DestinationAddress()) != netrule.Gateway4
		return !isRemoteICMP

	case header.IPv6ProtocolNumber:
		ip := header.IPv6(packet)
		if len(ip) <= header.IPv6MinimumSize { // mayBePing6 reads the first byte after the header.
			return false
		}
		isRemotePing := mayBePing6(ip) && toAddr(ip.DestinationAddress()) != netrule.Gateway6
		return !isRemotePing

	default:
		return false
	}
}

// mayBePing6 reports whether an IPv6 packet is an echo request, or a fragment of any ICMP message. The packet's payload
// must not be empty.
func mayBePing6(ip header.IPv6) bool {
	firstByte := ip[header.IPv6MinimumSize]
	switch ip.NextHeader() {
	case uint8(header.ICMPv6ProtocolNumber):
		return header.ICMPv6Type(firstByte) == header.ICMPv6EchoRequest
	case header.IPv6FragmentHeader: // A fragment header starts with the protocol of the packet that was split.
		return firstByte == uint8(header.ICMPv6ProtocolNumber)
	default:
		return false
	}
}

// enqueueFrame sends the guest a frame that was built outside the gVisor stack.
func enqueueFrame(nic *channel.Endpoint, frame []byte) {
	var packets stack.PacketBufferList
	packets.PushBack(stack.NewPacketBuffer(stack.PacketBufferOptions{Payload: buffer.MakeWithData(frame)}))
	defer packets.DecRef()
	_, _ = nic.WritePackets(packets) // A full queue drops the frame, as a real network might.
}

// sendFrames writes the frames that are queued on nic to the guest, until link fails or ctx is cancelled.
func sendFrames(ctx context.Context, nic *channel.Endpoint, link io.Writer) {
	var buf []byte
	for {
		packet := nic.ReadContext(ctx)
		if packet == nil {
			return
		}
		buf = binary.BigEndian.AppendUint32(buf[:0], uint32(packet.Size()))
		for _, part := range packet.AsSlices() {
			buf = append(buf, part...)
		}

		_, err := link.Write(buf)
		packet.DecRef()
		if err != nil {
			return
		}
	}
}

func toAddr(a tcpip.Address) netip.Addr {
	addr, _ := netip.AddrFromSlice(a.AsSlice())
	return addr
}

// destinationOf returns the address and port to which the guest sent a packet. The gVisor stack calls that end "local".
func destinationOf(id stack.TransportEndpointID) netrule.Destination {
	return netrule.Destination{Addr: toAddr(id.LocalAddress), Port: id.LocalPort}
}
