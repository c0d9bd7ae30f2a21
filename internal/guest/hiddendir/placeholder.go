package hiddendir

import (
	"cmp"
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// This file moves files between a placeholder and the guest's disk. A placeholder is the directory in the share on
// which a directory of the disk is mounted. It normally holds only a marker, an empty file that names that directory.
// The steps are ordered so that a crash between any two of them loses nothing: the next boot finds the placeholder, and
// repeats what is left to do.

// markerPrefix starts the name of a placeholder's marker. The rest of the marker's name is the name of the directory on
// the disk.
const markerPrefix = ".vivarium-on-disk-"

// stagingDir is where a directory is filled before it gets its name on the disk.
const stagingDir = proto.HiddenDirsDir + "/new.partial"

// errHasMounts means that a directory must stay as it is, because another share is mounted on it or inside it.
var errHasMounts = errors.New("the directory has a mount in it")

func markerPath(at location, diskDir string) string {
	return at.path() + "/" + markerPrefix + filepath.Base(diskDir)
}

// readPlaceholder returns the directory on the disk that a placeholder's marker names, or "" if there is no marker. It
// also returns the names of the other files in the placeholder.
func readPlaceholder(at location) (diskDir string, others []string, err error) {
	dir, err := os.OpenFile(at.path(), os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return "", nil, err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(0)

	for _, name := range names {
		id, hasPrefix := strings.CutPrefix(name, markerPrefix)
		// The IDs that moveToDisk makes have no dot. An ID with a dot could name ".." or stagingDir.
		isValidID := id != "" && !strings.Contains(id, ".")
		if hasPrefix && isValidID {
			diskDir = proto.HiddenDirsDir + "/" + id
		} else {
			others = append(others, name)
		}
	}
	return diskDir, others, err
}

func hasMarker(at location) bool {
	diskDir, _, _ := readPlaceholder(at)
	return diskDir != ""
}

// moveToDisk moves the files of a share's directory to the guest's disk, leaves a marker, and returns their new
// directory. There are files to move only if an earlier version of vivarium wrote them, or if a process has bypassed
// the [Manager].
func (m *Manager) moveToDisk(at location) (diskDir string, err error) {
	diskDir, files, err := readPlaceholder(at)
	if err != nil {
		return "", err
	}
	// Another share may be mounted at or below this directory, and the user's files in that share must not be moved.
	hasFiles := len(files) > 0
	isMountPoint := mountID(at.path()) != mountID(filepath.Dir(at.path()))
	mayHaveMounts := hasFiles || isMountPoint // If not, there is no need to read the table of mounts.
	if mayHaveMounts && hasMounts(at) {
		return "", errHasMounts
	}

	_, statErr := os.Lstat(diskDir) // This also fails if there is no marker, because diskDir is then "".
	if diskDirIsMissing := statErr != nil; diskDirIsMissing {
		diskDir = cmp.Or(diskDir, proto.HiddenDirsDir+"/"+rand.Text())
		if err := m.createDiskDir(at, diskDir, hasFiles); err != nil {
			return "", err
		}
	} else if hasFiles {
		if err := m.copyToDisk(at, diskDir); err != nil {
			log.Printf("some files of %s were not copied to the disk, and are hidden until the next boot: %v", at.path(), err)
			return diskDir, nil
		}
	}

	for _, name := range files {
		if err := os.RemoveAll(at.path() + "/" + name); err != nil {
			log.Printf("%s has been copied to the disk, and not removed: %v", at.path(), err)
		}
	}
	return diskDir, nil
}

// createDiskDir creates diskDir and the marker for it. It fills diskDir with the placeholder's files, and with any
// files that a cached setup has made at the location. If the files do not fit on the disk, the placeholder keeps all of
// its files.
func (m *Manager) createDiskDir(at location, diskDir string, hasFiles bool) error {
	// Fill newDir, and then rename it to diskDir. newDir is the cached setup's directory if there is one.
	newDir := setupOutputAt(at)
	info, err := os.Lstat(newDir)
	isSetupOutput := at.share.hasSetupOutputs && err == nil && info.IsDir()
	if !isSetupOutput {
		newDir = stagingDir
		if err := makeDirLike(newDir, at.path()); err != nil {
			return err
		}
	}
	if hasFiles {
		if err := m.copyToDisk(at, newDir); err != nil {
			// Only stagingDir is removed, because a setup's output must survive a failed copy.
			return errors.Join(err, os.RemoveAll(stagingDir))
		}
	}

	if err := os.WriteFile(markerPath(at, diskDir), nil, 0o444); err != nil {
		return err
	}
	return errors.Join(os.MkdirAll(proto.HiddenDirsDir, 0o700), os.Rename(newDir, diskDir))
}

// makeDirLike makes dir an empty directory with the mode and the owner of model.
func makeDirLike(dir, model string) error {
	info, err := os.Lstat(model)
	if err != nil {
		return err
	}
	owner := info.Sys().(*syscall.Stat_t)
	return errors.Join(
		os.RemoveAll(dir),
		os.MkdirAll(dir, 0o700),
		os.Chown(dir, int(owner.Uid), int(owner.Gid)),
		os.Chmod(dir, info.Mode()),
	)
}

// copyScript copies each file of a placeholder into a target directory, unless the target has a newer version of the
// file.
//
// If the user has since hidden a parent of a hidden directory, the placeholder contains a nested placeholder. The find
// command replaces each nested marker with the files of the directory that it names. It ignores a failed copy, because
// that directory is missing if the disk has been replaced.
const copyScript = `set -e
placeholder=$1 target=$2 prefix=$3 disk=$4
cp --archive --update --remove-destination "$placeholder/." "$target"
rm -f "$target/$prefix"*
find "$target" -type f -name "$prefix*" ! -name "$prefix*.*" -exec sh -ec '
	disk=$1 prefix=$2 marker=$3
	id=${marker##*/"$prefix"}
	cp --archive --link --force "$disk/$id/." "${marker%/*}" || true
	rm "$marker"' sh "$disk" "$prefix" {} ';'
sync -f "$target"`

func (m *Manager) copyToDisk(at location, dir string) error {
	return m.launcher.RunScript(copyScript, at.path(), dir, markerPrefix, proto.HiddenDirsDir)
}

// hasMounts reports whether anything is mounted at a location or inside it. To be safe, it also reports true if the
// table of mounts cannot be read.
func hasMounts(at location) bool {
	table, err := os.ReadFile("/proc/self/mountinfo")
	if err != nil {
		return true
	}
	// Escape the path as the kernel escapes the paths in the table.
	escaped := strings.NewReplacer(" ", `\040`, "\t", `\011`, "\n", `\012`, `\`, `\134`).Replace(at.path())
	const mountPointField = 4
	for line := range strings.Lines(string(table)) {
		if fields := strings.Split(line, " "); hostfs.Within(fields[mountPointField], escaped) {
			return true
		}
	}
	return false
}

func setupOutputAt(at location) string { return proto.SetupOutputDir + "/" + at.name }

// placeSetupOutput moves one file or directory that a cached setup has made into the share. It does nothing if an
// earlier boot has done that, or if the host no longer has the parent directory.
func (m *Manager) placeSetupOutput(at location) error {
	source := setupOutputAt(at)
	info, err := os.Lstat(source)
	if err != nil { // An earlier boot has moved the file.
		return nil
	}

	switch info.Mode().Type() {
	case fs.ModeDir:
		err = os.Mkdir(at.path(), 0o755)
		if err == nil || errors.Is(err, fs.ErrExist) {
			return m.mountOnDisk(at) // createDiskDir takes source as the directory's content.
		}
	case fs.ModeSymlink:
		err = copyLink(source, at.path())
	case 0: // a regular file
		err = copyFile(source, at.path(), info)
	}

	if parentIsGone := errors.Is(err, fs.ErrNotExist); parentIsGone {
		return nil
	}
	if err != nil && !errors.Is(err, fs.ErrExist) {
		// ErrExist is no failure: a file that is already in the share, such as the guest's .env, is kept.
		return err
	}
	return os.RemoveAll(source)
}

func copyLink(source, target string) error {
	content, err := os.Readlink(source)
	if err != nil {
		return err
	}
	return os.Symlink(content, target)
}

func copyFile(source, target string, info fs.FileInfo) error {
	in, err := os.Open(source)
	if err != nil {
		return err
	}
	defer in.Close()
	out, err := os.OpenFile(target, os.O_WRONLY|os.O_CREATE|os.O_EXCL, info.Mode())
	if err != nil {
		return err
	}
	_, copyErr := io.Copy(out, in)
	return errors.Join(copyErr, out.Close(), pid1.Chown(target, proto.UserID))
}
