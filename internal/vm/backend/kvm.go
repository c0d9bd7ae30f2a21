package backend

import (
	"errors"
	"io/fs"
	"os"
	"os/user"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// KVMDevice is the path of the host's KVM device.
const KVMDevice = "/dev/kvm"

// CheckKVM returns nil if the user may open a KVM device. Otherwise the error says why not,
// and its hint says how to fix that on this host.
func CheckKVM(device string) error {
	err := unix.Access(device, unix.R_OK|unix.W_OK)
	if err == nil {
		return nil
	}
	if errors.Is(err, fs.ErrPermission) {
		return hint.Wrap(errors.New("you lack permission to use /dev/kvm"), forbiddenKVMHint(groupWithAccess(device)))
	}
	// The error is ignored, because without /proc/cpuinfo the hint is merely less specific.
	cpuinfo, _ := os.ReadFile("/proc/cpuinfo")
	return hint.Wrap(errors.New("this host has no /dev/kvm"), missingKVMHint(string(cpuinfo), hostinfo.KernelRelease()))
}

// groupWithAccess returns the name of the group whose members may use a device.
// It returns "" if only root may use the device.
func groupWithAccess(device string) string {
	const groupReadWrite = 0o060
	info, err := os.Stat(device)
	if err != nil || info.Mode()&groupReadWrite != groupReadWrite {
		return ""
	}
	id := info.Sys().(*syscall.Stat_t).Gid
	group, err := user.LookupGroupId(strconv.Itoa(int(id)))
	if isRootGroup := id == 0; err != nil || isRootGroup {
		return ""
	}
	return group.Name
}

// forbiddenKVMHint says how to get access to /dev/kvm. group is the group that may use the device, or "" for none.
func forbiddenKVMHint(group string) string {
	if group == "" { // udev has not set the device's group, as on WSL2 without systemd.
		return "run `sudo chgrp kvm /dev/kvm && sudo chmod g+rw /dev/kvm && sudo usermod -aG kvm $USER`, and log in again"
	}
	return "run `sudo usermod -aG " + group + " $USER`, and log in again"
}

// virtualizationFlag matches the flag by which an x86 CPU offers virtualization.
var virtualizationFlag = lazy.Regexp(`(?m)^flags\s*:.* (vmx|svm)( |$)`)

// missingKVMHint says how to enable KVM, given the content of /proc/cpuinfo and the release of the host's kernel.
func missingKVMHint(cpuinfo, release string) string {
	match := virtualizationFlag().FindStringSubmatch(cpuinfo)
	if match != nil {
		module := map[string]string{"vmx": "kvm_intel", "svm": "kvm_amd"}[match[1]]
		return "the CPU supports KVM, so run `sudo modprobe " + module + "`; in a container, pass --device /dev/kvm"
	}
	if strings.Contains(strings.ToLower(release), "microsoft") {
		return "WSL2 has KVM only on Windows 11, with nestedVirtualization=true in .wslconfig"
	}
	return "turn on virtualization in the firmware, or nested virtualization for this VM"
}
