// Package programs runs what a sandbox declares for itself: its setup command, once for each disk, and
// its services, for as long as the guest runs.
package programs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/vm/executor"
	"github.com/vivarium-sandbox/vivarium/internal/vm/network"
	"github.com/vivarium-sandbox/vivarium/internal/vm/settings"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/session"
)

// SetupLog is the name of the setup's log. No service can have this name.
const SetupLog = ".setup"

// ErrSetup is the error of a setup whose command has failed.
var ErrSetup = errors.New("the setup ended")

// A Setup runs the setup command of one guest.
type Setup struct {
	Executor *executor.Executor
	Network  *network.Network
	Files    *session.Session
	Output   io.Writer
	// Dir is the directory that keeps the guest's disk and the setup's log. It is "" for a throwaway guest.
	Dir string
}

// Run runs the setup command. Unless the guest is a throwaway, Run then records that the setup has succeeded. The
// caller must make sure that no other command runs meanwhile. The caller must also end the guest if Run fails, because
// the destinations in the setup's `allow` list may then still be reachable.
func (s Setup) Run(ctx context.Context) error {
	if err := s.runWithWiderNetwork(ctx); err != nil {
		return err
	}
	if err := s.renewOutputForTasks(ctx); err != nil {
		return err
	}
	if !s.keepsDisk() {
		return nil
	}
	return s.markDone(ctx)
}

func (s Setup) keepsDisk() bool { return s.Dir != "" }

// runWithWiderNetwork makes the setup's `allow` list reachable, runs the command, and then narrows the network again.
// If the command fails, the network stays wide.
func (s Setup) runWithWiderNetwork(ctx context.Context) error {
	live := s.Executor.Settings
	usual := live.Current()
	sandbox := usual.Sandbox

	widened := *sandbox
	if s.Network.Filtered() && sandbox.Network.Mode != config.Internet {
		widened.Network.Mode = config.Allowlist
		widened.Network.Allow = slices.Concat(sandbox.Network.Allow, sandbox.Setup.Allow)
	}
	if err := live.Replace(ctx, settings.Values{Sandbox: &widened, Secrets: usual.Secrets}); err != nil {
		return err
	}
	if err := s.runCommand(ctx, sandbox.Setup.Command); err != nil {
		return err
	}
	return live.Replace(ctx, usual)
}

func (s Setup) runCommand(ctx context.Context, args []string) error {
	const shownLines = 15
	var tail termtext.Ring
	output := io.MultiWriter(&tail, s.Output)
	_, _ = fmt.Fprintf(output, "vivarium: running %q\n", args)

	status, err := s.Executor.Run(ctx, executor.Command{Args: args}, proto.Stdio{Stdout: output, Stderr: output})
	if err != nil {
		return err
	}
	if status == 0 {
		return nil
	}
	err = fmt.Errorf("%w with status %d:\n%s", ErrSetup, status, tail.Tail(shownLines))
	return hint.Wrap(err, s.failureHint(ctx))
}

func (s Setup) failureHint(ctx context.Context) string {
	if refused := s.Network.RefusedRules(ctx, s.Executor.AsRoot()); len(refused) > 0 {
		return fmt.Sprintf("the network refused %q; add what it needs to the setup's `allow`", refused)
	}

	lastResort := "if that keeps you out, apply without the setup block"
	if s.Executor.Config.Spec.Sandbox.Devcontainer != nil {
		lastResort = `if that keeps you out, skip the devcontainer's commands with setup { command = "true" }`
	}
	if hasLog := s.Dir != ""; hasLog {
		return "`vivarium logs --setup` has all that it printed; " + lastResort
	}
	return lastResort
}

// renewOutputForTasks makes later tasks inherit the files that this run of the setup has added to the workspace. Tasks
// get those files from a copy on the guest's disk, so a copy that an earlier run left is discarded.
func (s Setup) renewOutputForTasks(ctx context.Context) error {
	if s.keepsDisk() {
		if err := s.Files.ForgetSetupOutput(ctx, s.Executor.AsRoot()); err != nil {
			return err
		}
	}
	// If the workspace is a clone, the new copy is made now, before the user's own work can mix with the setup's files.
	// If it is shared with the host, copying cannot use hard links and is slow, so it is put off until the first task.
	hasAgents := len(s.Executor.Config.Spec.Sandbox.Agents) > 0
	if !hasAgents || !s.Files.IsClone() {
		return nil
	}
	_, err := s.Files.CacheSetupOutput(ctx, s.Executor.AsRoot())
	return err
}

// markDone records in s.Dir that the setup has succeeded on the guest's disk.
func (s Setup) markDone(ctx context.Context) error {
	// The disk is synced first, so that a crash cannot keep the marker and lose the setup's files.
	if err := s.Executor.AsRoot().Script(ctx, nil, nil, `sync -f "$1"`, proto.DiskDir); err != nil {
		return err
	}
	return hostfs.WriteFile(filepath.Join(s.Dir, SetupMarker), []byte(setupKey(s.Executor.Config.Spec)))
}

// SealDisk prepares the disk of a guest that has run its setup, so that the disk can be cached. It removes the clone of
// the workspace, except for the files that the setup added, and then freezes a VM's file system. No program may be
// running in the guest. Afterwards, the caller can do nothing with the guest but stop it.
func SealDisk(ctx context.Context, e *executor.Executor, files *session.Session) error {
	if err := files.KeepOnlySetupOutput(ctx, e.AsRoot()); err != nil {
		return err
	}
	if !e.Config.Spec.Capabilities().HasKernel {
		return nil
	}
	return e.Instance.Guest.Do(ctx, proto.Request{FreezeDisk: true})
}
