//go:build linux

package seccomp

import (
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// initCalls are the system calls that a jail's init makes on its filtered thread: those of the Go runtime, and those of
// syscall.ForkExec. The init also answers each call that a profile logs. It could not answer these calls, because the
// runtime waits for them, so they are never logged.
var initCalls = []string{
	"chdir", "clock_gettime", "clone", "close", "dup3", "epoll_pwait", "execve", "exit", "exit_group", "fcntl", "futex",
	"getpid", "gettid", "ioctl", "madvise", "mmap", "munmap", "nanosleep", "pipe2", "prctl", "prlimit64", "read",
	"rt_sigaction", "rt_sigprocmask", "rt_sigreturn", "sched_yield", "setsid", "sigaltstack", "tgkill", "wait4", "write",
}

// stopLoggingInitCalls changes a profile so that wherever it would log one of [initCalls], it just allows the call.
func stopLoggingInitCalls(profile *specs.LinuxSeccomp) {
	var rules []specs.LinuxSyscall
	for _, rule := range profile.Syscalls {
		if rule.Action == specs.ActLog { // The first rule that matches wins, so the exception goes first.
			names := slices.DeleteFunc(slices.Clone(rule.Names), func(name string) bool {
				return !slices.Contains(initCalls, name)
			})
			rules = append(rules, specs.LinuxSyscall{Names: names, Action: specs.ActAllow, Args: rule.Args})
		}
		rules = append(rules, rule)
	}
	if profile.DefaultAction == specs.ActLog {
		rules = append(rules, specs.LinuxSyscall{Names: initCalls, Action: specs.ActAllow})
	}
	profile.Syscalls = rules
}
