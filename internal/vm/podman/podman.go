// Package podman is the backend that runs a guest as a container, with runc, crun or gVisor's runsc.
//
// Podman always runs rootless, even for root. It runs in new namespaces that have a single user, no network, and none
// of the user's other containers. A helper process, the launcher, is PID 1 in those namespaces, so when the launcher
// dies, the kernel ends Podman and the container, and removes every mount.
package podman

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/cgroup"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
	"github.com/vivarium-sandbox/vivarium/internal/sys/procgroup"
	"github.com/vivarium-sandbox/vivarium/internal/vm/backend"
)

// A Backend is a [backend.Backend] for [config.Container] or [config.GVisor].
type Backend config.Isolation

const (
	// maxProcesses limits the processes and threads of a container.
	maxProcesses = 8192
	// unprivilegedID is the host user and group that root's containers run as. No distribution assigns this ID.
	unprivilegedID = 1_999_999_999

	gVisorHint = "install a current release from https://gvisor.dev/docs/user_guide/install/"
)

func (b Backend) isGVisor() bool { return config.Isolation(b) == config.GVisor }

// findBinaries returns the paths of Podman and of the container runtime, with symbolic links resolved.
func (b Backend) findBinaries() (podman, runtime string, err error) {
	podman, err = hostcmd.Find("podman")
	if err != nil {
		return "", "", err
	}
	runtime, err = b.findRuntime()
	if err != nil {
		return "", "", err
	}
	return hostfs.Resolve(podman), hostfs.Resolve(runtime), nil
}

// findRuntime returns the path of runsc for gVisor, and otherwise of runc or, failing that, of crun.
func (b Backend) findRuntime() (string, error) {
	if b.isGVisor() {
		runsc, err := hostcmd.Find("runsc")
		return runsc, hint.Wrap(err, gVisorHint)
	}

	runc, runcErr := hostcmd.Find("runc")
	if runcErr == nil {
		return runc, nil
	}
	crun, err := hostcmd.Find("crun")
	if err != nil {
		return "", runcErr // The hint should say to install runc, the first choice.
	}
	return crun, nil
}

// releaseYear captures the year in the output of `runsc --version`, for gVisor's own releases and for Debian's.
var releaseYear = lazy.Regexp(`version \S*?(20\d\d)\d{4}\.`)

// Check implements [backend.Backend]. Its error names everything that the host lacks.
func (b Backend) Check(ctx context.Context) error {
	return errors.Join(b.checkBinaries(ctx), checkDevice("/dev/fuse", "fuse"), b.checkTunDevice(), cgroup.Check())
}

func (b Backend) checkBinaries(ctx context.Context) error {
	_, runtime, err := b.findBinaries()
	if err != nil {
		return err
	}
	if b.isGVisor() {
		return checkRunsc(ctx, runtime)
	}
	return nil
}

func (b Backend) checkTunDevice() error {
	if b.isGVisor() {
		return nil // gVisor has its own network devices.
	}
	return checkDevice("/dev/net/tun", "tun")
}

// checkRunsc returns an error if runsc does not run, or is too old for jails.
func checkRunsc(ctx context.Context, runsc string) error {
	version, err := hostcmd.Run(ctx, "/", runsc, "--version")
	if err != nil {
		return hint.Wrap(err, gVisorHint)
	}

	match := releaseYear().FindStringSubmatch(version)
	if match == nil {
		return nil // A version with no date is assumed to be recent.
	}
	if year := match[1]; year < "2025" {
		return hint.Wrap(fmt.Errorf("%s is from %s, and cannot nest the namespaces of a jail", runsc, year), gVisorHint)
	}
	return nil
}

// checkDevice returns an error if the user cannot open a device. module is the kernel module that provides it.
func checkDevice(path, module string) error {
	err := unix.Access(path, unix.R_OK|unix.W_OK)
	if errors.Is(err, os.ErrNotExist) {
		return hint.Wrap(errors.New("there is no "+path), "run `sudo modprobe "+module+"`")
	}
	if err != nil {
		return hint.Wrap(errors.New("you may not open "+path), "run `sudo chmod 666 "+path+"`, as distributions do")
	}
	return nil
}

// Complete does nothing, because a container needs no kernel of its own.
func (Backend) Complete(context.Context, *backend.Boot, *config.Sandbox, func(string)) error {
	return nil
}

// A launchConfig holds the launcher's settings, which the runner sends to it as JSON.
type launchConfig struct {
	// Podman, Runtime and Supervisor are the host paths of binaries, and Disk is the host path of a directory.
	Podman, Runtime, Supervisor, Disk string
	// ImageDisk is the host path of a container image's read-only disk, or "".
	ImageDisk string
	// GVisor says that Runtime is runsc. Tunnel says that the guest has a network; see [backend.Spec.Tunnel].
	GVisor, Tunnel bool
	// DropRoot says that the launcher starts as the host's root, and must switch to unprivilegedID.
	DropRoot bool
}

// A container is a running guest.
type container struct {
	*procgroup.Member
	channel  *os.File
	console  backend.Console
	cgroup   *cgroup.Group
	diskUsed atomic.Uint64
}

// Start runs the container in the process group g. It starts unshareHelper, which waits for its settings and then
// starts the launcher. Start sends the settings only after it has put the helper in a cgroup with the guest's limits.
func (b Backend) Start(g *procgroup.Group, spec backend.Spec) (_ backend.Guest, err error) {
	podman, runtime, binariesErr := b.findBinaries()
	diskPath, diskErr := os.Readlink(fds.PathOf(spec.Disk))
	console, guestConsole, consoleErr := backend.NewConsole(spec.Console)
	channel, guestChannel, channelErr := fds.SocketPair()
	// This socket carries the settings to the launcher, and the launcher's reports of disk usage back.
	launcher, launcherStdio, launcherErr := fds.SocketPair()

	c := &container{channel: channel, console: console, cgroup: &cgroup.Group{}}
	defer func() {
		passed := fds.Files{guestConsole, guestChannel, launcherStdio}
		passed.Close()
		if err != nil {
			// Report the error before closing the launcher's socket. The close makes the helper exit, and that exit would
			// otherwise be recorded as the cause of the failure.
			spec.Fail(err)
			_ = launcher.Close()
			c.Close()
		}
	}()
	if err := errors.Join(binariesErr, diskErr, consoleErr, channelErr, launcherErr); err != nil {
		return nil, err
	}

	settings := launchConfig{
		Podman:     podman,
		Runtime:    runtime,
		Supervisor: spec.Boot.Supervisor,
		Disk:       diskPath,
		ImageDisk:  spec.Boot.ImageDisk,
		GVisor:     b.isGVisor(),
		Tunnel:     spec.Tunnel,
		DropRoot:   isRealRoot(),
	}
	if settings.DropRoot {
		if err := spec.Disk.Chown(unprivilegedID, unprivilegedID); err != nil {
			return nil, err
		}
	}

	cmd := unshareHelper.Command()
	cmd.Stdin = launcherStdio
	cmd.Stdout = launcherStdio
	cmd.ExtraFiles = []*os.File{guestChannel, guestConsole, spec.Files}
	c.Member, err = g.Start("the container", cmd, spec.Log)
	if err != nil {
		return nil, err
	}

	limits := cgroup.Limits{Memory: int64(spec.Memory), CPUs: spec.CPUs, Processes: maxProcesses}
	c.cgroup, err = cgroup.Confine(context.Background(), c.PID(), limits)
	if err != nil {
		return nil, err
	}
	if err := json.NewEncoder(launcher).Encode(settings); err != nil {
		return nil, err
	}

	go c.watchDisk(launcher, spec)
	return c, nil
}

// isRealRoot reports whether the process runs as the host's root, and not as an ordinary user whom a user namespace
// maps to root.
func isRealRoot() bool {
	mapping, _ := os.ReadFile("/proc/self/uid_map")
	fields := strings.Fields(string(mapping)) // The first is an ID inside the namespace, and the second its ID outside.
	isRemapped := len(fields) >= 2 && fields[1] != "0"
	return os.Geteuid() == 0 && !isRemapped
}

// watchDisk reads the launcher's reports of disk usage, and fails the guest if it exceeds the size of its disk.
func (c *container) watchDisk(reports io.ReadCloser, spec backend.Spec) {
	defer reports.Close()

	lines := bufio.NewScanner(reports)
	for lines.Scan() {
		used, _ := strconv.ParseUint(lines.Text(), 10, 64)
		c.diskUsed.Store(used)
		if used > uint64(spec.DiskSize) {
			spec.Fail(hint.Wrap(fmt.Errorf("the container has written more than its disk of %s holds", spec.DiskSize),
				"raise `disk`, or start on an empty one with `vivarium apply --fresh --force`"))
		}
	}
}

// Control implements [backend.Guest].
func (c *container) Control(context.Context) (io.ReadWriteCloser, error) { return c.channel, nil }

// PowerOff kills the container. There is nothing more to flush, because the disk is a directory of the host.
func (c *container) PowerOff(context.Context) error { return c.Signal(syscall.SIGKILL) }

// Usage implements [backend.Meter].
func (c *container) Usage() (memory, disk uint64) { return c.cgroup.Memory(), c.diskUsed.Load() }

// Close implements [backend.Guest].
func (c *container) Close() {
	_ = c.channel.Close()
	c.console.Drain()
	c.cgroup.Close()
}
