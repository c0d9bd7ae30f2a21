//go:build linux

// Package seccomp builds the seccomp filters of jails and containers from profiles in Docker's format. It has its own
// compiler, because the usual compiler, libseccomp, would need cgo.
package seccomp

import (
	"errors"
	"fmt"
	"maps"

	"github.com/elastic/go-seccomp-bpf/arch"
	profiles "github.com/moby/profiles/seccomp"
	"golang.org/x/net/bpf"

	"github.com/vivarium-sandbox/vivarium/config"
)

// alsoRefused lists the system calls that Docker allows but a jail refuses, because they can inspect another process.
// Docker's profile refuses by default, so removing its rules for a call is enough to refuse the call.
var alsoRefused = []string{"ptrace", "process_vm_readv", "process_vm_writev"}

// For returns the filter for the jail of a sandbox's agent, or nil if the agent has seccomp turned off.
func For(sandbox *config.Sandbox, agent config.Agent) ([]bpf.RawInstruction, error) {
	switch agent.Seccomp {
	case config.SeccompOff:
		return nil, nil
	case "", config.SeccompEnforce, config.SeccompLog:
		profile, err := dockerProfile(alsoRefused)
		if err != nil {
			return nil, err
		}
		return compile(profile, agent.Seccomp == config.SeccompLog)
	}

	// Any other value names one of the user's own profiles.
	profile, err := profiles.LoadProfile(sandbox.Profiles[agent.Seccomp], noCapabilities())
	if err != nil {
		return nil, err
	}
	if profile == nil {
		return nil, errors.New(`it has no "defaultAction"`)
	}
	stopLoggingInitCalls(profile)
	return compile(profile, false)
}

// Name returns the name of a system call on this architecture, or a phrase with the number if the name is unknown.
func Name(number int) string {
	table, err := arch.GetInfo("")
	if err != nil || table.SyscallNumbers[number] == "" {
		return fmt.Sprint("system call ", number)
	}
	return table.SyscallNumbers[number]
}

// numbersByName returns the numbers of an architecture's system calls, by the names that profiles use.
func numbersByName(table *arch.Info) map[string]int {
	numbers := maps.Clone(table.SyscallNames)
	// The table for arm64 says "fstatat" where profiles say "newfstatat".
	if number, ok := numbers["fstatat"]; ok {
		numbers["newfstatat"] = number
		delete(numbers, "fstatat")
	}
	return numbers
}
