package project

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeper"
	"github.com/vivarium-sandbox/vivarium/internal/control/plan"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/cgroup"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// Stop tears a sandbox down. It also discards the disk, unless the disk is persistent or has the only copy of some
// work. Without force, Stop refuses to interrupt an agent. With force, every wait has a time limit.
func (p *Project) Stop(ctx context.Context, dir state.Dir, force bool) error {
	hostfs.SweepScratch()
	expireDestroyedHistories(ctx)
	if !dir.Has("") { // the directory does not exist
		return nil
	}
	waitCtx := ctx
	if force {
		var cancel context.CancelFunc
		waitCtx, cancel = context.WithTimeout(ctx, forceTimeout)
		defer cancel()
	}

	lock, err := lockSandbox(waitCtx, dir, p.Progress)
	if errors.Is(err, context.DeadlineExceeded) {
		return p.stopKeepingDisk(ctx, dir, "another command is still using it, and may start it again")
	}
	if err != nil {
		return err
	}
	defer lock.Close()

	resume, err := drain(waitCtx, dir, force)
	if err != nil {
		return err
	}
	defer resume()

	if p.isPersistent(dir) {
		return stop(ctx, dir, false /* discardDisk */, p.Progress)
	}
	if err := checkPulled(waitCtx, dir, true /* endPrograms */); err != nil {
		return p.stopKeepingDisk(ctx, dir, fmt.Sprintf("its clone %v; see `vivarium pull`", err))
	}
	if err := stop(ctx, dir, false /* discardDisk */, p.Progress); err != nil {
		return err
	}

	// This check reads the task queue. It comes after the stop, because a hung keeper may hold the queue's lock.
	if err := checkDelivered(ctx, dir); err != nil {
		p.reportKeptDisk(dir, fmt.Sprintf("%v; %s", err, hint.Of(err)))
		return nil
	}
	return runner.Discard(dir.Root)
}

// stopKeepingDisk stops a sandbox, and tells the user why its disk is kept.
func (p *Project) stopKeepingDisk(ctx context.Context, dir state.Dir, reason string) error {
	if err := stop(ctx, dir, false /* discardDisk */, p.Progress); err != nil {
		return err
	}
	p.reportKeptDisk(dir, reason)
	return nil
}

func (p *Project) reportKeptDisk(dir state.Dir, reason string) {
	p.Progress(fmt.Sprintf("Sandbox %q keeps its disk, as %s.", dir.Name, reason))
}

// Destroy tears a sandbox down, and forgets that it was ever applied. Without force, it refuses to lose
// a persistent disk, a task or a clone's work, and it keeps the files and commits that wait for review.
func (p *Project) Destroy(ctx context.Context, dir state.Dir, force bool) error {
	hostfs.SweepScratch()
	expireDestroyedHistories(ctx)
	if !dir.Has("") { // the directory does not exist
		return nil
	}
	lock, err := lockSandbox(ctx, dir, p.Progress)
	if err != nil {
		return err
	}
	defer lock.Close()

	if !force && p.isPersistent(dir) {
		return plan.ErrPersistent
	}
	resume, err := drain(ctx, dir, force)
	if err != nil {
		return err
	}
	defer resume()

	if !force {
		if err := checkTasksFinished(ctx, dir); err != nil {
			return err
		}
		if err := refuseToLoseClone(ctx, dir); err != nil {
			return err
		}
	}
	if err := stop(ctx, dir, true /* discardDisk */, p.Progress); err != nil {
		return err
	}

	var keep []string
	if p.mustKeepHeld(ctx, dir, force) {
		keep = append(keep, state.HeldDir)
	}
	keepsHistory, err := p.keepOrDropHistory(ctx, dir, force)
	if err != nil {
		return err
	}
	if keepsHistory {
		keep = append(keep, state.HistoryDir)
	}
	return dir.Remove(keep...)
}

// mustKeepHeld reports whether Destroy has to leave a sandbox's directory of held files in place.
func (p *Project) mustKeepHeld(ctx context.Context, dir state.Dir, force bool) bool {
	waiting, err := p.Waiting(ctx, dir)
	if waiting.store.InUse() { // a temporary machine, such as a `vivarium run`, still holds files there
		return true
	}
	mayNeedReview := err != nil || len(waiting.Files) > 0 || len(waiting.Commits) > 0
	return mayNeedReview && !force
}

// isPersistent reports whether a sandbox has a persistent disk. A disk is persistent if it was ever applied as
// persistent, or if vivarium.hcl now declares it persistent.
func (p *Project) isPersistent(dir state.Dir) bool {
	if !runner.HasDisk(dir.Root) {
		return false
	}
	if dir.Has(state.PersistentFile) {
		return true
	}

	last, _ := dir.Applied()
	declared, err := p.withLastInputs(dir, last).Sandbox()
	if err != nil {
		// The configuration does not load. To be safe, any mention of the setting in its files counts.
		localFile := filepath.Join(filepath.Dir(dir.Config), config.LocalFileName)
		return strings.Contains(hostfs.ReadHead(dir.Config)+hostfs.ReadHead(localFile), "persistent")
	}
	return declared.Persistent
}

// markPersistence updates the marker file that says that the disk is persistent. It is called before each boot.
//
// The marker lasts as long as the disk, even if the setting is removed. Otherwise, checking out a vivarium.hcl that
// lacks the setting would make the next stop discard the disk, which may hold weeks of work.
func (p *Project) markPersistence(c *Change) error {
	marker := c.Dir.Path(state.PersistentFile)
	switch {
	case c.Next.Sandbox.Persistent:
		return hostfs.WriteFile(marker, nil)
	case !runner.HasDisk(c.Dir.Root): // Any marker was for a disk that is gone.
		return os.RemoveAll(marker)
	case c.Dir.Has(state.PersistentFile):
		p.Progress(fmt.Sprintf("warning: the disk of sandbox %q was persistent, and stays so\n"+
			"hint: `vivarium apply --fresh --force` drops it", c.Dir.Name))
	}
	return nil
}

// stop ends a sandbox's keeper and machine, without checking for work that could be lost.
// A sandbox that does not end cleanly causes only a warning.
func stop(ctx context.Context, dir state.Dir, discardDisk bool, progress func(string)) error {
	if err := keeper.Stop(ctx, dir); err != nil {
		unclean, ok := errors.AsType[keeper.UncleanError](err)
		if !ok {
			return err
		}
		progress(fmt.Sprintf("warning: sandbox %q did not end cleanly: %v", dir.Name, unclean))
	}
	cgroup.Sweep()

	if !discardDisk {
		return nil
	}
	return runner.Discard(dir.Root)
}
