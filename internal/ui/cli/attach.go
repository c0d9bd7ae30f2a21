package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// This file makes a command in a guest behave like a local process, for exec, shell, run and agent.

// maxPendingSignals is the size of the queues of signals and window sizes for a guest.
const maxPendingSignals = 16

// A guestProcess runs a command in a guest on the given streams, and returns the command's exit status.
type guestProcess func(context.Context, runner.Stdio) (int, error)

// attach calls process, which runs cmd in a guest. Until process returns, vivarium's own standard streams, signals and
// terminal are connected to that command. If the command fails, attach returns its status as an [exitStatus].
func (c *cli) attach(ctx context.Context, cmd runner.Command, process guestProcess) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)

	signals := make(chan syscall.Signal, maxPendingSignals)
	resizes := make(chan runner.WindowSize, maxPendingSignals)
	stdio := runner.Stdio{Stdout: os.Stdout, Stderr: os.Stderr, Signals: signals, Resizes: resizes}
	if !inBackground() {
		stdio.Stdin = os.Stdin
	}

	// From here on, signals go to the guest's command. Stopping c.interrupts keeps them from also cancelling ctx.
	caught := make(chan os.Signal, maxPendingSignals)
	notifyUnlessIgnored(caught, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT,
		syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGWINCH)
	signal.Stop(c.interrupts)
	defer signal.Stop(caught)
	go relaySignals(caught, signals, resizes, cancel)

	if cmd.Terminal != nil {
		cmd.Terminal.Size = windowSize()
		previousMode, err := term.MakeRaw(unix.Stdin)
		if err != nil {
			return fmt.Errorf("taking over the terminal: %w", err)
		}
		defer func() { _ = term.Restore(unix.Stdin, previousMode) }()
	}

	status, err := process(ctx, stdio)
	if err != nil {
		return err
	}
	if status != 0 {
		return exitStatus(status)
	}
	return nil
}

// attachInSandbox is [cli.attach] for a command in an applied sandbox. If the connection to the command is lost,
// it finds out why.
func (c *cli) attachInSandbox(ctx context.Context, dir state.Dir, cmd runner.Command, process guestProcess) error {
	err := c.attach(ctx, cmd, process)
	if !errors.Is(err, proto.ErrLost) {
		return err
	}

	status := keeperclient.For(dir).Status(ctx)
	if status.Reason != "" {
		return fmt.Errorf("the sandbox ended: %s", status.Reason)
	}
	if cmd.Jail != "" {
		return fmt.Errorf("task %s has ended, and its jail with it", cmd.Jail)
	}
	return err
}

// relaySignals passes signals on to a guest's command. If the user keeps trying to end the command, relaySignals
// calls cancel, because a guest that hangs or ignores signals must not be able to keep this process alive.
func relaySignals(
	caught <-chan os.Signal, signals chan<- syscall.Signal, resizes chan<- runner.WindowSize, cancel func(error),
) {
	var history signalHistory
	for received := range caught {
		sig := received.(syscall.Signal)
		mustAbort := history.record(sig, time.Now())

		switch {
		case mustAbort:
			// By the shell's convention, a process that a signal ends has the status 128 plus the signal's number.
			cancel(128 + exitStatus(sig))
		case sig == syscall.SIGWINCH && len(resizes) < cap(resizes):
			resizes <- windowSize()
		case sig != syscall.SIGWINCH && len(signals) < cap(signals):
			signals <- sig
		default: // The queue is full because the guest is not reading it, so the signal is dropped.
		}
	}
}

// A signalHistory remembers the user's attempts to end a guest's command.
type signalHistory struct {
	// interrupts has the times of the latest SIGINTs.
	interrupts []time.Time
	// terminated is true after a SIGTERM or a SIGHUP.
	terminated bool
}

// record notes a signal, and reports whether to stop waiting for the command. It returns true on the third SIGINT
// within two seconds, and on the second SIGTERM or SIGHUP.
func (h *signalHistory) record(sig syscall.Signal, now time.Time) bool {
	const (
		maxInterrupts = 3
		window        = 2 * time.Second
	)
	switch sig {
	case syscall.SIGINT:
		h.interrupts = append(h.interrupts, now)
		if len(h.interrupts) > maxInterrupts {
			h.interrupts = h.interrupts[1:]
		}
		return len(h.interrupts) == maxInterrupts && now.Sub(h.interrupts[0]) < window
	case syscall.SIGTERM, syscall.SIGHUP:
		repeated := h.terminated
		h.terminated = true
		return repeated
	default:
		return false
	}
}

// inBackground reports whether this process is a background job of a shell. Such a job would be suspended if it used
// the terminal.
func inBackground() bool {
	foreground, err := unix.IoctlGetInt(unix.Stdin, unix.TIOCGPGRP)
	return err == nil && foreground != unix.Getpgrp()
}

// windowSize returns the size of the terminal, or zeros if it is unknown. The guest also takes zeros to mean an unknown
// size.
func windowSize() runner.WindowSize {
	columns, rows, _ := term.GetSize(unix.Stdout)
	return runner.WindowSize{Rows: uint16(rows), Columns: uint16(columns)}
}
