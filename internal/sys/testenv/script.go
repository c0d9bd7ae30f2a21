package testenv

import (
	"errors"
	"os/exec"
	"strconv"

	"github.com/rogpeppe/go-internal/testscript"
)

// ScriptStatus is the testscript command `status N COMMAND...`. It runs a command that must exit with status N.
func ScriptStatus(ts *testscript.TestScript, _ bool, args []string) {
	want, command := args[0], args[1]
	status := 0
	err := ts.Exec(command, args[2:]...)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		status = exit.ExitCode()
	} else {
		ts.Check(err)
	}
	if strconv.Itoa(status) != want {
		ts.Fatalf("exit status %d", status)
	}
}
