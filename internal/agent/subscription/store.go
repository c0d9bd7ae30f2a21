package subscription

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"time"

	"github.com/tidwall/gjson"

	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// ErrLoggedOut means that there is no login, or that the issuer no longer accepts the login.
var ErrLoggedOut = errors.New("the agent's login has ended")

const (
	// tokensVersion is the version of the stored format of [tokens].
	tokensVersion = 1
	// issuerTimeout bounds one call to an issuer.
	issuerTimeout = 45 * time.Second
	// minRefreshInterval keeps a guest from flooding the issuer by repeating a model call. It is the pause after a failed
	// refresh, and after a refresh that was made because the provider had rejected the token.
	minRefreshInterval = 10 * time.Second
	// maxMessageSize bounds a request to an issuer, and its response.
	maxMessageSize = 256 << 10
)

// tokens is a stored login.
type tokens struct {
	Access   string `json:"access_token"`
	Refresh  string `json:"refresh_token"`
	ClientID string `json:"client_id,omitempty"`
	Scope    string `json:"scope,omitempty"`
	// Account is the ChatGPT workspace that the calls are charged to.
	Account string `json:"account,omitempty"`
	// Plan is Claude Code's name for the type of subscription, such as "max".
	Plan string `json:"plan,omitempty"`
	// RefreshAt is shortly before Access expires.
	RefreshAt time.Time `json:"refresh_at,omitzero"`
	// NotBefore is the earliest time for the next attempt to refresh.
	NotBefore time.Time `json:"not_before,omitzero"`
	// Rejected means that the issuer has refused Refresh for good.
	Rejected bool `json:"rejected,omitempty"`
}

// Stored implements [hostfs.Stored].
func (tokens) Stored() {}

// updatedBy returns t with the tokens of an issuer's response.
func (t tokens) updatedBy(response gjson.Result, now time.Time) tokens {
	t.Access = response.Get("access_token").Str
	t.Refresh = cmp.Or(response.Get("refresh_token").Str, t.Refresh)
	t.Scope = cmp.Or(response.Get("scope").Str, t.Scope)
	identity := claimsOf(response.Get("id_token").Str)
	t.Account = cmp.Or(identity.Get(`https://api\.openai\.com/auth.chatgpt_account_id`).Str, t.Account)

	lifetime := time.Duration(response.Get("expires_in").Int()) * time.Second
	if lifetime <= 0 { // The access token may be a JSON Web Token, which states its own expiry.
		expiry := time.Unix(claimsOf(t.Access).Get("exp").Int(), 0)
		lifetime = expiry.Sub(now)
	}
	if lifetime <= 0 { // The issuer does not say. If the token expires sooner, the rejected call causes a refresh.
		lifetime = 24 * time.Hour
	}
	t.RefreshAt = now.Add(lifetime / 10 * 9)
	return t
}

// A Store keeps the login of one agent in a file. A refresh token works only once, so all processes that use the file
// take a lock before they refresh.
type Store struct {
	Issuer Issuer
	Path   string
	// Transport reaches the issuer.
	Transport http.RoundTripper
}

// Key returns the access token, after refreshing it if it is about to expire.
func (s Store) Key(ctx context.Context) (secret.Key, error) {
	isDue := func(t tokens) bool { return time.Now().After(t.RefreshAt) }
	current, err := s.load()
	if err != nil {
		return secret.Key{}, err
	}
	if !isDue(current) {
		return s.Issuer.key(current), nil
	}

	refreshed, err := s.refreshIf(ctx, isDue)
	if errors.Is(err, ErrLoggedOut) {
		return secret.Key{}, err
	}
	if err != nil { // The issuer may be down for a moment, and the old token may still work.
		return s.Issuer.key(current), nil
	}
	return s.Issuer.key(refreshed), nil
}

// Renew returns a newer access token, after the provider has rejected one. If there is none, it returns the same token.
func (s Store) Renew(ctx context.Context, rejected secret.Key) (secret.Key, error) {
	refreshed, err := s.refreshIf(ctx, func(t tokens) bool { return t.Access == string(rejected.Value) })
	if err != nil {
		return secret.Key{}, err
	}
	return s.Issuer.key(refreshed), nil
}

// Peek returns the stored access token and the subscription's plan, without a call to the issuer.
func (s Store) Peek() (key secret.Key, plan string, err error) {
	current, err := s.load()
	if err != nil {
		return secret.Key{}, "", err
	}
	return s.Issuer.key(current), current.Plan, nil
}

// Adopt takes the tokens from an agent's own login file and stores them, unless the Store has a file already. A guest
// has seen those tokens. They are stored with a zero RefreshAt, so the first call of [Store.Key] replaces them.
func (s Store) Adopt(ctx context.Context, loginFile []byte) error {
	adopted, _ := s.Issuer.split(loginFile)
	if adopted.Access == "" {
		return nil
	}
	return s.withLock(ctx, func() error {
		if s.Exists() {
			return nil
		}
		return s.save(adopted)
	})
}

// Exists reports whether a login is stored, even one that has ended.
func (s Store) Exists() bool {
	_, err := os.Stat(s.Path)
	return err == nil
}

// Remove deletes the login.
func (s Store) Remove(ctx context.Context) error {
	return s.withLock(ctx, func() error { return os.RemoveAll(s.Path) })
}

// refreshIf returns the stored tokens. If they are stale once the lock is held, it refreshes them first.
func (s Store) refreshIf(ctx context.Context, isStale func(tokens) bool) (tokens, error) {
	var current tokens
	err := s.withLock(ctx, func() error {
		var err error
		current, err = s.load()
		if err != nil {
			return err
		}
		tooSoon := time.Now().Before(current.NotBefore)
		if !isStale(current) || tooSoon {
			return nil
		}
		current, err = s.refresh(ctx, current)
		return err
	})
	return current, err
}

// refresh exchanges the refresh token for new tokens, and stores them. The caller holds the lock.
func (s Store) refresh(ctx context.Context, old tokens) (tokens, error) {
	wasDue := !time.Now().Before(old.RefreshAt)

	// Saving NotBefore before the call also tests that the disk has room. That matters because the issuer retires the old
	// refresh token, so the login would be lost if the new token could not be saved.
	old.NotBefore = time.Now().Add(minRefreshInterval)
	if err := s.save(old); err != nil {
		return tokens{}, err
	}

	grant := map[string]string{
		"grant_type":    "refresh_token",
		"refresh_token": old.Refresh,
		"client_id":     cmp.Or(old.ClientID, s.Issuer.clientID),
	}
	if s.Issuer.modelScope != "" && old.Scope != "" {
		grant["scope"] = old.Scope
	}
	body, _ := json.Marshal(grant) // A map of strings can always be encoded.
	header := http.Header{"Content-Type": {"application/json"}}
	response, err := s.call(ctx, http.MethodPost, s.Issuer.tokenURL, header, body)
	switch {
	case err != nil: // The call may have taken long, so the pause starts anew.
		old.NotBefore = time.Now().Add(minRefreshInterval)
		return tokens{}, errors.Join(err, s.save(old))
	case response.status/100 == 4 && deadRefreshToken().Match(response.body):
		old.Rejected = true
		return tokens{}, errors.Join(ErrLoggedOut, s.save(old))
	case !response.hasTokens():
		return tokens{}, fmt.Errorf("%s answered a refresh with status %d and no token", s.Issuer.tokenURL, response.status)
	}
	refreshed := old.updatedBy(gjson.ParseBytes(response.body), time.Now())
	// After a refresh that was due, the next one need not wait. An early refresh keeps its NotBefore, because a guest can
	// cause early refreshes at will, with model calls that the provider rejects.
	if wasDue {
		refreshed.NotBefore = time.Time{}
	}
	return refreshed, s.save(refreshed)
}

// deadRefreshToken matches the error codes with which an issuer refuses a refresh token for good.
var deadRefreshToken = lazy.Regexp(`"(invalid_grant|refresh_token_(expired|reused|invalidated))"`)

// A response is an issuer's answer to a call.
type response struct {
	status int
	body   []byte
}

func (r response) hasTokens() bool {
	return r.status == http.StatusOK && gjson.GetBytes(r.body, "access_token").Str != ""
}

// call sends one request to the issuer, and follows no redirect. Cancelling ctx does not end the call, because the
// response may hold the only copy of a new refresh token.
func (s Store) call(ctx context.Context, method, url string, header http.Header, body []byte) (response, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), issuerTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, method, url, bytes.NewReader(body))
	if err != nil {
		return response{}, err
	}
	request.Header = header

	answer, err := s.Transport.RoundTrip(request)
	if err != nil {
		return response{}, fmt.Errorf("cannot reach %s: %w", request.URL.Host, err)
	}
	defer answer.Body.Close()
	content, err := io.ReadAll(io.LimitReader(answer.Body, maxMessageSize))
	if err != nil {
		return response{}, fmt.Errorf("reading the answer of %s: %w", request.URL.Host, err)
	}
	return response{status: answer.StatusCode, body: content}, nil
}

func (s Store) withLock(ctx context.Context, action func() error) error {
	lock, err := hostfs.Lock(ctx, s.Path+".lock", nil)
	if err != nil {
		return err
	}
	defer lock.Close()
	return action()
}

func (s Store) load() (tokens, error) {
	stored, err := hostfs.Load[tokens](s.Path, tokensVersion)
	if errors.Is(err, fs.ErrNotExist) || stored.Rejected {
		return tokens{}, ErrLoggedOut
	}
	return stored, err
}

func (s Store) save(t tokens) error { return hostfs.Save(s.Path, tokensVersion, t) }

func (s Store) setPlan(ctx context.Context, plan string) error {
	return s.withLock(ctx, func() error {
		current, err := s.load()
		if err != nil {
			return err
		}
		current.Plan = plan
		return s.save(current)
	})
}
