package jail

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// hiddenTopDirs are the top-level directories of the guest that hold the files and sockets of other processes. A jail
// can read all other top-level directories.
var hiddenTopDirs = []string{"dev", "home", "lost+found", "nix", "proc", "root", "run", "sys", "tmp", "var"}

// bubblewrapArgs returns the bubblewrap command line that isolates the jail, up to and including the "--" before the
// command to run.
func (j *jail) bubblewrapArgs() []string {
	args := []string{
		"bwrap",
		"--unshare-all", "--share-net", "--unshare-user",
		"--as-pid-1",
		"--hostname", j.Isolation.Hostname,
		"--setenv", "LD_LIBRARY_PATH", proto.BinDir, // for the jail's init, whose libraries are there
	}
	for _, option := range j.mountOptions() {
		args = append(args, option...)
	}
	return append(args, "--remount-ro", "/", "--")
}

// mountOptions returns the bubblewrap options that build the jail's root. The last word of each option is a path in the
// jail, and the options are sorted by that path so that a directory is mounted before anything inside it.
func (j *jail) mountOptions() [][]string {
	dir := proto.JailDir(j.ID)
	workspace := j.Isolation.Workspace
	options := [][]string{
		{"--dev", "/dev"},
		{"--proc", "/proc"},
		{"--bind", dir + "/tmp", "/tmp"},
		{"--symlink", "../tmp", "/var/tmp"},
		{"--symlink", "../run", "/var/run"},
		{"--bind", dir + "/home", proto.HomeDir},
		{"--bind", j.Work(), j.Work()},
		{"--bind", j.Work(), workspace},
	}
	// A container image may put the user's home at another path, and the image's environment variables may refer to that
	// path. So the jail's home is mounted there too.
	if home := j.launcher.Account.Home; home != proto.HomeDir {
		options = append(options, []string{"--bind", dir + "/home", home})
	}
	if c, inVM := j.processes.(cgroup); inVM {
		// The jail sees only its own cgroup.
		options = append(options, []string{"--ro-bind", string(c), pid1.CgroupRoot})
	} else {
		// In a container, mountCopies has prepared a /dev/pts to replace bubblewrap's.
		options = append(options, []string{"--dev-bind", dir + "/pts", "/dev/pts"})
	}

	system := systemDirs(workspace)
	readable := slices.Concat(system, j.Isolation.ReadOnlyPaths)
	slices.Sort(readable)
	for _, path := range slices.Compact(readable) {
		option := system.exposeOption(path)
		if option != nil && path != workspace {
			options = append(options, option)
		}
	}
	for i, file := range j.Isolation.Files {
		options = append(options, []string{"--ro-bind", j.overrideFile(i), system.mountPoint(file.Path)})
	}

	slices.SortStableFunc(options, func(a, b []string) int {
		return strings.Compare(a[len(a)-1], b[len(b)-1])
	})
	return options
}

// visibleDirs lists directories that are bind-mounted whole into a jail. A symbolic link inside them is therefore a
// link in the jail too.
type visibleDirs []string

// systemDirs returns the directories of the guest that every jail sees. The workspace is left out, because a jail has a
// workspace of its own at that path.
func systemDirs(workspace string) visibleDirs {
	dirs := visibleDirs{proto.BinDir, "/nix/store", "/run/current-system", "/sys/devices/system", "/var/lib"}
	entries, _ := os.ReadDir("/") // If this fails, so does the jail's first command.
	for _, entry := range entries {
		path := "/" + entry.Name()
		if path != workspace && !slices.Contains(hiddenTopDirs, entry.Name()) {
			dirs = append(dirs, path)
		}
	}
	return dirs
}

// contains reports whether path lies below one of the directories.
func (v visibleDirs) contains(path string) bool {
	return slices.ContainsFunc(v, func(dir string) bool { return hostfs.Within(filepath.Dir(path), dir) })
}

// mountPoint returns where to mount a file so that the jail finds it at path. Bubblewrap cannot mount on a link or
// through an absolute link, and on NixOS most paths in /etc lead through such links into the store.
func (v visibleDirs) mountPoint(path string) string {
	if v.contains(path) {
		return hostfs.Resolve(path)
	}
	return path
}

// exposeOption returns the bubblewrap option that lets the jail read a path of the guest. It returns nil if the path
// does not exist, or is a link that the jail already sees.
func (v visibleDirs) exposeOption(path string) []string {
	target, err := os.Readlink(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil: // The path is not a link.
		return []string{"--ro-bind", path, v.mountPoint(path)}
	case v.contains(path): // The link is in a directory that the jail sees.
		return nil
	default:
		return []string{"--symlink", target, path}
	}
}
