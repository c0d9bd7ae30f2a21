package cgroup

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// root is the mount point of the cgroup file system.
const root = "/sys/fs/cgroup"

// isV2 reports whether the host uses version 2 of cgroups, the unified hierarchy.
func isV2() bool { return exists(root + "/cgroup.controllers") }

// dirOf returns the directory of a process's cgroup. process is a process ID or "self". In version 1, controller
// selects the hierarchy. In version 2, controller is "".
func dirOf(process, controller string) string {
	for line := range strings.SplitSeq(readText("/proc/"+process+"/cgroup"), "\n") {
		// Each line has the form ID:CONTROLLERS:PATH.
		fields := strings.SplitN(line, ":", 3)
		if len(fields) == 3 && slices.Contains(strings.Split(fields[1], ","), controller) {
			return filepath.Join(root, controller, fields[2])
		}
	}
	return filepath.Join(root, controller)
}

// enter moves a process into the cgroup at dir, and creates the cgroup if necessary.
func enter(dir string, pid int) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	return writeInt(dir+"/cgroup.procs", int64(pid))
}

// missingController returns the first required controller that the version 2 cgroup at dir lacks. It returns "" if the
// cgroup has every required controller.
func missingController(dir string) string {
	available := strings.Fields(readText(dir + "/cgroup.controllers"))
	for _, controller := range controllers {
		if !slices.Contains(available, controller) {
			return controller
		}
	}
	return ""
}

// readText returns a file's content without surrounding white space, or "" if the file cannot be read.
func readText(path string) string {
	content, _ := os.ReadFile(path)
	return strings.TrimSpace(string(content))
}

func writeInt(path string, value int64) error {
	return os.WriteFile(path, []byte(strconv.FormatInt(value, 10)), 0)
}

func exists(path string) bool { return unix.Access(path, unix.F_OK) == nil }

func isWritable(path string) bool { return unix.Access(path, unix.W_OK) == nil }
