package subscription

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/tidwall/gjson"

	"github.com/vivarium-sandbox/vivarium/internal/net/certs"
)

// placeholder is what the login command gets in place of each token. It gives access to nothing.
const placeholder = "vivarium-placeholder"

// A Login is one run of an agent's login command.
type Login struct {
	store     Store
	authority *certs.Authority
	password  string

	// mu makes the command's calls run one at a time.
	mu sync.Mutex
	// obtained holds the tokens of this login. It is empty until the issuer has granted them.
	obtained tokens
	// email is the address of the account, as the issuer has given it.
	email string
	// ended means that the command has exited. Requests are then refused, even on a tunnel that the guest has kept open.
	ended bool
	// failure is the latest error with which the host has failed one of the command's calls.
	failure error
}

// Result returns the email address of the account that has logged in, or an error if the host has not stored a login.
func (l *Login) Result() (email string, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.obtained.Access != "" {
		return l.email, nil
	}
	if l.failure != nil {
		return "", l.failure
	}
	return "", errors.New("the login did not finish")
}

func (l *Login) end() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.ended = true
}

// answer returns the response to one request of the login command.
func (l *Login) answer(ctx context.Context, method, address string, guestHeader http.Header, body []byte) response {
	l.mu.Lock()
	defer l.mu.Unlock()

	header := http.Header{}
	for _, name := range []string{"Content-Type", "User-Agent", "Anthropic-Beta", "Originator"} {
		header[name] = guestHeader[name]
	}

	call := method + " " + address
	var answer response
	var err error
	switch {
	case l.ended:
		return errorResponse(http.StatusForbidden, errors.New("the login has ended"))
	case call == "POST "+l.store.Issuer.tokenURL:
		answer, err = l.exchangeCode(ctx, header, body)
	case slices.Contains(l.store.Issuer.otherLoginCalls, call):
		answer, err = l.forward(ctx, method, address, header, body)
	default:
		return errorResponse(http.StatusForbidden, errors.New("this request is not part of a login"))
	}
	if err != nil {
		l.failure = err
		return errorResponse(http.StatusBadGateway, err)
	}
	return answer
}

// exchangeCode exchanges an authorization code, stores the tokens, and returns the response with placeholders.
func (l *Login) exchangeCode(ctx context.Context, header http.Header, body []byte) (response, error) {
	// The token request (an OAuth grant) is decoded and encoded again. Otherwise the guest could craft a body that passes
	// the check below, and that the issuer parses as another type of grant.
	isJSON := strings.HasPrefix(header.Get("Content-Type"), "application/json")
	grant := decodeGrant(body, isJSON)
	alreadyExchanged := l.obtained.Access != ""
	if grant["grant_type"] != "authorization_code" || alreadyExchanged {
		return errorResponse(http.StatusForbidden, errors.New("a login may exchange only one authorization code")), nil
	}
	answer, err := l.store.call(ctx, http.MethodPost, l.store.Issuer.tokenURL, header, encodeGrant(grant, isJSON))
	if err != nil {
		return response{}, err
	}
	if answer.status >= http.StatusBadRequest { // The login command shows the issuer's own error.
		return answer, nil
	}
	if !answer.hasTokens() {
		return response{}, fmt.Errorf("%s answered with status %d and no token", l.store.Issuer.tokenURL, answer.status)
	}

	granted := gjson.ParseBytes(answer.body)
	obtained := tokens{ClientID: grant["client_id"]}.updatedBy(granted, time.Now())
	scope := l.store.Issuer.modelScope
	if scope != "" && !slices.Contains(strings.Fields(obtained.Scope), scope) {
		return response{}, errors.New("that account has no subscription; for an API account, use the gateway with a key")
	}
	if err := l.keep(ctx, obtained); err != nil {
		return response{}, err
	}
	l.email = cmp.Or(granted.Get("account.email_address").Str, claimsOf(granted.Get("id_token").Str).Get("email").Str)
	return response{status: http.StatusOK, body: withPlaceholders(granted)}, nil
}

// forward passes on a call that returns no token. Once this login has an access token, the call is made with it.
func (l *Login) forward(
	ctx context.Context, method, address string, header http.Header, body []byte,
) (response, error) {
	if l.obtained.Access == "" {
		return l.store.call(ctx, method, address, header, body)
	}

	header.Set("Authorization", "Bearer "+l.obtained.Access)
	answer, err := l.store.call(ctx, method, address, header, body)
	if err != nil {
		return response{}, err
	}
	answer.body = bytes.ReplaceAll(answer.body, []byte(l.obtained.Access), []byte(placeholder))

	// Claude's profile names the subscription's plan, as in "claude_max".
	isProfile := method+" "+address == claudeProfileCall && answer.status == http.StatusOK
	if !isProfile {
		return answer, nil
	}
	organizationType := gjson.GetBytes(answer.body, "organization.organization_type").Str
	return answer, l.store.setPlan(ctx, strings.TrimPrefix(organizationType, "claude_"))
}

// keep stores the tokens of this login, in place of any earlier login.
func (l *Login) keep(ctx context.Context, obtained tokens) error {
	err := l.store.withLock(context.WithoutCancel(ctx), func() error { return l.store.save(obtained) })
	if err != nil {
		return err
	}
	l.obtained = obtained
	return nil
}

// withPlaceholders returns a token response for the guest. It copies only fields that are known to hold no token.
func withPlaceholders(granted gjson.Result) []byte {
	fields := map[string]any{"access_token": placeholder, "refresh_token": placeholder}
	for _, name := range []string{"token_type", "expires_in", "scope", "account", "organization"} {
		if granted.Get(name).Exists() {
			fields[name] = granted.Get(name).Value()
		}
	}
	// Codex reads the account from the ID token, which has the form "header.claims.signature". The guest gets the token
	// without its signature, which makes it useless as a credential.
	parts := strings.Split(granted.Get("id_token").Str, ".")
	if len(parts) == 3 {
		fields["id_token"] = parts[0] + "." + parts[1] + "." + placeholder
	}
	encoded, _ := json.Marshal(fields) // The values come from JSON.
	return encoded
}

// decodeGrant parses a token request. It keeps only the fields that are needed to exchange an authorization code.
func decodeGrant(body []byte, isJSON bool) map[string]string {
	form, _ := url.ParseQuery(string(body)) // The issuer reports a field that is missing.
	grant := map[string]string{}
	for _, name := range []string{"grant_type", "code", "code_verifier", "client_id", "redirect_uri", "state"} {
		value := form.Get(name)
		if isJSON {
			value = gjson.GetBytes(body, name).Str
		}
		if value != "" {
			grant[name] = value
		}
	}
	return grant
}

func encodeGrant(grant map[string]string, isJSON bool) []byte {
	if isJSON {
		encoded, _ := json.Marshal(grant) // A map of strings can always be encoded.
		return encoded
	}
	form := url.Values{}
	for name, value := range grant {
		form.Set(name, value)
	}
	return []byte(form.Encode())
}

func errorResponse(status int, cause error) response {
	body, _ := json.Marshal(map[string]string{"error": "vivarium", "error_description": "vivarium: " + cause.Error()})
	return response{status: status, body: body}
}
