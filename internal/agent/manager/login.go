package manager

// This file stores the login files of an agent that logs in to its provider, instead of using an API key. The host has
// the authoritative files, and each running agent has a copy. When one agent renews the login, the other copies stop
// working, so the copies are kept in sync. The subscriptions of Claude Code and Codex are not in these files; see
// subscription.go.

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/driver"
	"github.com/vivarium-sandbox/vivarium/internal/agent/subscription"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// LoginFile returns the name of the file, in the sandbox's state directory, that has an agent's own login.
func LoginFile(agent string) string { return "login-" + agent + ".json" }

// loginVersion is the version of the stored format of a [login].
const loginVersion = 1

// A login holds the contents of an agent's login files, by their paths relative to the home directory.
type login map[string][]byte

// Stored implements [hostfs.Stored].
func (login) Stored() {}

// set replaces a file, or deletes it if content is empty.
func (l login) set(name string, content []byte) {
	if len(content) == 0 {
		delete(l, name)
		return
	}
	l[name] = content
}

// A loginSyncer keeps the login files of one running agent in sync with the login that the host stores.
type loginSyncer struct {
	home home
	// hostPath is the file in which the host stores the login.
	hostPath string
	// names are the paths of the agent's login files in home.
	names []string
	// withoutTokens returns a login file's content, less a subscription's tokens, which the host stores separately.
	withoutTokens func(content []byte) []byte
	// mayLogOut means that if the agent deletes a login file, the file is deleted from the host's login too.
	mayLogOut bool
	// lastSynced is what the agent's files held after the last sync. It is nil before the first sync.
	lastSynced login
}

// startLoginSync copies an agent's login to its home directory, and keeps the copy and the host's login in sync until
// stop is called. Calling stop syncs one last time. Nothing happens for an agent that does not log in by itself.
func (m *Manager) startLoginSync(
	ctx context.Context, agentHome home, agent config.Agent, mayLogOut bool,
) (stop func(), err error) {
	if !agent.Login {
		return func() {}, nil
	}
	syncer := &loginSyncer{
		home:      agentHome,
		hostPath:  m.stateDir.Path(LoginFile(agent.Name)),
		names:     driver.For(agent.Kind).LoginFiles,
		mayLogOut: mayLogOut,

		withoutTokens: bytes.Clone, // Most kinds of agent have no such tokens to remove.
	}
	if issuer, ok := subscription.IssuerFor(agent); ok {
		syncer.withoutTokens = issuer.WithoutTokens
	}
	if err := syncer.sync(ctx); err != nil {
		return nil, err
	}

	stopping := make(chan struct{})
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		syncer.syncUntil(context.WithoutCancel(ctx), stopping)
	}()
	stop = func() {
		close(stopping)
		<-stopped
	}
	return stop, nil
}

// syncUntil syncs at intervals until stopping is closed, and then once more.
func (s *loginSyncer) syncUntil(ctx context.Context, stopping <-chan struct{}) {
	const (
		interval = 10 * time.Second
		timeout  = 30 * time.Second
	)
	trySync := func() {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		_ = s.sync(ctx) // The next sync tries again. If the login goes stale, the agent tells the user.
	}

	for {
		select {
		case <-time.After(interval):
			trySync()
		case <-stopping:
			trySync()
			return
		}
	}
}

// sync copies the agent's changes to the host's login, and then copies the host's changes to the agent.
func (s *loginSyncer) sync(ctx context.Context) error {
	inGuest := login{}
	for _, name := range s.names {
		content, err := s.readWithoutTokens(ctx, name)
		if err != nil {
			return err
		}
		inGuest[name] = content
	}

	onHost, err := s.updateHost(ctx, inGuest)
	if err != nil {
		return err
	}

	for name, content := range onHost {
		if bytes.Equal(content, inGuest[name]) {
			continue
		}
		if err := s.home.write(ctx, name, content); err != nil {
			return err
		}
		inGuest[name] = content
	}
	s.lastSynced = inGuest
	return nil
}

// readWithoutTokens removes a subscription's tokens from one of the agent's files, and returns what remains. The host
// must not use such tokens: they could be for an attacker's account, which would then receive the agent's prompts.
func (s *loginSyncer) readWithoutTokens(ctx context.Context, name string) ([]byte, error) {
	content, err := s.home.read(ctx, name)
	if err != nil {
		return nil, err
	}
	rest := s.withoutTokens(content)
	switch {
	case bytes.Equal(rest, content):
		return content, nil
	case len(rest) == 0:
		return nil, s.home.remove(ctx, name)
	default:
		return rest, s.home.write(ctx, name, rest)
	}
}

// updateHost stores the files that the agent has changed, and returns the host's updated login.
func (s *loginSyncer) updateHost(ctx context.Context, inGuest login) (login, error) {
	var updated login
	err := changeLogin(ctx, s.hostPath, func(onHost login) (bool, error) {
		updated = onHost
		return s.applyChanges(onHost, inGuest), nil
	})
	return updated, err
}

// changeLogin loads the login at path under a lock, lets change modify it in place, and saves it if it has changed.
func changeLogin(ctx context.Context, path string, change func(login) (changed bool, err error)) error {
	lock, err := hostfs.Lock(ctx, path+".lock", nil)
	if err != nil {
		return err
	}
	defer lock.Close()

	stored, err := loadLogin(path)
	if err != nil {
		return err
	}
	changed, err := change(stored)
	switch {
	case err != nil:
		return err
	case !changed:
		return nil
	case len(stored) == 0:
		return os.RemoveAll(path)
	default:
		return hostfs.Save(path, loginVersion, stored)
	}
}

// applyChanges updates onHost with the agent's changes since the last sync, and reports whether onHost changed.
func (s *loginSyncer) applyChanges(onHost, inGuest login) bool {
	const maxFileSize = 64 << 10
	changed := false
	for name, content := range inGuest {
		switch {
		case bytes.Equal(content, s.lastSynced[name]):
			// The agent has not touched the file.
		case s.lastSynced == nil && onHost[name] != nil:
			// This is the first sync, so the agent's file is left over from an earlier run. The host's version wins.
		case len(content) == 0 && s.mayLogOut:
			delete(onHost, name)
			changed = true
		case len(content) <= maxFileSize && json.Valid(content):
			onHost[name] = content
			changed = true
		default:
			// The file is half written, too large, or deleted by an agent that may not log out.
		}
	}
	return changed
}

// loadLogin reads the login that the host stores. The login is empty if the file does not exist.
func loadLogin(path string) (login, error) {
	stored, err := hostfs.Load[login](path, loginVersion)
	if errors.Is(err, fs.ErrNotExist) {
		return login{}, nil
	}
	return stored, err
}
