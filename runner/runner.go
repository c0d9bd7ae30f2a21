// Package runner boots a sandbox, runs commands in it and tears it down, all in
// the caller's process. If that process dies, so does the sandbox.
//
// [Start] does it all. Its three steps are there for callers that take them at
// different times or in different processes: [Prepare] reads the host,
// [Blueprint.Realize] builds, and [Blueprint.Launch] boots.
//
// The runner starts its helpers by running the calling program again, which
// importing this package arranges. It finds vivarium-guest beside that program,
// on PATH, or by VIVARIUM_GUEST. It runs other programs from PATH, so keep the
// project's folders off that.
package runner

import (
	"context"
	"errors"
	"io"
	"log/slog"

	"github.com/vivarium-sandbox/vivarium/config"
)

// Options say how to run a sandbox. The zero value gives a silent, throwaway one.
type Options struct {
	// Dir is a private folder in which the guest's disk is kept from one launch to
	// the next. Without it the disk has no name, and goes with the machine.
	Dir string
	// Held is a private folder in which the guest's writes to protected paths wait for
	// review. By default they are kept in Dir, and without that go with the machine.
	Held string
	// Cold boots the guest, where it would be started from a snapshot.
	Cold bool
	// Inputs replace inputs of the flake, as Nix's --override-input does.
	Inputs map[string]string
	// Approve is asked by [Start] about what the sandbox wants from outside its
	// project. Without it, a sandbox that wants anything is refused.
	Approve func([]Grant) error
	// Progress is told of each slow step, and of warnings.
	Progress func(string)
	// Console gets the guest's console. The guest chooses every byte of it.
	Console io.Writer
	// Output returns where a service's output goes, or with [SetupLog] that of the setup.
	Output func(name string) io.Writer
	// DeployKey is the file for the sandbox's deploy key, which is made if need be. By default it is in Dir.
	DeployKey string
	// Audit is the file to which the record of commands, network decisions and held files is added.
	Audit string
	// Meter is told what the machine has used: when it is ready, each minute, and at its end.
	Meter func(Span)
	// Log gets events, such as refused connections.
	Log *slog.Logger
}

func (o Options) withDefaults() Options {
	if o.Progress == nil {
		o.Progress = func(string) {}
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

// Start boots a sandbox, and returns when its guest is ready. ctx bounds only the
// start: the machine runs until [Machine.Stop].
func Start(ctx context.Context, sandbox *config.Sandbox, opts Options) (*Machine, error) {
	b, err := Prepare(ctx, sandbox)
	if err != nil {
		return nil, err
	}
	if grants := b.Grants(); len(grants) > 0 {
		if opts.Approve == nil {
			return nil, errors.New("the sandbox wants to " + grants[0].String() + ", and nothing approves that")
		}
		if err := opts.Approve(grants); err != nil {
			return nil, err
		}
	}
	if err := b.Realize(ctx, opts); err != nil {
		return nil, err
	}
	return b.Launch(ctx, opts)
}
