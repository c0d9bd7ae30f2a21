package setupcache

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// Each sandbox has a directory in the cache, with this layout:
//
//	lock             held while a layer is made
//	unfinished/      the state directory of the guest that is running the setup
//	ID/layer.json    a [Layer]; the file's modification time says when the layer was last used
//	ID/disk.img      that layer's disk, or ID/disk/ for a container
const (
	cacheName     = "setups"
	lockFile      = "lock"
	unfinishedDir = "unfinished"
	layerFile     = "layer.json"
	layerVersion  = 1

	// maxLayers is how many layers a sandbox keeps. More than one lets the user switch between git branches.
	maxLayers = 3
)

// A Layer is the disk of a guest that has run a setup. The disk never changes.
type Layer struct {
	// Dir is the directory that holds the disk. The disk has the same name there as in a sandbox's state directory.
	Dir string `json:"dir"`
	// ProjectDir and Sandbox say whom the layer belongs to.
	ProjectDir string `json:"project_dir"`
	Sandbox    string `json:"sandbox"`
	Recipe     Recipe `json:"recipe"`
	// Outputs are the topmost files and directories that the setup has added to the workspace, such as node_modules. They
	// are recorded only if the workspace is a writable share.
	Outputs []string `json:"outputs"`
	// NotIgnored lists the Outputs that git does not ignore. The user may mistake those for source files.
	NotIgnored []string `json:"not_ignored"`
}

// Stored implements [hostfs.Stored].
func (Layer) Stored() {}

// lastUsed returns the zero time for a layer that is gone.
func (l *Layer) lastUsed() time.Time {
	info, err := os.Stat(filepath.Join(l.Dir, layerFile))
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}

// MarkUsed keeps the layer from being evicted soon.
func (l *Layer) MarkUsed() {
	_ = os.Chtimes(filepath.Join(l.Dir, layerFile), time.Time{}, time.Now()) // The cache may be read-only.
}

// Remove deletes the layer. A guest that runs on the layer is not disturbed.
func (l *Layer) Remove() error {
	// layerFile is removed first. A directory without that file is never used as a layer, so a removal that stops halfway
	// does no harm.
	if err := os.RemoveAll(filepath.Join(l.Dir, layerFile)); err != nil {
		return err
	}
	return hostfs.RemoveAll(l.Dir)
}

// A Cache is the layers of one sandbox.
type Cache struct {
	ProjectDir, Sandbox string
	// Workspace is the host's directory that the inputs and the outputs are relative to.
	Workspace string
}

func (c Cache) dir() (string, error) {
	return hostfs.CacheDir(cacheName, hostfs.Key(c.ProjectDir, c.Sandbox, c.Workspace))
}

// layersIn returns the layers in a sandbox's directory, with the most recently used first.
func layersIn(dir string) []*Layer {
	entries, _ := os.ReadDir(dir) // The directory may not exist.
	var layers []*Layer
	for _, entry := range entries {
		layerDir := filepath.Join(dir, entry.Name())
		layer, err := hostfs.Load[Layer](filepath.Join(layerDir, layerFile), layerVersion)
		if err != nil {
			continue
		}
		layer.Dir = layerDir
		layers = append(layers, &layer)
	}
	slices.SortFunc(layers, func(a, b *Layer) int { return b.lastUsed().Compare(a.lastUsed()) })
	return layers
}

// Find returns the layer for a recipe. If no layer can be used, Find returns nil, and whyNot gives the reason as a
// clause, such as "go.sum has changed".
func (c Cache) Find(ctx context.Context, recipe Recipe) (layer *Layer, whyNot string) {
	dir, err := c.dir()
	if err != nil {
		return nil, err.Error()
	}
	for _, layer := range layersIn(dir) {
		if changes := recipe.ChangesSince(layer.Recipe); len(changes) > 0 {
			whyNot = cmp.Or(whyNot, DescribeChanges(changes)) // Keep the reason of the most recently used layer.
			continue
		}
		if _, tracked := SplitByTracking(ctx, c.Workspace, layer.Outputs); len(tracked) > 0 {
			return nil, "git now tracks " + termtext.Line(tracked[0]) + ", which the setup had made"
		}
		return layer, ""
	}
	return nil, cmp.Or(whyNot, "it is not in the cache")
}

// A Maker runs the setup in a guest whose state directory is dir. It must leave nothing in dir but the guest's disk,
// and returns the [Layer.Outputs].
type Maker func(dir string) (outputs []string, err error)

// Ensure returns the layer for a recipe, and calls runSetup to make the layer if there is none or if fresh is set. It
// makes one layer at a time, and calls onWait if it must wait for another process.
func (c Cache) Ensure(ctx context.Context, recipe Recipe, fresh bool, onWait func(), runSetup Maker) (*Layer, error) {
	dir, err := c.dir()
	if err != nil {
		return nil, err
	}
	lock, err := hostfs.Lock(ctx, filepath.Join(dir, lockFile), onWait)
	if err != nil {
		return nil, err
	}
	defer lock.Close()

	// Look only now, because the process that held the lock may have just made the layer.
	if layer, _ := c.Find(ctx, recipe); layer != nil && !fresh {
		return layer, nil
	}
	scratch := filepath.Join(dir, unfinishedDir)
	layer, err := c.makeLayer(ctx, scratch, recipe, runSetup)
	if err != nil {
		return nil, errors.Join(err, hostfs.RemoveAll(scratch))
	}
	return layer, evict(dir, layer)
}

func (c Cache) makeLayer(ctx context.Context, scratch string, recipe Recipe, runSetup Maker) (*Layer, error) {
	if err := errors.Join(hostfs.RemoveAll(scratch), os.Mkdir(scratch, 0o700)); err != nil {
		return nil, err
	}
	outputs, err := runSetup(scratch)
	if err != nil {
		return nil, err
	}

	outputs, _ = SplitByTracking(ctx, c.Workspace, outputs) // Keep only the outputs that git does not track.
	layer := &Layer{
		Dir:        filepath.Join(filepath.Dir(scratch), strings.ToLower(rand.Text())),
		ProjectDir: c.ProjectDir,
		Sandbox:    c.Sandbox,
		Recipe:     recipe,
		Outputs:    outputs,
		NotIgnored: notIgnored(ctx, c.Workspace, outputs),
	}
	if err := os.Rename(scratch, layer.Dir); err != nil {
		return nil, err
	}
	return layer, hostfs.Save(filepath.Join(layer.Dir, layerFile), layerVersion, layer)
}

// evict removes the older layers with the same recipe as added, and the least recently used layers beyond maxLayers.
func evict(dir string, added *Layer) error {
	kept := 1 // the new layer
	var errs []error
	for _, layer := range layersIn(dir) {
		if layer.Dir == added.Dir {
			continue
		}
		hasSameRecipe := len(added.Recipe.ChangesSince(layer.Recipe)) == 0
		if hasSameRecipe || kept == maxLayers {
			errs = append(errs, layer.Remove())
		} else {
			kept++
		}
	}
	return errors.Join(errs...)
}
