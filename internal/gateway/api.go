package gateway

import (
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/secret"
	"github.com/vivarium-sandbox/vivarium/internal/wire"
)

// This file is what the gateway knows of each provider's API.

type api struct {
	// billed and free match the method and path of the calls that pass. A key is good for much else,
	// such as files and batches.
	billed, free *regexp.Regexp
	// urlVariable and urlSuffix are how its clients are told of another server.
	urlVariable, urlSuffix string
	keyHeader              string
	// usage reads one event of a stream, or a whole response.
	usage func(event gjson.Result) reading
}

// A reading is what an event says of its call so far.
type reading struct {
	Tokens
	model string
	final bool
}

var apis = map[string]api{
	config.Anthropic: {
		regexp.MustCompile(`^POST /v1/messages$`), regexp.MustCompile(`^(POST /v1/messages/count_tokens|GET /v1/models(/\w[\w.-]*)?)$`),
		"ANTHROPIC_BASE_URL", "", "X-Api-Key",
		func(event gjson.Result) reading {
			start := event.Get("message")
			if start.IsObject() {
				event = start
			}
			u := event.Get("usage")
			return reading{
				Tokens{u.Get("input_tokens").Int(), u.Get("output_tokens").Int(), u.Get("cache_read_input_tokens").Int(), u.Get("cache_creation_input_tokens").Int()},
				event.Get("model").Str, u.IsObject() && !start.IsObject(),
			}
		},
	},
	config.OpenAI: {
		regexp.MustCompile(`^POST /v1/(responses|responses/compact|chat/completions|embeddings)$`), regexp.MustCompile(`^GET /v1/models(/\w[\w.-]*)?$`),
		"OPENAI_BASE_URL", "/v1", "Authorization",
		func(event gjson.Result) reading {
			if response := event.Get("response"); response.IsObject() {
				event = response
			}
			u := event.Get("usage")
			either := func(a, b string) int64 { return max(u.Get(a).Int(), u.Get(b).Int()) }
			cached := either("input_tokens_details.cached_tokens", "prompt_tokens_details.cached_tokens")
			return reading{
				Tokens{Input: either("input_tokens", "prompt_tokens") - cached, Output: either("output_tokens", "completion_tokens"), CacheRead: cached},
				event.Get("model").Str, u.IsObject(),
			}
		},
	},
	config.Google: {
		regexp.MustCompile(`^POST /v1(?:beta)?/models/(?P<model>\w[\w.-]*):(generateContent|streamGenerateContent|embedContent|batchEmbedContents)$`),
		regexp.MustCompile(`^(POST /v1(beta)?/models/\w[\w.-]*:countTokens|GET /v1(beta)?/models(/\w[\w.-]*)?)$`),
		"GOOGLE_GEMINI_BASE_URL", "", "X-Goog-Api-Key",
		func(event gjson.Result) reading {
			if event.IsArray() { // a stream that was not asked for as events
				event = event.Get("@reverse.0")
			}
			u := event.Get("usageMetadata")
			count := func(name string) int64 { return u.Get(name + "TokenCount").Int() }
			return reading{
				Tokens{Input: count("prompt") + count("toolUsePrompt") - count("cachedContent"), Output: count("candidates") + count("thoughts"), CacheRead: count("cachedContent")},
				event.Get("modelVersion").Str, u.IsObject() && event.Get("candidates.0.finishReason").Exists(),
			}
		},
	},
}

// BaseURL returns what a client in the guest takes for a provider's.
func BaseURL(provider string) string {
	return "http://" + wire.GatewayAddress + "/" + provider + apis[provider].urlSuffix
}

// tokenOf returns the credential of a request, wherever its client puts that.
func tokenOf(r *http.Request) string {
	for _, token := range []string{r.Header.Get("X-Api-Key"), r.Header.Get("X-Goog-Api-Key"), strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "), r.URL.Query().Get("key")} {
		if strings.HasPrefix(token, tokenPrefix) {
			return token
		}
	}
	return ""
}

// Only these reach the provider. Others can pick another project or method, and at some
// proxies another server.
var (
	passedHeaders = regexp.MustCompile(`^(Accept|Content-Type|Content-Encoding|User-Agent|Anthropic-(Version|Beta|Dangerous-Direct-Browser-Access)|X-App|X-Claude-.*|X-Stainless-.*|` +
		`Openai-Beta|Originator|Version|(Session|Thread|Conversation)[-_][Ii]d|X-Client-Request-Id|X-Codex-.*|X-Openai-.*|X-Goog-Api-Client)$`)
	passedParameters = []string{"alt", "beta", "client_version", "limit", "after_id", "pageSize", "pageToken"}
)

// address makes a request one to the provider, with the real key.
func (a api) address(out *http.Request, base *url.URL, path string, key secret.Key) {
	query := out.URL.Query()
	for name := range query {
		if !slices.Contains(passedParameters, name) {
			query.Del(name)
		}
	}
	// People give a base URL with the API's version, or without.
	version, _, _ := strings.Cut(path[1:], "/")
	out.URL, out.Host = &url.URL{Scheme: base.Scheme, Host: base.Host, Path: strings.TrimSuffix(base.Path, "/"+version) + path, RawQuery: query.Encode()}, ""
	for name := range out.Header {
		if !passedHeaders.MatchString(name) {
			out.Header.Del(name)
		}
	}
	if out.Trailer = nil; a.keyHeader == "Authorization" || key.Variable == secret.OAuthVariable || key.Variable == secret.BearerVariable {
		out.Header.Set("Authorization", "Bearer "+string(key.Value))
	} else {
		out.Header.Set(a.keyHeader, string(key.Value))
	}
}
