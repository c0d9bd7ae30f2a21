package supervisor

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// This file holds the setup of a guest that is a container.

// setUpContainer is the part of [supervisor.setUp] for a container.
func (s *supervisor) setUpContainer(setup *proto.Setup) error {
	if err := unix.Sethostname([]byte(setup.Hostname)); err != nil {
		return err
	}
	if err := enterEmptyRoot(); err != nil {
		return err
	}

	if hasContainerImage := setup.Root != nil; hasContainerImage {
		if err := s.mountImageFiles(setup); err != nil {
			return fmt.Errorf("mounting the image: %w", err)
		}
	}
	if err := s.populateRoot(setup); err != nil {
		return err
	}
	if err := s.openLoopback(); err != nil {
		return err
	}
	if err := s.configureNetwork(setup.Link); err != nil {
		return err
	}

	if err := remountReadOnly("/"); err != nil {
		return err
	}
	return s.launcher.Reaper.Confine(setup.Filter)
}

// mountImageFiles fills the empty root with the files of the container image, and makes writable the
// directories that the rest of the setup changes.
func (s *supervisor) mountImageFiles(setup *proto.Setup) error {
	var err error
	s.image, err = mountImageTree()
	if err != nil {
		return err
	}
	return s.image.makeParentsWritable(slices.Concat(setup.Files, setup.Root.Files), setup.System)
}

// enterEmptyRoot switches to an empty root in memory, because nothing can be created in the root that Podman provides.
func enterEmptyRoot() error {
	const (
		newRoot    = "/dev/shm" // only a temporary mount point; any directory that is sure to exist would do
		tmpfsFlags = unix.MS_NOSUID | unix.MS_NODEV
	)
	// This descriptor is never closed, because gVisor ends a container once nothing refers to its original root.
	if _, err := unix.Open("/", unix.O_DIRECTORY|unix.O_CLOEXEC, 0); err != nil {
		return err
	}
	if err := pid1.MountAt("root", newRoot, "tmpfs", tmpfsFlags, "mode=755"); err != nil {
		return err
	}
	err := errors.Join(
		os.Mkdir(newRoot+"/old", 0o700),
		unix.PivotRoot(newRoot, newRoot+"/old"),
		unix.Chdir("/"),
	)
	if err != nil {
		return fmt.Errorf("changing the root: %w", err)
	}

	// Bring these directories over from the old root. The rest of /sys is left out, because it would reveal the host's
	// disks and network interfaces.
	for _, dir := range []string{"/dev", "/proc", "/run", "/sys/devices/system", pid1.CgroupRoot} {
		if err := pid1.MountAt("/old"+dir, dir, "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
			return err
		}
	}
	return errors.Join(
		unix.Unmount("/old", unix.MNT_DETACH),
		os.Remove("/old"),
		pid1.MountAt("shm", "/dev/shm", "tmpfs", tmpfsFlags, ""), // Podman's /dev/shm has only 64 MiB.
	)
}
