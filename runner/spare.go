package runner

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/vm/guestconfig"
)

// A Spare is a machine that was booted ahead of time, and whose disk is not kept. It waits for [Spare.Start], paused if
// its backend can pause. It has seen no share and no secret, and has run neither the setup nor a service.
type Spare struct {
	machine *Machine
	// claim cancels the spare's automatic teardown. It returns false if the spare has ended or was claimed before.
	claim func() bool
	// exportIDs identify the directories that the spare's file server has open.
	exportIDs []string
}

// Spare boots a spare. Call [Blueprint.Build] first; a spare needs no secrets. opts.Dir must be empty.
func (b *Blueprint) Spare(ctx context.Context, opts Options) (*Spare, error) {
	if !opts.isThrowaway() {
		return nil, errors.New("a spare has no disk to keep")
	}
	m, err := b.boot(ctx, opts, phaseSpare)
	if err != nil {
		return nil, err
	}
	exportIDs := m.exportIDs()
	if err := m.runOrTearDown(ctx, func() error { return m.instance.WithTimeout(m.warmUp) }); err != nil {
		return nil, err
	}
	return &Spare{machine: m, claim: context.AfterFunc(m.instance.Context(), m.tearDown), exportIDs: exportIDs}, nil
}

// warmUp does ahead of time whatever makes a guest's first command slow, and then pauses the guest.
func (m *Machine) warmUp() error {
	inst := m.instance
	// dockerd restarts the containers on its disk, and those may need the shares, which are not mounted yet. So the
	// daemons start now only on an empty disk. On the disk of a cached setup, they wait for [Spare.Start].
	if m.spec.SetupLayer() == nil {
		if err := inst.Check(inst.StartDaemons(guestconfig.Daemons(m.spec))); err != nil {
			return err
		}
	}

	// Run a trivial command now, because a first run is slow: an emulator must translate the code, and the guest must read
	// the binaries.
	for range 2 {
		if err := m.executor.AsUser().Script(inst.Context(), nil, nil, "env true"); err != nil {
			return err
		}
		if err := inst.Check(inst.Configure(proto.Request{SyncShares: true})); err != nil {
			return err
		}
	}

	err := m.Pause()
	if errors.Is(err, errors.ErrUnsupported) { // an idle container uses no CPU anyway
		return nil
	}
	return err
}

func (m *Machine) exportIDs() []string {
	var ids []string
	for _, export := range m.exports() {
		ids = append(ids, hostfs.InodeID(export.Path))
	}
	return ids
}

// Start finishes the spare's launch, with the workspace as it is now.
// If progress is not nil, it replaces [Options.Progress].
func (s *Spare) Start(ctx context.Context, secrets Secrets, progress func(string)) (*Machine, error) {
	requested := time.Now()
	if !s.claim() {
		return nil, ErrStale
	}
	m := s.machine
	if progress != nil {
		m.opts.Progress = progress
	}
	if err := m.runOrTearDown(ctx, s.wake); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrStale, err)
	}

	var daemons []proto.Daemon
	if m.spec.SetupLayer() != nil { // otherwise warmUp has started them
		daemons = guestconfig.Daemons(m.spec)
	}

	// BeginWrites must precede the guest's first write to a share. It may overlap the mounting, as no command runs yet.
	return m.activate(ctx, requested, daemons, func() error {
		var steps errgroup.Group
		steps.Go(func() error { return m.files.BeginWrites(m.instance.Context()) })
		steps.Go(func() error { return m.mountShares(secrets) })
		return steps.Wait()
	})
}

// wake resumes the guest, opens its forwarded ports, and checks that no shared directory has been replaced since the
// spare booted.
func (s *Spare) wake() error {
	m := s.machine
	if err := m.Resume(); err != nil {
		return err
	}
	if err := m.network.OpenForwards(m.opts.isThrowaway(), m.opts.Progress); err != nil {
		return err
	}
	if !slices.Equal(s.exportIDs, m.exportIDs()) {
		return errors.New("a directory that is shared with the spare has been replaced")
	}
	return m.files.Refresh(m.instance.Context())
}

// Done returns a channel that is closed when the machine is gone.
func (s *Spare) Done() <-chan struct{} { return s.machine.instance.Done() }

// Discard ends a spare that was not started. If the spare had ended already, Discard returns the reason.
func (s *Spare) Discard() error { return s.machine.Stop() }
