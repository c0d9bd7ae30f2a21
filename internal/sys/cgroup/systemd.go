package cgroup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
)

// This file supports hosts on which systemd owns the cgroups. It follows org.freedesktop.systemd1(5).

// usesSystemd reports whether groups have to be created through systemd.
func usesSystemd() bool {
	return isV2() && exists("/run/systemd/system") && adoptedDir() == ""
}

// checkSystemd returns an error if systemd would not set limits for the current user.
func checkSystemd() error {
	if _, err := hostcmd.Find("busctl"); err != nil {
		return err
	}
	uid := os.Geteuid()
	if uid == 0 {
		return nil
	}

	managerDir := fmt.Sprintf("%s/user.slice/user-%d.slice/user@%[2]d.service", root, uid)
	if !exists(managerDir) {
		err := errors.New("cannot set limits: systemd is not running a user manager for you")
		return hint.Wrap(err, "run `sudo loginctl enable-linger $USER`")
	}

	controller := missingController(managerDir)
	if controller != "" {
		return hint.Wrap(fmt.Errorf("systemd does not delegate the %s controller to you", controller),
			`run "sudo systemctl edit user@.service", add Delegate=cpu memory pids under [Service], and reboot`)
	}
	return nil
}

// scopeArgs returns the arguments of the busctl call that starts a transient scope unit around a process.
func scopeArgs(unit string, pid int, limits Limits) []string {
	// Each property is a name, a D-Bus type and a value. The value of an array ("au") starts with its length.
	properties := [][]string{
		{"PIDs", "au", "1", strconv.Itoa(pid)},
		{"MemoryMax", "t", fmt.Sprint(limits.Memory)},
		{"MemorySwapMax", "t", "0"},
		{"CPUQuotaPerSecUSec", "t", fmt.Sprint(limits.CPUs * int(time.Second/time.Microsecond))},
		{"TasksMax", "t", fmt.Sprint(limits.Processes)},
		// Without delegation, systemd would stop the whole scope when one process runs out of memory.
		{"Delegate", "b", "true"},
		{"CollectMode", "s", "inactive-or-failed"},
	}

	// The method takes the unit's name, a mode, an array of properties and an array of auxiliary units.
	args := []string{
		"call", "org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager",
		"StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", strconv.Itoa(len(properties)),
	}
	for _, property := range properties {
		args = append(args, property...)
	}
	return append(args, "0") // The scope has no auxiliary units.
}

// busArg returns the busctl option that selects the bus of the current user's systemd manager.
func busArg() string {
	uid := os.Geteuid()
	if uid == 0 {
		return "--system"
	}
	// The option --user would need the environment variables of a login session.
	return fmt.Sprintf("--address=unix:path=/run/user/%d/bus", uid)
}

// createScope asks systemd to put a process in a new scope unit with the given limits. The request only queues a job,
// so createScope then waits until the kernel shows the limits.
func (g *Group) createScope(ctx context.Context, name string, pid int, limits Limits) error {
	const timeout = 30 * time.Second

	unit := name + ".scope"
	args := append([]string{busArg()}, scopeArgs(unit, pid, limits)...)
	if _, err := hostcmd.Run(ctx, "/", "busctl", args...); err != nil {
		return hint.Wrap(err, "on Debian and Ubuntu, install the package dbus-user-session, which provides the user's bus")
	}

	deadline := time.Now().Add(timeout)
	for time.Now().Before(deadline) && ctx.Err() == nil {
		dir := dirOf(strconv.Itoa(pid), "")
		if filepath.Base(dir) == unit && isLimited(dir) {
			g.usageFile = dir + "/memory.current"
			return enter(dir+guestLeaf, pid)
		}
		time.Sleep(2 * time.Millisecond)
	}
	return errors.New("systemd did not set the limits of " + unit)
}

// isLimited reports whether the version 2 cgroup at dir has a limit for every controller.
func isLimited(dir string) bool {
	for _, controller := range controllers {
		limit := readText(dir + "/" + controller + ".max")
		if limit == "" || strings.HasPrefix(limit, "max") {
			return false
		}
	}
	return true
}
