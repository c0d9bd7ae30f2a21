package npmagent

import (
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"strings"
	"testing"

	"github.com/vivarium-sandbox/vivarium/internal/policy/agentkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

func TestTheTestsInstallTheTestedVersions(t *testing.T) {
	setup, err := os.ReadFile("../../../scripts/setup")
	testenv.Must(t, err)
	for _, kind := range agentkind.All() {
		if agent := (Agent{Kind: kind, Version: kind.TestedVersion}); !strings.Contains(string(setup), agent.String()) {
			t.Errorf("scripts/setup does not install %s", agent)
		}
	}
}

func TestACommandMustLieInItsPackage(t *testing.T) {
	agent := Agent{Kind: agentkind.Named(agentkind.Codex)}
	for target, want := range map[string]bool{
		"../lib/node_modules/@openai/codex/run":  true,
		"../lib/node_modules/@openai/codex/link": false,
		"../lib/node_modules/other/run":          false,
		"/bin/sh":                                false,
	} {
		prefix := t.TempDir()
		testenv.Shell(t, prefix, `mkdir -p bin lib/node_modules/{@openai/codex,other}
			install /dev/null lib/node_modules/@openai/codex/run
			install /dev/null lib/node_modules/other/run
			ln -s /bin/sh lib/node_modules/@openai/codex/link
			ln -s `+target+` bin/codex`)
		if found := agent.commandIn(prefix) != ""; found != want {
			t.Errorf("a link to %s counts as the command: %v, want %v", target, found, want)
		}
	}
}

func TestResolve(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/npm/@openai/codex/latest":
			_, _ = io.WriteString(w, `{"version":"1.2.3-beta.4"}`)
		case "/npm/@openai/codex/hostile":
			_, _ = io.WriteString(w, `{"version":"1.2.3/../../x"}`)
		default:
			http.NotFound(w, r)
		}
	}))
	defer server.Close()
	address, err := url.Parse(server.URL + "/npm/")
	testenv.Must(t, err)

	for tag, want := range map[string]string{"latest": "1.2.3-beta.4", "hostile": "names no version", "9.9.9": "404"} {
		got, err := Registry{address}.Resolve(t.Context(), agentkind.Named(agentkind.Codex), tag)
		if err != nil {
			got = err.Error()
		}
		if !strings.HasSuffix(got, want) {
			t.Errorf("%s: got %q, want %q", tag, got, want)
		}
	}
}
