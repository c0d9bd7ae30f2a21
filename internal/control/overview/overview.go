// Package overview reads and acts on all of the user's sandboxes, across projects. It is what the HTTP API and the
// dashboard call. It stores nothing itself: it is a client of the keepers and of the state directories, like any
// command.
package overview

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// An Overview lasts as long as a server. It is safe for concurrent use.
type Overview struct {
	// declared holds sandboxes that are listed even if they have never been applied.
	declared []state.Dir

	mu sync.Mutex
	// droppedFromPath has a key for each configuration file that [Overview.dropFromPath] has handled.
	droppedFromPath map[string]bool
	// heldCounts has the latest count of each sandbox's held items, by the sandbox's ID.
	heldCounts map[string]heldCount
}

// New returns an overview of every sandbox that has a state directory, and also of the declared sandboxes.
func New(declared []state.Dir) *Overview {
	return &Overview{declared: declared, droppedFromPath: map[string]bool{}, heldCounts: map[string]heldCount{}}
}

// A Session serves one request. It is for one goroutine, and must be closed after use.
type Session struct {
	// Sandboxes are ordered by project and by name.
	Sandboxes []*Sandbox
	overview  *Overview

	// mu guards warnings, to which the goroutines of [Session.Each] add.
	mu       sync.Mutex
	warnings []string
}

// Open lists the sandboxes as they are now. It leaves out the sandboxes of fleet workers.
func (o *Overview) Open() (*Session, error) {
	dirs, err := state.All()
	if err != nil {
		return nil, err
	}
	workersDir, err := hostfs.WorkersDir()
	if err != nil {
		return nil, err
	}
	dirs = slices.DeleteFunc(append(dirs, o.declared...), func(dir state.Dir) bool {
		hasNoConfig := dir.Config == "" // the directory does not say which sandbox it belongs to
		return hasNoConfig || hostfs.Within(dir.Config, workersDir)
	})
	slices.SortFunc(dirs, func(a, b state.Dir) int {
		return cmp.Or(strings.Compare(a.Config, b.Config), strings.Compare(a.Name, b.Name))
	})

	session := &Session{overview: o}
	for _, dir := range slices.Compact(dirs) { // A declared sandbox is in dirs twice if its directory exists.
		if err := o.dropFromPath(dir.Config); err != nil {
			return nil, err
		}
		session.Sandboxes = append(session.Sandboxes, newSandbox(dir, session))
	}
	return session, nil
}

// dropFromPath removes a project's directories from this process's PATH. A guest can write to those directories, and
// could plant a command there for the server to run.
func (o *Overview) dropFromPath(configPath string) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.droppedFromPath[configPath] {
		return nil
	}
	if err := hostcmd.DropFromPath(filepath.Dir(configPath)); err != nil {
		return err
	}
	o.droppedFromPath[configPath] = true
	return nil
}

// Close closes the task queues that the session has opened.
func (s *Session) Close() error {
	var errs []error
	for _, sandbox := range s.Sandboxes {
		errs = append(errs, sandbox.Tasks.Close())
	}
	return errors.Join(errs...)
}

// Find returns the sandbox with an ID, or the only sandbox with that name. With an empty name, it returns the only
// sandbox, and fails if there are several.
func (s *Session) Find(idOrName string) (*Sandbox, error) {
	var found []*Sandbox
	for _, sandbox := range s.Sandboxes {
		if sandbox.ID == idOrName {
			return sandbox, nil
		}
		if idOrName == "" || sandbox.Dir.Name == idOrName {
			found = append(found, sandbox)
		}
	}

	switch len(found) {
	case 0:
		return nil, errkind.NotFound.Mark(fmt.Errorf("there is no sandbox %q", idOrName))
	case 1:
		return found[0], nil
	}
	err := errkind.BadRequest.Mark(fmt.Errorf("%d sandboxes match %q", len(found), idOrName))
	return nil, hint.Wrap(err, "give the sandbox's ID")
}

// Warnings returns what the user should know about the session's work so far. For example, if a sandbox cannot be read,
// a list that spans all sandboxes leaves it out and adds a warning.
func (s *Session) Warnings() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.warnings)
}

func (s *Session) warn(message string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !slices.Contains(s.warnings, message) {
		s.warnings = append(s.warnings, message)
	}
}

// Each calls visit for all sandboxes at the same time, with the index of each. An error becomes a warning.
func (s *Session) Each(ctx context.Context, visit func(i int, sandbox *Sandbox) error) {
	var group sync.WaitGroup
	for i, sandbox := range s.Sandboxes {
		group.Go(func() {
			if err := visit(i, sandbox); err != nil && ctx.Err() == nil {
				s.warn(fmt.Sprintf("sandbox %q of %s: %v", sandbox.Dir.Name, sandbox.ProjectDir(), err))
			}
		})
	}
	group.Wait()
}
