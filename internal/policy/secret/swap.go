package secret

import (
	"encoding/base64"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/policy/gitpush"
	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
)

// A Swap is a secret that the guest knows only by its placeholder. The host swaps the real value in as a request leaves
// the guest.
type Swap struct {
	Placeholder, Value string
	// Hosts lists the destinations that may receive the real value.
	Hosts []netrule.Rule
	// Limits restricts the git pushes and other writing requests that may carry the secret. It is nil, and restricts
	// nothing, unless the secret has the setting git_push.
	Limits *gitpush.Limits
}

// Swaps is a list of secrets to swap in, either for a whole sandbox or for one destination.
type Swaps []Swap

// SwapsOf returns a Swap for each of a sandbox's secrets that is not exposed to the guest.
func SwapsOf(sandbox *config.Sandbox, values Values) Swaps {
	var swaps Swaps
	for _, s := range sandbox.Secrets {
		if s.Expose {
			continue
		}
		swaps = append(swaps, Swap{
			Placeholder: Placeholder(sandbox, s.Name),
			Value:       string(values[s.Name]),
			Hosts:       netrule.ParseAll(s.Hosts),
			Limits:      gitpush.NewLimits(s.Name, s.GitPush, s.AllowWrites),
		})
	}
	for _, dotenv := range sandbox.Dotenvs {
		swaps = append(swaps, dotenvSwaps(sandbox, dotenv, values)...)
	}
	return swaps
}

// For returns the swaps whose secrets may be sent to the server with the given DNS name, on a port. Port 0 stands for
// any port.
func (swaps Swaps) For(name string, port uint16) Swaps {
	allows := func(r netrule.Rule) bool { return r.HasName(name) && (port == 0 || r.Ports.Has(port)) }
	return slices.DeleteFunc(slices.Clone(swaps), func(s Swap) bool { return !slices.ContainsFunc(s.Hosts, allows) })
}

// LimitsOn returns the limits of each secret that [Swaps.Apply] would put into a request with the given header.
func (swaps Swaps) LimitsOn(header http.Header) []*gitpush.Limits {
	var limits []*gitpush.Limits
	for _, s := range swaps {
		if s.Limits == nil {
			continue
		}
		// The request uses the secret if swapping in that secret alone changes the header.
		swapped := header.Clone()
		Swaps{s}.Apply(swapped)
		if !maps.EqualFunc(header, swapped, slices.Equal) {
			limits = append(limits, s.Limits)
		}
	}
	return limits
}

// Apply replaces the placeholders in a request's headers with the real values. It returns a mask for the caller to
// apply to the response, so that a server that echoes a secret does not reveal it to the guest. The mask covers every
// secret in swaps, even one that this request does not use, because a server may repeat what an earlier request sent.
func (swaps Swaps) Apply(header http.Header) Mask {
	var mask Mask
	for _, s := range swaps {
		mask = mask.With(s.Value)
	}

	for name, values := range header {
		for i, value := range values {
			values[i] = swaps.replace(value)

			// Basic authentication encodes the placeholder in base64, where the replacement above cannot find it.
			scheme, encoded, _ := strings.Cut(value, " ")
			if name != "Authorization" || !strings.EqualFold(scheme, "Basic") {
				continue
			}
			if swapped, ok := swaps.replaceInBase64(encoded); ok {
				values[i] = scheme + " " + swapped
				mask = mask.With(strings.TrimRight(swapped, "=")) // The server may echo the encoded form too.
			}
		}
	}
	return mask
}

// replace returns text with the real value in place of each placeholder. It makes a single pass, so the result of one
// replacement can never join the text around it to form another placeholder.
func (swaps Swaps) replace(text string) string {
	var pairs []string
	for _, s := range swaps {
		pairs = append(pairs, s.Placeholder, s.Value)
	}
	return strings.NewReplacer(pairs...).Replace(text)
}

// replaceInBase64 is like replace, for text that is encoded in base64. It returns false if it has replaced nothing.
func (swaps Swaps) replaceInBase64(encoded string) (string, bool) {
	decoded, err := base64.StdEncoding.DecodeString(strings.TrimSpace(encoded))
	if err != nil {
		return "", false
	}
	swapped := swaps.replace(string(decoded))
	if swapped == string(decoded) {
		return "", false
	}
	return base64.StdEncoding.EncodeToString([]byte(swapped)), true
}
