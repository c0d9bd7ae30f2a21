// Package cli owns vivarium's command line: the commands, their flags and help, their text output and their exit
// codes. Most commands have a file of their own, and commands.go lists them all. The results that --json prints
// are in package view.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/fleet"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeper"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/stackdump"
)

// An exitStatus is an error that makes vivarium exit with that status, and print nothing more.
// It is never zero: a command that succeeds returns nil.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }

const (
	exitError       exitStatus = 1
	exitDifferences exitStatus = 2
	exitQuestion    exitStatus = 3
	exitTimeout     exitStatus = 124
	// exitOwnFailure lets a script distinguish a failure of vivarium from a failure of the command that it ran in a guest.
	exitOwnFailure exitStatus = 125
)

var errInterrupted = errors.New("interrupted")

// A cli is the state of one invocation of vivarium. Most fields hold flags that several commands share.
type cli struct {
	// interrupts receives the signals that cancel the command's context.
	interrupts chan os.Signal
	// linked is nil except in the binary vivarium-fleet.
	linked *Linked

	file     string
	sandbox  string
	vars     []string
	inputs   []string
	override config.Override
	trust    bool
	json     bool
	cold     bool

	fleetOrder  fleet.Order
	fleetLabels []string
}

// Main runs the command that the process's arguments name, and exits. linked holds the functions for fleets and
// metrics. If it is nil, the commands that need those functions are handed over to the binary vivarium-fleet.
func Main(linked *Linked) {
	keeper.RunIfKeeper() // A sandbox's background process is this same binary. In that process, the call never returns.
	stackdump.Serve()
	os.Exit(run(linked, os.Args[1:]))
}

// run runs a command line, prints any error, and returns the exit code.
func run(linked *Linked, args []string) int {
	ctx, cancel := context.WithCancelCause(context.Background())
	defer cancel(nil)

	c := &cli{linked: linked, interrupts: make(chan os.Signal, 1)}
	notifyUnlessIgnored(c.interrupts, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	go func() {
		<-c.interrupts
		signal.Stop(c.interrupts) // so that a second signal kills the process
		cancel(errInterrupted)
	}()

	// This fails only without /proc, and then nothing that starts a child process works anyway.
	_ = fds.CloseInheritedOnExec()

	cmd, args, err := findCommand(args)
	if err != nil {
		printError(err)
		return int(exitError)
	}

	err = c.invoke(ctx, cmd, args)
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	printError(err)
	if cmd.exitsWithGuestStatus {
		return int(exitOwnFailure)
	}
	return int(exitError)
}

// notifyUnlessIgnored is [signal.Notify], except that signals that were ignored at startup, as under nohup,
// stay ignored.
func notifyUnlessIgnored(to chan<- os.Signal, signals ...os.Signal) {
	for _, sig := range signals {
		if !signal.Ignored(sig) {
			signal.Notify(to, sig)
		}
	}
}

// withTimeout returns a context that is cancelled after timeout. Its cause is [exitTimeout], so a command that returns
// the cause exits with that status. A timeout of zero means no limit.
func withTimeout(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if timeout <= 0 {
		return ctx, func() {}
	}
	return context.WithTimeoutCause(ctx, timeout, exitTimeout)
}
