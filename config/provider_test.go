package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestProviderSettings(t *testing.T) {
	p := mustParse(t, devSandbox(`provider "openai" {
  base_url = "https://A.test/openai/?api-version=2025-04-01-preview"
  headers  = { openai-project = " a ", unset = null }
  bearer   = true
}`)).Providers[0]
	const want = "https://a.test/openai?api-version=2025-04-01-preview map[Openai-Project:a] true"
	if got := fmt.Sprint(p.BaseURL, " ", p.Headers, p.Bearer); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestProviderMistakes(t *testing.T) {
	for setting, want := range map[string]string{
		`base_url = "https://a.test?key=secret"`: "no query other than api-version",
		`headers = { "x-a:" = "b" }`:             "leave out the colon",
		`headers = { x-a = "b\nc: d" }`:          "Remove the line breaks",
		`headers = { authorization = "b" }`:      "bearer = true",
		`headers = { accept-encoding = "gzip" }`: "manages this header",
		`headers = { x-a = "b", X-A = "c" }`:     "Duplicate header",
	} {
		_, err := parse(devSandbox(`provider "openai" { `+setting+` }`), Options{})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", setting, err, want)
		}
	}
}

const namedProviders = `provider "ollama" {
  api      = "openai"
  base_url = "http://localhost:11434"
}
provider "corp" {
  api      = "anthropic"
  base_url = "https://llm.example.com"
}
provider "anthropic" {}
`

func agentBlock(settings string) string {
	return "agent \"a\" {\n" + strings.ReplaceAll(settings, ";", "\n") + "\n}\n"
}

func TestWhichProvidersAnAgentCalls(t *testing.T) {
	for settings, want := range map[string]string{
		`kind = "claude-code"`:                          "anthropic",
		`kind = "claude-code"; provider = "corp"`:       "corp",
		`kind = "codex"`:                                "openai",
		`kind = "codex"; provider = "ollama"`:           "ollama",
		`kind = "gemini-cli"`:                           "google",
		`kind = "acp"; command = "x"`:                   "anthropic ollama",
		`kind = "pi"; model = "m"; provider = "ollama"`: "ollama",
	} {
		sandbox := mustParse(t, devSandbox(namedProviders+agentBlock(settings)))
		var names []string
		for _, provider := range sandbox.ProvidersOf(sandbox.Agents[0]) {
			names = append(names, provider.Name)
		}
		if got := strings.Join(names, " "); got != want {
			t.Errorf("%s: got %s, want %s", settings, got, want)
		}
	}
}

func TestMistakesWithProvidersAndMCPServers(t *testing.T) {
	for text, want := range map[string]string{
		agentBlock(`kind = "pi"; model = "m"`):                                "Which provider",
		agentBlock(`kind = "pi"; provider = "corp"`):                          `model = "`,
		agentBlock(`kind = "codex"; provider = "corp"`):                       "does not speak that API",
		agentBlock(`kind = "codex"; provider = "olama"`):                      `"ollama"`,
		agentBlock(`kind = "codex"; provider = "ollama"; auth = "login"`):     "needs the gateway",
		agentBlock(`kind = "codex"; provider = "ollama"; budget { usd = 1 }`): "needs a price",
		agentBlock(`kind = "pi"; provider = "corp"; model = ""`):              "needs a model",
		agentBlock(`kind = "codex"; model = "gpt-oss"; budget { usd = 1 }`):   "needs a price",
		agentBlock(`kind = "acp"`):                                            `command = `,
		`provider "antropic" {}`:                                              `"anthropic"`,
		`provider "vllm" { api = "openai" }`:                                  "base_url",
		`provider "google" { api = "openai" }`:                                "named for another API",
		`mcp "a" {}`:                                                          "exactly one",
		`mcp "vivarium" { command = "x" }`:                                    "Name is taken",
		`mcp "a" { url = "https://me:secret@a.test" }`:                        "Take the credential out",
		"mcp \"a\" {\nurl = \"https://a.test\"\nheaders = { a = \"$B\" }\n}":  `Declare secret "B"`,
		"secret \"B\" {\nfrom_env = \"B\"\nhosts = [\"b.test\"]\n}\n" +
			"mcp \"a\" {\nurl = \"https://a.test\"\nheaders = { a = \"$B\" }\n}": `with "a.test" in its "hosts"`,
	} {
		_, err := parse(devSandbox(namedProviders+text), Options{})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}

func TestListPricesNeedNoSetUp(t *testing.T) {
	for _, model := range []string{"null", `"opus"`, `"sonnet[1m]"`, `"claude-opus-5[1m]"`} {
		mustParse(t, devSandbox(agentBlock(`kind = "claude-code"; budget { usd = 1 }; model = `+model)))
	}
	for model, want := range map[string]float64{
		"claude-opus-5": 5, "claude-opus-5-5": 4, "claude-haiku-4-5-20251001": 1, "claude-opus-5-9": 0, "gpt-5.5": 0,
	} {
		if price, _ := (Provider{Name: Anthropic}).ListPriceOf(model); price.Input != want {
			t.Errorf("%s costs %v, want %v", model, price.Input, want)
		}
	}
}
