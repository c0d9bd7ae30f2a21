// Package hiddendir keeps the hidden directories of live shares on the guest's own disk. A hidden directory, such as
// node_modules, is one in which the guest has files of its own and never sees the host's. On the disk, such directories
// are as fast as any other directory of the guest, and the disk's size bounds them.
//
// The share itself holds only a placeholder: a directory with one marker file in it, which the host's file server keeps
// apart from the user's files. The marker's name identifies a directory in [proto.HiddenDirsDir], and that directory is
// mounted on the placeholder.
//
// That leaves two problems: a mount point cannot be removed or renamed, and a newly created hidden directory has
// nothing mounted on it. So in a VM the [Manager] also intercepts the system calls that create, remove and rename
// directories (syscalls.go). A directory that is made in any other way is stored by the file server, and not on the
// disk, until the next boot. Nothing here protects the host: the file server alone keeps hidden paths private.
package hiddendir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// A Manager mounts and unmounts the hidden directories of one guest.
type Manager struct {
	launcher   *pid1.Launcher
	signatures map[int32]signature

	// mu is held while a hidden directory changes.
	mu sync.Mutex
	// shares maps the ID of each mount of a share to that share. It does not change once system calls are intercepted.
	shares map[uint64]*share
	mounts []*mount
}

// A share is a live share that has hidden paths.
type share struct {
	// targets are the paths at which the share is mounted, without symbolic links. There is at least one. All of them show
	// the same files, so targets[0] is used wherever one path is enough.
	targets []string
	// rules say which paths are hidden. They take absolute paths, in which the made-up directory rulesRoot stands for the
	// top of the share.
	rules *pathrule.Rules
	// hasSetupOutputs means that the share is a workspace that gets files from [proto.SetupOutputDir].
	hasSetupOutputs bool
}

const rulesRoot = "/share"

// A location is a path in a share.
type location struct {
	share *share
	// name is relative to the top of the share.
	name string
}

// path returns the location's path in the guest.
func (l location) path() string { return l.share.targets[0] + "/" + l.name }

// belongsOnDisk reports whether a directory at the location is hidden, and is not inside another hidden directory.
func (l location) belongsOnDisk() bool {
	parent := l.share.rules.At(path.Join(rulesRoot, path.Dir(l.name)), pathrule.Directory)
	own := parent.Step(path.Base(l.name), pathrule.Directory)
	return parent.Class() != pathrule.Hidden && own.Class() == pathrule.Hidden
}

// A mount is a hidden directory that is on the disk.
type mount struct {
	// at is where the directory was last seen. See [mount.refresh].
	at location
	// diskDir holds the directory's content.
	diskDir string
	// root is the top of the mount. It is nil while the directory is not mounted.
	root *os.File
}

// refresh updates m after events that the Manager does not cause. The guest may have renamed a directory above the
// mount. Or the host may have removed such a directory, which makes the guest's kernel drop the mount.
func (m *mount) refresh() {
	if m.root == nil {
		return
	}
	current, _ := os.Readlink(fds.PathOf(m.root))
	name, isMounted := strings.CutPrefix(current, m.at.share.targets[0]+"/")
	if isMounted {
		m.at.name = name
		return
	}
	_ = m.root.Close()
	m.root = nil
}

// NewManager returns a Manager that has no shares yet.
func NewManager(launcher *pid1.Launcher) *Manager {
	return &Manager{launcher: launcher, signatures: signatures(), shares: map[uint64]*share{}}
}

// Start mounts the hidden directories that exist, and arranges for new ones to go to the disk. It must be called at
// most once, after the shares are mounted. After an error, the guest still works: the file server goes on storing any
// directory that could not be moved.
func (m *Manager) Start(request *proto.HiddenDirs) error {
	m.mu.Lock()
	defer m.mu.Unlock()

	shares := make([]*share, len(request.Shares))
	for i, declared := range request.Shares {
		shares[i] = m.addShare(declared)
	}

	var errs []error
	isIntercepting := false
	if !pid1.InContainer {
		err := m.launcher.Reaper.Intercept(syscallFilter(), m.handleSyscall)
		isIntercepting = err == nil
		if kernelIsTooOld := errors.Is(err, errors.ErrUnsupported); !kernelIsTooOld {
			errs = append(errs, err)
		}
	}

	// Without interception, the guest could not remove a mounted directory. In that case, mount only the directories whose
	// files are already on the disk, and can be reached in no other way: those with a marker from an earlier boot, and the
	// output of a cached setup.
	for i, declared := range request.Shares {
		for _, name := range declared.Existing {
			at := location{shares[i], name}
			if at.belongsOnDisk() && (isIntercepting || hasMarker(at)) {
				errs = append(errs, m.mountOnDisk(at))
			}
		}
		for _, name := range declared.SetupOutputs {
			errs = append(errs, m.placeSetupOutput(location{shares[i], name}))
		}
	}
	return errors.Join(errs...)
}

func (m *Manager) addShare(declared proto.HidingShare) *share {
	var outputs pathrule.Findings
	for _, name := range declared.SetupOutputs {
		outputs.Hidden = append(outputs.Hidden, path.Join(rulesRoot, name))
	}
	s := &share{
		rules:           pathrule.Compile([]pathrule.Root{{Path: rulesRoot, Hide: declared.Patterns}}, outputs),
		hasSetupOutputs: len(declared.SetupOutputs) > 0,
	}

	for _, target := range declared.Targets {
		s.targets = append(s.targets, hostfs.Resolve(target))
		if id := mountID(target); id != 0 {
			m.shares[id] = s
		}
	}
	return s
}

// mountID returns the ID of the mount that has the file at path, or zero if there is no such file.
func mountID(path string) uint64 {
	var stat unix.Statx_t
	_ = unix.Statx(unix.AT_FDCWD, path, unix.AT_STATX_DONT_SYNC, unix.STATX_MNT_ID, &stat)
	return stat.Mnt_id
}

// mountOnDisk moves the directory at a location to the disk, and mounts it back at that location. If the directory is
// missing, because the host has removed its parent, [Manager.Remount] tries again later.
func (m *Manager) mountOnDisk(at location) error {
	diskDir, err := m.moveToDisk(at)
	if errors.Is(err, errHasMounts) {
		// The directory must stay where it is, and still works there.
		return nil
	}
	if errors.Is(err, fs.ErrNotExist) {
		m.mounts = append(m.mounts, &mount{at: at}) // Its nil root marks it for Remount.
		return nil
	}
	if err != nil {
		return fmt.Errorf("moving %s to the guest's disk: %w", at.path(), err)
	}

	for _, target := range at.share.targets {
		if err := unix.Mount(diskDir, target+"/"+at.name, "", unix.MS_BIND, ""); err != nil {
			return fmt.Errorf("mounting %s: %w", at.path(), err)
		}
	}
	root, err := os.OpenFile(at.path(), unix.O_PATH, 0)
	m.mounts = append(m.mounts, &mount{at: at, diskDir: diskDir, root: root})
	return err
}

// Remount mounts the directories whose parent the host has removed and then brought back, as a switch of git branches
// can do.
func (m *Manager) Remount() error {
	m.mu.Lock()
	defer m.mu.Unlock()

	all := m.mounts
	m.mounts = nil
	var errs []error
	for _, each := range all {
		each.refresh()
		if each.root != nil {
			m.mounts = append(m.mounts, each)
			continue
		}
		errs = append(errs, m.mountOnDisk(each.at)) // This puts the directory back in m.mounts.
	}
	return errors.Join(errs...)
}

// mountsBelow returns the mounted directories at a location or inside it.
func (m *Manager) mountsBelow(at location) []*mount {
	var found []*mount
	for _, each := range m.mounts {
		each.refresh()
		if each.root != nil && each.at.share == at.share && hostfs.Within(each.at.path(), at.path()) {
			found = append(found, each)
		}
	}
	return found
}

// mountAt returns the directory that is mounted at a location, or nil.
func (m *Manager) mountAt(at location) *mount {
	// A directory with a mount inside it is never mounted, so a mount at the location itself comes first in the list.
	found := m.mountsBelow(at)
	if len(found) == 0 || found[0].at != at {
		return nil
	}
	return found[0]
}

// unmount uncovers a directory's placeholder, and forgets the mount.
func (m *Manager) unmount(mounted *mount) error {
	m.mounts = slices.DeleteFunc(m.mounts, func(each *mount) bool { return each == mounted })
	errs := []error{mounted.root.Close()}
	for _, target := range mounted.at.share.targets {
		errs = append(errs, unix.Unmount(target+"/"+mounted.at.name, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW))
	}
	return errors.Join(errs...)
}

// releaseIfEmpty turns a mounted directory back into an ordinary empty directory of the share, which can then be
// removed or replaced. It fails with ENOTEMPTY if the directory has any content.
func (m *Manager) releaseIfEmpty(at location) error {
	mounted := m.mountAt(at)
	if mounted == nil {
		return nil
	}
	// Remove the directory on the disk before unmounting it. Rmdir checks that the directory is empty and removes it in
	// one step, so no process can add a file in between.
	if err := unix.Rmdir(mounted.diskDir); err != nil {
		return err
	}
	if err := m.unmount(mounted); err != nil {
		return err
	}
	return os.Remove(markerPath(at, mounted.diskDir))
}
