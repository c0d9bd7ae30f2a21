package modelproxy

import (
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// An api describes one provider's HTTP API.
type api struct {
	// billed and free match the "METHOD /path" of the calls that the proxy forwards: billed for the calls that cost money,
	// and free for the calls that cost nothing. All other calls are refused, because a key also gives access to much else,
	// such as files and batches.
	billed, free func() *regexp.Regexp
	// urlVariable is the environment variable that points the provider's client libraries at another server.
	urlVariable string
	// urlSuffix is the path that those libraries expect at the end of the URL in urlVariable.
	urlSuffix string
	// keyHeader is the header that carries the key. If it is empty, the key is sent as a bearer token.
	keyHeader string
	// parseUsage reads the usage from one event of a stream, or from a whole response.
	parseUsage func(event gjson.Result) usageReport
}

var apis = map[string]api{
	config.Anthropic: {
		billed:      lazy.Regexp(`^POST /v1/messages$`),
		free:        lazy.Regexp(`^(POST /v1/messages/count_tokens|GET /v1/models(/\w[\w.-]*)?)$`),
		urlVariable: "ANTHROPIC_BASE_URL",
		keyHeader:   "X-Api-Key",
		parseUsage:  parseAnthropicUsage,
	},
	config.OpenAI: {
		billed:      lazy.Regexp(`^POST /v1/(responses|responses/compact|chat/completions|embeddings|alpha/search)$`),
		free:        lazy.Regexp(`^GET /v1/models(/\w[\w.-]*)?$`),
		urlVariable: "OPENAI_BASE_URL",
		urlSuffix:   "/v1",
		parseUsage:  parseOpenAIUsage,
	},
	config.Google: {
		billed: lazy.Regexp(`^POST /v1(?:beta)?/models/(?P<model>\w[\w.-]*):` +
			`(generateContent|streamGenerateContent|embedContent|batchEmbedContents)$`),
		free: lazy.Regexp(`^(POST /v1(beta)?/models/\w[\w.-]*:countTokens|` +
			`GET /v1(beta)?/models(/\w[\w.-]*)?)$`),
		urlVariable: "GOOGLE_GEMINI_BASE_URL",
		keyHeader:   "X-Goog-Api-Key",
		parseUsage:  parseGoogleUsage,
	},
}

// nonGeneratingPaths matches the paths of the billed calls in which no model generates text.
var nonGeneratingPaths = lazy.Regexp(`(/embeddings|/alpha/search|:embedContent|:batchEmbedContents)$`)

// BaseURL returns the URL that a client in the guest uses in place of a provider's own base URL.
func BaseURL(provider string) string {
	return "http://" + proto.GatewayAddress + "/" + provider + apis[provider].urlSuffix
}

// allows reports whether the proxy forwards calls with the given "METHOD /path".
func (a api) allows(methodAndPath string) bool {
	return a.billed().MatchString(methodAndPath) || a.free().MatchString(methodAndPath)
}

// modelOf returns the model that a request names, in its path or else in its body. methodAndPath must match a.billed.
func (a api) modelOf(methodAndPath string, body []byte) string {
	group := a.billed().SubexpIndex("model")
	if group > 0 { // Only Google's pattern has that group.
		return a.billed().FindStringSubmatch(methodAndPath)[group]
	}
	// Only the start of the body is searched. Agents name the model first, and the response names the model anyway.
	const maxSearched = 1024
	return gjson.GetBytes(body[:min(len(body), maxSearched)], "model").Str
}

// tokenOf returns the session token of a request, from wherever a provider's client library puts its key. It returns ""
// if the request has no token.
func tokenOf(r *http.Request) string {
	candidates := []string{
		r.Header.Get("X-Api-Key"),
		r.Header.Get("X-Goog-Api-Key"),
		strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "),
		r.URL.Query().Get("key"),
	}
	for _, candidate := range candidates {
		if strings.HasPrefix(candidate, tokenPrefix) {
			return candidate
		}
	}
	return ""
}

// Of the guest's headers and query parameters, only these reach the provider. Others could let the guest select a
// different project or API method at the provider, or even a different server if the provider is itself a proxy.
var (
	allowedHeaders = lazy.Regexp(`^(` +
		`Accept|Content-Type|Content-Encoding|User-Agent|` +
		`Anthropic-(Version|Beta|Dangerous-Direct-Browser-Access)|X-App|X-Claude-.*|X-Stainless-.*|` +
		`Openai-Beta|Originator|Version|(Session|Thread|Conversation)[-_][Ii]d|X-Client-Request-Id|` +
		`X-Codex-.*|X-Openai-.*|` +
		`X-Goog-Api-Client` +
		`)$`)
	allowedParameters = []string{"alt", "beta", "client_version", "limit", "after_id", "pageSize", "pageToken"}
)

// rewrite turns a copy of the guest's request into a request to the provider, with the real key.
func (a api) rewrite(out *http.Request, route Route, path string) error {
	target, err := route.Key.URL(route.APIName(), path)
	if err != nil {
		return err
	}
	query := target.Query()
	for name, values := range out.URL.Query() {
		if slices.Contains(allowedParameters, name) && !query.Has(name) {
			query[name] = values
		}
	}
	target.RawQuery = query.Encode()

	out.URL = target
	out.Host = "" // The Host header then comes from out.URL.
	out.Trailer = nil
	a.rewriteHeader(out.Header, route)
	return nil
}

// rewriteHeader removes the guest's headers that are not allowed, and adds the configured headers and the key.
func (a api) rewriteHeader(header http.Header, route Route) {
	for name := range header {
		if !allowedHeaders().MatchString(name) {
			header.Del(name)
		}
	}
	for name, value := range route.Key.Headers {
		setConfiguredHeader(header, name, value)
	}
	for name, value := range route.Headers {
		setConfiguredHeader(header, name, value)
	}

	if route.NeedsNoKey() {
		return
	}
	keyIsBearerToken := route.Key.Variable == secret.OAuthVariable || route.Key.Variable == secret.BearerVariable
	if a.keyHeader == "" || route.Bearer || keyIsBearerToken {
		header.Set("Authorization", "Bearer "+string(route.Key.Value))
	} else {
		header.Set(a.keyHeader, string(route.Key.Value))
	}
}

// setConfiguredHeader sets a header that the user has configured, in place of the guest's value.
func setConfiguredHeader(header http.Header, name, value string) {
	// Anthropic-Beta is the exception. It lists the features that the agent's request depends on, so the user's value is
	// appended to it.
	if strings.EqualFold(name, "Anthropic-Beta") {
		value = strings.Join(append(header.Values(name), value), ",")
	}
	header.Set(name, value)
}
