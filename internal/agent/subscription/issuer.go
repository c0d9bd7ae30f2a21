// Package subscription keeps the subscription logins of Claude Code and Codex on the host.
//
// The agent's own login command runs in the guest, with a [Proxy] as its HTTPS proxy. The proxy puts the OAuth tokens
// in a [Store], and hands the command placeholders. From then on, the agent calls the model proxy as if it had an API
// key, and the Store supplies and refreshes the access token.
package subscription

import (
	"encoding/base64"
	"encoding/json"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/policy/agentkind"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
)

// An Issuer describes the OAuth server of one provider, and how that provider's agent logs in to it.
type Issuer struct {
	// API is the model API that the tokens are for.
	API string
	// LoginArgs are the agent's arguments for logging in without a browser in the guest.
	LoginArgs []string
	// LogoutArgs are the agent's arguments for logging out.
	LogoutArgs []string
	// StatusArgs make the agent exit with status 0 if it has a credential of any type.
	StatusArgs []string

	// tokenURL is where an authorization code or a refresh token is exchanged for tokens.
	tokenURL string
	// clientID is the agent's OAuth client ID. A refresh uses it if the stored login has no client ID.
	clientID string
	// modelScope, if it is set, is the scope without which a token cannot call a model. An issuer that has a modelScope
	// also expects a refresh to repeat the token's scopes.
	modelScope string
	// otherLoginCalls lists, as "METHOD URL", the calls that a login makes besides the call to tokenURL.
	otherLoginCalls []string
	// key returns what the model proxy needs in order to call the API with the tokens.
	key func(tokens) secret.Key
	// split takes the tokens out of the agent's login file. rest is empty if the file holds nothing else.
	split func(loginFile []byte) (taken tokens, rest []byte)
}

const claudeProfileCall = "GET https://api.anthropic.com/api/oauth/profile"

// issuers holds the issuers by the kind of agent. The addresses and client IDs are those in the agents' own programs.
var issuers = map[string]Issuer{
	agentkind.ClaudeCode: {
		API:             config.Anthropic,
		LoginArgs:       []string{"auth", "login"},
		LogoutArgs:      []string{"auth", "logout"},
		StatusArgs:      []string{"auth", "status"},
		tokenURL:        "https://platform.claude.com/v1/oauth/token",
		clientID:        "9d1c250a-e61b-44d9-88ed-5944d1962f5e",
		modelScope:      "user:inference",
		otherLoginCalls: []string{claudeProfileCall, "GET https://api.anthropic.com/api/oauth/claude_cli/roles"},
		key:             claudeKey,
		split:           splitClaudeFile,
	},
	agentkind.Codex: {
		API:        config.OpenAI,
		LoginArgs:  []string{"login", "--device-auth"},
		LogoutArgs: []string{"logout"},
		StatusArgs: []string{"login", "status"},
		tokenURL:   "https://auth.openai.com/oauth/token",
		clientID:   "app_EMoamEEZ73f0CkXaXp7hrann",
		otherLoginCalls: []string{
			"POST https://auth.openai.com/api/accounts/deviceauth/usercode",
			"POST https://auth.openai.com/api/accounts/deviceauth/token",
		},
		key:   codexKey,
		split: splitCodexFile,
	},
}

// IssuerFor returns the issuer of an agent's subscription. ok is false unless the agent logs in, and its kind is one
// whose login the host can keep.
func IssuerFor(agent config.Agent) (issuer Issuer, ok bool) {
	issuer, ok = issuers[agent.Kind]
	return issuer, ok && agent.Login
}

// WithoutTokens returns the content of the agent's login file, less a subscription's tokens. What remains may be an API
// key, or the logins of MCP servers. The result is empty if nothing remains.
func (i Issuer) WithoutTokens(loginFile []byte) []byte {
	_, rest := i.split(loginFile)
	return rest
}

func claudeKey(t tokens) secret.Key {
	return secret.Key{Value: []byte(t.Access), BaseURL: "https://api.anthropic.com", Variable: secret.OAuthVariable}
}

func splitClaudeFile(loginFile []byte) (taken tokens, rest []byte) {
	const section = "claudeAiOauth"
	var sections map[string]json.RawMessage
	err := json.Unmarshal(loginFile, &sections)
	if err != nil || sections[section] == nil { // The file has no tokens to take.
		return tokens{}, loginFile
	}

	oauth := gjson.ParseBytes(sections[section])
	var scopes []string
	for _, scope := range oauth.Get("scopes").Array() {
		scopes = append(scopes, scope.Str)
	}
	taken = tokens{
		Access:  oauth.Get("accessToken").Str,
		Refresh: oauth.Get("refreshToken").Str,
		Scope:   strings.Join(scopes, " "),
		Plan:    oauth.Get("subscriptionType").Str,
	}

	delete(sections, section)
	if len(sections) == 0 {
		return taken, nil
	}
	rest, _ = json.Marshal(sections) // Every section is valid JSON already.
	return taken, rest
}

func codexKey(t tokens) secret.Key {
	key := secret.Key{
		Value:      []byte(t.Access),
		BaseURL:    "https://chatgpt.com/backend-api/codex",
		Variable:   "OPENAI_API_KEY",
		URLFromEnv: true, // Like an address in OPENAI_BASE_URL, this address gets no "/v1" added.
	}
	if t.Account != "" {
		key.Headers = map[string]string{"ChatGPT-Account-ID": t.Account}
	}
	return key
}

// splitCodexFile leaves no rest if the file has tokens, because such a file describes nothing but that login.
func splitCodexFile(loginFile []byte) (taken tokens, rest []byte) {
	section := gjson.GetBytes(loginFile, "tokens")
	if !section.IsObject() {
		return tokens{}, loginFile
	}
	taken = tokens{
		Access:  section.Get("access_token").Str,
		Refresh: section.Get("refresh_token").Str,
		Account: section.Get("account_id").Str,
	}
	return taken, nil
}

// claimsOf returns the claims of a JSON Web Token, or an empty result for a token of any other form. It checks no
// signature, because the token comes straight from the issuer.
func claimsOf(token string) gjson.Result {
	parts := strings.Split(token, ".")
	if len(parts) != 3 {
		return gjson.Result{}
	}
	claims, _ := base64.RawURLEncoding.DecodeString(parts[1]) // Claims that cannot be decoded count as absent.
	return gjson.ParseBytes(claims)
}
