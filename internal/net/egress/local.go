package egress

import (
	"net/netip"
	"sync"
	"time"
)

// localNetworks caches the host's own addresses and the prefixes on its links. The addresses and prefixes change when a
// laptop joins a network, so the cache lasts only one second.
type localNetworks struct {
	mu       sync.Mutex
	readAt   time.Time
	prefixes []netip.Prefix
}

func (l *localNetworks) current() ([]netip.Prefix, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if time.Since(l.readAt) < time.Second {
		return l.prefixes, nil
	}

	prefixes, err := hostPrefixes()
	if err != nil {
		return nil, err
	}
	l.prefixes = prefixes
	l.readAt = time.Now()
	return prefixes, nil
}
