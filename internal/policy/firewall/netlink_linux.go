package firewall

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
)

// This file builds the same rules as the template nftables.nft, and a test in package gen compares the two. The guest
// does not simply pass the template's text to nft, because nft is slow to start. Without hardware virtualization, it
// would take a fifth of the time that a guest needs to start from a snapshot.

// Netlink returns the batch of netlink messages that replaces the nftables table "vivarium" with the rules. The kernel
// answers the batch only if it fails.
func (rules Rules) Netlink() ([]byte, error) {
	var batch []byte
	record := func(messages []netlink.Message) ([]netlink.Message, error) {
		for _, message := range messages {
			message.Header.Flags &^= netlink.Acknowledge | netlink.Echo // Ask for no answer on success.
			encoded, err := message.MarshalBinary()
			if err != nil {
				return nil, err
			}
			batch = append(batch, encoded...)
		}
		return nil, nil
	}
	// WithTestDial is used outside a test, because it is the library's way to hand the messages to a function instead of a
	// socket.
	conn, err := nftables.New(nftables.WithTestDial(record))
	if err != nil {
		return nil, err
	}

	b := &builder{conn: conn, table: &nftables.Table{Family: nftables.TableFamilyINet, Name: "vivarium"}}
	b.addTable(rules)
	if err := errors.Join(b.err, conn.Flush()); err != nil {
		return nil, err
	}
	return batch, nil
}

// A builder adds the parts of one table to a batch.
type builder struct {
	conn      *nftables.Conn
	table     *nftables.Table
	lastSetID uint32
	err       error
}

// A match is the list of expressions for one condition or one action of a rule. The expressions pass their values to
// each other in the nftables register 1.
type match []expr.Any

// A family holds the values that differ between IPv4 and IPv6.
type family struct {
	// number is the family's NFPROTO constant, icmp is its protocol number for ICMP, and echoRequest is the ICMP type of a
	// ping.
	number, icmp, echoRequest byte
	// addressOffset and addressLength locate the destination in the IP header.
	addressOffset, addressLength uint32
	addressType                  nftables.SetDatatype
	// refusedSet names the set in which refused destinations are recorded.
	refusedSet string
}

var (
	ipv4 = family{
		number:        unix.NFPROTO_IPV4,
		icmp:          unix.IPPROTO_ICMP,
		echoRequest:   8,
		addressOffset: 16,
		addressLength: net.IPv4len,
		addressType:   nftables.TypeIPAddr,
		refusedSet:    "refused4",
	}
	ipv6 = family{
		number:        unix.NFPROTO_IPV6,
		icmp:          unix.IPPROTO_ICMPV6,
		echoRequest:   128,
		addressOffset: 24,
		addressLength: net.IPv6len,
		addressType:   nftables.TypeIP6Addr,
		refusedSet:    "refused6",
	}
)

func (b *builder) addTable(rules Rules) {
	// Replace any existing table. The table is added first, because deleting it would fail if it did not exist.
	b.conn.AddTable(b.table)
	b.conn.DelTable(b.table)
	b.conn.AddTable(b.table)
	output := b.addChain("output", nftables.ChainHookOutput)
	forward := b.addChain("forward", nftables.ChainHookForward)
	egress := b.addChain("egress", nil)
	refuse := b.addChain("refuse", nil)

	// Loopback traffic and IPv6 neighbor discovery are accepted. Every other packet goes to the egress chain.
	const neighborSolicitation, neighborAdvertisement = 135, 136
	accept := match{&expr.Verdict{Kind: expr.VerdictAccept}}
	loopback := append([]byte("lo"), make([]byte, unix.IFNAMSIZ-len("lo"))...) // The name is padded with NULs.
	b.addRule(output, metaIs(expr.MetaKeyOIFNAME, loopback...), accept)
	b.addRule(output, ipv6.isFamily(), metaIs(expr.MetaKeyL4PROTO, ipv6.icmp), loadICMPType(),
		b.isOneOf(nftables.TypeICMP6Type, []byte{neighborSolicitation}, []byte{neighborAdvertisement}), accept)
	for _, chain := range []*nftables.Chain{output, forward} {
		b.addRule(chain, match{&expr.Verdict{Kind: expr.VerdictJump, Chain: egress.Name}})
	}

	// The egress chain accepts the replies on incoming connections, and then applies the rules.
	const replyDirection = 1
	b.addRule(egress, match{&expr.Ct{Key: expr.CtKeyDIRECTION, Register: 1}}, equals(replyDirection), accept)
	for _, line := range rules {
		verdict := accept
		if !line.Accept {
			verdict = match{&expr.Verdict{Kind: expr.VerdictGoto, Chain: refuse.Name}}
		}
		b.addRule(egress, b.matchLine(line), verdict)
	}

	// The refuse chain records the destination, and rejects the packet with a TCP reset or an ICMP error.
	for _, f := range []family{ipv4, ipv6} {
		b.addRule(refuse, b.isTCPOrUDP(), f.isFamily(), b.recordRefusal(f))
	}
	b.addRule(refuse, metaIs(expr.MetaKeyL4PROTO, unix.IPPROTO_TCP), match{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}})
	b.addRule(refuse, match{&expr.Reject{
		Type: unix.NFT_REJECT_ICMPX_UNREACH,
		Code: unix.NFT_REJECT_ICMPX_ADMIN_PROHIBITED,
	}})
}

// addChain adds a chain that filters at a hook. If hook is nil, only other chains lead to the chain.
func (b *builder) addChain(name string, hook *nftables.ChainHook) *nftables.Chain {
	chain := &nftables.Chain{Table: b.table, Name: name}
	if hook != nil {
		chain.Type = nftables.ChainTypeFilter
		chain.Hooknum = hook
		chain.Priority = nftables.ChainPriorityFilter
	}
	return b.conn.AddChain(chain)
}

func (b *builder) addRule(chain *nftables.Chain, matches ...match) {
	b.conn.AddRule(&nftables.Rule{Table: b.table, Chain: chain, Exprs: slices.Concat(matches...)})
}

func (b *builder) addSet(set *nftables.Set, elements ...nftables.SetElement) {
	// Choose the set's ID here. Otherwise the library would take the ID from a global counter that has no lock.
	b.lastSetID++
	set.ID = b.lastSetID
	set.Table = b.table
	b.err = errors.Join(b.err, b.conn.AddSet(set, elements))
}

func (b *builder) matchLine(line Line) match {
	f := ipv4
	if line.Prefix.Addr().Is6() {
		f = ipv6
	}
	destination := slices.Concat(f.isFamily(), f.isSentTo(line.Prefix))
	switch {
	case line.Ports != nil:
		return slices.Concat(destination, b.isTCPOrUDP(), b.hasPort(*line.Ports))
	case line.Ping:
		return slices.Concat(destination, metaIs(expr.MetaKeyL4PROTO, f.icmp), loadICMPType(), equals(f.echoRequest))
	default:
		return destination
	}
}

func (f family) isFamily() match { return metaIs(expr.MetaKeyNFPROTO, f.number) }

func (f family) isSentTo(prefix netip.Prefix) match {
	mask := &expr.Bitwise{
		SourceRegister: 1,
		DestRegister:   1,
		Len:            f.addressLength,
		Mask:           net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen()),
		Xor:            make([]byte, f.addressLength),
	}
	load := match{f.loadAddress(1)}
	if !prefix.IsSingleIP() {
		load = append(load, mask)
	}
	return slices.Concat(load, equals(prefix.Masked().Addr().AsSlice()...))
}

func (f family) loadAddress(register uint32) expr.Any {
	return &expr.Payload{
		DestRegister: register,
		Base:         expr.PayloadBaseNetworkHeader,
		Offset:       f.addressOffset,
		Len:          f.addressLength,
	}
}

func (b *builder) isTCPOrUDP() match {
	load := match{&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1}}
	return slices.Concat(load, b.isOneOf(nftables.TypeInetProto, []byte{unix.IPPROTO_TCP}, []byte{unix.IPPROTO_UDP}))
}

func (b *builder) hasPort(ports netrule.Ports) match {
	encode := func(port uint16) []byte { return binary.BigEndian.AppendUint16(nil, port) }
	load := match{loadPort(1)}
	switch {
	case ports == netrule.Ports{}: // The zero value stands for the web's two ports.
		return slices.Concat(load, b.isOneOf(nftables.TypeInetService, encode(80), encode(443)))
	case ports.First == ports.Last:
		return slices.Concat(load, equals(encode(ports.First)...))
	default:
		return append(load,
			&expr.Cmp{Op: expr.CmpOpGte, Register: 1, Data: encode(ports.First)},
			&expr.Cmp{Op: expr.CmpOpLte, Register: 1, Data: encode(ports.Last)},
		)
	}
}

// recordRefusal adds a packet's protocol, address and port to the set from which `vivarium net` reads refusals.
func (b *builder) recordRefusal(f family) match {
	const maxRefusals = 256
	set := &nftables.Set{
		Name:    f.refusedSet,
		Dynamic: true,
		Size:    maxRefusals,
		KeyType: nftables.MustConcatSetType(nftables.TypeInetProto, f.addressType, nftables.TypeInetService),
	}
	b.addSet(set)

	// The protocol, address and port must lie in consecutive 32-bit registers. The kernel numbers its registers in two
	// ways, and register 1 starts at the same place as NFT_REG32_00. With the protocol in register 1, the address
	// therefore goes into NFT_REG32_01.
	const addressRegister = unix.NFT_REG32_01
	portRegister := addressRegister + f.addressLength/4
	return match{
		&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1},
		f.loadAddress(addressRegister),
		loadPort(portRegister),
		&expr.Dynset{Operation: unix.NFT_DYNSET_OP_ADD, SrcRegKey: 1, SetName: set.Name, SetID: set.ID},
	}
}

// isOneOf matches if the value that an earlier expression has loaded into register 1 is one of keys.
func (b *builder) isOneOf(keyType nftables.SetDatatype, keys ...[]byte) match {
	var elements []nftables.SetElement
	for _, key := range keys {
		elements = append(elements, nftables.SetElement{Key: key})
	}
	set := &nftables.Set{Name: "__set%d", Anonymous: true, Constant: true, KeyType: keyType} // The kernel fills in the %d.
	b.addSet(set, elements...)
	return match{&expr.Lookup{SourceRegister: 1, SetName: set.Name, SetID: set.ID}}
}

func metaIs(key expr.MetaKey, value ...byte) match {
	return slices.Concat(match{&expr.Meta{Key: key, Register: 1}}, equals(value...))
}

// equals matches if an earlier expression has loaded value into register 1.
func equals(value ...byte) match { return match{&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: value}} }

func loadICMPType() match {
	return match{&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Len: 1}}
}

// loadPort loads the destination port of a TCP or UDP packet.
func loadPort(register uint32) expr.Any {
	return &expr.Payload{DestRegister: register, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2}
}
