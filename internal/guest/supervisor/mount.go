package supervisor

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// mountAll makes the mounts that the host has asked for, in order.
func mountAll(mounts []proto.Mount) error {
	for _, m := range mounts {
		if err := mount(m); err != nil {
			return fmt.Errorf("mounting %s: %w", m.Target, err)
		}
	}
	return nil
}

func mount(m proto.Mount) error {
	source := m.Target // An overlay with no export lies on top of whatever is at its target.
	if m.Export != "" {
		if err := mountFiles(); err != nil {
			return err
		}
		source = filepath.Join(proto.FilesDir, m.Export)
	}

	switch m.Kind {
	case proto.OnDisk:
		return mountFromDisk(m)
	case proto.Overlay:
		return mountAsOverlay(m, source)
	default: // proto.FromHost
		return bindMount(source, m.Target, m.ReadOnly)
	}
}

// diskName returns the name of the directory that keeps a mount's content on the guest's disk. The name has no slash,
// and no comma or colon that would upset mount options.
func diskName(target string) string { return url.QueryEscape(target) }

// mountFromDisk mounts a directory of the guest's disk on m.Target. If m.Target exists, the directory gets its mode.
func mountFromDisk(m proto.Mount) error {
	source := filepath.Join(proto.DiskDir, "folders", cmp.Or(m.DiskDirName, diskName(m.Target)))
	if m.TakesSetupOutput {
		_ = os.Rename(proto.SetupOutputDir, source) // This fails if source exists, or if the disk has no cached setup.
	}
	if err := os.MkdirAll(source, 0o755); err != nil {
		return err
	}
	if covered, err := os.Stat(m.Target); err == nil {
		if err := os.Chmod(source, covered.Mode()); err != nil {
			return err
		}
	}
	if m.DiskDirName != "" {
		if err := pid1.Chown(source, proto.UserID); err != nil {
			return err
		}
	}
	return bindMount(source, m.Target, m.ReadOnly)
}

// mountAsOverlay mounts an overlay of lower that keeps its changes on the guest's disk. A container gets a read-only
// bind mount instead.
func mountAsOverlay(m proto.Mount, lower string) error {
	if pid1.InContainer {
		const readOnly = true
		return bindMount(lower, m.Target, readOnly)
	}

	layersDir := filepath.Join(proto.DiskDir, "overlays", diskName(m.Target))
	err := errors.Join(
		os.MkdirAll(layersDir+"/upper", 0o755),
		os.MkdirAll(layersDir+"/work", 0o755),
		os.MkdirAll(m.Target, 0o755),
	)
	if err != nil {
		return err
	}
	if m.Merge { // Use two lower layers, with the target's own files on top.
		lower = m.Target + ":" + lower
	}
	return pid1.MountOverlay(lower, layersDir, m.Target, "")
}

// mountFiles mounts the virtiofs device at [proto.FilesDir], unless it is mounted already. The device is mounted only
// on first use, because some guests have no virtiofs device.
func mountFiles() error {
	if _, err := os.Stat(proto.FilesDir); err == nil { // The directory is created only in order to mount on it.
		return nil
	}
	return pid1.Await("the shares", func() error {
		return pid1.MountAt(proto.FilesTag, proto.FilesDir, "virtiofs", 0, "")
	})
}

// bindMount mounts the file or directory source on target, and creates target if it is missing.
func bindMount(source, target string, readOnly bool) error {
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	if err := makeMountPoint(target, info.IsDir()); err != nil {
		return err
	}
	if err := unix.Mount(source, target, "", unix.MS_BIND, ""); err != nil {
		return err
	}
	if !readOnly {
		return nil
	}
	// The host refuses the writes anyway. But with a read-only mount, a command can tell so before it tries to write.
	return remountReadOnly(target)
}

func remountReadOnly(target string) error {
	return unix.Mount("", target, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, "")
}

func remountWritable(target string) error {
	return unix.Mount("", target, "", unix.MS_BIND|unix.MS_REMOUNT, "")
}

// makeMountPoint creates an empty directory or file at path, with any missing parents, unless path exists. Whatever it
// creates inside the user's home belongs to the user.
func makeMountPoint(path string, isDir bool) error {
	if _, err := os.Stat(path); err == nil {
		return nil
	}
	if err := makeMountPoint(filepath.Dir(path), true); err != nil {
		return err
	}

	var err error
	if isDir {
		err = os.Mkdir(path, 0o755)
	} else {
		err = os.WriteFile(path, nil, 0o644)
	}
	if err != nil {
		return err
	}

	if strings.HasPrefix(path, proto.HomeDir+"/") {
		return pid1.Chown(path, proto.UserID)
	}
	return nil
}
