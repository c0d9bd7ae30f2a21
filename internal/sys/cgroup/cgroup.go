// Package cgroup limits the CPU time, memory and process count of a host process and all its descendants. It works with
// both versions of cgroups, and goes through systemd on hosts where systemd owns the cgroups.
package cgroup

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

const (
	// namePrefix starts the name of every cgroup that this package creates.
	namePrefix = "vivarium-"
	// Confined processes own the files of their cgroup, and could raise any limit there. So each group has two levels: the
	// limits are set on the group's own cgroup, and the processes run in its child, guestLeaf.
	guestLeaf = "/guest"
	// cpuPeriod is the period, in microseconds, to which a CPU quota applies.
	cpuPeriod = 100_000
)

var controllers = []string{"cpu", "memory", "pids"}

// Limits apply to all the processes of a group together. The processes get no swap.
type Limits struct {
	// Memory is in bytes.
	Memory          int64
	CPUs, Processes int
}

// A Group is the cgroup that a process has been confined to.
type Group struct {
	// dirs lists the cgroup directories that Close has to remove.
	dirs []string
	// usageFile is the path of the file that reports the group's memory use.
	usageFile string
}

// parentDirs returns the directories of the parent cgroups, in which new groups are created.
//
// In version 1 of cgroups, each controller has its own parent: this process's cgroup for that controller.
//
// In version 2, there is one parent for all controllers. It cannot be this process's own cgroup, because the kernel
// allows limits on a cgroup only if its parent contains no processes or is the root. So the parent is the cgroup that
// [Adopt] has emptied, or else the root cgroup.
func parentDirs() []string {
	if isV2() {
		return []string{cmp.Or(adoptedDir(), root)}
	}

	var dirs []string
	for _, controller := range controllers {
		dirs = append(dirs, dirOf("self", controller))
	}
	return dirs
}

// Check returns an error if the current user cannot set limits on this host.
func Check() error {
	if usesSystemd() {
		return checkSystemd()
	}

	for _, dir := range parentDirs() {
		if !isWritable(dir) {
			return hint.Wrap(fmt.Errorf("cannot set limits: you may not create a cgroup in %s", dir),
				"use a host with systemd and cgroup version 2, get write access to that directory, or run as root")
		}
	}
	return nil
}

// Confine moves a process into a new group with the given limits. The process must not have started any children yet.
// The caller must close the group even if Confine returns an error.
func Confine(ctx context.Context, pid int, limits Limits) (*Group, error) {
	group := &Group{}
	name := namePrefix + rand.Text()

	var err error
	if usesSystemd() {
		err = group.createScope(ctx, name, pid, limits)
	} else {
		err = group.create(name, pid, limits)
	}
	if err != nil {
		return group, fmt.Errorf("limiting the container: %w", err)
	}
	return group, nil
}

// create makes the group directly in the cgroup file system, and moves the process into the group.
func (g *Group) create(name string, pid int, limits Limits) error {
	Sweep()
	parents := parentDirs()
	if isV2() {
		// Let the children of the one parent use the controllers.
		enable := "+" + strings.Join(controllers, " +")
		if err := os.WriteFile(parents[0]+"/cgroup.subtree_control", []byte(enable), 0); err != nil {
			return err
		}
	}

	for _, parent := range parents {
		dir := parent + "/" + name
		g.dirs = append(g.dirs, dir)
		if err := enterWithRetries(dir+guestLeaf, pid); err != nil {
			return err
		}
	}

	if isV2() {
		g.usageFile = g.dirs[0] + "/memory.current"
		return setLimitsV2(g.dirs[0], limits)
	}
	cpuDir, memoryDir, pidsDir := g.dirs[0], g.dirs[1], g.dirs[2] // The order is that of controllers.
	g.usageFile = memoryDir + "/memory.usage_in_bytes"
	return setLimitsV1(cpuDir, memoryDir, pidsDir, limits)
}

func setLimitsV2(dir string, limits Limits) error {
	_ = writeInt(dir+"/memory.swap.max", 0) // The kernel may have no swap support.
	return errors.Join(
		writeInt(dir+"/cpu.max", int64(limits.CPUs)*cpuPeriod),
		writeInt(dir+"/memory.max", limits.Memory),
		writeInt(dir+"/pids.max", int64(limits.Processes)),
	)
}

func setLimitsV1(cpuDir, memoryDir, pidsDir string, limits Limits) error {
	cpuErr := writeInt(cpuDir+"/cpu.cfs_quota_us", int64(limits.CPUs)*cpuPeriod)
	if errors.Is(cpuErr, unix.EINVAL) {
		cpuErr = nil // The kernel refuses a quota above that of the parent cgroup. The parent's lower quota then applies.
	}
	memoryErr := writeInt(memoryDir+"/memory.limit_in_bytes", limits.Memory)
	pidsErr := writeInt(pidsDir+"/pids.max", int64(limits.Processes))
	_ = writeInt(memoryDir+"/memory.memsw.limit_in_bytes", limits.Memory) // The kernel may have no swap support.
	return errors.Join(cpuErr, memoryErr, pidsErr)
}

// enterWithRetries creates the cgroup at dir and moves a process into it. It tries a few times, because a [Sweep] by
// another process may remove the new cgroup while it is still empty.
func enterWithRetries(dir string, pid int) error {
	const maxAttempts = 5

	var err error
	for range maxAttempts {
		err = enter(dir, pid)
		if err == nil {
			return nil
		}
	}
	return err
}

// Memory returns how many bytes the group uses, including its page cache.
func (g *Group) Memory() uint64 {
	used, _ := strconv.ParseUint(readText(g.usageFile), 10, 64)
	return used
}

// Close removes the group. Call it after the group's processes have exited.
func (g *Group) Close() {
	const maxAttempts = 50 // The kernel may take a moment to release the processes.

	for _, dir := range g.dirs {
		for range maxAttempts {
			err := remove(dir)
			if err != unix.EBUSY {
				break
			}
			time.Sleep(10 * time.Millisecond)
		}
	}
}

// remove deletes a group's directory. It fails if the group still contains a process.
func remove(dir string) error {
	_ = unix.Rmdir(dir + guestLeaf)
	return unix.Rmdir(dir)
}

// Sweep removes the empty groups that killed vivarium processes have left behind. If systemd created a group, systemd
// also removes it, so such a group needs no sweep.
func Sweep() {
	for _, parent := range parentDirs() {
		dirs, _ := filepath.Glob(parent + "/" + namePrefix + "*")
		for _, dir := range dirs {
			_ = remove(dir)
		}
	}
}
