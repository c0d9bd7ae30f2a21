package programs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/vm/backend"
	"github.com/vivarium-sandbox/vivarium/internal/vm/disk"
	"github.com/vivarium-sandbox/vivarium/internal/vm/setupcache"
	"github.com/vivarium-sandbox/vivarium/internal/vm/spec"
)

// This file keeps track of what the setup has done to a guest's disk, and starts a new disk from a cached setup. The
// cache holds such a setup as a layer: the whole disk of a guest that has run the setup.

const (
	// SetupMarker is the file, next to the disk, that identifies the last setup that succeeded on that disk.
	SetupMarker = "setup.done"
	// SetupOutputsFile is the file that stores the [setupcache.Layer.Outputs] of a disk that came from the cache. The file
	// lies next to that disk.
	SetupOutputsFile = "setup-outputs.json"
	outputsVersion   = 1
)

type storedOutputs []string

// Stored implements [hostfs.Stored].
func (storedOutputs) Stored() {}

// A Disk is the disk that a guest is about to boot with.
type Disk struct {
	// Exists means that the disk is left from an earlier boot.
	Exists bool
	// SetupOutputs are the paths in the workspace share, such as node_modules, whose content comes from a cached setup.
	SetupOutputs []string

	spec *spec.Resolved
	dir  string
	// layer is the cached setup that a new disk starts from, or nil.
	layer *setupcache.Layer
}

// PlanDisk decides whether a machine reuses the disk in its directory dir, starts from a layer, or gets an empty disk.
func PlanDisk(ctx context.Context, s *spec.Resolved, dir string) (Disk, error) {
	d := Disk{Exists: disk.Exists(dir), spec: s, dir: dir}
	outputsPath := filepath.Join(dir, SetupOutputsFile)
	if d.Exists {
		outputs, err := hostfs.Load[storedOutputs](outputsPath, outputsVersion)
		if errors.Is(err, fs.ErrNotExist) { // The disk did not come from the cache.
			return d, nil
		}
		workspace, _ := s.Workspace.Workspace()
		// The guest sees its own copy of an output in place of the host's files. If git has begun to track files at that
		// path, the guest must see the host's files again, so the output is dropped.
		untracked, _ := setupcache.SplitByTracking(ctx, workspace.Source, outputs)
		d.SetupOutputs = untracked
		return d, err
	}

	// If the layer has been removed since the build, the setup runs as if it were not cached.
	layer := s.SetupLayer()
	if layer == nil || !disk.Exists(layer.Dir) {
		return d, os.RemoveAll(outputsPath) // An earlier disk may have left the file.
	}
	layer.MarkUsed()
	d.layer = layer
	d.SetupOutputs = layer.Outputs
	return d, nil
}

// SetupIsDue reports whether the sandbox's setup must run on the disk. hasNewClone says that the guest is about to get
// a new clone of the workspace. A new clone or a new disk lacks the results of any earlier setup, so in either case
// SetupIsDue also deletes the [SetupMarker].
func (d Disk) SetupIsDue(hasNewClone bool) (bool, error) {
	if !d.Exists || hasNewClone {
		if err := ForgetSetup(d.dir); err != nil {
			return false, err
		}
	}
	startsFromCache := d.layer != nil
	if d.spec.Sandbox.Setup == nil || startsFromCache {
		return false, nil
	}
	lastKey, _ := os.ReadFile(filepath.Join(d.dir, SetupMarker)) // there is no marker before the first setup
	return string(lastKey) != setupKey(d.spec), nil
}

// ForgetSetup makes the next boot on the disk in dir run the setup again.
func ForgetSetup(dir string) error { return os.RemoveAll(filepath.Join(dir, SetupMarker)) }

// setupKey returns the content of the [SetupMarker]. The setup runs again whenever this key changes. The key leaves out
// the setup's input files. Otherwise a guest could edit one of them to make the setup run again, and so get the
// setup's wider network access.
func setupKey(s *spec.Resolved) string {
	setup := s.Sandbox.Setup
	image := string(s.Image.Kind)
	// The disk keeps the changes to each container image separately, so the setup must run again for another image.
	if s.Image.Root != nil {
		image = s.Image.Root.ID
	}
	return hostfs.Key(fmt.Sprintf("%q %q %s", setup.Command, setup.Allow, image))
}

// Attach opens or creates the disk, and gives it to vm. It adds the files that it opens to devices.
func (d Disk) Attach(ctx context.Context, vm *backend.Spec, devices *fds.Files) error {
	if d.layer != nil {
		isThrowawayVM := vm.Scratch && d.spec.Capabilities().HasKernel
		if isThrowawayVM {
			return d.attachThrowawayLayer(vm, devices)
		}
		if err := d.copyLayer(ctx, !vm.Scratch); err != nil {
			return err
		}
	}
	var err error
	vm.Disk, err = devices.Add(disk.Open(ctx, d.dir, d.spec.Sandbox, vm.Boot.Mkfs, vm.Scratch))
	return err
}

// copyLayer makes the disk a copy of the layer. If the disk will outlive the guest (isKept), copyLayer first writes the
// [SetupOutputsFile] and the [SetupMarker], which later boots need.
func (d Disk) copyLayer(ctx context.Context, isKept bool) error {
	if isKept {
		err := errors.Join(
			hostfs.Save(filepath.Join(d.dir, SetupOutputsFile), outputsVersion, storedOutputs(d.SetupOutputs)),
			hostfs.WriteFile(filepath.Join(d.dir, SetupMarker), []byte(setupKey(d.spec))),
		)
		if err != nil {
			return err
		}
	}
	return disk.CopyBase(ctx, d.dir, d.layer.Dir)
}

// attachThrowawayLayer starts a throwaway VM's disk from the layer. If the backend is a [backend.Overlayer], the VM
// gets an overlay on top of the layer. Otherwise the VM gets a copy of the layer.
func (d Disk) attachThrowawayLayer(vm *backend.Spec, devices *fds.Files) error {
	var err error
	overlayer, ok := d.spec.Backend().(backend.Overlayer)
	if !ok {
		vm.Disk, err = devices.Add(disk.CreateUnnamedCopy(d.layer.Dir))
		return err
	}

	vm.BaseDisk, err = devices.Add(disk.OpenBase(d.layer.Dir))
	if err != nil {
		return err
	}
	vm.Disk, err = devices.Add(disk.CreateUnnamed())
	if err != nil {
		return err
	}
	return overlayer.FormatOverlay(vm.Disk, vm.DiskSize)
}
