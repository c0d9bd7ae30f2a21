// Package runner boots a sandbox, runs commands in it and tears it down, all in the caller's process.
// If that process dies, so does the sandbox.
//
// [Start] is all that most callers need. It has three steps, which a caller can also take at different
// times or in different processes: [Prepare] reads the host, [Blueprint.Realize] builds, and
// [Blueprint.Launch] boots.
//
// The runner starts its helper processes by running the calling binary again. Importing this package arranges that. The
// runner looks for vivarium-guest next to that binary, on PATH, or where VIVARIUM_GUEST says. It runs other commands
// from PATH, on the host. So keep the project's own directories off PATH, because a guest can write to them.
package runner

import (
	"context"
	"io"
	"log/slog"
	"path/filepath"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/vm/disk"
	"github.com/vivarium-sandbox/vivarium/internal/vm/programs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/session"
)

// Options say how to run a sandbox. The zero value gives a machine that prints nothing and keeps nothing when it stops.
type Options struct {
	// Dir is a private directory that keeps the guest's disk from one launch to the next.
	// If Dir is empty, the machine is a throwaway: its disk is temporary, and is gone when the machine stops.
	Dir string
	// Held is a private directory in which the guest's writes to protected paths wait for review.
	// By default those writes are kept in Dir, and a throwaway machine discards them.
	Held string
	// History is a private directory in which the guest's changes to writable shares are saved, so that they can be
	// undone. If History is empty, they are not saved.
	History string
	// Approvals is a private directory in which the machine listens for `vivarium net allow` and `vivarium net deny`.
	// If Approvals is empty, nobody can be asked, and an unlisted server is refused even if the sandbox has ask = true.
	Approvals string
	// Asked is called, in a goroutine of its own, when the guest begins to wait for the user to allow a server. If the
	// guest asks for many servers, Asked is called for only a few.
	Asked func(HostRequest)
	// Cold boots the guest even if it could start from a snapshot.
	Cold bool
	// FreshSetup makes [Blueprint.Realize] rerun a cached setup, and replace the cached result.
	FreshSetup bool
	// Inputs replace inputs of the flake, as Nix's --override-input does.
	Inputs map[string]string
	// Approve is called by [Start] with whatever the sandbox wants from outside its project.
	// It is also called during a build, if the pull of an image turns out to need another grant.
	// If Approve is nil, a sandbox that wants anything is refused.
	Approve func([]Grant) error
	// Progress is called with a message for each slow step and each warning. A message that starts with a carriage
	// return is a progress bar, and replaces the bar before it.
	Progress func(string)
	// Console gets the guest's console. The guest chooses every byte of it.
	Console io.Writer
	// Output returns the writer for the output of a service. For the setup, the name is [SetupLog].
	Output func(name string) io.Writer
	// DeployKey is the file of the sandbox's deploy key, which is created if needed. By default it is in Dir.
	DeployKey string
	// Audit is the file to which commands, network decisions and held files are logged.
	Audit string
	// Meter is called with what the machine has used: when it is ready, every minute, and when it ends.
	Meter func(Span)
	// Log gets events, such as refused connections.
	Log *slog.Logger
}

func (o Options) withDefaults() Options {
	if o.Progress == nil {
		o.Progress = func(string) {}
	}
	if o.Asked == nil {
		o.Asked = func(HostRequest) {}
	}
	if o.Console == nil {
		o.Console = io.Discard
	}
	if o.Output == nil {
		o.Output = func(string) io.Writer { return io.Discard }
	}
	if o.Log == nil {
		o.Log = slog.New(slog.DiscardHandler)
	}
	return o
}

func (o Options) isThrowaway() bool { return o.Dir == "" }

// Start boots a sandbox, and returns when its guest is ready. ctx limits only the start: the machine
// runs until [Machine.Stop].
func Start(ctx context.Context, sandbox *config.Sandbox, opts Options) (*Machine, error) {
	blueprint, err := Prepare(ctx, sandbox)
	if err != nil {
		return nil, err
	}
	if grants := blueprint.Grants(); len(grants) > 0 {
		if err := opts.approve(grants); err != nil {
			return nil, err
		}
	}
	if err := blueprint.Realize(ctx, opts); err != nil {
		return nil, err
	}
	return blueprint.Launch(ctx, opts)
}

// ReadSecrets reads a sandbox's secrets on the host, as [Blueprint.Realize] does. It may run commands.
func ReadSecrets(ctx context.Context, sandbox *config.Sandbox) (Secrets, error) {
	return secret.Read(ctx, sandbox)
}

// HasDisk reports whether dir, which was an [Options.Dir], holds the disk of a VM or of a container.
func HasDisk(dir string) bool { return disk.Exists(dir) }

// CheckDisk returns an error if the disk in dir cannot be used by a sandbox: the disk is of the wrong kind, or is
// larger than the sandbox's disk size.
func CheckDisk(dir string, sandbox *config.Sandbox) error { return disk.Check(dir, sandbox) }

// Discard deletes everything in dir that a guest wrote, except held files. No machine may be using dir.
func Discard(dir string) error {
	// clone.DirName is removed last, because it is what says that the disk may hold the user's work. Otherwise an
	// interrupted Discard could leave a disk that still has work on it, but is treated as empty.
	names := []string{
		programs.SetupMarker, disk.ImageFile, disk.DirName, programs.SetupOutputsFile, session.HiddenDir, clone.DirName,
	}
	for _, name := range names {
		if err := hostfs.RemoveAll(filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	return nil
}
