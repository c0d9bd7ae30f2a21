//go:build linux

package seccomp

import (
	"encoding/json"
	"maps"
	"slices"

	"github.com/elastic/go-seccomp-bpf/arch"
	profiles "github.com/moby/profiles/seccomp"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// jailSyscalls are the system calls that the supervisor, vivarium's own process in a container, needs to mount the
// guest's system and to create jails.
var jailSyscalls = []string{"chroot", "clone", "clone3", "mount", "pivot_root", "sethostname", "umount2", "unshare"}

// ForContainer returns the seccomp profile of a whole container, as JSON. The profile is Docker's default profile, with
// [jailSyscalls] allowed too. Podman's default profile is not used, because it lets a process use the host's keyrings
// and vsock, which no namespace isolates.
func ForContainer(onGVisor bool) ([]byte, error) {
	// Docker's own rules for these calls are removed, and one rule that allows them is added.
	profile, err := dockerProfile(jailSyscalls)
	if err != nil {
		return nil, err
	}
	profile.Syscalls = append(profile.Syscalls, specs.LinuxSyscall{Names: jailSyscalls, Action: specs.ActAllow})
	if onGVisor {
		if err := refuseByName(profile); err != nil {
			return nil, err
		}
	}
	return json.Marshal(profile)
}

// refuseByName changes a profile that refuses system calls by default into a profile that allows them by default. It
// adds a last rule that refuses, by name, every known call that the other rules do not decide.
//
// gVisor needs this form. A call that gVisor does not implement, such as fchmodat2, must fail with ENOSYS, because only
// ENOSYS makes a C library fall back to an older call. gVisor drops the rules for such calls, so they get the default
// action. A default refusal would fail them with EPERM. If the default allows them, gVisor itself returns ENOSYS.
//
// A call that is newer than our table of system calls is allowed too, but the filters of [ForCommands] and of jails
// still refuse it.
func refuseByName(profile *specs.LinuxSeccomp) error {
	table, err := arch.GetInfo("")
	if err != nil {
		return err
	}

	undecided := numbersByName(table)
	for _, rule := range profile.Syscalls {
		// A rule with conditions covers only some arguments. For all other arguments, the last rule must refuse the call.
		if len(rule.Args) > 0 {
			continue
		}
		for _, name := range rule.Names {
			delete(undecided, name)
		}
	}

	profile.Syscalls = append(profile.Syscalls, specs.LinuxSyscall{
		Names:  slices.Sorted(maps.Keys(undecided)),
		Action: profile.DefaultAction,
	})
	profile.DefaultAction = specs.ActAllow
	profile.DefaultErrnoRet = nil
	return nil
}

// ForCommands returns the filter for the commands that a container runs outside its jails. The filter is Docker's
// default profile, except that clone may use CLONE_NEWUSER, because the supervisor starts each command in a user
// namespace. A user namespace is of no use to an attacker who cannot create any other type of namespace.
func ForCommands() ([]bpf.RawInstruction, error) {
	profile, err := dockerProfile(nil)
	if err != nil {
		return nil, err
	}
	for _, rule := range profile.Syscalls {
		if slices.Equal(rule.Names, []string{"clone"}) {
			// Docker's rule for clone has one condition, whose Value is the mask of the flags that clone must not use.
			rule.Args[0].Value &^= unix.CLONE_NEWUSER
		}
	}
	return compile(profile, false)
}

// noCapabilities returns the spec of a container that has no capabilities. Loading a profile takes a spec, because some
// rules apply only if the container has a certain capability.
func noCapabilities() *specs.Spec {
	return &specs.Spec{Process: &specs.Process{Capabilities: &specs.LinuxCapabilities{}}}
}

// dockerProfile returns Docker's default profile, without its rules for the given system calls.
func dockerProfile(without []string) (*specs.LinuxSeccomp, error) {
	profile, err := profiles.GetDefaultProfile(noCapabilities())
	if err != nil {
		return nil, err
	}

	for i, rule := range profile.Syscalls {
		profile.Syscalls[i].Names = slices.DeleteFunc(rule.Names, func(name string) bool {
			return slices.Contains(without, name)
		})
	}
	profile.Syscalls = slices.DeleteFunc(profile.Syscalls, func(rule specs.LinuxSyscall) bool {
		return len(rule.Names) == 0
	})
	return profile, nil
}
