package hostimage

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// In a guest that boots a container image, the host's commands must load the host's libraries, not the image's. This
// file makes a dynamic loader for them: a copy of the host's glibc loader, patched to read a separate library cache.
// That cache lists the host's libraries where the guest sees them, below [proto.HostRoot].

// Binaries are patched in place, so each replacement path must be no longer than the path that it replaces.
const (
	// guestLoader replaces the path from findLoader in the host's executables.
	guestLoader = proto.HostRoot + "/ld.so"

	// guestCache replaces hostCache in the loader.
	hostCache  = "/etc/ld.so.cache"
	guestCache = "/etc/ld.vivarium"

	// The image's list of libraries to preload is not meant for the host's commands. So noPreloadList, a file that does
	// not exist, replaces preloadList in the loader.
	preloadList   = "/etc/ld.so.preload"
	noPreloadList = "/etc/ld.no.preload"
)

// findLoader returns the path by which the host's executables name their dynamic loader.
func findLoader() (string, error) {
	path := "/lib64/ld-linux-x86-64.so.2"
	if runtime.GOARCH == "arm64" {
		path = "/lib/ld-linux-aarch64.so.1"
	}
	if !exists(path) || !exists(hostCache) || !inSystem(hostfs.Resolve("/bin/sh")) {
		err := errors.New("a guest borrows commands from the host's /usr and glibc, and this host has no such system")
		return "", hint.Wrap(err, `use image = "nixos"`)
	}
	return path, nil
}

// AddLoader gives the guest the dynamic loader for the host's commands. A layout from [ForContainerImage] needs that
// loader. The loader's files come first among the layout's files.
func (l *Layout) AddLoader(ctx context.Context) error {
	hostLoader, err := findLoader()
	if err != nil {
		return err
	}
	loaderKey, loaderErr := hostfs.FileKey(hostLoader)
	cacheKey, cacheErr := hostfs.FileKey(hostCache)
	dir, dirErr := hostfs.CacheDir("unpacked", hostfs.Key("loader", loaderKey, cacheKey))
	if err := errors.Join(loaderErr, cacheErr, dirErr); err != nil {
		return err
	}
	err = hostfs.MakeOnce(ctx, dir, func(scratch string) error { return writeLoader(scratch, hostLoader) })
	if err != nil {
		return fmt.Errorf("preparing the host's commands for the guest: %w", err)
	}

	// The guest copies the loader and its cache out of the export, so that `vivarium gc` may remove the exported directory
	// while the guest runs.
	const name = "loader"
	l.Exports = append(l.Exports, proto.Export{Name: name, Path: hostfs.Resolve(dir)})
	l.Files = slices.Concat([]proto.File{
		{Path: guestLoader, CopyOf: proto.FilesDir + "/" + name + "/loader", Mode: 0o755},
		{Path: guestCache, CopyOf: proto.FilesDir + "/" + name + "/cache", Mode: 0o644},
	}, l.Files)
	return nil
}

func writeLoader(dir, hostLoader string) error {
	loader, err := os.ReadFile(hostLoader)
	if err != nil {
		return err
	}
	if !bytes.Contains(loader, []byte(hostCache+"\x00")) {
		return fmt.Errorf("%s does not use %s", hostLoader, hostCache)
	}
	loader = bytes.ReplaceAll(loader, []byte(hostCache+"\x00"), []byte(guestCache+"\x00"))
	loader = bytes.ReplaceAll(loader, []byte(preloadList+"\x00"), []byte(noPreloadList+"\x00"))

	cache, err := os.ReadFile(hostCache)
	if err != nil {
		return err
	}
	cache, err = relocateCache(cache, libraryInGuest)
	if err != nil {
		return err
	}
	return errors.Join(hostfs.WriteFile(dir+"/loader", loader), hostfs.WriteFile(dir+"/cache", cache))
}

// libraryInGuest returns the guest's path of a library of the host. A symbolic link to another directory is resolved
// here, because in the guest an absolute link would lead into the container image. A link within the library's own
// directory is kept, because it stays valid when the host is upgraded.
func libraryInGuest(hostPath string) string {
	target, err := os.Readlink(hostPath)
	linksToOtherDir := err == nil && target != filepath.Base(target)
	if linksToOtherDir {
		return proto.HostRoot + hostfs.Resolve(hostPath)
	}
	return proto.HostRoot + filepath.Join(hostfs.Resolve(filepath.Dir(hostPath)), filepath.Base(hostPath))
}

// relocateCache returns a copy of an ld.so.cache in which move has changed the path of each library.
// The format is struct cache_file_new in glibc's dl-cache.h.
func relocateCache(cache []byte, move func(string) string) ([]byte, error) {
	const (
		magic      = "glibc-ld.so.cache1.1"
		headerSize = 48
		entrySize  = 24
		// pathField is the position, within an entry, of the field that points to the library's path. That field holds an
		// offset from the start of the header.
		pathField = 8
	)
	errFormat := errors.New(hostCache + " has an unknown format")

	// Before glibc 2.32, a cache starts with a table in an older format, which the loader does not need.
	start := bytes.Index(cache, []byte(magic))
	if start < 0 || len(cache) < start+headerSize {
		return nil, errFormat
	}
	original := cache[start:]
	count := int(binary.NativeEndian.Uint32(original[len(magic):])) // The number of entries follows the magic string.
	if len(original) < headerSize+count*entrySize {
		return nil, errFormat
	}

	// Append each new path to the end of the cache, and point the library's entry at it.
	relocated := bytes.Clone(original)
	for i := range count {
		field := headerSize + i*entrySize + pathField
		offset := int(binary.NativeEndian.Uint32(original[field:]))
		if offset >= len(original) {
			return nil, errFormat
		}
		path, _, _ := bytes.Cut(original[offset:], []byte{0})
		binary.NativeEndian.PutUint32(relocated[field:], uint32(len(relocated)))
		relocated = append(relocated, move(string(path))+"\x00"...)
	}
	return relocated, nil
}
