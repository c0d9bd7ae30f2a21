// Package hostinfo describes the host: its architecture, kernel, memory and CPUs, and the user's time zone, locale and
// terminal. It reads the user's settings as the C library and ncurses would.
package hostinfo

import (
	"os"
	"runtime"
)

// Arch returns the host's architecture, as QEMU, Nix and uname spell it.
func Arch() string {
	if runtime.GOARCH == "arm64" {
		return "aarch64"
	}
	return "x86_64"
}

// KernelRelease returns the release of the running kernel, followed by a line feed. It returns "" on a system that has
// no /proc.
func KernelRelease() string {
	release, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	return string(release)
}

// ElsewhereHint is the advice for a user whose system cannot run guests, such as macOS. It completes a sentence that
// starts with "vivarium can".
const ElsewhereHint = "check the file, and write what it generates. " +
	"To run it, use a Lima VM or a Linux host over SSH: docs/hosts.md, in vivarium's source, says how"
