package subscription

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/policy/agentkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// A fixture is a store whose issuer is served in memory.
type fixture struct {
	*testing.T
	Store
	issuer *testenv.Issuer
	// handler answers in place of the issuer, unless it is nil.
	handler http.HandlerFunc
}

func newFixture(t *testing.T, kind string) *fixture {
	f := &fixture{T: t, issuer: &testenv.Issuer{Lifetime: time.Hour}}
	f.Store = Store{Issuer: issuers[kind], Path: t.TempDir() + "/tokens.json", Transport: f}
	return f
}

func (f *fixture) RoundTrip(r *http.Request) (*http.Response, error) {
	recorder := httptest.NewRecorder()
	if f.handler != nil {
		f.handler(recorder, r)
	} else {
		f.issuer.ServeHTTP(recorder, r)
	}
	return recorder.Result(), nil
}

// adopt stores a new login of Claude Code, and returns its access token.
func (f *fixture) adopt() string {
	access, refresh := f.issuer.Issue()
	file := fmt.Sprintf(`{"claudeAiOauth":{"accessToken":%q,"refreshToken":%q}}`, access, refresh)
	testenv.Must(f, f.Adopt(f.Context(), []byte(file)))
	return access
}

func (f *fixture) accessToken() string {
	f.Helper()
	key, err := f.Key(f.Context())
	testenv.Must(f, err)
	return string(key.Value)
}

// startLogin returns a login, and a function that sends a request as the login's command does.
func (f *fixture) startLogin() (login *Login, stop func(), send func(call, contentType, body string) (string, error)) {
	var proxy Proxy
	server := httptest.NewServer(&proxy)
	f.Cleanup(server.Close)
	login, stop, err := proxy.Start(f.Store)
	testenv.Must(f, err)

	proxyURL, err := url.Parse(strings.TrimPrefix(login.Env()[0], "HTTPS_PROXY="))
	testenv.Must(f, err)
	proxyURL.Host = server.Listener.Addr().String()
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(login.CA())
	transport := &http.Transport{Proxy: http.ProxyURL(proxyURL), TLSClientConfig: &tls.Config{RootCAs: roots}}

	return login, stop, func(call, contentType, body string) (string, error) {
		method, address, _ := strings.Cut(call, " ")
		request, _ := http.NewRequestWithContext(f.Context(), method, address, strings.NewReader(body))
		request.Header.Set("Content-Type", contentType)
		response, err := transport.RoundTrip(request)
		if err != nil {
			return "", err
		}
		defer response.Body.Close()
		content, err := io.ReadAll(response.Body)
		return fmt.Sprint(response.StatusCode, " ", string(content)), err
	}
}

func (f *fixture) expectAnswer(want string) func(string, error) {
	return func(answer string, err error) {
		f.Helper()
		testenv.Must(f, err)
		if !strings.Contains(answer, want) {
			f.Errorf("got %s, want it to contain %s", answer, want)
		}
		for _, secret := range f.issuer.Secrets() {
			if strings.Contains(answer, secret) {
				f.Errorf("the guest got a real token: %s", answer)
			}
		}
	}
}

const (
	jsonType    = "application/json"
	formType    = "application/x-www-form-urlencoded"
	claudeToken = "POST https://platform.claude.com/v1/oauth/token"
	claudeGrant = `{"grant_type":"authorization_code","code":"made-up-code","code_verifier":"v","client_id":"c"}`
)

func TestEveryKindWithAnIssuerIsKnownToTheConfig(t *testing.T) {
	for _, kind := range agentkind.Names() {
		_, hasIssuer := IssuerFor(config.Agent{Kind: kind, Login: true})
		if hasIssuer != agentkind.KeepsLoginOnHost(kind) {
			t.Errorf("%s has an issuer: %v, but package agentkind says otherwise", kind, hasIssuer)
		}
	}
}

func TestClaudeCodeLogsInAndGetsOnlyPlaceholders(t *testing.T) {
	f := newFixture(t, agentkind.ClaudeCode)
	login, stop, send := f.startLogin()

	f.expectAnswer("400 ")(send(claudeToken, jsonType, strings.Replace(claudeGrant, "made-up", "wrong", 1)))
	if _, err := login.Result(); err == nil {
		t.Error("a wrong code counts as a login")
	}
	f.expectAnswer(`"refresh_token":"vivarium-placeholder"`)(send(claudeToken, jsonType, claudeGrant))
	f.expectAnswer(`"echo":"vivarium-placeholder"`)(send(claudeProfileCall, "", ""))
	f.expectAnswer("403 ")(send(claudeToken, jsonType, claudeGrant))

	email, err := login.Result()
	testenv.Must(t, err)
	key, plan, err := f.Peek()
	testenv.Must(t, err)
	if email != testenv.LoginEmail || plan != "max" || string(key.Value) != f.issuer.Secrets()[0] {
		t.Errorf("stored the token %s and the plan %q for %s", key.Value, plan, email)
	}
	if info, _ := os.Stat(f.Path); info.Mode().Perm()&0o077 != 0 {
		t.Errorf("the tokens' file has the mode %v", info.Mode())
	}

	stop()
	if _, err := send(claudeProfileCall, "", ""); err == nil {
		t.Error("the proxy still serves a login that has ended")
	}
}

func TestCodexLogsInAndGetsOnlyPlaceholders(t *testing.T) {
	f := newFixture(t, agentkind.Codex)
	_, _, send := f.startLogin()
	f.expectAnswer("WALR-USES")(send("POST https://auth.openai.com/api/accounts/deviceauth/usercode", jsonType, "{}"))
	f.expectAnswer(`.vivarium-placeholder"`)(send("POST https://auth.openai.com/oauth/token", formType,
		"grant_type=authorization_code&code=made-up-code&code_verifier=v&client_id=c"))

	key, err := f.Key(t.Context())
	testenv.Must(t, err)
	address, err := key.URL(config.OpenAI, "/v1/responses")
	testenv.Must(t, err)
	got := fmt.Sprint(address, key.Headers)
	const want = "https://chatgpt.com/backend-api/codex/responses map[ChatGPT-Account-ID:" + testenv.LoginAccount + "]"
	if got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestALoginReachesNothingElse(t *testing.T) {
	f := newFixture(t, agentkind.ClaudeCode)
	f.handler = func(_ http.ResponseWriter, r *http.Request) { t.Errorf("%s was sent", r.URL) }
	_, _, send := f.startLogin()
	for _, call := range []string{
		"GET https://example.com/",
		"POST https://api.anthropic.com/v1/messages",
		"POST https://api.anthropic.com/api/oauth/claude_cli/create_api_key",
		"GET https://api.anthropic.com/api/oauth/profile/../claude_cli/x",
		"POST https://auth.openai.com/oauth/token",
	} {
		f.expectAnswer("403 ")(send(call, jsonType, claudeGrant))
	}
	f.expectAnswer("403 ")(send(claudeToken, jsonType, `{"grant_type":"refresh_token","refresh_token":"an attacker's"}`))
}

func TestATunnelThatOutlivesItsLoginStoresNothing(t *testing.T) {
	f := newFixture(t, agentkind.ClaudeCode)
	login, stop, _ := f.startLogin()
	stop()
	header := http.Header{"Content-Type": {jsonType}}
	answer := login.answer(t.Context(), http.MethodPost, f.Issuer.tokenURL, header, []byte(claudeGrant))
	if answer.status != http.StatusForbidden || f.Exists() {
		t.Errorf("the answer has status %d, and a login is stored: %v", answer.status, f.Exists())
	}
}

func TestAnAccountWithoutASubscriptionIsRefused(t *testing.T) {
	f := newFixture(t, agentkind.ClaudeCode)
	f.handler = func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, `{"access_token":"a","scope":"org:create_api_key user:profile"}`)
	}
	login, _, send := f.startLogin()
	f.expectAnswer("no subscription")(send(claudeToken, jsonType, claudeGrant))
	if _, err := login.Result(); err == nil || !strings.Contains(err.Error(), "use the gateway") {
		t.Errorf("the result is %v", err)
	}
}

func TestManyCallersCauseOneRefresh(t *testing.T) {
	f := newFixture(t, agentkind.ClaudeCode)
	seenByGuest := f.adopt()
	var callers sync.WaitGroup
	for range 20 {
		callers.Go(func() {
			key, err := f.Key(t.Context())
			if err != nil || string(key.Value) == seenByGuest {
				t.Errorf("got the token %s and the error %v", key.Value, err)
			}
		})
	}
	callers.Wait()
	if f.issuer.Refreshes() != 1 {
		t.Errorf("%d refreshes, want 1", f.issuer.Refreshes())
	}
}

func TestATokenIsRefreshedShortlyBeforeItExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, agentkind.ClaudeCode)
		f.adopt()
		first := f.accessToken()
		time.Sleep(50 * time.Minute)
		if f.accessToken() != first {
			t.Error("the token was refreshed early")
		}

		// While the issuer is down, the old token is used, and the issuer is not asked at every call.
		time.Sleep(5 * time.Minute)
		attempts := 0
		f.handler = func(w http.ResponseWriter, _ *http.Request) {
			attempts++
			http.Error(w, `{"error":"temporarily_unavailable"}`, http.StatusBadRequest)
		}
		if f.accessToken()+f.accessToken() != first+first || attempts != 1 {
			t.Errorf("the token changed, or the issuer was asked %d times", attempts)
		}

		f.handler = nil
		time.Sleep(minRefreshInterval)
		if f.accessToken() == first {
			t.Error("the token was not refreshed")
		}
	})
}

func TestRejectedCallsCannotFloodTheIssuer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, agentkind.ClaudeCode)
		f.adopt()
		for range 25 {
			key, err := f.Key(t.Context())
			testenv.Must(t, err)
			_, err = f.Renew(t.Context(), key)
			testenv.Must(t, err)
			time.Sleep(time.Second)
		}
		if f.issuer.Refreshes() != 4 {
			t.Errorf("%d refreshes, want the first one, and one for every ten seconds", f.issuer.Refreshes())
		}
	})
}

func TestARevokedLoginEnds(t *testing.T) {
	f := newFixture(t, agentkind.ClaudeCode)
	f.adopt()
	f.issuer.RevokeAll()
	_, keyErr := f.Key(t.Context())
	_, _, peekErr := f.Peek()
	if !errors.Is(keyErr, ErrLoggedOut) || !errors.Is(peekErr, ErrLoggedOut) {
		t.Fatalf("got %v and %v", keyErr, peekErr)
	}

	_, _, send := f.startLogin()
	f.expectAnswer("200 ")(send(claudeToken, jsonType, claudeGrant))
	f.accessToken()
}

func TestWithoutTokens(t *testing.T) {
	for _, test := range []struct{ kind, file, want string }{
		{agentkind.ClaudeCode, `{"claudeAiOauth":{"accessToken":"a"}}`, ``},
		{agentkind.ClaudeCode, `{"claudeAiOauth":{"accessToken":"a"},"mcpOAuth":{"x":1}}`, `{"mcpOAuth":{"x":1}}`},
		{agentkind.ClaudeCode, `{"mcpOAuth": {}}`, `{"mcpOAuth": {}}`},
		{agentkind.ClaudeCode, `{"half`, `{"half`},
		{agentkind.Codex, `{"OPENAI_API_KEY":null,"tokens":{"access_token":"a"}}`, ``},
		{agentkind.Codex, `{"OPENAI_API_KEY":"k","tokens":null}`, `{"OPENAI_API_KEY":"k","tokens":null}`},
		{agentkind.Codex, ``, ``},
	} {
		if got := string(issuers[test.kind].WithoutTokens([]byte(test.file))); got != test.want {
			t.Errorf("%s of %s: got %q, want %q", test.file, test.kind, got, test.want)
		}
	}
}
