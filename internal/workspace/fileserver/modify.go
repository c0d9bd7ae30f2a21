//go:build linux

package fileserver

import (
	"errors"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/quarantine"
)

// This file creates and removes entries across an export's three layers: host, held and hidden (see doc.go). After such
// a change, an [entry] is out of date, and the caller should only close it.

// allowedMode returns the permission bits that a file gets in a layer when the guest asks for mode. The guest
// cannot make a setuid or setgid file on the host, and cannot make a file that waits for review unreadable.
func allowedMode(l layer, kind pathrule.Kind, mode uint32) uint32 {
	switch {
	case kind == pathrule.Directory && l == hostLayer:
		return mode & (0o777 | unix.S_ISVTX | unix.S_ISGID)
	case kind == pathrule.Directory:
		return mode&0o777 | 0o700
	case l == heldLayer:
		return mode&0o777 | 0o400
	}
	return mode & 0o777
}

// ensureIn returns the directory's descriptor in a layer, after making the directory there if necessary.
func (d *directory) ensureIn(l layer) (int, error) {
	if d.refs[l] != nil {
		return d.refs[l].fd, nil
	}

	current, err := d.export.roots[l].openBeneath() // With no names, this opens the layer's root itself.
	if err != nil {
		return -1, err
	}
	for i := range d.names {
		next, err := d.export.ensureSubdir(current, d.names[:i+1])
		current.close()
		if err != nil {
			return -1, err
		}
		current = next
	}

	d.refs[l] = current
	d.export.generation++
	return current.fd, nil
}

// ensureSubdir opens the child of parent that has the last name in path, and first makes it as a directory if it is
// missing. path leads from the export's root to the child.
func (x *export) ensureSubdir(parent *fileRef, path []string) (*fileRef, error) {
	name := path[len(path)-1]
	existing, err := parent.openChild(name)
	if err != nil {
		return nil, err
	}
	if existing != nil {
		return existing, nil
	}
	change := checkpoint.Change{Op: checkpoint.Create, Path: x.hostPath(path)}
	err = x.record(parent.layer, change, noFile, func() error { return unix.Mkdirat(parent.fd, name, 0o755) })
	if err != nil && err != unix.EEXIST {
		return nil, err
	}
	return parent.openBeneath(name)
}

// clear removes the entry's file from l, which must be the held or the hidden layer. It removes a directory with
// everything below it.
func (e *entry) clear(l layer) error {
	if e.refs[l] == nil {
		return nil
	}
	if e.visible == e.refs[l] {
		e.visible = nil
	}
	e.refs[l].close()
	e.refs[l] = nil
	return os.RemoveAll(e.dir.refs[l].procPath() + "/" + e.name)
}

// prepareFor readies the entry's name for a file that goes to the target layer, and returns the descriptor of the
// entry's directory in that layer. If the guest sees a file in the target layer, prepareFor leaves that file for the
// caller to replace.
func (e *entry) prepareFor(target layer) (dirFD int, err error) {
	if err := e.clearPrivateLayers(target); err != nil {
		return -1, err
	}
	// Whether a name is hidden can depend on the kind of file: "build/" hides a directory, but no regular file. So the
	// guest may see a file of the host at this name, which the new hidden file must replace.
	if target == hiddenLayer && e.hostFile() != nil {
		if err := e.removeFromHost(); err != nil {
			return -1, err
		}
	}
	if target == heldLayer {
		if err := e.recordHold(); err != nil {
			return -1, err
		}
	}
	return e.dir.ensureIn(target)
}

// clearPrivateLayers clears the entry's name in the held and the hidden layer, but keeps a visible file in the target
// layer. It tries both layers even if one fails, and returns the first error.
func (e *entry) clearPrivateLayers(target layer) error {
	var firstErr error
	for _, private := range []layer{heldLayer, hiddenLayer} {
		callerReplacesIt := private == target && e.refs[private] == e.visible
		if callerReplacesIt {
			continue
		}
		err := e.clear(private)
		if firstErr == nil {
			firstErr = err
		}
	}
	return firstErr
}

// recordHold reports that a change to the entry is about to be held, and records the version of the host's file that
// the change starts from. If the user edits the file while the change is held, the record reveals the edit, and
// `vivarium accept` refuses to overwrite the edit.
func (e *entry) recordHold() error {
	x := e.dir.export
	host := e.hostFile()
	path := e.hostPath()
	if x.onHold != nil {
		x.onHold(path)
	}
	if e.alreadyHeld || host == nil {
		return nil
	}

	name := quarantine.BaseName(path)
	_ = unix.Unlinkat(x.bases.fd, name, 0) // An earlier change may have left a record.
	// The record is a symbolic link whose target is the change time of the host's file.
	return unix.Symlinkat(strconv.FormatInt(host.ctime(), 10), x.bases.fd, name)
}

// create chooses the layer for a new file of some kind at the entry, and calls makeFile to make the file there.
func (e *entry) create(kind pathrule.Kind, makeFile func(target layer, dirFD int) error) error {
	return e.createAs(checkpoint.Change{Op: checkpoint.Create}, kind, makeFile)
}

// createAs is like create, but records the given change for undo, in place of a plain Create.
func (e *entry) createAs(
	change checkpoint.Change, kind pathrule.Kind, makeFile func(target layer, dirFD int) error,
) error {
	if e.visible != nil {
		return unix.EEXIST
	}
	target := e.layerFor(kind)
	dirFD, err := e.prepareFor(target)
	if err != nil {
		return err
	}

	err = e.record(target, change, func() error { return makeFile(target, dirFD) })
	if err != nil && e.deleted && target == heldLayer {
		_ = e.removeFromHost() // This puts back the held deletion that prepareFor cleared.
	}
	return err
}

func (e *entry) mkdir(mode uint32) error {
	err := e.create(pathrule.Directory, func(target layer, dirFD int) error {
		return unix.Mkdirat(dirFD, e.name, allowedMode(target, pathrule.Directory, mode))
	})
	if err != nil {
		return err
	}
	if !e.hostFile().isDir() {
		return nil
	}

	// The guest removed this directory earlier, but the deletion was only held, so the host still has the directory. Its
	// entries must not show in the new one.
	return e.forEachChild((*entry).removeFromHost)
}

// forEachChild calls visit for each entry that the guest sees in the directory at e, and stops at the first error.
func (e *entry) forEachChild(visit func(*entry) error) error {
	d, err := e.dir.export.openDir(e.path())
	if err != nil {
		return err
	}
	defer d.close()

	children, err := d.list()
	if err != nil {
		return err
	}
	for _, child := range children {
		if !isValidName(child.Name) {
			continue
		}
		if err := d.withEntry(child.Name, visit); err != nil {
			return err
		}
	}
	return nil
}

// removeFromHost takes the host's file out of the guest's view. It deletes the file if the
// guest may do that, and otherwise holds the deletion.
func (e *entry) removeFromHost() error {
	host := e.hostFile()
	if host == nil {
		return nil
	}
	if !e.mayChangeHost() {
		return e.holdDeletion(host)
	}

	flags := 0
	if host.isDir() {
		flags = unix.AT_REMOVEDIR
	}
	err := e.record(hostLayer, checkpoint.Change{Op: checkpoint.Remove}, func() error {
		return unix.Unlinkat(e.dir.refs[hostLayer].fd, e.name, flags)
	})
	if err == unix.ENOTEMPTY || err == unix.EEXIST {
		// The directory looks empty to the guest, but still has files on the host. Each of those files is hidden, or has a
		// held deletion.
		return e.holdDeletion(host)
	}
	return err
}

// holdDeletion puts a marker in the held layer that says that the guest has deleted the host's file.
func (e *entry) holdDeletion(host *fileRef) error {
	dirFD, dirErr := e.dir.ensureIn(heldLayer)
	recordErr := e.recordHold()
	if dirErr != nil {
		return dirErr
	}
	if recordErr != nil {
		return recordErr
	}
	return e.record(hostLayer, checkpoint.Change{Op: checkpoint.HoldDeletion}, func() error {
		return unix.Symlinkat(quarantine.DeletionMarker(host.ctime()), dirFD, e.name)
	})
}

// remove removes a file, or a directory that looks empty to the guest.
func (fs *fileSystem) remove(e *entry) error {
	if e.visible.isDir() {
		// Fail at the first child. A directory that cannot be listed (EACCES) may still be empty, so go on in that case.
		err := e.forEachChild(func(*entry) error { return unix.ENOTEMPTY })
		if err != nil && err != unix.EACCES {
			return err
		}
	}
	return fs.displace(e, func() error {
		if e.visible.layer == hiddenLayer {
			return e.clear(hiddenLayer)
		}
		return errors.Join(e.clear(heldLayer), e.clear(hiddenLayer), e.removeFromHost())
	})
}

// displace runs change, which may delete or replace the entry's file. The guest may have looked that file up a moment
// ago and be about to open it. So if the guest can no longer reach the file by a name, displace keeps a descriptor of
// the file in node.pinned.
func (fs *fileSystem) displace(e *entry, change func() error) error {
	if e.visible == nil {
		return change()
	}
	n := fs.byInode[e.visible.inode(e.dir.export)]
	// A protected file keeps its name on the host, and only disappears from the guest's view.
	staysOnHost := e.visible.layer == hostLayer && !e.mayChangeHost()
	// Count the links before the change. The history for undo may add a hard link of its own, and then the count does not
	// drop to zero when the last name is unlinked.
	wasLastName := e.visible.stat.Nlink == 1
	displaced, _ := e.visible.dup() // Without a descriptor, the change still goes ahead.

	err := change()
	if err != nil {
		displaced.close()
		return err
	}
	if n == nil { // The guest has not looked the file up.
		displaced.close()
		return nil
	}

	fs.unindexLocation(n)
	if displaced == nil {
		return nil
	}
	err = displaced.refresh()
	isUnreachable := displaced.stat.Nlink == 0 || wasLastName || staysOnHost
	if err == nil && isUnreachable {
		n.pin(displaced)
	} else {
		displaced.close()
	}
	return nil
}
