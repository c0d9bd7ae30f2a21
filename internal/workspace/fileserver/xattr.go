//go:build linux

package fileserver

import (
	"slices"
	"strings"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
)

// This file serves extended attributes. Only the names that start with "user." are served, because the other attributes
// hold capabilities, security labels and access lists that the host's kernel obeys.

// maxXattrSize is Linux's limit on the size of one value, and on the size of a list of names.
const maxXattrSize = 64 << 10

// checkXattrName fails for an attribute that the guest may neither read nor write. The error is EOPNOTSUPP, because on
// that error a tool that copies files carries on without the attribute.
func checkXattrName(name string) error {
	// Under these prefixes, vivarium, container engines, overlay file systems and rsync
	// store a file's owner, mode or location.
	reservedPrefixes := []string{
		"user.vivarium.",
		"user.containers.",
		"user.rootlesscontainers",
		"user.overlay.",
		"user.fuseoverlayfs.",
		"user.virtiofs.",
		"user.rsync.",
	}
	lowerName := strings.ToLower(name) // Some file systems ignore case.
	for _, prefix := range reservedPrefixes {
		if strings.HasPrefix(lowerName, prefix) {
			return unix.EOPNOTSUPP
		}
	}
	if !strings.HasPrefix(name, "user.") {
		return unix.EOPNOTSUPP
	}
	return nil
}

// xattrNames lists a file's extended attributes, except for the names that checkXattrName refuses.
func (r *fileRef) xattrNames() ([]string, error) {
	size, err := unix.Listxattr(r.procPath(), nil)
	if err != nil || size == 0 {
		return nil, err
	}

	list := make([]byte, maxXattrSize)
	size, err = unix.Listxattr(r.procPath(), list)
	if err != nil {
		return nil, err
	}
	names := strings.Split(string(list[:size]), "\x00")
	return slices.DeleteFunc(names, func(name string) bool { return checkXattrName(name) != nil }), nil
}

// copyXattrs copies the extended attributes that the guest is allowed to see. Like mv, it skips any attribute that the
// target's file system cannot store.
func copyXattrs(from, to *fileRef) {
	names, _ := from.xattrNames()
	for _, name := range names {
		value := make([]byte, maxXattrSize)
		size, err := unix.Getxattr(from.procPath(), name, value)
		if err != nil {
			continue
		}
		_ = unix.Setxattr(to.procPath(), name, value[:size], 0)
	}
}

// withXattrFile runs an operation on the file that has the extended attributes of the request's node.
func (fs *fileSystem) withXattrFile(header *fuse.InHeader, want intent, operation func(*fileRef) error) fuse.Status {
	if header.NodeId == fuse.FUSE_ROOT_ID {
		return fuse.ENOTSUP
	}
	return fs.locked(header, func() error {
		n, err := fs.nodeByID(header.NodeId, want)
		if err != nil {
			return err
		}
		// Exports that are not live hold the host's system files, whose attributes the guest has no use for.
		if !n.export.Live {
			return unix.EOPNOTSUPP
		}
		if n.kind != pathrule.File && n.kind != pathrule.Directory {
			return unix.EOPNOTSUPP
		}

		if want == toWrite {
			fs.expectOwnChange(n.name)
		}
		r, err := fs.resolve(header.Pid, n, want)
		if err != nil {
			return err
		}
		if r == nil { // resolve returns nil for a write to a protected directory of the host.
			return unix.EOPNOTSUPP
		}
		defer r.close()
		if want == toRead {
			return operation(r)
		}
		return n.changeAttributes(r, func() error { return operation(r) })
	})
}

func (fs *fileSystem) GetXAttr(
	_ <-chan struct{}, header *fuse.InHeader, name string, buffer []byte,
) (uint32, fuse.Status) {
	if err := checkXattrName(name); err != nil {
		return 0, toStatus(err)
	}
	var size int
	status := fs.withXattrFile(header, toRead, func(r *fileRef) error {
		var err error
		size, err = unix.Getxattr(r.procPath(), name, buffer)
		return err
	})
	return uint32(max(size, 0)), status
}

func (fs *fileSystem) ListXAttr(_ <-chan struct{}, header *fuse.InHeader, buffer []byte) (uint32, fuse.Status) {
	var names []string
	status := fs.withXattrFile(header, toRead, func(r *fileRef) error {
		var err error
		names, err = r.xattrNames()
		return err
	})
	if !status.Ok() && status != fuse.ENOTSUP { // A file that can have no attributes has an empty list.
		return 0, status
	}

	var list []byte
	for _, name := range names {
		list = append(list, name+"\x00"...)
	}
	if len(list) > len(buffer) {
		// go-fuse turns this error into a success if the guest asked only for the size.
		return uint32(len(list)), fuse.ERANGE
	}
	return uint32(copy(buffer, list)), fuse.OK
}

func (fs *fileSystem) SetXAttr(_ <-chan struct{}, in *fuse.SetXAttrIn, name string, value []byte) fuse.Status {
	if err := checkXattrName(name); err != nil {
		return toStatus(err)
	}
	flags := int(in.Flags & (unix.XATTR_CREATE | unix.XATTR_REPLACE))
	return fs.withXattrFile(&in.InHeader, toWrite, func(r *fileRef) error {
		return unix.Setxattr(r.procPath(), name, value, flags)
	})
}

func (fs *fileSystem) RemoveXAttr(_ <-chan struct{}, header *fuse.InHeader, name string) fuse.Status {
	if err := checkXattrName(name); err != nil {
		return toStatus(err)
	}
	return fs.withXattrFile(header, toWrite, func(r *fileRef) error { return unix.Removexattr(r.procPath(), name) })
}
