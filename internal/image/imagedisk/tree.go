package imagedisk

import (
	"archive/tar"
	"errors"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// This file merges the entries of layers into one tree, by the rules of the OCI image specification.

// A whiteout, an entry whose name starts with whiteoutPrefix, deletes a file of the lower (earlier) layers. An entry
// named opaqueMarker deletes everything that the lower layers have in its directory.
const (
	whiteoutPrefix = ".wh."
	opaqueMarker   = ".wh..wh..opq"
)

const (
	maxNameLength = 255
	maxPathLength = 4095
	maxLinkHops   = 40
)

// An inode is one file of any type. Hard links are several entries with the same inode.
type inode struct {
	mode     uint16
	uid, gid uint32
	mtime    int64
	// block is the disk block at which the content starts. For a device file, block holds the device number instead.
	block uint32
	size  int64
	// xattrs holds the extended attributes, already in the disk's format.
	xattrs []byte
	// target is set for a symbolic link, and entries and parent are set for a directory.
	target  string
	entries map[string]entry
	parent  *inode

	// id and links are set when the tree is written.
	id    uint64
	links uint32
}

func (n *inode) isDir() bool { return n.mode&unix.S_IFMT == unix.S_IFDIR }

// An entry is one name in a directory.
type entry struct {
	*inode
	// layer is the number of the last layer that had this path, or a path below it.
	layer int
}

type tree struct {
	root *inode
	// layer is the number of the layer that is being applied.
	layer int
	// fileCount and textSize are the running totals that maxFiles and maxText limit.
	fileCount, textSize int
}

func newTree() *tree {
	root := newDirectory(nil)
	root.parent = root
	return &tree{root: root}
}

func newDirectory(parent *inode) *inode {
	return &inode{mode: unix.S_IFDIR | 0o755, entries: map[string]entry{}, parent: parent}
}

// fileTypes maps the types of tar entry that make a new file to the type bits of a mode.
var fileTypes = map[byte]uint16{
	tar.TypeReg:       unix.S_IFREG,
	tar.TypeGNUSparse: unix.S_IFREG,
	tar.TypeDir:       unix.S_IFDIR,
	tar.TypeSymlink:   unix.S_IFLNK,
	tar.TypeChar:      unix.S_IFCHR,
	tar.TypeBlock:     unix.S_IFBLK,
	tar.TypeFifo:      unix.S_IFIFO,
}

// apply changes the tree as one entry of a layer says. If the entry makes a file that has content, apply returns the
// file's inode, and the caller must set its block and size.
func (t *tree) apply(header *tar.Header) (*inode, error) {
	if len(header.Name) > maxPathLength || len(header.Linkname) > maxPathLength {
		return nil, errors.New("the path is too long")
	}
	if header.Typeflag == tar.TypeXGlobalHeader {
		return nil, nil
	}
	dirPath, name := path.Split(path.Clean("/" + header.Name))
	if name == "" {
		// The entry is the root directory. Its owner and mode are ignored, because they could lock the guest's user out.
		return nil, nil
	}
	const create = true
	dir, err := t.directory(dirPath, create)
	if err != nil {
		return nil, err
	}

	switch {
	case name == opaqueMarker:
		for sibling := range dir.entries {
			t.removeLower(dir, sibling)
		}
		return nil, nil
	case strings.HasPrefix(name, whiteoutPrefix):
		t.removeLower(dir, strings.TrimPrefix(name, whiteoutPrefix))
		return nil, nil
	case header.Typeflag == tar.TypeLink:
		return nil, t.addHardLink(dir, name, header.Linkname)
	default:
		return t.addFile(dir, name, header)
	}
}

// addFile makes a file of any type, in place of whatever has its name. If a directory replaces another directory, it
// keeps the old directory's entries. addFile returns an inode only if the file has content, as [tree.apply] does.
func (t *tree) addFile(dir *inode, name string, header *tar.Header) (*inode, error) {
	fileType, known := fileTypes[header.Typeflag]
	if !known {
		return nil, errors.New("the type of file is unknown")
	}
	xattrs, err := encodeXattrs(header.PAXRecords)
	if err != nil {
		return nil, err
	}

	file := &inode{}
	if fileType == unix.S_IFDIR {
		file = newDirectory(dir)
		if old, exists := dir.entries[name]; exists && old.isDir() {
			file = old.inode
		}
	}
	file.mode = fileType | uint16(header.Mode&0o7777)
	file.uid = uint32(header.Uid)
	file.gid = uint32(header.Gid)
	file.mtime = max(0, header.ModTime.Unix())
	file.xattrs = xattrs
	t.textSize += len(xattrs) + len(header.Linkname)
	if err := t.link(dir, name, file); err != nil {
		return nil, err
	}

	switch fileType {
	case unix.S_IFLNK:
		file.target = strings.Clone(header.Linkname)
		return file, nil
	case unix.S_IFREG:
		return file, nil
	case unix.S_IFCHR, unix.S_IFBLK:
		file.block = encodeDevice(header.Devmajor, header.Devminor)
	}
	return nil, nil
}

var errBadHardLink = errors.New("it is a hard link to a directory, or to a file that does not exist")

func (t *tree) addHardLink(dir *inode, name, target string) error {
	targetDirPath, targetName := path.Split(path.Clean("/" + target))
	const create = false
	targetDir, err := t.directory(targetDirPath, create)
	if err != nil {
		return errBadHardLink
	}
	existing, exists := targetDir.entries[targetName]
	if !exists || existing.isDir() {
		return errBadHardLink
	}
	return t.link(dir, name, existing.inode)
}

// link gives a file a name in a directory.
func (t *tree) link(dir *inode, name string, file *inode) error {
	if len(name) > maxNameLength {
		return errors.New("a name in the path is too long")
	}
	t.fileCount++
	t.textSize += len(name)
	if t.fileCount > maxFiles || t.textSize > maxText {
		return ErrTooLarge
	}
	// name is a substring of the whole path, so clone it to let the path be freed.
	dir.entries[strings.Clone(name)] = entry{inode: file, layer: t.layer}
	return nil
}

// directory returns the directory at an absolute path. It follows symbolic links as the guest would, so no path leads
// out of the tree. If create is true, it makes the missing directories. It then also marks each directory on the path
// as part of the current layer, so that a whiteout in this layer does not remove that directory.
func (t *tree) directory(dirPath string, create bool) (*inode, error) {
	dir := t.root
	names := strings.Split(dirPath, "/")
	for hops := 0; len(names) > 0; {
		name := names[0]
		names = names[1:]
		if name == "" || name == "." {
			continue
		}
		if name == ".." {
			dir = dir.parent
			continue
		}

		next, exists := dir.entries[name]
		isSymlink := exists && next.target != ""
		switch {
		case !exists && create:
			next = entry{inode: newDirectory(dir), layer: t.layer}
			if err := t.link(dir, name, next.inode); err != nil {
				return nil, err
			}
		case isSymlink && hops < maxLinkHops:
			hops++
			names = slices.Concat(strings.Split(next.target, "/"), names)
			if path.IsAbs(next.target) {
				dir = t.root
			}
			continue
		case !exists || !next.isDir():
			return nil, errors.New("a part of the path is not a directory")
		}

		if create && next.layer != t.layer {
			dir.entries[strings.Clone(name)] = entry{inode: next.inode, layer: t.layer}
		}
		dir = next.inode
	}
	return dir, nil
}

// removeLower removes what the lower layers have at a name. What the current layer has put there stays, because the
// order of the entries in a layer has no meaning.
func (t *tree) removeLower(dir *inode, name string) {
	existing, exists := dir.entries[name]
	if !exists {
		return
	}
	if existing.layer < t.layer {
		delete(dir.entries, name)
		return
	}
	for child := range existing.entries {
		t.removeLower(existing.inode, child)
	}
}
