package pid1

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// CgroupRoot is where the cgroup file system is mounted.
const CgroupRoot = "/sys/fs/cgroup"

// CgroupPIDs returns the IDs of the processes in the cgroup at dir. A cgroup that cannot be read counts as empty.
func CgroupPIDs(dir string) []int {
	content, _ := os.ReadFile(dir + "/cgroup.procs")
	var pids []int
	for word := range strings.FieldsSeq(string(content)) {
		pid, _ := strconv.Atoi(word)
		if pid > 0 {
			pids = append(pids, pid)
		}
	}
	return pids
}

// MountAt creates the directory target if it is missing, and mounts source on it.
func MountAt(source, target, fsType string, flags uintptr, options string) error {
	if err := os.MkdirAll(target, 0o755); err != nil {
		return err
	}
	if err := unix.Mount(source, target, fsType, flags, options); err != nil {
		return fmt.Errorf("mounting %s: %w", target, err)
	}
	return nil
}

// MountOverlay mounts an overlay of lower on target. The overlay keeps its changes in the subdirectories "upper" and
// "work" of layersDir. If extraOptions is not empty, it must start with a comma.
func MountOverlay(lower, layersDir, target, extraOptions string) error {
	// These features make the upper layer refer to inodes of the lower layer, and the lower layer may change.
	const disabledFeatures = ",index=off,metacopy=off,xino=off"
	layers := fmt.Sprintf("lowerdir=%s,upperdir=%s/upper,workdir=%s/work", lower, layersDir, layersDir)
	return unix.Mount("overlay", target, "overlay", 0, layers+disabledFeatures+extraOptions)
}
