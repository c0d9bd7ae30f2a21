package kernel

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// Essential lists the drivers without which a guest cannot be set up.
var Essential = []string{
	"virtio_pci", "virtio_console", "virtio_blk", "ext4", "virtiofs", "overlay", "virtio_net", "nf_tables",
}

// index maps each module's name to its line in modules.dep. A module that is built in maps to "".
func (k Kernel) index() (map[string]string, error) {
	index := map[string]string{}
	for _, table := range []string{"modules.builtin", "modules.dep"} {
		content, err := os.ReadFile(filepath.Join(k.Modules, table))
		if err != nil {
			return nil, err
		}
		for line := range strings.Lines(string(content)) {
			// A line of modules.dep is "MODULE: DEPENDENCY...". A line of modules.builtin has no colon.
			path, _, loadable := strings.Cut(strings.TrimSpace(line), ":")
			if !loadable {
				line = ""
			}
			index[moduleName(path)] = line
		}
	}
	return index, nil
}

// moduleName returns the name of the module in a file, such as "nf_tables" for kernel/net/nf-tables.ko.xz.
func moduleName(path string) string {
	name, _, _ := strings.Cut(filepath.Base(path), ".ko")
	return strings.ReplaceAll(name, "-", "_")
}

// Unpacked decompresses modules into the cache. For each list of module names, it returns the files of those modules
// and of their dependencies, in the order in which to load them. Built-in and unknown modules are left out.
func (k Kernel) Unpacked(ctx context.Context, lists ...[]string) ([][]string, error) {
	index, err := k.index()
	if err != nil {
		return nil, err
	}
	dir, err := unpackedDir(k.Image)
	if err != nil {
		return nil, err
	}

	unpacked := make([][]string, len(lists))
	for i, names := range lists {
		for _, file := range loadOrder(index, names) {
			path := filepath.Join(dir, moduleName(file)+".ko")
			if slices.Contains(unpacked[i], path) {
				continue
			}
			err := hostfs.MakeOnce(ctx, path, func(scratch string) error {
				return unpackModule(filepath.Join(k.Modules, file), scratch)
			})
			if err != nil {
				return nil, fmt.Errorf("unpacking kernel module %s: %w", file, err)
			}
			unpacked[i] = append(unpacked[i], path)
		}
	}
	return unpacked, nil
}

// loadOrder returns the files of the named modules, each after the files that it depends on. A file may be repeated.
func loadOrder(index map[string]string, names []string) []string {
	var ordered []string
	for _, name := range names {
		// A line of modules.dep is "MODULE: DEPENDENCY...", and its files must be loaded from right to left.
		files := strings.Fields(strings.Replace(index[name], ":", " ", 1))
		slices.Reverse(files)
		ordered = append(ordered, files...)
	}
	return ordered
}

// unpackModule copies a module's file, and decompresses it unless its name ends in ".ko".
func unpackModule(from, to string) error {
	module, err := os.ReadFile(from)
	if err != nil {
		return err
	}

	if !strings.HasSuffix(from, ".ko") {
		module, err = decompress(module)
		if err != nil {
			return err
		}
	}
	return hostfs.WriteFile(to, module)
}

// Require returns an error if the kernel lacks a driver. neededFor says what the driver is for.
func (k Kernel) Require(driver, neededFor string) error {
	index, err := k.index()
	if err != nil {
		return err
	}
	if _, found := index[driver]; found {
		return nil
	}
	return hint.Wrap(fmt.Errorf("the kernel %s has no %s driver, which %s needs", k.Image, driver, neededFor),
		"install the package with the rest of this kernel's modules, or name another kernel in VIVARIUM_KERNEL")
}
