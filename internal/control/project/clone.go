package project

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// This file is about the work in a guest's clone of the workspace.

// HasClone reports whether a sandbox's disk holds a clone.
func HasClone(dir state.Dir) bool {
	return runner.HasDisk(dir.Root) && clone.Exists(dir.Path(clone.DirName))
}

// checkPulled returns an error if dropping a sandbox's clone could lose work. The error's text has no subject, because
// callers put "its clone" before it. With endPrograms, checkPulled first ends the guest's processes, so that none of
// them can add work after the check.
func checkPulled(ctx context.Context, dir state.Dir, endPrograms bool) error {
	if !HasClone(dir) {
		return nil
	}
	status := keeperclient.For(dir).Status(ctx)
	canAskGuest := status.Running() && status.Responding
	if !canAskGuest {
		return errors.New("may hold work that is not pulled")
	}

	unpulled, err := hasUnpulledWork(ctx, dir, endPrograms)
	if err != nil {
		return fmt.Errorf("may hold work that is not pulled (%w)", err)
	}
	if unpulled {
		return errors.New("holds work that is not pulled")
	}
	return nil
}

func hasUnpulledWork(ctx context.Context, dir state.Dir, endPrograms bool) (bool, error) {
	const timeout = 2 * time.Minute
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()

	record, err := loadClone(dir.Root)
	if err != nil {
		return false, err
	}
	client := keeperclient.For(dir)
	if endPrograms {
		if err := client.EndPrograms(ctx); err != nil {
			return false, err
		}
	}
	return record.Unpulled(ctx, client.Scripts("" /* jail */))
}

// explainUnpulled turns a result of checkPulled into a refusal. It returns nil if unpulled is nil.
func explainUnpulled(unpulled error) error {
	if unpulled == nil {
		return nil
	}
	return hint.Wrap(fmt.Errorf("its clone %w", unpulled), "keep it with `vivarium pull`, or drop it with --force")
}

// refuseToLoseClone returns an error if a sandbox's clone has work that is not pulled. It checks twice. The first check
// disturbs nothing, so a refusal leaves the guest's processes running. The second check ends those processes first, so
// that none of them can add work afterwards.
func refuseToLoseClone(ctx context.Context, dir state.Dir) error {
	if err := checkPulled(ctx, dir, false /* endPrograms */); err != nil {
		return explainUnpulled(err)
	}
	return explainUnpulled(checkPulled(ctx, dir, true /* endPrograms */))
}

// WithWork collects the work in a sandbox's clone, and passes it to use. It boots the sandbox if necessary.
func (p *Project) WithWork(ctx context.Context, dir state.Dir, use func(*clone.Work) error) error {
	if err := p.EnsureRunning(ctx, dir); err != nil {
		return err
	}
	lock, err := lockSandbox(ctx, dir, p.Progress)
	if err != nil {
		return err
	}
	defer lock.Close()

	applied, err := dir.Applied()
	if err != nil {
		return err
	}
	if applied == nil { // the sandbox was destroyed while this command waited for the lock
		return keeperapi.ErrNotRunning
	}
	return withWork(ctx, dir.Root, keeperclient.For(dir).Scripts("" /* jail */), applied.Sandbox, use)
}

// withWork collects the work in a machine's clone, and passes it to use. machineDir is the machine's private directory
// on the host, and execInGuest runs a command in the machine.
func withWork(
	ctx context.Context, machineDir string, execInGuest transfer.ExecFunc, sandbox *config.Sandbox,
	use func(*clone.Work) error,
) error {
	record, err := loadClone(machineDir)
	if err != nil {
		return err
	}
	work, err := record.Collect(ctx, execInGuest, clone.GuestDir, int64(sandbox.Disk))
	if err != nil {
		return err
	}
	return errors.Join(use(work), work.Close())
}

// loadClone returns the host's record of a machine's clone, or an error if the machine has no clone.
func loadClone(machineDir string) (*clone.Clone, error) {
	record, err := clone.Load(filepath.Join(machineDir, clone.DirName))
	if err != nil {
		return nil, err
	}
	if record == nil {
		return nil, errors.New("the sandbox has no clone")
	}
	return record, nil
}

// WarnAboutClone prints the ways in which a clone differs from what the user would expect.
// recordDir is the directory of the clone's record, and need not exist.
func (p *Project) WarnAboutClone(recordDir string) {
	record, _ := clone.Load(recordDir) // if the record is damaged, the commands that need it say so
	if record == nil {
		return
	}
	for _, warning := range record.Warnings() {
		p.Progress("warning: " + warning)
	}
}
