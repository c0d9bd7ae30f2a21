// Package initramfs packs the supervisor, vivarium-guest, which is vivarium's own program inside a guest. It packs the
// supervisor as an initramfs for the image "host", as a disk for the image "nixos", and as plain files for a container.
package initramfs

import (
	"archive/tar"
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
)

// Cmdline holds the kernel parameters that start the supervisor in an archive from [Build].
const Cmdline = "rdinit=" + proto.BinDir + "/start LD_LIBRARY_PATH=" + proto.BinDir

// Build returns an in-memory initramfs that holds the supervisor and kernel modules. supervisor is the path of the
// binary, and each element of modules is a group of paths. The supervisor loads the groups concurrently, and the
// modules of each group in order.
func Build(supervisor string, modules [][]string) (*os.File, error) {
	members, err := supervisorMembers(supervisor)
	if err != nil {
		return nil, err
	}

	for listIndex, files := range modules {
		for i, file := range files {
			guestPath := fmt.Sprintf("%s/%d/%02d-%s", proto.BootModulesDir, listIndex, i, filepath.Base(file))
			members = append(members, member{path: guestPath, hostPath: file})
		}
	}
	return inMemory("initramfs", func(w io.Writer) error { return writeCPIO(w, members) })
}

// Disk returns an in-memory disk image that holds the supervisor as a tar archive.
func Disk(supervisor string) (*os.File, error) {
	members, err := supervisorMembers(supervisor)
	if err != nil {
		return nil, err
	}
	return inMemory("supervisor", func(w io.Writer) error { return writeTar(w, members) })
}

// Files holds the content of the supervisor's files, keyed by their paths in a guest.
type Files map[string][]byte

// Read returns the files that a guest needs in order to start the supervisor.
func Read(supervisor string) (Files, error) {
	members, err := supervisorMembers(supervisor)
	if err != nil {
		return nil, err
	}

	files := Files{}
	for _, m := range members {
		content, err := m.content()
		if err != nil {
			return nil, err
		}
		files[m.path] = content
	}
	return files, nil
}

// Write writes each file at its guest path, so the caller must be in a mount namespace that is set up for the guest.
func (f Files) Write() error {
	err := os.MkdirAll(proto.BinDir, 0o755)
	for path, content := range f {
		err = errors.Join(err, os.WriteFile(path, content, 0o755))
	}
	return err
}

// inMemory returns a memory-backed file whose content comes from write.
func inMemory(name string, write func(io.Writer) error) (*os.File, error) {
	file, err := fds.MemoryFile(name)
	if err != nil {
		return nil, err
	}

	buffered := bufio.NewWriter(file)
	if err := errors.Join(write(buffered), buffered.Flush()); err != nil {
		_ = file.Close()
		return nil, fmt.Errorf("packing the supervisor: %w", err)
	}
	return file, nil
}

func writeTar(w io.Writer, members []member) error {
	archive := tar.NewWriter(w)
	for _, m := range members {
		content, err := m.content()
		if err != nil {
			return err
		}
		name := m.path[1:] // without the leading "/"
		header := &tar.Header{Name: name, Mode: 0o755, Size: int64(len(content)), ModTime: time.Unix(1, 0)}
		if err := archive.WriteHeader(header); err != nil {
			return err
		}
		if _, err := archive.Write(content); err != nil {
			return err
		}
	}
	if err := archive.Close(); err != nil {
		return err
	}

	// The guest's tar reads whole records of 20 blocks, so pad the disk with one more record.
	const recordSize = 20 * 512
	_, err := w.Write(make([]byte, recordSize))
	return err
}
