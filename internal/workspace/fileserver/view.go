//go:build linux

package fileserver

import (
	"slices"
	"strings"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/quarantine"
)

// This file works out what the guest sees at a path, from an export's three layers: the host's own files, the guest's
// changes that are held for review, and the guest's files at hidden paths. A hidden path shows only the hidden layer.
// Any other path shows the held layer if that layer has something there, and otherwise the host layer. Directories with
// the same path are merged, and the merged directory has the attributes of the host's directory.
//
// The path rules give each path a class: shared, held or hidden. No class is cached between requests, so a renamed file
// gets the class of its new name. A nil *fileRef stands for no file, and its methods isDir and close accept nil.

// A directory is one path of an export, open in each layer that has a directory at that path.
type directory struct {
	export *export
	// names is the path from the root of the export.
	names []string
	// state is the state of the path rules at the directory.
	state pathrule.State
	refs  [numLayers]*fileRef
	// generation is the export's generation when refs were opened. If the export's generation has changed since then, a
	// layer may have gained this directory, and refs must be opened again.
	generation int
}

// openDir opens the directory at a path in the export. The error is ESTALE if the guest sees no directory there.
func (x *export) openDir(names []string) (*directory, error) {
	d := &directory{export: x, names: names, state: x.state}
	for _, name := range names {
		d.state = d.state.Step(name, pathrule.Directory)
	}
	if err := d.openLayers(); err != nil {
		d.close()
		return nil, err
	}
	return d, nil
}

// openLayers opens the directory in the layers where it is not open yet.
func (d *directory) openLayers() error {
	d.generation = d.export.generation
	for l := range numLayers {
		if d.refs[l] != nil || !d.usesLayer(l) {
			continue
		}
		if err := d.openLayer(l); err != nil {
			return err
		}
	}
	if d.visible() == nil {
		return unix.ESTALE
	}
	return nil
}

// usesLayer reports whether a layer can contribute to what the guest sees in the directory.
func (d *directory) usesLayer(l layer) bool {
	if d.export.roots[l] == nil {
		return false
	}
	if l == hiddenLayer {
		return d.export.mayHide
	}
	return d.state.Class() != pathrule.Hidden
}

// openLayer opens the directory in one layer, if that layer has it.
func (d *directory) openLayer(l layer) error {
	r, err := d.export.roots[l].openBeneath(d.names...)
	switch {
	case err == unix.ENOENT:
		return nil
	case err != nil && err != unix.ENOTDIR && err != unix.ELOOP: // ELOOP means a symbolic link on the way.
		return err
	case r.isDir():
		d.refs[l] = r
		return nil
	}

	// Something other than a directory is at the path, or on the way to it.
	r.close()
	// The held layer takes precedence, so a file there means that the guest has deleted or replaced the directory. In any
	// other layer, the directory is merely absent.
	if l == heldLayer {
		return unix.ESTALE
	}
	return nil
}

// visible returns the directory in the layer whose attributes the guest sees, or nil.
func (d *directory) visible() *fileRef {
	if d.state.Class() == pathrule.Hidden {
		return d.refs[hiddenLayer]
	}
	if d.refs[hostLayer] != nil {
		return d.refs[hostLayer]
	}
	return d.refs[heldLayer]
}

// excludes reports whether d is the root of an export that serves only certain names, and name is not among them.
func (d *directory) excludes(name string) bool {
	return len(d.names) == 0 && d.export.Only != nil && !slices.Contains(d.export.Only, name)
}

func (d *directory) close() {
	for _, r := range d.refs {
		r.close()
	}
}

// An entry is one name in a directory, open in each layer that has a file with that name.
type entry struct {
	dir  *directory
	name string
	refs [numLayers]*fileRef
	// visible is the element of refs that the guest sees, or nil if the guest sees no file.
	visible *fileRef
	// deleted says that the guest has deleted the host's file. The held layer records that as a deletion marker, which is
	// a symbolic link with a special target.
	deleted bool
	// alreadyHeld says that the held layer had something at the name when the entry was opened.
	alreadyHeld bool

	// These fields cache the last result of stateAs.
	cachedState pathrule.State
	cachedKind  pathrule.Kind
	hasCached   bool
}

// withEntry calls use with the entry for a name, and closes the entry afterwards.
func (d *directory) withEntry(name string, use func(*entry) error) error {
	e, err := d.openEntry(name)
	if err != nil {
		return err
	}
	defer e.close()
	return use(e)
}

// openEntry returns the entry for a name, whether or not a file has that name.
func (d *directory) openEntry(name string) (*entry, error) {
	e := &entry{dir: d, name: name}
	if d.excludes(name) {
		return e, nil
	}
	if d.generation != d.export.generation {
		if err := d.openLayers(); err != nil {
			return nil, err
		}
	}

	for l, dir := range d.refs {
		child, err := dir.openChild(name) // If dir is nil, so is child.
		if err != nil {
			e.close()
			return nil, err
		}
		e.refs[l] = child
	}
	if err := e.chooseVisible(); err != nil {
		e.close()
		return nil, err
	}
	return e, nil
}

func (e *entry) close() {
	for _, r := range e.refs {
		r.close()
	}
}

// path returns the names that lead from the root of the export to the entry.
func (e *entry) path() []string { return append(slices.Clip(e.dir.names), e.name) }

// stateAs returns the state of the path rules at the entry, supposing that the entry is a file of the given kind.
func (e *entry) stateAs(kind pathrule.Kind) pathrule.State {
	if !e.hasCached || e.cachedKind != kind {
		e.cachedState = e.dir.state.Step(e.name, kind)
		e.cachedKind = kind
		e.hasCached = true
	}
	return e.cachedState
}

// classIn returns the class of the entry's file in a layer. The layer must have such a file.
func (e *entry) classIn(l layer) pathrule.Class { return e.stateAs(e.refs[l].kind()).Class() }

// hostFile returns the host's file at the entry, or nil if that file is missing or hidden.
func (e *entry) hostFile() *fileRef {
	if e.refs[hostLayer] == nil || e.classIn(hostLayer) == pathrule.Hidden {
		return nil
	}
	return e.refs[hostLayer]
}

// mayChangeHost reports whether the guest sees the host's file at the entry, and may change that file.
func (e *entry) mayChangeHost() bool {
	return e.visible != nil && e.visible.layer == hostLayer && e.classIn(hostLayer) == pathrule.Shared
}

// mayChangeInPlace reports whether the guest may change or rename the entry's visible
// file in the layer where the file is. The entry must have a visible file.
func (e *entry) mayChangeInPlace() bool { return e.visible.layer != hostLayer || e.mayChangeHost() }

// chooseVisible decides which of the entry's files the guest sees.
func (e *entry) chooseVisible() error {
	if err := e.resolveDeletionMarker(); err != nil {
		return err
	}
	host := e.hostFile()
	held := e.refs[heldLayer]
	e.alreadyHeld = held != nil

	switch {
	case e.refs[hiddenLayer] != nil && e.classIn(hiddenLayer) == pathrule.Hidden:
		e.visible = e.refs[hiddenLayer]
	case e.deleted:
		// The guest sees nothing.
	case !e.heldOverrides(host):
		e.visible = host
		if host != nil && host.kind() == pathrule.File && e.stateAs(pathrule.File).Redacted() {
			return host.redact() // The guest must not see the credentials in a git configuration file.
		}
	case held.isDir() && e.layerFor(pathrule.Directory) == hostLayer && !containsFiles(held):
		// The guest sees nothing: the directory was made only to contain held files, and has none left.
	default:
		e.visible = held
	}
	return nil
}

// heldOverrides reports whether the entry has a held file that takes the place of host, the host's file, which may be
// nil. A held file does not count if its path has become hidden since the guest wrote it. A held directory does not
// take the place of the host's directory, because the two are merged.
func (e *entry) heldOverrides(host *fileRef) bool {
	held := e.refs[heldLayer]
	if held == nil || e.classIn(heldLayer) == pathrule.Hidden {
		return false
	}
	isMerged := held.isDir() && host.isDir()
	return !isMerged
}

// resolveDeletionMarker sets e.deleted if the held layer has a deletion marker. If the host has changed or removed
// its file since the guest deleted it, the marker is removed instead.
func (e *entry) resolveDeletionMarker() error {
	held := e.refs[heldLayer]
	if held == nil || held.kind() != pathrule.Link {
		return nil
	}
	target, err := held.readLink()
	if err != nil {
		return err
	}
	if !quarantine.IsDeletion(target) {
		return nil
	}

	host := e.refs[hostLayer]
	if host != nil && target == quarantine.DeletionMarker(host.ctime()) {
		e.deleted = true
		return nil
	}
	return e.clear(heldLayer)
}

// containsFiles reports whether a directory of the held layer contains, at any depth,
// something other than directories and deletion markers.
func containsFiles(dir *fileRef) bool {
	children, _ := dir.list()
	return slices.ContainsFunc(children, func(listed fuse.DirEntry) bool {
		if !isValidName(listed.Name) {
			return false
		}
		child, _ := dir.openChild(listed.Name)
		if child == nil {
			return false
		}
		defer child.close()

		switch child.kind() {
		case pathrule.Directory:
			return containsFiles(child)
		case pathrule.Link:
			target, _ := child.readLink()
			return !quarantine.IsDeletion(target)
		default:
			return true
		}
	})
}

// layerFor returns the layer to which a file of the given kind goes if the guest puts the file at the entry. This is
// the only function that lets a new file go to the host layer.
func (e *entry) layerFor(kind pathrule.Kind) layer {
	class := e.stateAs(kind).Class()
	switch {
	case class == pathrule.Hidden:
		return hiddenLayer
	case class == pathrule.Held:
		return heldLayer
	case e.refs[hostLayer] != nil && !e.mayChangeHost(): // The new file would replace a protected file.
		return heldLayer
	case e.visible != nil && e.visible.layer == heldLayer:
		return heldLayer
	case !e.dir.canExistOnHost():
		return heldLayer
	default:
		return hostLayer
	}
}

// canExistOnHost reports whether the host has the directory, or the guest could make the directory there.
func (d *directory) canExistOnHost() bool {
	if d.refs[hostLayer] != nil {
		return true
	}
	state := d.export.state
	for i, name := range d.names {
		state = state.Step(name, pathrule.Directory)
		r, err := d.export.roots[hostLayer].openBeneath(d.names[:i+1]...)
		exists := r.isDir()
		r.close()

		mayCreate := err == unix.ENOENT && state.Class() == pathrule.Shared
		if !exists && !mayCreate {
			return false
		}
	}
	return true
}

// checkName fails unless name can be the name of one entry in a directory.
func checkName(name string) error {
	if name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\x00") {
		return unix.EINVAL
	}
	if len(name) > unix.NAME_MAX {
		return unix.ENAMETOOLONG
	}
	return nil
}

// isValidName reports whether checkName accepts name. In a listing, it tells real entries from "." and "..".
func isValidName(name string) bool { return checkName(name) == nil }
