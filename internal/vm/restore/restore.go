// Package restore starts a guest from a snapshot instead of booting it.
//
// The snapshot is taken of a separate, blank guest. That guest has an empty disk, no shares and a network that leads
// nowhere, and has received none of the sandbox's settings. So one snapshot can serve every sandbox that has the same
// hardware and boots from the same files.
package restore

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/image/initramfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/vm/backend"
	"github.com/vivarium-sandbox/vivarium/internal/vm/bootcache"
	"github.com/vivarium-sandbox/vivarium/internal/vm/instance"
	"github.com/vivarium-sandbox/vivarium/internal/vm/spec"
)

// Supported reports whether a sandbox can start from a snapshot.
//
// All guests of a snapshot start out identical, so a guest cannot use a snapshot if it needs a unique identity while it
// boots. An address on a bridge or on vsock is such an identity. A user's NixOS module rules out snapshots too, because
// its services may generate something unique, such as keys.
func Supported(s *spec.Resolved) bool {
	_, takesSnapshots := s.Backend().(backend.Snapshotter)
	return takesSnapshots &&
		s.Sandbox.Network.Mode != config.Bridged &&
		s.Sandbox.Channel != config.Vsock &&
		len(s.Sandbox.Modules) == 0
}

// ResumedMessage is logged, at the debug level, when the host has done its part of a restore and the guest runs again.
const ResumedMessage = "resumed from a snapshot"

// An Attempt is one try to start a guest from a snapshot. The zero value is ready to use, for a sandbox that is
// [Supported]. Call [Attempt.Open], start the guest, call [Attempt.Restore], and call [Attempt.End] at the teardown.
type Attempt struct {
	entry bootcache.Entry
	// memory is open from [Attempt.Open] until [Attempt.Restore] or [Attempt.End], and is nil otherwise.
	memory *os.File
	// copying has the goroutine that copies the snapshot into memory, and then sets deviceState.
	copying     errgroup.Group
	deviceState []byte
	// tookSnapshot means that the snapshot was made during this attempt.
	tookSnapshot bool
	// suspect means that a failure at this point may be the snapshot's fault.
	suspect bool
}

// Open finds the snapshot for a guest with the given hardware. If there is no such snapshot, Open takes it first.
//
// Open returns the file for the guest's memory, which the attempt owns. The snapshot is copied into that file in the
// background, so that the hypervisor can start up meanwhile.
func (a *Attempt) Open(inst *instance.Instance, s *spec.Resolved, vm backend.Spec, log *slog.Logger) (*os.File, error) {
	key, err := cacheKey(s, vm)
	if err != nil {
		return nil, err
	}
	a.entry, err = bootcache.For(key)
	if err != nil {
		return nil, err
	}

	// The wait is limited, because another process that is taking the snapshot may be suspended.
	ctx, cancel := context.WithTimeout(inst.Context(), inst.Timeout)
	defer cancel()
	takeSnapshot := func(memory *os.File) ([]byte, error) {
		log.Info("taking a snapshot")
		return snapshotBlankGuest(inst.Context(), s, vm, memory)
	}
	snapshot, tookSnapshot, err := a.entry.Open(ctx, int64(s.Sandbox.Memory), takeSnapshot)
	a.tookSnapshot = tookSnapshot
	if err != nil {
		// Blaming the snapshot makes the caller try a cold boot. That is pointless if the blank guest's boot timed out,
		// because a cold boot would be just as slow.
		bootTimedOut := errors.Is(err, instance.ErrNotReady)
		a.suspect = !bootTimedOut
		return nil, err
	}

	a.memory, err = fds.GuestMemory(int64(s.Sandbox.Memory))
	if err != nil {
		return nil, errors.Join(err, snapshot.Close())
	}
	a.copying.Go(func() error {
		defer snapshot.Close()
		var err error
		a.deviceState, err = snapshot.CopyTo(a.memory)
		return err
	})
	return a.memory, nil
}

// finishCopy waits until the snapshot has been copied into the guest's memory, and closes the attempt's file for that
// memory.
func (a *Attempt) finishCopy() error {
	err := a.copying.Wait()
	_ = a.memory.Close() // The hypervisor has its own descriptor.
	a.memory = nil
	return err
}

// Restore makes a started guest continue from the snapshot, and connects to it.
// Restore returns when the guest has found its file server.
func (a *Attempt) Restore(inst *instance.Instance, log *slog.Logger) error {
	a.suspect = true // until the restore has succeeded
	if err := a.finishCopy(); err != nil {
		return err
	}

	// The VM's Restore takes no context, so closing the VM is the only way to interrupt it.
	stopWatching := context.AfterFunc(inst.Context(), inst.VM.Close)
	defer stopWatching()
	if err := restoreAndConnect(inst, a.deviceState, log); err != nil {
		return inst.ConnectionLost(fmt.Errorf("restoring the snapshot: %w", err))
	}
	a.suspect = false
	return nil
}

func restoreAndConnect(inst *instance.Instance, deviceState []byte, log *slog.Logger) error {
	if err := inst.VM.(backend.Saver).Restore(deviceState); err != nil {
		return err
	}
	log.Debug(ResumedMessage)
	const noGreeting = "" // The blank guest sent its greeting before the snapshot was taken.
	if err := inst.Connect(noGreeting); err != nil {
		return err
	}
	return inst.Guest.Do(inst.Context(), proto.Request{MountFiles: true})
}

// End closes the attempt's memory, which is still open if the guest ended before [Attempt.Restore]. cause is why the
// guest ended. End does nothing for a nil attempt, which stands for a cold boot.
func (a *Attempt) End(cause error) {
	awaitsRestore := a != nil && a.memory != nil
	if !awaitsRestore {
		return // If Restore has run, it has closed the memory, and has decided whether the snapshot is suspect.
	}
	_ = a.finishCopy() // The guest has ended, so the result does not matter.
	// A hypervisor that does not support restoring exits as soon as it starts. A cold boot may still work.
	if errors.Is(cause, instance.ErrProcessExited) {
		a.suspect = true
	}
}

// Suspect reports whether the snapshot may be to blame for a failed launch. It returns false for a nil attempt.
func (a *Attempt) Suspect() bool { return a != nil && a.suspect }

// Reject stops later launches from using the snapshot. Call it when a start from the snapshot has failed, and a cold
// boot has then succeeded. failure is the error of the failed start.
func (a *Attempt) Reject(failure error, log *slog.Logger, progress func(string)) {
	if errors.Is(failure, bootcache.ErrUnusable) { // an earlier launch has rejected it already
		return
	}
	log.Warn("booted cold, as the snapshot failed", "error", failure)

	// An older snapshot may merely be damaged or out of date, as after an upgrade of QEMU's firmware, so it is
	// dropped and made again. If this launch has just made the snapshot, making it again would not help.
	if !a.tookSnapshot {
		a.entry.Drop()
		return
	}
	progress("warning: guests of this kind boot cold for a day, as their snapshot failed: " + failure.Error())
	a.entry.MarkUnusable()
}

// cacheKey returns the snapshot's key, which covers the guest's hardware, and the content of every file that the guest
// boots from.
func cacheKey(s *spec.Resolved, vm backend.Spec) (string, error) {
	boot := s.Built.Boot
	supervisorFiles, err := initramfs.Sources(boot.Supervisor)
	if err != nil {
		return "", err
	}
	hardwareKey, err := s.Backend().(backend.Snapshotter).Key(vm)
	if err != nil {
		return "", err
	}

	parts := []string{hardwareKey, s.Sandbox.Disk.String()}
	bootFiles := []string{boot.Kernel, boot.Initrd, boot.StoreDisk, boot.ImageDisk}
	for _, path := range slices.Concat(supervisorFiles, slices.Concat(boot.Modules...), bootFiles) {
		if path == "" {
			continue
		}
		fileKey, err := hostfs.FileKey(path)
		if err != nil {
			return "", err
		}
		parts = append(parts, fileKey)
	}
	return hostfs.Key(parts...), nil
}
