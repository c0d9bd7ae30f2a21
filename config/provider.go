package config

import (
	"cmp"
	"fmt"
	"net/textproto"
	"net/url"
	"slices"
	"strings"

	"github.com/zclconf/go-cty/cty"
	"golang.org/x/net/http/httpguts"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// These are the model APIs, and the names of their standard providers.
const (
	Anthropic = "anthropic"
	OpenAI    = "openai"
	Google    = "google"
)

var apiNames = []string{Anthropic, Google, OpenAI}

// A Provider says where model calls go, and which key they use.
//
// A standard provider has the same name as its API, such as "anthropic". For such a provider, an empty BaseURL means
// the public API, and an empty Source means that the key is in the API's usual environment variables. Any other
// provider always has a BaseURL, and an empty Source means that it needs no key.
type Provider struct {
	// Name is the label of the provider block.
	Name string `json:"name"`
	// API is [Anthropic], [OpenAI] or [Google]. It is empty for a standard provider; see [Provider.APIName].
	API string `json:"api,omitempty"`
	// BaseURL is the address of the API. It has no final slash, and no query parameter other than api-version.
	BaseURL string `json:"base_url,omitempty"`
	Source
	// Prices are the prices of the provider's models. See [Provider.PriceOf].
	Prices []Price `json:"prices,omitempty"`
	// Headers are added to every call. The keys are canonical header names.
	Headers map[string]string `json:"headers,omitempty"`
	// Bearer sends the key as "Authorization: Bearer", in place of the API's own header.
	Bearer bool `json:"bearer,omitempty"`
	// NoHostedTools removes from each call the tools that run at the provider, such as web search, through which the guest
	// could reach the network.
	NoHostedTools bool `json:"no_hosted_tools,omitempty"`
}

// APIName returns the API that the provider speaks.
func (p Provider) APIName() string { return cmp.Or(p.API, p.Name) }

// IsStandard reports whether the provider is named for its API.
func (p Provider) IsStandard() bool { return p.API == "" }

// NeedsNoKey reports whether the provider's calls carry no key, as is usual for a server on the user's own machine.
func (p Provider) NeedsNoKey() bool {
	return !p.IsStandard() && p.Env == "" && p.File == "" && len(p.Command) == 0
}

// A Price gives the cost, in US dollars, of a million tokens of each kind.
type Price struct {
	// Model is a pattern for the names of models, in which * matches any text.
	Model      string  `json:"model"`
	Input      float64 `json:"input"`
	Output     float64 `json:"output"`
	CacheRead  float64 `json:"cache_read"`
	CacheWrite float64 `json:"cache_write"`
}

// PriceOf returns the price of a model. If several patterns match the model's name, the pattern with the most
// literal characters wins. found is false if no pattern matches.
func (p Provider) PriceOf(model string) (price Price, found bool) {
	bestLength := -1
	for _, candidate := range p.Prices {
		parts := strings.Split(candidate.Model, "*")
		literalLength := len(strings.Join(parts, ""))
		if literalLength > bestLength && matchesParts(model, parts) {
			price = candidate
			bestLength = literalLength
		}
	}
	return price, bestLength >= 0
}

// matchesParts reports whether name matches a pattern that has been split at each "*". There is at least one part.
func matchesParts(name string, parts []string) bool {
	rest, ok := strings.CutPrefix(name, parts[0])
	if !ok {
		return false
	}
	if len(parts) == 1 {
		return rest == ""
	}

	for _, part := range parts[1 : len(parts)-1] {
		_, rest, ok = strings.Cut(rest, part)
		if !ok {
			return false
		}
	}
	return strings.HasSuffix(rest, parts[len(parts)-1])
}

func decodeProvider(b *block) Provider {
	defer b.finish()

	provider := Provider{
		Name:    b.name,
		API:     decodeAPI(b),
		BaseURL: parsed(b, "base_url", "", `"https://llm.example.com"`, parseBaseURL),
		Source:  decodeSource(b, sourceOptional),
		Headers: decodeHeaders(b),
		Bearer:  b.boolean("bearer"),

		NoHostedTools: b.isSet("hosted_tools") && !b.boolean("hosted_tools"),
	}

	// b.labelled would refuse the "*" and "." that the label of a price may contain.
	prices := b.nested("price", 1, `It takes a model's name, or a pattern: price "claude-*" { ... }`)
	for _, price := range b.merge("price", prices) {
		provider.Prices = append(provider.Prices, decodePrice(price))
	}
	return provider
}

// decodeAPI returns the value of [Provider.API], which is empty for a standard provider.
func decodeAPI(b *block) string {
	api := keyword(b, "api", noOverride, "", apiNames...)
	isStandard := slices.Contains(apiNames, b.name)
	switch {
	case isStandard && api != "" && api != b.name:
		b.add(b.at, "Provider is named for another API", "Give this provider another name, or remove its api.")
	case !isStandard && !b.isSet("api"):
		b.add(b.at, "Unknown provider",
			hint.Suggest(b.name, apiNames)+` For any other name, say which API the provider speaks: api = "openai".`)
	case !isStandard:
		b.require("base_url", `"https://llm.example.com"`)
		return api
	}
	return ""
}

func decodePrice(b *block) Price {
	defer b.finish()

	b.require("input", "3")
	b.require("output", "15")
	const mayBeZero = true
	input := b.dollars("input", 0, mayBeZero)
	return Price{
		Model:      strings.TrimSpace(b.name),
		Input:      input,
		Output:     b.dollars("output", 0, mayBeZero),
		CacheRead:  b.dollars("cache_read", input, mayBeZero),
		CacheWrite: b.dollars("cache_write", input, mayBeZero),
	}
}

func decodeHeaders(b *block) map[string]string {
	keyHeaders := []string{"Authorization", "X-Api-Key", "X-Goog-Api-Key", "Api-Key"}
	transportHeaders := []string{
		"Host", "Connection", "Upgrade", "Content-Length", "Content-Encoding", "Transfer-Encoding", "Accept-Encoding",
	}

	headers := map[string]string{}
	for _, item := range b.items("headers", cty.Map(cty.String), `{ anthropic-workspace-id = "wrkspc_01" }`) {
		name := textproto.CanonicalMIMEHeaderKey(item.key)
		_, repeated := headers[name]
		switch {
		case !httpguts.ValidHeaderFieldName(name):
			b.add(item.at, "Invalid header", `Use letters, digits and "-" in its name, and leave out the colon.`)
		case !httpguts.ValidHeaderFieldValue(item.value):
			b.add(item.at, "Invalid header", "Remove the line breaks and control characters from its value.")
		case slices.Contains(keyHeaders, name):
			b.add(item.at, "Header is for the key", `Name the key's place with "from_env", "from_file" or "from_command". `+
				`To send it as a bearer token, write bearer = true.`)
		case slices.Contains(transportHeaders, name):
			b.add(item.at, "Header cannot be set", "The gateway manages this header itself. Remove it.")
		case repeated:
			b.add(item.at, "Duplicate header", "Letter case makes no difference in a header's name. Remove one of the two.")
		default:
			headers[name] = strings.TrimSpace(item.value)
		}
	}
	if len(headers) == 0 {
		return nil
	}
	return headers
}

// apiVersionQuery matches the only query that a base URL may have. Azure needs api-version, and any other parameter
// might hold a credential.
var apiVersionQuery = lazy.Regexp(`^(api-version=[\w.-]+)?$`)

func parseBaseURL(written string) (baseURL, complaint string) {
	written = strings.TrimSpace(written)
	if !strings.Contains(written, "://") {
		written = "https://" + written
	}

	u, err := url.Parse(written)
	if err != nil || !isPlainHTTPURL(u) {
		return "", `Give an http or https address with no query other than api-version, such as "https://llm.example.com".`
	}
	if u.User != nil {
		return "", `Take the credential out of it, and name its place with "from_env", "from_file" or "from_command".`
	}

	u.Host = strings.ToLower(u.Host)
	u.Path = strings.TrimRight(u.Path, "/")
	u.RawPath = strings.TrimRight(u.RawPath, "/")
	return u.String(), ""
}

// isPlainHTTPURL reports whether u is an http or https URL with a host, no fragment, and no query but api-version.
func isPlainHTTPURL(u *url.URL) bool {
	isHTTP := u.Scheme == "https" || u.Scheme == "http"
	return isHTTP && u.Hostname() != "" && apiVersionQuery().MatchString(u.RawQuery) && u.Fragment == ""
}

// dollars reads a setting as an amount of money. It returns fallback if the setting is left out, null or invalid.
func (b *block) dollars(name string, fallback float64, mayBeZero bool) float64 {
	const maxDollars = 1e9

	v, expr, ok := b.value(name, cty.Number, "5")
	if !ok {
		return fallback
	}
	amount, _ := v.AsBigFloat().Float64()
	if amount < 0 || amount > maxDollars || (amount == 0 && !mayBeZero) {
		b.add(expr.Range(), "Invalid "+name, fmt.Sprintf("Give an amount of dollars, as in %s = 2.5.", name))
		return fallback
	}
	return amount
}
