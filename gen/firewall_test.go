package gen

import (
	"errors"

	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/vivarium-sandbox/vivarium/internal/policy"
	"github.com/vivarium-sandbox/vivarium/internal/testenv"
)

// withRules runs a test with the rules loaded into the test's own namespace, once
// by nft and once by iptables.
func withRules(t *testing.T, files Files, test func(*testing.T)) {
	load := func(t *testing.T, rules, program string, args ...string) {
		cmd := exec.Command(testenv.Program(program), args...)
		cmd.Stdin = strings.NewReader(rules)
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%s: %v: %s", program, err, out)
		}
	}
	t.Run("nft", func(t *testing.T) {
		defer load(t, "flush ruleset", "nft", "-f", "-")
		load(t, files[NftablesFile], "nft", "-f", "-")
		load(t, files[NftablesFile], "nft", "-f", "-") // loading again replaces
		test(t)
	})
	t.Run("iptables", func(t *testing.T) {
		const empty = "*filter\nCOMMIT\n"
		defer load(t, empty, "iptables-restore")
		defer load(t, empty, "ip6tables-restore")
		load(t, files[iptablesFile], "iptables-restore")
		load(t, files[ip6tablesFile], "ip6tables-restore")
		test(t)
	})
}

// lets reports whether a datagram gets past the output chain.
func lets(t testenv.Failer, to netip.AddrPort) bool {
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(to))
	testenv.Must(t, err)
	defer conn.Close()
	if _, err = conn.Write([]byte("x")); !errors.Is(err, syscall.EPERM) {
		testenv.Must(t, err)
	}
	return err == nil
}

func answers(address string) bool {
	conn, err := net.DialTimeout("tcp", net.JoinHostPort(address, "7"), 10*time.Second)
	return err == nil && conn.Close() == nil
}

func TestRulesAgreeWithThePolicy(t *testing.T) {
	withRules(t, generate(t, ""), func(t *testing.T) {
		testenv.Check(t, func(t *rapid.T) {
			// An address at or near the edge of a range.
			prefix := rapid.SampledFrom(policy.Private()).Draw(t, "range").Prefix
			raw := prefix.Addr().AsSlice()
			for _, bit := range rapid.SliceOfN(rapid.IntRange(max(0, prefix.Bits()-2), 8*len(raw)-1), 0, 3).Draw(t, "bits") {
				raw[bit/8] ^= 0x80 >> (bit % 8)
			}
			addr, _ := netip.AddrFromSlice(raw)
			if !addr.IsGlobalUnicast() || addr.Is4In6() || strings.HasPrefix(addr.String(), "192.168.77.") {
				return // these never leave by the default route
			}
			if got, want := lets(t, netip.AddrPortFrom(addr, 9)), policy.Judge(addr, nil); got != want.Allowed {
				t.Fatalf("%s: the rules let it through: %v; the policy says %+v", addr, got, want)
			}
		})
	})
}

func TestRulesExemptions(t *testing.T) {
	for body, verdicts := range map[string]map[string]bool{
		``:                          {"10.0.2.3:53": true, "10.0.2.3:80": false, "10.0.2.2:53": false, "172.21.0.5:80": false, "127.0.0.1:9": true},
		`docker {}`:                 {"172.21.0.5:80": true, "172.19.0.5:80": false, "172.24.0.5:80": false},
		`network { mode = "none" }`: {"10.0.2.3:53": false, testenv.Internet4 + ":7": false, "[" + testenv.Internet6 + "]:7": false, "[::1]:9": true},
	} {
		withRules(t, generate(t, body), func(t *testing.T) {
			for to, want := range verdicts {
				if got := lets(t, netip.MustParseAddrPort(to)); got != want {
					t.Errorf("with %q, %s is let through: %v", body, to, got)
				}
			}
		})
	}
}

// TestRulesForwardAndReply puts a container behind the rules, on a private network.
func TestRulesForwardAndReply(t *testing.T) {
	testenv.Must(t, os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0))
	listener, err := net.Listen("tcp", ":7")
	testenv.Must(t, err)
	defer listener.Close()
	withRules(t, generate(t, ""), func(t *testing.T) {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		here, linked, routed := strconv.Itoa(unix.Gettid()), make(chan struct{}), make(chan struct{})
		finished := make(chan struct{})
		go testenv.InNamespace(func() {
			defer close(finished)
			testenv.IP("link add inner type veth peer name outer netns "+here, "link set inner up", "address add 10.77.0.2/24 dev inner", "route add default via 10.77.0.1")
			close(linked)
			<-routed
			for address, want := range map[string]bool{testenv.Internet4: true, testenv.Private4: false, testenv.Router: false, "10.77.0.1": true} {
				if got := answers(address); got != want {
					t.Errorf("%s answers the container: %v", address, got)
				}
			}
			testenv.IP("link delete inner")
		})
		<-linked
		testenv.IP("link set outer up", "address add 10.77.0.1/24 dev outer")
		close(routed)
		<-finished
		for address, want := range map[string]bool{testenv.Internet4: true, testenv.Internet6: true, testenv.Private4: false, testenv.Private6: false} {
			if got := answers(address); got != want {
				t.Errorf("%s answers: %v", address, got)
			}
		}
	})
	if !answers(testenv.Private4) || !answers(testenv.Private6) {
		t.Error("the private servers do not answer even without rules")
	}
}
