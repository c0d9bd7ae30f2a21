//go:build linux

package fileserver

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
)

// This file moves entries. A file is renamed on the host only if both its old and its new path are shared, which means
// neither held nor hidden. A file that has to change layers is copied and then removed. No other request runs between
// those two steps, so the guest cannot tell them from a rename.

// move moves the file or directory at one entry to another entry, and replaces what was there.
func (fs *fileSystem) move(from, to *entry) error {
	if from.visible == nil {
		return unix.ENOENT
	}
	if to.visible != nil {
		x := from.dir.export
		switch {
		case from.visible.inode(x) == to.visible.inode(x):
			return nil
		case from.visible.isDir() && !to.visible.isDir():
			return unix.ENOTDIR
		case to.visible.isDir() && !from.visible.isDir():
			return unix.EISDIR
		}
	}

	if from.visible.isDir() {
		return fs.moveDir(from, to)
	}
	return fs.moveFile(from, to)
}

// moveFile moves anything but a directory.
func (fs *fileSystem) moveFile(from, to *entry) error {
	source := from.visible.layer
	target := to.layerFor(from.visible.kind())
	canRename := from.mayChangeInPlace() && source == target

	err := fs.displace(to, func() error {
		dirFD, err := to.prepareFor(target)
		if err != nil {
			return err
		}
		if !canRename { // Copy the file. The original is removed below.
			return to.record(target, checkpoint.Change{Op: checkpoint.Create}, func() error {
				return fs.copyTo(from.dir.export, from.visible, target, dirFD, to.name)
			})
		}
		return renameIn(target, from, to, dirFD)
	})
	if err != nil {
		return err
	}

	// The guest must now see nothing at the old name, in any layer.
	switch {
	case canRename && source == hostLayer:
		return nil
	case source == hiddenLayer:
		return from.clear(hiddenLayer)
	default:
		return errors.Join(from.clear(heldLayer), from.removeFromHost())
	}
}

// renameIn renames an entry within one layer. dirFD is the destination's directory in that layer.
func renameIn(l layer, from, to *entry, dirFD int) error {
	return to.record(l, checkpoint.Change{Op: checkpoint.Rename, Other: from.hostPath()}, func() error {
		return unix.Renameat(from.dir.refs[l].fd, from.name, dirFD, to.name)
	})
}

func (fs *fileSystem) moveDir(from, to *entry) error {
	fromPath := from.path()
	intoItself := len(to.dir.names) >= len(fromPath) && slices.Equal(to.dir.names[:len(fromPath)], fromPath)
	if intoItself {
		return unix.EINVAL
	}

	tree, err := from.inspectHostTree()
	if err != nil {
		return err
	}
	// Moving a git repository of the host would put its commits in the held layer, where one `vivarium reject` would
	// destroy them. So the move is refused with EBUSY, the same error as for moving a mount point.
	if tree.hasRepository {
		return unix.EBUSY
	}

	if to.visible != nil {
		if err := fs.remove(to); err != nil {
			return err
		}
	}
	// The removal has left the entry out of date, so it is opened again.
	return to.dir.withEntry(to.name, func(to *entry) error {
		if tree.hasGuarded || !canRenameDir(from, to) {
			return fs.moveChildren(from, to)
		}
		return renameDir(from, to)
	})
}

// canRenameDir reports whether a plain rename would leave every file of a directory in the right layer. The guest must
// see nothing at the destination. If the host still has a file there, that file is hidden or its deletion is held, and
// a rename must not replace it.
func canRenameDir(from, to *entry) bool {
	return from.mayChangeInPlace() &&
		to.refs[hostLayer] == nil &&
		from.visible.layer == to.layerFor(pathrule.Directory) &&
		sameRulesBelow(from, to)
}

// sameRulesBelow reports whether the same rules apply inside directories at two entries.
func sameRulesBelow(a, b *entry) bool {
	return a.stateAs(pathrule.Directory).SameRulesBelow(b.stateAs(pathrule.Directory))
}

// renameDir renames a directory in the layer where the guest sees it. If a later layer has the directory too, it is
// renamed there as well. The order of the layers is host, held, hidden.
func renameDir(from, to *entry) error {
	for l := from.visible.layer; l < numLayers; l++ {
		if !from.refs[l].isDir() {
			continue
		}
		dirFD, dirErr := to.dir.ensureIn(l)
		if err := errors.Join(dirErr, to.clear(heldLayer), to.clear(hiddenLayer)); err != nil {
			return err
		}
		if err := renameIn(l, from, to, dirFD); err != nil {
			return err
		}
	}
	return nil
}

// moveChildren moves a directory entry by entry, so that each entry is classified under its new path.
func (fs *fileSystem) moveChildren(from, to *entry) error {
	x := from.dir.export
	if err := to.mkdir(uint32(from.visible.stat.Mode) | 0o700); err != nil {
		return err
	}
	target, err := x.openDir(to.path())
	if err != nil {
		return err
	}
	defer target.close()

	err = from.forEachChild(func(child *entry) error {
		return target.withEntry(child.name, func(newChild *entry) error { return fs.move(child, newChild) })
	})
	if err != nil {
		return err
	}

	newDir := target.visible()
	if n := fs.byInode[from.visible.inode(x)]; n != nil {
		fs.rebind(n, newDir)
	}
	// A directory that the host already had keeps its own metadata. to.refs still shows the state before the move.
	hostAlreadyHadIt := newDir.layer == hostLayer && to.refs[hostLayer] != nil
	if !hostAlreadyHadIt {
		// The files have already moved, so a failure to copy the metadata does not fail the request.
		change := checkpoint.Change{Op: checkpoint.SetAttributes, Path: to.hostPath()}
		_ = x.record(newDir.layer, change, newDir.fd, func() error { return x.copyMetadata(from.visible, newDir) })
	}

	return from.dir.withEntry(from.name, func(emptied *entry) error {
		if emptied.visible == nil {
			return nil
		}
		return fs.remove(emptied)
	})
}

// A treeSummary says what the host has at and below an entry.
type treeSummary struct {
	hasGuarded    bool // Some file is held or hidden.
	hasRepository bool // Some directory is a git directory.
}

// inspectHostTree summarizes what the host has at and below the entry, at which the guest must see a directory.
func (e *entry) inspectHostTree() (treeSummary, error) {
	host := e.hostFile()
	if !host.isDir() {
		// The directory that the guest sees is not the host's. If the host has a file at this name all the same, that file
		// is hidden, or a held change covers it.
		return treeSummary{hasGuarded: e.refs[hostLayer] != nil}, nil
	}

	state := e.stateAs(pathrule.Directory)
	var tree treeSummary
	tree.add(state)
	err := tree.addChildren(host, state)
	return tree, err
}

// add accounts for one file, given the state of the rules at its path.
func (t *treeSummary) add(state pathrule.State) {
	t.hasGuarded = t.hasGuarded || state.Class() != pathrule.Shared
	t.hasRepository = t.hasRepository || state.IsGitDir()
}

// addChildren accounts for everything below a directory. It descends no further once it has found a repository.
func (t *treeSummary) addChildren(dir *fileRef, state pathrule.State) error {
	children, err := dir.list()
	if err != nil {
		return err
	}
	for _, child := range children {
		if !isValidName(child.Name) {
			continue
		}
		kind := kindOf(child.Mode)
		childState := state.Step(child.Name, kind)
		t.add(childState)
		if kind != pathrule.Directory || childState.Class() == pathrule.Hidden || t.hasRepository {
			continue
		}

		subdir, err := dir.openBeneath(child.Name)
		if err != nil {
			return err
		}
		err = t.addChildren(subdir, childState)
		subdir.close()
		if err != nil {
			return err
		}
	}
	return nil
}

// exchange swaps two files. It fails with EXDEV unless both can simply be renamed within the same layer.
func exchange(a, b *entry) error {
	if a.visible == nil || b.visible == nil {
		return unix.ENOENT
	}
	l := a.visible.layer
	if err := checkExchange(a, b, l); err != nil {
		return err
	}
	if err := checkExchange(b, a, l); err != nil {
		return err
	}
	return a.record(l, checkpoint.Change{Op: checkpoint.Exchange, Other: b.hostPath()}, func() error {
		return unix.Renameat2(a.dir.refs[l].fd, a.name, b.dir.refs[l].fd, b.name, unix.RENAME_EXCHANGE)
	})
}

// checkExchange checks one direction of an exchange. It fails unless a single rename in the layer l can move the file
// from the first entry to the second.
func checkExchange(from, to *entry, l layer) error {
	if !from.mayChangeInPlace() || from.visible.layer != l || to.layerFor(from.visible.kind()) != l {
		return unix.EXDEV
	}
	if !from.visible.isDir() {
		return nil
	}

	tree, err := from.inspectHostTree()
	if err != nil {
		return err
	}
	if tree.hasGuarded || !sameRulesBelow(from, to) {
		return unix.EXDEV
	}

	// The rename would leave behind the part of the directory that is in another layer.
	alsoHidden := l != hiddenLayer && from.refs[hiddenLayer] != nil
	alsoHeld := l == hostLayer && from.refs[heldLayer] != nil
	if alsoHidden || alsoHeld {
		return unix.EXDEV
	}
	return nil
}
