// Package ondemand owns the sandboxes that programs create through `vivarium serve --e2b`, which imitates the API of
// the hosted service E2B. Here, a sandbox block of vivarium.hcl is called a template, and a [Sandbox] is one throwaway
// machine that is made from a template. It lasts until it is killed, its timeout passes, or the server stops.
package ondemand

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

var (
	// ErrNoRoom means that another sandbox would exceed the limit on memory.
	ErrNoRoom = errors.New("there is no memory for another sandbox")
	// ErrGone means that an operation was interrupted because its sandbox has ended.
	ErrGone = errors.New("the sandbox was killed or reached its end of life")
	// ErrPaused means that a request needs the sandbox to be running, but the sandbox is paused.
	ErrPaused = errors.New("the sandbox is paused")
)

// A Manager holds the sandboxes of one project. Its methods are safe for concurrent use.
type Manager struct {
	project     *project.Project
	memoryLimit config.Size
	// ctx ends every sandbox when it is cancelled.
	ctx    context.Context
	cancel context.CancelFunc
	// busy counts the sandboxes that are starting, running or stopping.
	busy sync.WaitGroup

	mu        sync.Mutex
	sandboxes map[string]*Sandbox
	// reserved is the memory of the sandboxes that busy counts.
	reserved config.Size
	// pools has this process's own pool for each template that needs one, by the template's name.
	pools map[string]*ownPool
	// claims counts, for each template's name, the starting sandboxes that are about to take a spare: a machine that a
	// pool has booted ahead of time.
	claims map[string]int
}

// NewManager returns a manager whose sandboxes together get at most memoryLimit. The caller must close it.
func NewManager(p *project.Project, memoryLimit config.Size) *Manager {
	m := &Manager{
		project: p, memoryLimit: memoryLimit,
		sandboxes: map[string]*Sandbox{}, pools: map[string]*ownPool{}, claims: map[string]int{},
	}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	return m
}

// Close ends every sandbox, and returns when all are gone.
func (m *Manager) Close() {
	// The lock keeps reserve from adding to m.busy once the wait below has begun.
	m.mu.Lock()
	m.cancel()
	m.mu.Unlock()
	m.busy.Wait()
	for _, own := range m.pools {
		own.Close()
	}
}

// A Spec describes a sandbox to create.
type Spec struct {
	// Template names a sandbox block of vivarium.hcl.
	Template string
	// IsDefault says that Template is the name of one of E2B's default templates. In that case, if vivarium.hcl has no
	// block of that name, its first block is used.
	IsDefault bool
	Timeout   time.Duration
	// PausesAtTimeout keeps the sandbox, paused, when its timeout passes. ResumesOnUse resumes it at the next request.
	PausesAtTimeout, ResumesOnUse bool
	// Env holds variables for every command.
	Env      map[string]string
	Metadata map[string]string
	Network  Restriction
	// PrivatePorts means that a request to one of the guest's ports needs the sandbox's token.
	PrivatePorts bool
	// PortHost, unless it is "", replaces the Host header of each request to one of the guest's ports.
	PortHost string
}

// Create starts a sandbox, and returns when it is ready. ctx limits only the start.
func (m *Manager) Create(ctx context.Context, spec Spec) (*Sandbox, error) {
	template, err := m.template(spec.Template, spec.IsDefault)
	if err != nil {
		return nil, err
	}
	narrowed, err := spec.Network.applyTo(template)
	if err != nil {
		return nil, err
	}
	if spec.PausesAtTimeout && template.InContainer() {
		return nil, errCannotPause
	}
	if err := m.reserve(template.Memory); err != nil {
		return nil, err
	}

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stopWatching := context.AfterFunc(m.ctx, cancel)
	defer stopWatching()
	machine, err := m.start(ctx, template)
	if err != nil {
		m.release(template.Memory)
		return nil, err
	}
	// The machine has booted with the template's whole network, so apply the client's restriction now.
	if spec.Network.deniesAnything() {
		err = machine.Update(ctx, narrowed)
	}
	if err := errors.Join(err, ctx.Err()); err != nil {
		_ = machine.Stop()
		m.release(template.Memory)
		return nil, err
	}

	s := newSandbox(m.ctx, spec, template, machine)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.sandboxes[s.ID] = s
	go m.supervise(s)
	return s, nil
}

// reserve makes room for a sandbox. If it succeeds, the caller must call release.
func (m *Manager) reserve(memory config.Size) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.ctx.Err() != nil {
		return errors.New("the server is stopping")
	}
	if m.reserved+memory > m.memoryLimit {
		return hint.Wrap(fmt.Errorf("%w: it needs %s, and %s of %s is in use", ErrNoRoom, memory, m.reserved, m.memoryLimit),
			"kill a sandbox, give the template less memory, or raise --max-memory")
	}
	m.reserved += memory
	m.busy.Add(1)
	return nil
}

func (m *Manager) release(memory config.Size) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.reserved -= memory
	m.limitPools()
	m.busy.Done()
}

// supervise records a sandbox's metrics until the sandbox ends, and then tears it down.
func (m *Manager) supervise(s *Sandbox) {
	s.measureUntilEnd()
	if err := s.machine.Stop(); err != nil {
		m.project.Progress(fmt.Sprintf("warning: sandbox %s has ended: %v", s.ID, err))
	}
	m.mu.Lock()
	delete(m.sandboxes, s.ID)
	m.mu.Unlock()
	m.release(s.Template.Memory)
	close(s.gone)
}

// Find returns the sandbox with an ID.
func (m *Manager) Find(id string) (*Sandbox, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	s := m.sandboxes[id]
	if s == nil || s.ctx.Err() != nil {
		return nil, errkind.NotFound.Mark(fmt.Errorf("the sandbox was not found: %q", id))
	}
	return s, nil
}

// List returns the sandboxes, oldest first.
func (m *Manager) List() []*Sandbox {
	m.mu.Lock()
	defer m.mu.Unlock()
	all := slices.SortedFunc(maps.Values(m.sandboxes), func(a, b *Sandbox) int {
		return cmp.Or(a.StartedAt.Compare(b.StartedAt), strings.Compare(a.ID, b.ID))
	})
	hasEnded := func(s *Sandbox) bool { return s.ctx.Err() != nil } // It stays in the map until its teardown is over.
	return slices.DeleteFunc(all, hasEnded)
}
