package pid1

import (
	"context"
	"fmt"
	"os"
	"syscall"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// A Launcher runs the commands that the host asks for, and the helper commands that set up the guest.
type Launcher struct {
	Reaper *Reaper
	// Env is the environment of helper commands. It is set once, before the first command starts.
	Env []string
	// Account is the guest's ordinary user. It is set before the first command starts.
	Account proto.Account
	// InJail is true in a jail's init, whose commands all run as the same user as the init itself.
	InJail bool
	// Stopping is cancelled when the guest begins to shut down.
	Stopping context.Context
}

// StartHelper starts a command as root, in a session of its own. Both of its output streams go to output.
func (l *Launcher) StartHelper(args []string, stdin, output *os.File) (Child, error) {
	sys := &syscall.SysProcAttr{Setsid: true}
	RunAs(sys, 0, nil)
	// Reaper.Start gives a child the seccomp filter. In a container or a jail, that filter confines commands, so helpers
	// get it too. In a VM, it only lets package hiddendir see the user's changes to directories, so helpers go without.
	start := l.Reaper.StartUnfiltered
	if InContainer || l.InJail {
		start = l.Reaper.Start
	}
	child, err := start(args, &syscall.ProcAttr{
		Dir:   "/",
		Env:   l.Env,
		Files: []uintptr{stdin.Fd(), output.Fd(), output.Fd()},
		Sys:   sys,
	})
	if err != nil {
		return Child{}, fmt.Errorf("starting %s: %w", args[0], err)
	}
	return child, nil
}

// RunStep runs a helper command and waits for it. If the command fails, the error quotes the end of its output.
func (l *Launcher) RunStep(step proto.Step) error {
	stdin, err := fds.MemoryFile("input")
	if err != nil {
		return err
	}
	defer stdin.Close()
	// Unlike Write, WriteAt leaves the file's offset at the start, where the command begins to read.
	if _, err := stdin.WriteAt([]byte(step.Stdin), 0); err != nil {
		return err
	}

	output, err := fds.MemoryFile("output")
	if err != nil {
		return err
	}
	defer output.Close()

	child, err := l.StartHelper(step.Args, stdin, output)
	if err != nil {
		return err
	}
	status := <-child.Status
	if status != 0 {
		return fmt.Errorf("%s ended with status %d: %s", step.Args[0], status, LastLines(output))
	}
	return nil
}

// RunScript runs a shell script as a helper command, with args as $1, $2 and so on. The script may rely on the GNU
// versions of commands such as cp.
func (l *Launcher) RunScript(script string, args ...string) error {
	shell := "/bin/sh"
	if _, err := os.Stat(proto.HostShell); err == nil {
		// The guest has a container image, which may lack GNU's commands. Use the host's shell and commands instead.
		shell = proto.HostShell
		script = "PATH=" + proto.ScriptPath + "; " + script
	}
	return l.RunStep(proto.Step{Args: append([]string{shell, "-c", script, "sh"}, args...)})
}

// LastLines returns the last few lines of a helper's output file, for use in an error message.
func LastLines(output *os.File) string {
	const maxLines = 8
	content, _ := os.ReadFile(fds.PathOf(output))
	var ring termtext.Ring
	_, _ = ring.Write(content)
	return ring.Tail(maxLines)
}
