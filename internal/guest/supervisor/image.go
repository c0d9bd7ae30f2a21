package supervisor

import (
	"errors"
	"fmt"
	"log"
	"os"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// This file makes a container image the guest's root.

// rootStateDir returns the directory of the guest's disk that keeps the guest's changes to an image.
func rootStateDir(root *proto.Root) string { return proto.DiskDir + "/roots/" + root.ID }

// mountImageDisk mounts the disk of a VM's container image at [proto.ImageDir].
func mountImageDisk() error {
	// Firecracker cannot give a disk a name, but the image's disk is the only read-only disk.
	device, err := awaitDevice("the image's disk", "/sys/block/vd*/ro", "1")
	if err != nil {
		return err
	}
	return pid1.MountAt(device, proto.ImageDir, "erofs", unix.MS_RDONLY, "")
}

// mountImageOverlay mounts a writable view of [proto.ImageDir] at target, and keeps the changes in layersDir.
func mountImageOverlay(layersDir, target string) error {
	err := errors.Join(
		os.MkdirAll(layersDir+"/upper", 0o755),
		os.MkdirAll(layersDir+"/work", 0o755),
		os.MkdirAll(target, 0o755),
	)
	if err != nil {
		return err
	}

	// Package managers rename directories of the image, which an overlay allows only with redirect_dir.
	if err := pid1.MountOverlay(proto.ImageDir, layersDir, target, ",redirect_dir=on"); err != nil {
		return fmt.Errorf("mounting the image: %w", err)
	}
	return nil
}

// copyHomeScript copies the image's home directory $1 into $2, and gives the files to the user $3. It replaces a file
// in $2 only if the image's version is newer, and keeps the replaced file as a backup.
const copyHomeScript = `PATH=` + proto.ScriptPath + `
cp --recursive --no-dereference --preserve=mode,timestamps --update --backup=numbered "$1/." "$2"
status=$?
find "$2" -xdev ! -user "$3" -exec chown --no-dereference "$3:$3" {} + && exit $status`

// adaptImage makes a container image usable as a guest. It writes root.Files, such as those that add the guest's user,
// and copies the image's home directory. In a VM, it also tells the kernel how to load modules without the image.
func (s *supervisor) adaptImage(root *proto.Root) error {
	marker := rootStateDir(root) + "/adapted" // an empty file, which is created below
	_, err := os.Stat(marker)
	isFirstBoot := err != nil

	if isFirstBoot || pid1.InContainer { // A container's root is in memory, and so is new at each boot.
		if err := writeFiles(root.Files); err != nil {
			return err
		}
	}
	if isFirstBoot {
		if err := s.copyHome(proto.ImageDir + root.Account.Home); err != nil {
			// The copy fails if the user's own home has a link where the image has a directory. The failure is only logged,
			// because it would otherwise recur and stop every boot.
			log.Printf("not all of the image's %s was copied: %v", root.Account.Home, err)
		}
	}
	if !pid1.InContainer {
		if err := os.WriteFile("/proc/sys/kernel/modprobe", []byte(root.Modprobe), 0); err != nil {
			return err
		}
	}
	return writeFile(proto.File{Path: marker, Keep: true})
}

// copyHome copies the files of the image's home directory, if there is one, to the user's home.
//
// The user's home is a directory of the guest's disk, because a jail's home can be based only on such a directory. It
// is mounted over the image's home, so without this copy the image's files would be out of sight.
func (s *supervisor) copyHome(imageHome string) error {
	if info, err := os.Lstat(imageHome); err != nil || !info.IsDir() {
		return nil
	}
	args := []string{proto.HostShell, "-c", copyHomeScript, "sh", imageHome, proto.HomeDir, fmt.Sprint(proto.UserID)}
	return s.launcher.RunStep(proto.Step{Args: args})
}
