package cgroup

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// This file supports running as a systemd service with Delegate=yes. It follows https://systemd.io/CGROUP_DELEGATION.

// serviceLeaf is the child cgroup to which [Adopt] moves the service's own process. If the service's cgroup held a
// process itself, the groups inside that cgroup could not have limits.
const serviceLeaf = "/vivarium.self"

// Adopt makes [Confine] create groups inside the cgroup of the service that this process runs as, so that the groups
// end when the service does. For that, it moves this process into the child cgroup [serviceLeaf].
//
// Adopt does nothing unless systemd has delegated the service's cgroup and this process is the only process in it.
func Adopt() error {
	dir := dirOf("self", "")
	isUsable := isDelegated(dir) && isV2() && isWritable(dir) && missingController(dir) == ""
	if !isUsable {
		return nil
	}
	isOnlyProcess := readText(dir+"/cgroup.procs") == strconv.Itoa(os.Getpid())
	if !isOnlyProcess {
		return nil
	}
	return enter(dir+serviceLeaf, os.Getpid())
}

// isDelegated reports whether systemd has marked the cgroup at dir as delegated. The mark is an extended attribute,
// which most cgroups lack.
func isDelegated(dir string) bool {
	value := make([]byte, 1)
	_, err := unix.Getxattr(dir, "user.delegate", value)
	return err == nil && value[0] == '1'
}

// adoptedDir returns the directory of the cgroup that [Adopt] took over, or "" if there is none.
func adoptedDir() string {
	dir := dirOf("self", "")
	if !strings.HasSuffix(dir, serviceLeaf) {
		return ""
	}
	return filepath.Dir(dir)
}
