package testenv

import (
	"fmt"
	"os"
	"testing"
)

// AllowPing lets the tests open ICMP datagram sockets in the network namespace of [Seal] until the test ends. Most
// distributions give every user that permission. If the tests run as root, the permission covers all groups from 0 to
// gid.
func AllowPing(t testing.TB, gid int) {
	const setting = "/proc/sys/net/ipv4/ping_group_range"
	requireSealed()

	first, last := 0, gid
	if os.Getuid() != 0 {
		// The user namespace maps only the user's own group.
		first = os.Getgid()
		last = first
	}
	Must(t, os.WriteFile(setting, fmt.Appendf(nil, "%d %d", first, last), 0))

	t.Cleanup(func() {
		// The default, "1 0", is an empty range. Restoring it can fail in a user namespace that does not map these groups.
		_ = os.WriteFile(setting, []byte("1 0"), 0)
	})
}
