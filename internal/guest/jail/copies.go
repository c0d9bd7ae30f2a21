package jail

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// mountCopies mounts the jail's writable parts, "home", "work" and "tmp", in a container. The home and the workspace
// are copies rather than overlays, because gVisor has no disk on which an overlay could keep its changes. The workspace
// starts as a copy of inheritedDir, or empty if inheritedDir is "".
func (j *jail) mountCopies(inheritedDir string) error {
	// This mount becomes the jail's /dev/pts, because on gVisor no terminal can be opened in the /dev/pts that bubblewrap
	// would mount.
	ptsDir := proto.JailDir(j.ID) + "/pts"
	return errors.Join(
		pid1.MountAt("devpts", ptsDir, "devpts", unix.MS_NOSUID|unix.MS_NOEXEC, "newinstance,ptmxmode=666"),
		j.mountCopy("home", proto.HomeDir, j.Hide),
		j.mountCopy("work", inheritedDir, nil),
		j.mountPlainPart("tmp"),
	)
}

// mountCopy mounts one of the jail's parts. If the part is not on the disk yet and source is not "", the part starts as
// a copy of source without the paths in hide.
func (j *jail) mountCopy(name, source string, hide []string) error {
	upperDir := j.storageDir() + "/" + name + "/upper"
	_, statErr := os.Stat(upperDir)
	isNew := statErr != nil
	if isNew && source != "" {
		scratchMount := proto.JailDir(j.ID) + "/" + name + "-lower"
		if err := j.copyWithout(source, upperDir, scratchMount, hide); err != nil {
			return fmt.Errorf("copying the jail's %s: %w", name, err)
		}
	}
	return j.mountPlainPart(name) // This mounts upperDir.
}

// copyWithout copies the directory source, without the paths in hide. The copy appears at target only when complete.
// scratchMount is a free path for a temporary mount.
func (j *jail) copyWithout(source, target, scratchMount string, hide []string) error {
	partial := target + ".new"
	if err := j.copyDirectory(source, partial, scratchMount); err != nil {
		return err
	}
	if err := removeBelow(partial, hide); err != nil {
		return err
	}
	return os.Rename(partial, target)
}

// copyScript copies the directory $1, which may be in use, to $2. It skips files that have just been deleted, files
// that their owner may not read, and sockets. grep drops the messages that cp prints for such files, and succeeds if
// any other message is left. The leading "!" turns that success into the script's failure.
const copyScript = `! LC_ALL=C cp --archive --reflink=auto "$1/." "$2" 2>&1 | ` +
	`grep -Ev ': (No such file or directory|Permission denied|Operation not (permitted|supported))$'`

// copyDirectory replaces target with a copy of source. It reads source through a bind mount at scratchMount, which
// leaves out whatever is mounted inside source.
func (j *jail) copyDirectory(source, target, scratchMount string) error {
	err := errors.Join(
		os.RemoveAll(target),
		os.MkdirAll(target, 0o755),
		pid1.MountAt(source, scratchMount, "", unix.MS_BIND, ""),
	)
	if err != nil {
		return err
	}
	copyErr := j.launcher.RunScript(copyScript, scratchMount, target)
	return errors.Join(copyErr, unix.Unmount(scratchMount, unix.MNT_DETACH))
}

// removeBelow removes each of the paths below dir, if it exists. It follows no link out of dir.
func removeBelow(dir string, paths []string) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()

	var errs []error
	for _, path := range paths {
		if _, err := root.Lstat(path); err != nil {
			continue
		}
		errs = append(errs, root.RemoveAll(path))
	}
	return errors.Join(errs...)
}
