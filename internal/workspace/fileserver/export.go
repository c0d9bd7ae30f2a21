//go:build linux

package fileserver

import (
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
)

// An export is one directory of the host that the server serves. It may also have two private layers: directory trees
// that take the guest's writes to held paths and to hidden paths (see doc.go).
type export struct {
	proto.Export
	// roots has the top directory of each layer, or nil for a layer that the export lacks.
	roots [numLayers]*fileRef
	// bases is the directory that records, for each held change, which version of the host's file the change started from.
	bases *fileRef
	// owners is nil if the guest cannot change owners in this export.
	owners *ownerTable
	// state is the state of the path rules at the export's root.
	state pathrule.State
	// mayHide says that the rules have at least one pattern that hides paths.
	mayHide bool
	// generation is incremented whenever the server makes parent directories in a layer. That tells each open [directory]
	// to look again in the layers where it did not exist, because it may be one of the new directories.
	generation int
	// onHold, if set, is called with each path at which a change is about to be held.
	onHold func(path string)
	// history is nil unless the changes to the host layer are recorded for undo.
	history *history
}

// cacheTTL returns how long the guest may cache what it has learnt about a file in the export.
func (x *export) cacheTTL() time.Duration {
	switch {
	case !x.Live:
		return time.Hour
	case x.Uncached:
		return 0
	default:
		return CacheTTL
	}
}

// openExports returns a file system that serves the given exports. If detach is set, each tree is opened as a detached
// mount; see [openRoot].
func openExports(specs []proto.Export, detach bool) (*fileSystem, error) {
	fs := newFileSystem()
	for _, spec := range specs {
		x, err := openExport(spec, detach)
		if err != nil {
			return nil, err
		}
		if spec.OwnerTable != "" {
			if err := fs.attachOwnerTable(x, detach); err != nil {
				return nil, err
			}
		}
		fs.exports = append(fs.exports, x)

		if spec.Live && !spec.Uncached && fs.watcher == nil {
			fs.watcher = newWatcher()
		}
	}
	return fs, nil
}

// openExport opens the top directory of each of an export's layers, and its directory of bases.
func openExport(spec proto.Export, detach bool) (*export, error) {
	x := &export{Export: spec}
	paths := [numLayers]string{hostLayer: spec.Path, heldLayer: spec.Held, hiddenLayer: spec.Hidden}
	for l := range numLayers {
		if paths[l] == "" {
			continue
		}
		root, err := openRoot(paths[l], spec.Writable, detach)
		if err != nil {
			return nil, err
		}
		root.layer = l
		x.roots[l] = root
	}

	if spec.Bases != "" {
		bases, err := openRoot(spec.Bases, spec.Writable, detach)
		if err != nil {
			return nil, err
		}
		bases.layer = numLayers // The directory belongs to no layer.
		x.bases = bases
	}
	return x, nil
}

// attachOwnerTable gives an export the owner table that all exports share, and opens the table on first use.
func (fs *fileSystem) attachOwnerTable(x *export, detach bool) error {
	if fs.owners == nil {
		owners, err := openOwnerTable(x.OwnerTable, detach)
		if err != nil {
			return err
		}
		fs.owners = owners
	}
	x.owners = fs.owners
	return nil
}
