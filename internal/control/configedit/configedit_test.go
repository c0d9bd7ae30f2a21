package configedit

import (
	"testing"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

func TestAddAllowed(t *testing.T) {
	wrap := func(body string) string { return "sandbox \"dev\" {\n  network {\n" + body + "  }\n}\n" }
	const other = "# Mine.\nsandbox \"other\" {}\n"
	for before, want := range map[string]string{
		wrap("    allow = []\n"): wrap("    allow = [\"new\"]\n"),
		other + wrap("    # Why.\n    allow = [\"a\"] # Too.\n"): other + wrap(
			"    # Why.\n    allow = [\"a\", \"new\"] # Too.\n"),
		wrap("    allow = [\n      \"a\" # First.\n      # Last.\n    ]\n"): wrap(
			"    allow = [\n      \"a\", # First.\n      # Last.\n      \"new\",\n    ]\n"),
		wrap("    allow = local.hosts\n"):                  wrap("    allow = concat(local.hosts, [\"new\"])\n"),
		wrap("    allow = [for h in var.h : h]\n"):         wrap("    allow = concat([for h in var.h : h], [\"new\"])\n"),
		"sandbox \"dev\" {\n  network { ask = true }\n}\n": wrap("    ask   = true\n    allow = [\"old\", \"new\"]\n"),
		wrap("    allow = null\n"):                         wrap("    allow = [\"old\", \"new\"]\n"),
		"sandbox \"dev\" {}\n":                             wrap("    allow = [\"old\", \"new\"]\n"),
		"":                                                 wrap("    allow = [\"old\", \"new\"]\n"),
	} {
		got, err := AddAllowed([]byte(before), "dev", "new", []string{"old"})
		testenv.Must(t, err)
		testenv.Equal(t, string(got), want)
	}
}

func TestAnEntryStaysText(t *testing.T) {
	got, err := AddAllowed(nil, "dev", `GET a.test/${file("x")}`, nil)
	testenv.Must(t, err)
	testenv.Contains(t, string(got), `"GET a.test/$${file(\"x\")}"`)
}
