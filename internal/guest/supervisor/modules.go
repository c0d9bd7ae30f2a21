package supervisor

import (
	"bytes"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// A moduleLoader loads the kernel modules of the initramfs in the background. If the guest has no such modules,
// root.Wait and rest.Wait return at once.
type moduleLoader struct {
	// root loads the first subdirectory of [proto.BootModulesDir], which has the drivers for the root file system.
	root errgroup.Group
	// rest loads the other subdirectories, which have the modules for the network.
	rest errgroup.Group
}

// startLoadingModules loads each subdirectory of [proto.BootModulesDir] in a goroutine of its own.
func startLoadingModules() *moduleLoader {
	loader := &moduleLoader{}
	dirs, _ := filepath.Glob(proto.BootModulesDir + "/*") // Glob fails only for a bad pattern.
	for i, dir := range dirs {
		// Open the files now. By the time that they are loaded, the supervisor may have switched from the initramfs to
		// another root.
		paths, _ := filepath.Glob(dir + "/*")
		var files []*os.File
		for _, path := range paths {
			file, _ := os.Open(path) // If this fails, loadModule reports the nil file.
			files = append(files, file)
		}

		group := &loader.rest
		if i == 0 {
			group = &loader.root
		}
		group.Go(func() error { return loadModules(paths, files) })
	}
	_ = os.RemoveAll(proto.BootModulesDir) // Removing the files only frees memory, so a failure does no harm.
	return loader
}

// loadModules loads the files in order, and stops at the first failure. The paths name the files in errors.
func loadModules(paths []string, files []*os.File) error {
	for i, file := range files {
		if err := loadModule(file); err != nil {
			err = fmt.Errorf("loading kernel module %s: %w", filepath.Base(paths[i]), err)
			// setUp reports the error to the host, but the control channel may depend on this very module. So log it too.
			log.Print(err)
			return err
		}
	}
	return nil
}

// loadModule loads one kernel module, and closes its file.
func loadModule(file *os.File) error {
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	image, err := unix.Mmap(int(file.Fd()), 0, int(info.Size()), unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_POPULATE)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Munmap(image) }()

	// First try to load the module with its signature marker removed, so that the kernel treats it as unsigned. Checking a
	// signature is slow in emulation, and protects nothing if the kernel would also load the module unsigned.
	unsigned := bytes.TrimSuffix(image, []byte("~Module signature appended~\n"))
	err = unix.InitModule(unsigned, "")
	if err == unix.EKEYREJECTED || err == unix.EPERM {
		err = unix.InitModule(image, "")
	}

	// Two errors are harmless. EEXIST means that the module is already loaded, and ENODEV means that the module drives a
	// CPU feature that this guest lacks.
	if err == unix.EEXIST || err == unix.ENODEV {
		return nil
	}
	return err
}
