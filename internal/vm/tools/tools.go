// Package tools knows which packages a running guest has and where they are, and can give the guest
// the tools of a new agent without a restart.
package tools

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/guest/client"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/image/guestimage"
	"github.com/vivarium-sandbox/vivarium/internal/image/hostimage"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/vm/spec"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
)

// copiesDir is the directory on the guest's disk that holds the tools added after the boot. Such a tool must be copied
// and not shared, because the file server is confined to the directories that it had when it started. The copy of the
// host's /opt/tool is at copiesDir + "/opt/tool".
const copiesDir = "/run/vivarium/added-tools"

// A Set is the tools of one guest. Its methods are safe for concurrent use.
type Set struct {
	// bootImage is the image that the guest booted, and its exports are the tools that the file server can serve.
	bootImage guestimage.Image
	current   atomic.Pointer[toolState]
	adding    sync.Mutex
}

// A toolState describes the tools at one moment. It is never changed, only replaced.
type toolState struct {
	guestimage.Tools
	// common are the packages that every task gets.
	common []string
	// copied are the host paths that have a copy in copiesDir.
	copied []string
}

// NewSet returns the tools of a guest that has booted s.
func NewSet(s *spec.Resolved) *Set {
	set := &Set{bootImage: s.Image}
	set.current.Store(&toolState{Tools: s.Image.Tools, common: s.Sandbox.CommonPackages()})
	return set
}

// AllBinDirs is [Set.BinDirs] for the packages of all agents.
func (s *Set) AllBinDirs() []string {
	return s.BinDirs(slices.Collect(maps.Keys(s.current.Load().AgentBinDirs)))
}

// BinDirs returns the directories to add to PATH for the given packages. Only a package that agents alone ask for has
// such a directory. The others are on PATH already.
func (s *Set) BinDirs(packages []string) []string {
	binDirs := s.current.Load().AgentBinDirs
	var dirs []string
	for _, name := range slices.Sorted(maps.Keys(binDirs)) {
		if slices.Contains(packages, name) {
			dirs = append(dirs, binDirs[name])
		}
	}
	return dirs
}

// PathsFor returns what an agent's jail must see, outside the system's directories, to run its tools.
func (s *Set) PathsFor(agent config.Agent) []string {
	tools := s.current.Load()
	paths := slices.Clone(tools.SharedPaths)
	for _, name := range slices.Concat(tools.common, agent.Packages()) {
		for _, hostPath := range tools.Paths[name] {
			paths = append(paths, tools.guestPath(hostPath))
		}
	}
	return paths
}

// guestPath returns the path at which the guest sees hostPath: below copiesDir if it was copied, and otherwise hostPath
// itself.
func (t *toolState) guestPath(hostPath string) string {
	for _, copied := range t.copied {
		if hostfs.Within(hostPath, copied) {
			return copiesDir + hostPath
		}
	}
	return hostPath
}

// Require returns an error if any of the packages is missing from the guest.
func (s *Set) Require(packages ...string) error {
	for _, name := range packages {
		command := s.current.Load().Missing[name]
		if command == "" {
			continue
		}
		err := fmt.Errorf(
			"the host image uses the host's own programs, and there was no %q on PATH at the last apply", command)
		if isContainerImage := s.bootImage.Root != nil; isContainerImage {
			err = fmt.Errorf("the image has no %q, and neither had the host's PATH at the last apply", command)
		}
		return hint.Wrap(err, hostimage.InstallHint(command)+", and then `vivarium apply`")
	}
	return nil
}

// Add gives the guest each tool of next that the guest does not have yet. next is the same sandbox with more agents.
func (s *Set) Add(ctx context.Context, next *spec.Resolved, guest *client.Client, asUser transfer.ExecFunc) error {
	if !s.bootImage.UsesHostSystem || !next.Image.Tools.Copyable {
		return errors.New("this image can get more tools only by a restart")
	}
	s.adding.Lock()
	defer s.adding.Unlock()

	tools := &toolState{
		Tools:  next.Image.Tools,
		common: next.Sandbox.CommonPackages(),
		copied: slices.Clone(s.current.Load().copied),
	}
	var toCopy []proto.Export
	for _, export := range next.Image.Exports {
		// Among an image's exports, only those of tools have ForAll set.
		isTool := export.ForAll
		if isTool && !s.isServed(export.Path) && !slices.Contains(tools.copied, export.Path) {
			toCopy = append(toCopy, export)
			tools.copied = append(tools.copied, export.Path)
		}
	}

	change := &proto.Change{
		Time:   time.Now(),
		Shares: []proto.Mount{{Kind: proto.OnDisk, DiskDirName: "added-tools", Target: copiesDir}},
	}
	// Each command is a symbolic link. If its tool is copied, the link must point into the copy.
	for _, link := range tools.Links {
		link.Link = tools.guestPath(link.Link)
		change.Files = append(change.Files, link)
	}
	if err := guest.Do(ctx, proto.Request{Change: change}); err != nil {
		return fmt.Errorf("adding tools to the guest: %w", err)
	}

	for _, export := range toCopy {
		if err := copyTool(ctx, asUser, export); err != nil {
			return fmt.Errorf("copying %s to the guest: %w", export.Path, err)
		}
	}
	s.current.Store(tools)
	return nil
}

// isServed reports whether the file server already shows the guest a path of the host.
func (s *Set) isServed(hostPath string) bool {
	return slices.ContainsFunc(s.bootImage.Exports, func(e proto.Export) bool { return hostfs.Within(hostPath, e.Path) })
}

// unpackToolScript unpacks a tool at $1, in place of any copy that an earlier boot left there. It lets the user of
// every jail read the new copy.
const unpackToolScript = `umask 022; rm -rf "$1"; mkdir -p "${1%/*}"; cd "${1%/*}"; tar -xf -; chmod -R u+w,a+rX "$1"`

// copyTool gives the guest the same files that the file server would have shown it for an export.
func copyTool(ctx context.Context, asUser transfer.ExecFunc, export proto.Export) error {
	parent, err := os.OpenRoot(filepath.Dir(export.Path))
	if err != nil {
		return err
	}
	defer parent.Close()

	// Like the file server, the copy of a Public export leaves out the files that not every user of the host may read.
	isPrivate := func(name string) bool {
		const worldReadable = 0o004
		info, err := parent.Lstat(name)
		return err != nil || (export.Public && info.Mode()&worldReadable == 0)
	}
	name := filepath.Base(export.Path)
	if isPrivate(name) {
		return errors.New("it is outside your home directory, and not every user may read it")
	}
	skip := func(name string, _ fs.FileMode) bool { return isPrivate(name) }
	writeTool := func(archive transfer.Archive) error { return archive.Tree(name, parent, name, skip) }
	return asUser.Send(ctx, writeTool, unpackToolScript, copiesDir+export.Path)
}
