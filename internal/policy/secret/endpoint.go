package secret

import (
	"fmt"
	"net/http"
	"net/url"
	"os"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// This file says where the requests that use an API key go, and which headers go with the key.

// versionSegment matches a path that names a version of an API, such as /v1beta/openai or /paas/v4.
var versionSegment = lazy.Regexp(`/v\d+([a-z]+\d*)?(/|$)`)

// URL returns the URL of an endpoint of a provider's API. path starts with the API's version, as in "/v1/messages".
func (k Key) URL(provider, path string) (*url.URL, error) {
	base, err := url.Parse(k.BaseURL)
	if err != nil || base.Host == "" {
		// The error leaves the address out, because the address may contain a password and the guest sees the error.
		return nil, fmt.Errorf("the host's %s is not a URL", providerDefaults[provider].urlVariable)
	}

	basePath := strings.TrimRight(base.Path, "/")
	version, endpoint, _ := strings.Cut(strings.TrimPrefix(path, "/"), "/")

	// A base URL is complete if it needs only the endpoint, such as "messages", and not also the version, such as "v1".
	isComplete := strings.HasSuffix(basePath, "/"+version)
	// OpenAI's clients never append a version. So the base URL of a service that imitates OpenAI may have its version
	// anywhere in the path, or in the query. If the URL comes from OPENAI_BASE_URL, it was written for those clients, and
	// is complete even with no version at all. But a URL that has no path always gets the version.
	if provider == config.OpenAI && basePath != "" {
		isComplete = k.URLFromEnv || base.RawQuery != "" || versionSegment().MatchString(basePath)
	}
	if !isComplete {
		basePath += "/" + version
	}

	return &url.URL{
		Scheme:   base.Scheme,
		Host:     base.Host,
		Path:     basePath + "/" + endpoint,
		RawQuery: base.RawQuery,
	}, nil
}

// Secrets returns the values that the guest must never see: the key, and any credential in its headers.
func (k Key) Secrets() []string {
	const minCredentialLength = 16

	var secrets []string
	if len(k.Value) > 0 {
		secrets = append(secrets, string(k.Value))
	}
	for _, value := range k.Headers {
		for word := range strings.FieldsSeq(value) { // A credential may follow a scheme, such as "Bearer".
			if len(word) >= minCredentialLength {
				secrets = append(secrets, word)
			}
		}
	}
	return secrets
}

// headersFromEnv returns the extra headers that the provider's own agent, such as Claude Code, would take from this
// process's environment.
func headersFromEnv(provider string) (map[string]string, error) {
	headers := map[string]string{}
	switch provider {
	case config.Anthropic:
		return parseHeaders("ANTHROPIC_CUSTOM_HEADERS")
	case config.OpenAI:
		variables := map[string]string{
			"OpenAI-Organization": "OPENAI_ORGANIZATION",
			"OpenAI-Project":      "OPENAI_PROJECT",
		}
		for name, variable := range variables {
			value := strings.TrimSpace(os.Getenv(variable))
			if value != "" {
				headers[name] = value
			}
		}
	}
	return headers, nil
}

// parseHeaders reads an environment variable that has one "Name: value" header on each line. Its errors never contain
// a header's value.
func parseHeaders(variable string) (map[string]string, error) {
	headers := map[string]string{}
	for i, line := range strings.Split(os.Getenv(variable), "\n") {
		if strings.TrimSpace(line) == "" {
			continue
		}
		name, value, hasColon := strings.Cut(line, ":")
		name = strings.TrimSpace(name)
		value = strings.TrimSpace(value)
		if !hasColon || !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidHeaderFieldValue(value) {
			return nil, hint.Wrap(fmt.Errorf("line %d of %s is not an HTTP header", i+1, variable),
				`write each header as "Name: value", on a line of its own`)
		}
		headers[http.CanonicalHeaderKey(name)] = value
	}
	return headers, nil
}
