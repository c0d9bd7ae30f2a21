//go:build linux

package podman

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/image/imagedisk"
)

// An imageMount gives a container the files of its image. Only the host's root could mount the image's disk, so the
// launcher reads the disk itself, and serves it through FUSE.
type imageMount struct{ disk, device *os.File }

// openImage opens the image's disk at path, and /dev/fuse. It returns nil if path is "".
func openImage(path string) (*imageMount, error) {
	if path == "" {
		return nil, nil
	}
	disk, diskErr := os.Open(path)
	device, deviceErr := os.OpenFile("/dev/fuse", os.O_RDWR, 0)
	return &imageMount{disk: disk, device: device}, errors.Join(diskErr, deviceErr)
}

// mount mounts the image at [proto.ImageDir], and serves it until the launcher ends. It does nothing if m is nil.
func (m *imageMount) mount() error {
	if m == nil {
		return nil
	}
	defer m.device.Close()
	if err := os.MkdirAll(proto.ImageDir, 0o755); err != nil {
		return err
	}
	const flags = unix.MS_RDONLY | unix.MS_NOSUID | unix.MS_NODEV
	if err := unix.Mount("image", proto.ImageDir, "fuse", flags, fuseOptions(m.device)); err != nil {
		return fmt.Errorf("mounting the image: %w", err)
	}
	return imagedisk.Serve(m.disk, m.device)
}
