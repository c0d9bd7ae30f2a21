package egress

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"time"
)

const (
	// proxiedLookupTimeout is short because, behind a proxy, the host's resolver often never answers for public names.
	proxiedLookupTimeout = 2 * time.Second
	// lookupTTL is how long the result of a lookup is cached.
	lookupTTL = 2 * time.Second
	// proxiedTimeoutTTL replaces lookupTTL if the lookup of a proxied name has timed out, so that later connections do not
	// each wait for the same timeout.
	proxiedTimeoutTTL = time.Minute
	maxCachedLookups  = 1000
)

// A resolver looks names up with the host's own resolver, so that the hosts file and a VPN's names work for the guest
// as they do for the host. It caches results briefly, because connections come in bursts. The zero value is ready.
type resolver struct {
	mu    sync.Mutex
	cache map[string]*cachedLookup
}

// A cachedLookup is a lookup that is running or has finished.
type cachedLookup struct {
	// result runs the lookup on its first call. Other calls wait for the same result.
	result func() ([]netip.Addr, error)
	// expires is guarded by the resolver's mutex.
	expires time.Time
}

// lookUp returns the addresses of a name. It gives up sooner if connections to the name can go through a proxy.
func (r *resolver) lookUp(name string, proxied bool) ([]netip.Addr, error) {
	r.mu.Lock()
	if r.cache == nil || len(r.cache) > maxCachedLookups {
		r.cache = map[string]*cachedLookup{}
	}
	lookup := r.cache[name]
	if lookup == nil || time.Now().After(lookup.expires) {
		lookup = r.newLookup(name, proxied)
		r.cache[name] = lookup
	}
	r.mu.Unlock()

	return lookup.result()
}

// newLookup returns a lookup that has not started yet.
func (r *resolver) newLookup(name string, proxied bool) *cachedLookup {
	timeout := dnsTimeout
	if proxied {
		timeout = proxiedLookupTimeout
	}

	// Until the lookup finishes, it expires only with its timeout, so that other callers share it.
	lookup := &cachedLookup{expires: time.Now().Add(timeout)}
	lookup.result = sync.OnceValues(func() ([]netip.Addr, error) {
		ctx, cancel := context.WithTimeout(context.Background(), timeout)
		defer cancel()
		addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", name)
		for i := range addrs {
			addrs[i] = addrs[i].Unmap()
		}

		r.mu.Lock()
		defer r.mu.Unlock()
		ttl := lookupTTL
		if proxied && ctx.Err() != nil {
			ttl = proxiedTimeoutTTL
		}
		lookup.expires = time.Now().Add(ttl)
		return addrs, err
	})
	return lookup
}
