//go:build linux

package fileserver

import (
	"slices"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
)

// This file answers the requests that open and list directories.

func (fs *fileSystem) OpenDir(cancel <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	if in.NodeId == fuse.FUSE_ROOT_ID {
		return fuse.EACCES // The guest is told the names of its exports, and has no need to list them.
	}
	return fs.Open(cancel, in, out)
}

func (fs *fileSystem) ReleaseDir(in *fuse.ReleaseIn) { fs.Release(nil, in) }

func (fs *fileSystem) FsyncDir(cancel <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	return fs.Fsync(cancel, in)
}

func (fs *fileSystem) ReadDir(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return fs.readDir(in, func(_ *node, _ *directory, listed fuse.DirEntry) bool {
		return out.AddDirEntry(listed)
	})
}

func (fs *fileSystem) ReadDirPlus(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return fs.readDir(in, func(parent *node, d *directory, listed fuse.DirEntry) bool {
		entryOut := out.AddDirLookupEntry(listed)
		if entryOut == nil {
			return false
		}
		if isValidName(listed.Name) {
			// If this fails, the entry has no attributes. Such a reply is valid, and the guest then asks for the attributes.
			_ = fs.registerEntry(parent, d, listed.Name, entryOut)
		}
		return true
	})
}

// readDir passes a directory's entries to add, from the request's offset on, until add reports that the reply is full.
// The entries come from a listing that was made when the guest last read from offset zero.
func (fs *fileSystem) readDir(in *fuse.ReadIn, add func(*node, *directory, fuse.DirEntry) bool) fuse.Status {
	return fs.locked(&in.InHeader, func() error {
		h := fs.handles[in.Fh]
		if h == nil {
			return unix.EBADF
		}
		if h.listing != nil && in.Offset >= uint64(len(h.listing)) {
			return nil
		}

		// Open the directory by its path, so that the listing stops if the host has moved the directory out of the export.
		parent, d, err := fs.openDirNode(h.node.id, toRead)
		if err != nil {
			return err
		}
		defer d.close()
		if in.Offset == 0 || h.listing == nil {
			if err := fs.reloadListing(h, d); err != nil {
				return err
			}
		}

		for i := in.Offset; i < uint64(len(h.listing)); i++ {
			listed := h.listing[i]
			listed.Ino = fs.guestInodeNumber(parent.Device, listed.Ino)
			listed.Off = i + 1 // the offset at which the guest continues after this entry
			if !add(parent, d, listed) {
				break
			}
		}
		return nil
	})
}

// reloadListing replaces a handle's listing with the current entries of d, unless all listings together are too big.
func (fs *fileSystem) reloadListing(h *handle, d *directory) error {
	fs.listedEntries -= len(h.listing)
	h.listing = nil
	const maxListedEntries = maxNodes
	if fs.listedEntries >= maxListedEntries {
		return unix.ENOMEM
	}

	listing, err := d.list()
	if err != nil {
		return err
	}
	h.listing = listing
	fs.listedEntries += len(listing)
	return nil
}

// list returns the entries that the guest sees in the directory, including "." and "..".
func (d *directory) list() ([]fuse.DirEntry, error) {
	var listings [numLayers][]fuse.DirEntry
	var privateNames []string // the names in the held and the hidden layer
	isPrivate := map[string]bool{}
	for l := range numLayers {
		listing, err := d.refs[l].list()
		if err != nil {
			return nil, err
		}
		listings[l] = listing
		if l == hostLayer {
			continue
		}
		for _, listed := range listing {
			if isValidName(listed.Name) && !isPrivate[listed.Name] {
				isPrivate[listed.Name] = true
				privateNames = append(privateNames, listed.Name)
			}
		}
	}

	// If the held or the hidden layer has a name, the listings alone cannot tell what the guest sees there. So such names
	// are left out here, and appendVisible opens each of them to decide.
	mainListing := listings[d.visible().layer]
	entries := slices.DeleteFunc(mainListing, func(listed fuse.DirEntry) bool {
		if !isValidName(listed.Name) { // Keep "." and "..".
			return false
		}
		if isPrivate[listed.Name] || d.excludes(listed.Name) {
			return true
		}
		return d.state.Step(listed.Name, kindOf(listed.Mode)).Class() == pathrule.Hidden
	})
	return d.appendVisible(entries, privateNames)
}

// appendVisible appends an entry for each name in names, unless the guest sees no file under that name.
func (d *directory) appendVisible(entries []fuse.DirEntry, names []string) ([]fuse.DirEntry, error) {
	for _, name := range names {
		err := d.withEntry(name, func(e *entry) error {
			if e.visible != nil {
				stat := &e.visible.stat
				entries = append(entries, fuse.DirEntry{Name: name, Mode: uint32(stat.Mode), Ino: stat.Ino})
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	return entries, nil
}

// list returns the entries of the directory r in its own layer, each with its type. A nil r has no entries.
func (r *fileRef) list() ([]fuse.DirEntry, error) {
	if r == nil {
		return nil, nil
	}
	dirFD, err := unix.Open(r.procPath(), unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(dirFD)

	var entries []fuse.DirEntry
	var buffer [16 << 10]byte
	for {
		size, err := unix.Getdents(dirFD, buffer[:])
		if err != nil {
			return entries, err
		}
		if size == 0 {
			return entries, nil
		}
		for rest := buffer[:size]; len(rest) > 0; {
			var listed fuse.DirEntry
			length := listed.Parse(rest)
			rest = rest[length:]
			if listed.Mode == 0 { // Not every file system lists types.
				listed.Mode = modeAt(dirFD, listed.Name)
			}
			entries = append(entries, listed)
		}
	}
}

// modeAt returns the mode of a file in a directory, or zero if the mode cannot be read.
func modeAt(dirFD int, name string) uint32 {
	var stat unix.Stat_t
	if err := unix.Fstatat(dirFD, name, &stat, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return 0
	}
	return stat.Mode
}
