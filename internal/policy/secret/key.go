package secret

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// This file reads the API keys of model providers.

// The environment variables whose values Anthropic takes as bearer tokens, and not as API keys.
const (
	OAuthVariable  = "CLAUDE_CODE_OAUTH_TOKEN"
	BearerVariable = "ANTHROPIC_AUTH_TOKEN"
)

// defaults says where a provider's key is found and where it is sent, unless the configuration says otherwise.
type defaults struct {
	// keyVariables are the environment variables that may hold the key, starting with the usual one. Do not reorder them:
	// [KeyUse] lists them in this order, and the user's stored approvals contain that text.
	keyVariables []string
	// urlVariable is the environment variable that overrides url.
	urlVariable string
	url         string
}

var providerDefaults = map[string]defaults{
	config.Anthropic: {
		keyVariables: []string{"ANTHROPIC_API_KEY", BearerVariable, OAuthVariable},
		urlVariable:  "ANTHROPIC_BASE_URL",
		url:          "https://api.anthropic.com",
	},
	config.OpenAI: {
		keyVariables: []string{"OPENAI_API_KEY", "CODEX_API_KEY"},
		urlVariable:  "OPENAI_BASE_URL",
		url:          "https://api.openai.com",
	},
	config.Google: {
		keyVariables: []string{"GEMINI_API_KEY", "GOOGLE_API_KEY"},
		urlVariable:  "GOOGLE_GEMINI_BASE_URL",
		url:          "https://generativelanguage.googleapis.com",
	},
}

// A Key is a provider's API key, together with the only URL to which the key may be sent.
type Key struct {
	Value   []byte
	BaseURL string
	// Variable says what type of key this is, by naming the provider's standard environment variable for that type. The
	// key need not have been read from there. Only Anthropic has several types: API keys, bearer tokens and OAuth tokens.
	Variable string
	// URLFromEnv is true if BaseURL came from the provider's standard environment variable, and is therefore in the
	// form that the provider's clients expect.
	URLFromEnv bool `json:",omitempty"`
	// Headers are the extra headers that the user's environment sets for requests to BaseURL.
	Headers map[string]string `json:",omitempty"`
}

// IsForPublicAPI reports whether the key goes to the provider itself, and not to a proxy or another service.
func (k Key) IsForPublicAPI(provider string) bool {
	return strings.TrimSuffix(k.BaseURL, "/v1") == providerDefaults[provider].url
}

// Keys holds each key under the text that [KeyUse] returns for the key. The text names the key's source and
// destination, so if the source or the destination changes, a lookup does not find the old key.
type Keys map[string]Key

// hasSource reports whether the configuration says where a provider's key comes from.
func hasSource(p config.Provider) bool { return p.Env != "" || p.File != "" || len(p.Command) > 0 }

// KeyUse says, in words for the user, where a provider's key comes from and where it goes. The text is part of the
// user's stored approvals, so a change of wording would make every user approve again.
func KeyUse(sandbox *config.Sandbox, p config.Provider) string {
	standard := providerDefaults[p.Name]
	source := Describe(sandbox, p.Source)
	destination := cmp.Or(p.BaseURL, standard.url)
	if !hasSource(p) {
		source = "the variable " + strings.Join(standard.keyVariables, " or ")
		if p.BaseURL == "" {
			destination += " or your " + standard.urlVariable
		}
	}

	// The headers are part of the destination, because at some proxies a header selects the server that gets the key.
	if len(p.Headers) > 0 {
		var headers []string
		for _, name := range slices.Sorted(maps.Keys(p.Headers)) {
			headers = append(headers, name+": "+p.Headers[name])
		}
		destination += fmt.Sprintf(", with the headers %q", headers)
	}
	if p.NeedsNoKey() {
		source = "this machine's own network access, with no key,"
	}
	return fmt.Sprintf("%s for calls to %s's API at %s", source, p.APIName(), destination)
}

// MissingKey returns the error to report for a provider whose key was never read.
func MissingKey(sandbox *config.Sandbox, p config.Provider) error {
	source := Describe(sandbox, p.Source)
	if !hasSource(p) && p.IsStandard() {
		source = "the variable " + providerDefaults[p.Name].keyVariables[0]
	}
	err := fmt.Errorf("there is no key for %s: %s has none", p.Name, source)
	return hint.Wrap(err, "put it there, and run the command again")
}

// KeySource returns the source of a provider's key. If the configuration gives no source, KeySource returns the first
// of the provider's standard variables that is set. If none is set, it returns the first of them all the same.
func KeySource(p config.Provider) config.Source {
	// A standard variable such as OPENAI_API_KEY holds a key for the company that defines the API. That key must not go to
	// another provider that offers the same API.
	if hasSource(p) || !p.IsStandard() {
		return p.Source
	}

	// BearerVariable takes precedence over the order of keyVariables, as it does in Claude Code. If the user has set
	// several variables, BearerVariable holds the key that the server at their ANTHROPIC_BASE_URL expects.
	if p.Name == config.Anthropic && os.Getenv(BearerVariable) != "" {
		return config.Source{Env: BearerVariable}
	}

	variables := providerDefaults[p.Name].keyVariables
	for _, variable := range variables {
		if os.Getenv(variable) != "" {
			return config.Source{Env: variable}
		}
	}
	return config.Source{Env: variables[0]}
}

// ReadKey fetches a provider's key. Its errors never contain the key.
func ReadKey(ctx context.Context, sandbox *config.Sandbox, p config.Provider) (Key, error) {
	standard := providerDefaults[p.APIName()]
	source := KeySource(p)
	key := Key{BaseURL: cmp.Or(p.BaseURL, standard.url), Variable: standard.keyVariables[0]}
	if p.NeedsNoKey() {
		return key, nil
	}

	// A key in the environment may be for a company's proxy, and then comes with that proxy's address and headers.
	var err error
	if !hasSource(p) && p.BaseURL == "" {
		address := strings.TrimRight(os.Getenv(standard.urlVariable), "/")
		if address != "" {
			key.BaseURL = address
			key.URLFromEnv = true
		}
		key.Headers, err = headersFromEnv(p.Name)
		if err != nil {
			return key, err
		}
	}

	const forHeader = true
	key.Value, err = read(ctx, sandbox, source, forHeader)
	if err != nil {
		return key, fmt.Errorf("the key for %s: %w", p.Name, err)
	}
	key.Value = []byte(strings.TrimSpace(string(key.Value)))

	if p.APIName() != config.Anthropic {
		return key, nil
	}
	const oauthTokenPrefix = "sk-ant-oat"
	switch {
	case source.Env == OAuthVariable || strings.HasPrefix(string(key.Value), oauthTokenPrefix):
		key.Variable = OAuthVariable
	case source.Env == BearerVariable:
		key.Variable = BearerVariable
	}
	return key, nil
}
