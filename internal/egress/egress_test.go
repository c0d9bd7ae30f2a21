package egress

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"os"
	"testing"

	"github.com/miekg/dns"

	"github.com/vivarium-sandbox/vivarium/internal/testenv"
)

func TestMain(m *testing.M) {
	testenv.Seal()
	testenv.StartWorld()
	os.Exit(m.Run())
}

func TestAdmit(t *testing.T) {
	g := &gateway{log: slog.New(slog.DiscardHandler)}
	for address, want := range map[string]bool{
		testenv.Internet4: true, testenv.Internet6: true,
		testenv.Private4: false, testenv.Private6: false, testenv.Router: false, testenv.Neighbour4: false, testenv.Neighbour6: false, "203.0.113.1": false,
	} {
		if got := g.admit("tcp", netip.AddrPortFrom(netip.MustParseAddr(address), 53), make(chan struct{}, 1)); got != want {
			t.Errorf("%s is admitted: %v", address, got)
		}
	}
	flows, to := make(chan struct{}, 1), netip.MustParseAddrPort(testenv.Internet4+":80")
	if !g.admit("tcp", to, flows) || g.admit("tcp", to, flows) {
		t.Error("flows are not bounded")
	}
}

func TestAnswers(t *testing.T) {
	for _, test := range []struct {
		name string
		kind uint16
		want string
	}{
		{"Internet.test.", dns.TypeA, "NOERROR " + testenv.Internet4},
		{"internet.test.", dns.TypeAAAA, "NOERROR"},
		{"six.test.", dns.TypeAAAA, "NOERROR " + testenv.Internet6},
		{"internet.test.", dns.TypeTXT, "NOERROR hello"},
		{"absent.test.", dns.TypeA, "NXDOMAIN"},
		{"test.", dns.TypeAXFR, "REFUSED"},
	} {
		reply := answer(t.Context(), new(dns.Msg).SetQuestion(test.name, test.kind))
		got := dns.RcodeToString[reply.Rcode]
		for _, record := range reply.Answer {
			got += " " + dns.Field(record, 1)
		}
		if got != test.want {
			t.Errorf("%s %s: got %q, want %q", test.name, dns.TypeToString[test.kind], got, test.want)
		}
	}
	if reply := answer(t.Context(), new(dns.Msg).SetUpdate("test.")); reply.Rcode != dns.RcodeNotImplemented {
		t.Errorf("an update: %v", reply)
	}
}

func FuzzFrames(f *testing.F) {
	const ethernet = "52550a000202525400123456"
	for _, frame := range []string{
		ethernet + "080600010800060400015254001234560a00020f0000000000000a000202",                         // ARP
		ethernet + "08004500002800000000400600000a00020f0a09090904d2005000000000000000005002ffff00000000", // SYN
		ethernet + "86dd60", "00",
	} {
		var raw []byte
		_, _ = fmt.Sscanf(frame, "%x", &raw)
		f.Add(raw)
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		stream := append(binary.BigEndian.AppendUint32(nil, uint32(len(frame))), frame...)
		if err := Serve(t.Context(), testenv.Replay(stream), slog.New(slog.DiscardHandler)); !errors.Is(err, io.EOF) {
			t.Errorf("one frame ended the stack: %v", err)
		}
	})
}
