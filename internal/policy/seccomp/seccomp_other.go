//go:build !linux

package seccomp

import (
	"errors"
	"strconv"

	"golang.org/x/net/bpf"

	"github.com/vivarium-sandbox/vivarium/config"
)

// This file has stubs, which let the package compile on systems that have no seccomp.

// For always fails, because Docker's profiles can be read only on Linux.
func For(*config.Sandbox, config.Agent) ([]bpf.RawInstruction, error) {
	return nil, errors.ErrUnsupported
}

// ForCommands always fails, because Docker's profiles can be read only on Linux.
func ForCommands() ([]bpf.RawInstruction, error) { return nil, errors.ErrUnsupported }

// Name returns a system call's number as text, because the names are known only on Linux.
func Name(number int) string { return strconv.Itoa(number) }
