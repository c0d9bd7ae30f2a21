// Package reexec runs a function of the current binary in a process of its own, by starting the binary again. As a
// result, a Go program that imports package runner needs no other vivarium binary on the host.
package reexec

import (
	"fmt"
	"os"
	"os/exec"

	"github.com/vivarium-sandbox/vivarium/internal/sys/stackdump"
)

// A Helper is the name of a function that can be started as a process.
type Helper string

// Register makes main available as a helper with the given name. Call Register in the initializer of a package-level
// variable, so that it runs before the binary's usual main function. If [Helper.Command] started this process for that
// name, Register runs main and exits. Otherwise Register just returns the Helper.
func Register(name string, main func(args []string) error) Helper {
	if len(os.Args) > 0 && os.Args[0] == name {
		os.Exit(run(name, main))
	}
	return Helper(name)
}

// run calls a helper's main function in the helper's own process, and returns the exit status.
func run(name string, main func(args []string) error) int {
	_ = os.WriteFile("/proc/self/comm", []byte(name), 0) // Otherwise ps would show the process as "exe".
	stackdump.Serve()

	if err := main(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return 0
}

// Command returns a command that starts the helper with an empty environment. The command works even after the binary
// has been replaced or deleted.
func (h Helper) Command(args ...string) *exec.Cmd {
	return &exec.Cmd{
		Path: "/proc/self/exe",
		Args: append([]string{string(h)}, args...),
		Env:  []string{},
		Dir:  "/",
	}
}
