package netrule

import "testing"

func TestPortsCoverOnlyWhatTheyIncludeWhole(t *testing.T) {
	for _, c := range []struct {
		ports, other Ports
		want         bool
	}{
		{defaultPorts, defaultPorts, true},
		{defaultPorts, Ports{First: 443, Last: 443}, true},
		{defaultPorts, Ports{First: 80, Last: 443}, false},
		{Ports{First: 80, Last: 443}, defaultPorts, true},
		{Ports{First: 80, Last: 443}, Ports{First: 100, Last: 200}, true},
		{Ports{First: 80, Last: 443}, Ports{First: 100, Last: 444}, false},
	} {
		if got := c.ports.covers(c.other); got != c.want {
			t.Errorf("%#v covers %#v: got %t", c.ports, c.other, got)
		}
	}
}
