package testenv

import (
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/tidwall/gjson"
)

const (
	// LoginCode is the only authorization code that an [Issuer] accepts.
	LoginCode = "made-up-code"
	// IssuedPrefix starts every token and signature that an [Issuer] issues.
	IssuedPrefix = "issued-by-the-mock-"
	// LoginEmail is the address of the account that logs in to an [Issuer].
	LoginEmail = "walrus@example.com"
	// LoginAccount is the ID of the ChatGPT workspace of the account with the address [LoginEmail].
	LoginAccount = "0b5c9d3e-made-up-account"
)

// An Issuer is an HTTP handler that fakes the OAuth servers of Anthropic and OpenAI, and the model APIs that take their
// tokens. Like the real servers, it accepts a refresh token only once. If a refresh token is used twice, the Issuer
// ends every login.
type Issuer struct {
	// Models answers the model calls that have a valid access token.
	Models *Provider
	// Lifetime is the lifetime that the Issuer reports for an access token. The Issuer does not enforce it.
	Lifetime time.Duration
	// CallsPerToken, if it is not zero, revokes an access token after that many model calls.
	CallsPerToken int

	mu sync.Mutex
	// logins holds the current tokens of each login.
	logins []*issuedLogin
	// issued holds every token and signature that has been issued.
	issued    []string
	refreshes int
}

type issuedLogin struct {
	access, refresh string
	calls           int
}

// Issue starts a login, and returns its tokens.
func (i *Issuer) Issue() (access, refresh string) {
	i.mu.Lock()
	defer i.mu.Unlock()
	login := i.newLogin()
	return login.access, login.refresh
}

// Secrets returns every token and signature that has been issued.
func (i *Issuer) Secrets() []string {
	i.mu.Lock()
	defer i.mu.Unlock()
	return slices.Clone(i.issued)
}

// Refreshes returns the number of refreshes that have succeeded.
func (i *Issuer) Refreshes() int {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.refreshes
}

// RevokeAll ends every login.
func (i *Issuer) RevokeAll() {
	i.mu.Lock()
	defer i.mu.Unlock()
	i.logins = nil
}

// ServeHTTP answers a request to any of the servers.
func (i *Issuer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	switch r.Host + r.URL.Path {
	case "platform.claude.com/v1/oauth/token", "auth.openai.com/oauth/token":
		i.serveGrant(w, r)
	case "auth.openai.com/api/accounts/deviceauth/usercode":
		_, _ = io.WriteString(w, `{"device_auth_id":"device","user_code":"WALR-USES","interval":"1"}`)
	case "auth.openai.com/api/accounts/deviceauth/token":
		_, _ = fmt.Fprintf(w, `{"authorization_code":%q,"code_challenge":"c","code_verifier":"v"}`, LoginCode)
	default:
		i.serveAPI(w, r)
	}
}

func (i *Issuer) serveAPI(w http.ResponseWriter, r *http.Request) {
	lacksAccount := r.Host == "chatgpt.com" && r.Header.Get("Chatgpt-Account-Id") != LoginAccount
	lacksBeta := r.URL.Path == "/v1/messages" && !strings.Contains(r.Header.Get("Anthropic-Beta"), "oauth-")
	isModelCall := r.Method == http.MethodPost
	if lacksAccount || lacksBeta || !i.accepts(keyOf(r), isModelCall) {
		http.Error(w, `{"error":{"type":"authentication_error","message":"expired"}}`, http.StatusUnauthorized)
		return
	}

	switch r.Host + r.URL.Path {
	case "api.anthropic.com/api/oauth/profile":
		// "echo" repeats the access token, so that a test can check that the token is kept from the guest.
		_, _ = fmt.Fprintf(w, `{"account":{"uuid":"a","email":%q},`+
			`"organization":{"uuid":"o","organization_type":"claude_max"},"echo":%q}`, LoginEmail, keyOf(r))
	case "api.anthropic.com/api/oauth/claude_cli/roles":
		_, _ = io.WriteString(w, `{"organization_role":"admin"}`)
	case "api.anthropic.com/v1/messages", "chatgpt.com/backend-api/codex/responses":
		// Give the request the path and the API key that i.Models expects.
		r.URL.Path = strings.Replace(r.URL.Path, "/backend-api/codex", "/v1", 1)
		r.Header.Set("Authorization", "Bearer "+i.Models.Key)
		if r.Host == "chatgpt.com" {
			w = untypedWriter{w}
		}
		i.Models.ServeHTTP(w, r)
	default:
		http.NotFound(w, r)
	}
}

// An untypedWriter sends its response with no Content-Type, as ChatGPT's server does.
type untypedWriter struct{ http.ResponseWriter }

func (w untypedWriter) Write(p []byte) (int, error) {
	w.Header()["Content-Type"] = nil // If the key were deleted, net/http would guess a type.
	return w.ResponseWriter.Write(p)
}

// accepts reports whether an access token is valid. It counts a model call against the token's CallsPerToken.
func (i *Issuer) accepts(accessToken string, isModelCall bool) bool {
	i.mu.Lock()
	defer i.mu.Unlock()
	for _, login := range i.logins {
		if login.access != accessToken {
			continue
		}
		if isModelCall {
			login.calls++
		}
		return i.CallsPerToken == 0 || login.calls <= i.CallsPerToken
	}
	return false
}

// serveGrant is the OAuth token endpoint. It takes its parameters as JSON or as a form.
func (i *Issuer) serveGrant(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	field := func(name string) string {
		if strings.HasPrefix(r.Header.Get("Content-Type"), "application/json") {
			return gjson.GetBytes(body, name).Str
		}
		form, _ := url.ParseQuery(string(body))
		return form.Get(name)
	}

	i.mu.Lock()
	defer i.mu.Unlock()
	var login *issuedLogin
	switch {
	case field("client_id") == "":
		// A request without a client ID gets no login, and is refused below.
	case field("grant_type") == "authorization_code" && field("code") == LoginCode && field("code_verifier") != "":
		login = i.newLogin()
	case field("grant_type") == "refresh_token":
		login = i.refresh(field("refresh_token"))
	}
	if login == nil {
		http.Error(w, `{"error":"invalid_grant"}`, http.StatusBadRequest)
		return
	}

	_ = json.NewEncoder(w).Encode(map[string]any{
		"token_type":    "Bearer",
		"access_token":  login.access,
		"refresh_token": login.refresh,
		"id_token":      i.newIDToken(),
		"expires_in":    int(i.Lifetime.Seconds()),
		"scope":         "user:profile user:inference",
		"account":       map[string]string{"uuid": "a", "email_address": LoginEmail},
		"organization":  map[string]string{"uuid": "o"},
		"future_token":  i.newSecret(), // This stands for a secret field that vivarium does not know.
	})
}

func (i *Issuer) newLogin() *issuedLogin {
	login := &issuedLogin{access: i.newSecret(), refresh: i.newSecret()}
	i.logins = append(i.logins, login)
	return login
}

// refresh rotates a login's tokens. It returns nil, and ends every login, if the refresh token is not current.
func (i *Issuer) refresh(refreshToken string) *issuedLogin {
	for _, login := range i.logins {
		if login.refresh == refreshToken {
			*login = issuedLogin{access: i.newSecret(), refresh: i.newSecret()}
			i.refreshes++
			return login
		}
	}
	i.logins = nil
	return nil
}

func (i *Issuer) newIDToken() string {
	claims := fmt.Sprintf(`{"email":%q,"https://api.openai.com/auth":{"chatgpt_account_id":%q,"chatgpt_plan_type":"pro"}}`,
		LoginEmail, LoginAccount)
	encode := base64.RawURLEncoding.EncodeToString
	return encode([]byte(`{"alg":"RS256"}`)) + "." + encode([]byte(claims)) + "." + i.newSecret()
}

func (i *Issuer) newSecret() string {
	secret := IssuedPrefix + rand.Text()
	i.issued = append(i.issued, secret)
	return secret
}
