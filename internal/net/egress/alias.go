package egress

import (
	"encoding/binary"
	"net/netip"
	"sync"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
)

const (
	maxAliases = 1 << 16
	// aliasesPerBlock is how many aliases each /24 holds. The last byte of an alias is never 0 or 255, because some
	// clients reject such addresses.
	aliasesPerBlock = 254
)

// An aliasTable gives made-up IPv4 addresses, called aliases, to DNS names. A name gets an alias if the host must know
// which connections are for that name. The guest's DNS lookup returns the alias. When the guest connects to the alias,
// the host knows the name whatever protocol the guest speaks, and only then looks up the real addresses. The zero value
// is an empty table.
type aliasTable struct {
	mu sync.Mutex
	// names is a ring, indexed by alias. When the ring is full, a new name replaces the oldest.
	names []string
	// next is the index that the next new name gets.
	next   int
	byName map[string]int
}

// aliasAt returns the alias with the given index.
func aliasAt(index int) netip.Addr {
	block := index / aliasesPerBlock
	lastByte := index%aliasesPerBlock + 1
	offset := uint32(block*256 + lastByte)
	addr := netrule.Aliases.Addr().As4()
	base := binary.BigEndian.Uint32(addr[:])
	binary.BigEndian.PutUint32(addr[:], base+offset)
	return netip.AddrFrom4(addr)
}

// addrOf returns the alias of a name, and assigns an alias if the name has none.
func (t *aliasTable) addrOf(name string) netip.Addr {
	t.mu.Lock()
	defer t.mu.Unlock()
	if index, ok := t.byName[name]; ok {
		return aliasAt(index)
	}
	if t.byName == nil {
		t.byName = map[string]int{}
	}

	index := t.next
	t.next = (index + 1) % maxAliases
	if index == len(t.names) {
		t.names = append(t.names, name)
	} else { // The ring is full, so evict the oldest name.
		delete(t.byName, t.names[index])
		t.names[index] = name
	}
	t.byName[name] = index
	return aliasAt(index)
}

// nameOf returns the name that an alias stands for, or "" if addr is not an assigned alias.
func (t *aliasTable) nameOf(addr netip.Addr) string {
	if !netrule.Aliases.Contains(addr) {
		return ""
	}
	// This is the inverse of aliasAt. An address that ends in 0 or 255 is no alias, and would get the index of a
	// neighbour, so the index is converted back and compared below.
	base := binary.BigEndian.Uint32(netrule.Aliases.Addr().AsSlice())
	offset := int(binary.BigEndian.Uint32(addr.AsSlice()) - base)
	block := offset / 256
	lastByte := offset % 256
	index := block*aliasesPerBlock + lastByte - 1

	t.mu.Lock()
	defer t.mu.Unlock()
	if index < 0 || index >= len(t.names) || aliasAt(index) != addr {
		return ""
	}
	return t.names[index]
}
