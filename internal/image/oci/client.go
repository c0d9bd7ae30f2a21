package oci

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"sync"

	dockerconfig "github.com/docker/cli/cli/config"
	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"github.com/vivarium-sandbox/vivarium/internal/net/egress"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// This file talks to registries, and decides when a request needs the user's approval.

// A Client downloads from registries. It runs one download at a time.
type Client struct {
	approve   func(trust.Grant) error
	progress  func(string)
	transport *egress.GuardedTransport

	mu sync.Mutex
	// answers has the result of each call of approve, so that the user is asked only once.
	answers map[trust.Grant]error
	// refusal is the first error that approve returned.
	refusal error
	// downloaded is the total size of the layers whose download has started. [imagedisk.MaxSize] limits this total, so
	// the base images and features of one build share that limit.
	downloaded int64
}

// NewClient returns a client that calls approve before it contacts a private address or uses a stored login, and gives
// up if approve returns an error.
func NewClient(approve func(trust.Grant) error, progress func(string)) *Client {
	c := &Client{approve: approve, progress: progress, answers: map[trust.Grant]error{}}
	c.transport = egress.NewGuardedTransport(func(hostPort string) error { return c.require(pullGrant(hostPort)) })
	return c
}

// Close closes the client's connections.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

func pullGrant(hostPort string) trust.Grant {
	return trust.Grant{Kind: trust.Pull, Subject: hostPort, For: "image"}
}

func loginGrant(repository name.Repository) trust.Grant {
	return trust.Grant{Kind: trust.Secret, Subject: "your Docker login to pull " + repository.Name(), For: "image"}
}

// ExpectedGrants returns the grants that a pull of an image will probably need. It does not use the network, so the
// pull may ask for more grants.
func ExpectedGrants(ref string) []trust.Grant {
	parsed, err := name.ParseReference(ref)
	if err != nil {
		return nil
	}
	registry := parsed.Context().RegistryStr()

	var grants []trust.Grant
	if egress.IsPlainlyPrivate((&url.URL{Host: registry}).Hostname()) {
		grants = append(grants, pullGrant(registry))
	}
	// This lookup misses a login for Docker Hub, which is stored under a URL and not under the registry's name. That is
	// acceptable, because few images on Docker Hub need a login.
	if settings, err := dockerconfig.Load(""); err == nil {
		_, hasLogin := settings.AuthConfigs[registry]
		if hasLogin || settings.CredentialHelpers[registry] != "" {
			grants = append(grants, loginGrant(parsed.Context()))
		}
	}
	return grants
}

// require returns nil if the user approves grant. It asks only once for each grant.
func (c *Client) require(grant trust.Grant) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	answer, asked := c.answers[grant]
	if !asked {
		answer = c.approve(grant)
		c.answers[grant] = answer
	}
	if c.refusal == nil {
		c.refusal = answer
	}
	return answer
}

// explain turns the error of a failed download into an error for the user. It returns nil if err is nil.
func (c *Client) explain(ctx context.Context, ref string, err error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case c.refusal != nil:
		// The user's refusal is returned alone, because the registry library mixes it with the errors of other attempts.
		return c.refusal
	}

	err = fmt.Errorf("pulling %s: %w", ref, err)
	switch {
	case hint.Of(err) != "":
		return err
	case mayNeedLogin(err):
		return hint.Wrap(err, "check the name and the tag; a private image needs `docker login` or `podman login`")
	default:
		return hint.Wrap(err, "check that this host reaches the registry, and try again")
	}
}

// mayNeedLogin reports whether a registry has refused a request in a way that a login might fix. Some registries answer
// "not found" for a private image, and Docker Hub limits the rate of anonymous pulls.
func mayNeedLogin(err error) bool {
	registryErr, ok := errors.AsType[*transport.Error](err)
	if !ok {
		return false
	}
	switch registryErr.StatusCode {
	case http.StatusUnauthorized, http.StatusForbidden, http.StatusNotFound, http.StatusTooManyRequests:
		return true
	}
	return false
}

// getManifest fetches what a reference names. It tries without a login first, so a public image needs no approval.
func (c *Client) getManifest(ctx context.Context, ref name.Reference) (*remote.Descriptor, error) {
	get := func(login authn.Authenticator) (*remote.Descriptor, error) {
		return remote.Get(ref, remote.WithContext(ctx), remote.WithTransport(limitedTransport{c.transport}),
			remote.WithAuth(login), remote.WithPlatform(hostPlatform), remote.WithUserAgent("vivarium"))
	}
	descriptor, anonymousErr := get(authn.Anonymous)
	if anonymousErr == nil {
		return descriptor, nil
	}
	if !mayNeedLogin(anonymousErr) {
		return descriptor, anonymousErr
	}

	login, err := authn.Resolve(ctx, authn.DefaultKeychain, ref.Context())
	if err != nil {
		return nil, fmt.Errorf("%w; and reading your Docker login failed: %w", anonymousErr, err)
	}
	if login == authn.Anonymous { // The user has no login for this registry.
		return nil, anonymousErr
	}
	if err := c.require(loginGrant(ref.Context())); err != nil {
		return nil, err
	}
	return get(login)
}
