package secret

import (
	"fmt"
	"strings"
	"testing"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// setProviderEnv clears all of the providers' variables, and then sets the given NAME=VALUE entries.
func setProviderEnv(t *testing.T, entries ...string) {
	for _, u := range providerDefaults {
		t.Setenv(u.urlVariable, "")
		for _, name := range u.keyVariables {
			t.Setenv(name, "")
		}
	}
	t.Setenv("ANTHROPIC_CUSTOM_HEADERS", "")
	t.Setenv("OPENAI_ORGANIZATION", "")
	t.Setenv("OPENAI_PROJECT", "")

	for _, entry := range entries {
		name, value, _ := strings.Cut(entry, "=")
		t.Setenv(name, value)
	}
}

func readKey(t *testing.T, provider config.Provider) Key {
	t.Helper()
	key, err := ReadKey(t.Context(), &config.Sandbox{}, provider)
	testenv.Must(t, err)
	return key
}

func TestKeysAreChosenInClaudeCodesOrder(t *testing.T) {
	entries := []string{
		"ANTHROPIC_AUTH_TOKEN=company",
		"ANTHROPIC_API_KEY=personal",
		"CLAUDE_CODE_OAUTH_TOKEN=subscription",
	}
	for i, want := range entries {
		setProviderEnv(t, entries[i:]...)
		key := readKey(t, config.Provider{Name: config.Anthropic})
		testenv.Equal(t, key.Variable+"="+string(key.Value), want)
	}
}

// Approvals are stored by this text, so a change would make every user approve again.
func TestKeyUseIsStable(t *testing.T) {
	testenv.Equal(t, KeyUse(&config.Sandbox{}, config.Provider{Name: config.Anthropic}),
		"the variable ANTHROPIC_API_KEY or ANTHROPIC_AUTH_TOKEN or CLAUDE_CODE_OAUTH_TOKEN "+
			"for calls to anthropic's API at https://api.anthropic.com or your ANTHROPIC_BASE_URL")
}

func TestTheUsersHeadersGoOnlyToTheUsersURL(t *testing.T) {
	setProviderEnv(t,
		"ANTHROPIC_API_KEY=a",
		"ANTHROPIC_CUSTOM_HEADERS=x-team: a:b\r\n\nx-token:c\n",
		"OPENAI_API_KEY=b",
		"OPENAI_PROJECT=d",
	)
	for _, test := range []struct {
		provider config.Provider
		want     string
	}{
		{config.Provider{Name: config.Anthropic}, "map[X-Team:a:b X-Token:c]"},
		{config.Provider{Name: config.OpenAI}, "map[OpenAI-Project:d]"},
		{config.Provider{Name: config.Anthropic, BaseURL: "https://other.test"}, "map[]"},
		{config.Provider{Name: config.Anthropic, Source: config.Source{Env: "OPENAI_API_KEY"}}, "map[]"},
	} {
		testenv.Equal(t, fmt.Sprint(readKey(t, test.provider).Headers), test.want)
	}

	t.Setenv("ANTHROPIC_CUSTOM_HEADERS", "x-team: a\nbare-credential")
	_, err := ReadKey(t.Context(), &config.Sandbox{}, config.Provider{Name: config.Anthropic})
	testenv.Equal(t, fmt.Sprint(err), "line 2 of ANTHROPIC_CUSTOM_HEADERS is not an HTTP header")
}

func TestURLOfACall(t *testing.T) {
	for _, test := range []struct{ provider, inFile, inEnv, want string }{
		{config.OpenAI, "", "", "https://api.openai.com/v1/call"},
		{config.OpenAI, "https://a.test/v1", "", "https://a.test/v1/call"},
		{config.OpenAI, "https://a.test/openai", "", "https://a.test/openai/v1/call"},
		{
			config.OpenAI, "https://a.test/v1/account/gateway/openai", "",
			"https://a.test/v1/account/gateway/openai/call",
		},
		{config.OpenAI, "https://a.test/v1beta/openai", "", "https://a.test/v1beta/openai/call"},
		{config.OpenAI, "https://a.test/paas/v4", "", "https://a.test/paas/v4/call"},
		{config.OpenAI, "https://a.test/openai?api-version=1", "", "https://a.test/openai/call?api-version=1"},
		{config.OpenAI, "", "https://a.test/serving/", "https://a.test/serving/call"},
		{config.OpenAI, "", "https://a.test", "https://a.test/v1/call"},
		{
			config.Anthropic, "https://a.test/v1/account/gateway/anthropic", "",
			"https://a.test/v1/account/gateway/anthropic/v1/call",
		},
		{config.Anthropic, "https://a.test/v1", "", "https://a.test/v1/call"},
	} {
		setProviderEnv(t, "OPENAI_API_KEY=a", "ANTHROPIC_API_KEY=b", "OPENAI_BASE_URL="+test.inEnv)
		key := readKey(t, config.Provider{Name: test.provider, BaseURL: test.inFile})
		got, err := key.URL(test.provider, "/v1/call")
		testenv.Must(t, err)
		testenv.Equal(t, got.String(), test.want)
	}
}

func TestTheStandardKeyGoesToNoOtherProvider(t *testing.T) {
	setProviderEnv(t, "OPENAI_API_KEY=mine", "OPENAI_PROJECT=p")
	other := config.Provider{Name: "other", API: config.OpenAI, BaseURL: "https://other.test"}
	key := readKey(t, other)
	testenv.Equal(t, fmt.Sprint(key.Secrets(), key.Headers), "[] map[]")
	testenv.Equal(t, KeyUse(&config.Sandbox{}, other),
		"this machine's own network access, with no key, for calls to openai's API at https://other.test")

	other.Env = "OPENAI_API_KEY"
	testenv.Equal(t, string(readKey(t, other).Value), "mine")
}
