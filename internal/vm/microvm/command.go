package microvm

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"runtime"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/image/initramfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/vm/backend"
)

// This file works out the command that starts a hypervisor.

// These are the names in the working directory by which the hypervisor opens the files that it inherits.
const (
	kernelFile     = "kernel"
	initrdFile     = "initrd"
	diskFile       = "disk.img"
	imageFile      = "image.img"
	storeFile      = "store.img"
	supervisorFile = "supervisor.img"
	settingsFile   = "firecracker.json"
)

// guestContextID is the guest's vsock address. Each hypervisor has a vsock of its own, so the address need not be
// unique.
const guestContextID = 3

// A command describes how to start a hypervisor in its working directory.
type command struct {
	args []string
	// readOnlyDisks has the names of the read-only disks, in the order in which the guest sees them.
	readOnlyDisks []string
	// names[i] is the name under which files[i] appears in the working directory.
	names []string
	files []*os.File
}

// pass gives the hypervisor a file under a name in its working directory.
func (c *command) pass(name string, file *os.File) {
	c.names = append(c.names, name)
	c.files = append(c.files, file)
}

// linkFiles creates a symbolic link in dir for each passed file. A file may have no path of its own, so the link points
// to the descriptor that the hypervisor inherits.
func (c *command) linkFiles(dir string) error {
	const firstExtraFD = 3
	for i, name := range c.names {
		if err := os.Symlink(fmt.Sprint("/proc/self/fd/", firstExtraFD+i), filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	return nil
}

// newCommand returns the command for a guest. It adds the files that it opens to opened, which the caller must close.
func (b Backend) newCommand(spec backend.Spec, opened *fds.Files) (*command, error) {
	c := &command{}
	if err := c.passKernel(spec.Boot, opened); err != nil {
		return nil, err
	}
	if err := c.passReadOnlyDisks(spec.Boot, opened); err != nil {
		return nil, err
	}
	c.pass(diskFile, spec.Disk)

	if b.isFirecracker() {
		return c, c.configureFirecracker(spec, opened)
	}
	c.configureCloudHypervisor(spec)
	return c, nil
}

// passKernel passes the kernel and its initramfs.
func (c *command) passKernel(boot backend.Boot, opened *fds.Files) error {
	kernel, err := opened.Add(os.Open(boot.Kernel))
	if err != nil {
		return err
	}
	initrd, err := opened.Add(boot.OpenInitrd())
	if err != nil {
		return err
	}
	c.pass(kernelFile, kernel)
	c.pass(initrdFile, initrd)
	return nil
}

// passReadOnlyDisks passes the disks that hold the guest's system. The host image has none.
func (c *command) passReadOnlyDisks(boot backend.Boot, opened *fds.Files) error {
	if boot.ImageDisk != "" {
		image, err := opened.Add(os.Open(boot.ImageDisk))
		if err != nil {
			return err
		}
		c.passReadOnlyDisk(imageFile, image)
	}
	if boot.StoreDisk == "" {
		return nil
	}

	store, err := opened.Add(os.Open(boot.StoreDisk))
	if err != nil {
		return err
	}
	supervisor, err := opened.Add(initramfs.Disk(boot.Supervisor))
	if err != nil {
		return err
	}
	c.passReadOnlyDisk(storeFile, store)
	c.passReadOnlyDisk(supervisorFile, supervisor)
	return nil
}

func (c *command) passReadOnlyDisk(name string, disk *os.File) {
	c.pass(name, disk)
	c.readOnlyDisks = append(c.readOnlyDisks, name)
}

// kernelCmdline returns the kernel's parameters for a guest whose console is the given device.
func kernelCmdline(spec backend.Spec, console string) string {
	return fmt.Sprintf("console=%s quiet panic=-1 cryptomgr.notests %s %s", console, proto.VsockFlag, spec.Boot.Cmdline)
}

// configureCloudHypervisor sets cloud-hypervisor's arguments.
func (c *command) configureCloudHypervisor(spec backend.Spec) {
	console := "ttyS0"
	if runtime.GOARCH == "arm64" {
		console = "ttyAMA0"
	}
	args := []string{
		"--api-socket", "path=" + apiSocket,
		"--cpus", fmt.Sprintf("boot=%d", spec.CPUs),
		// The memory is shared, because the file server maps it too.
		"--memory", fmt.Sprintf("size=%dM,shared=on", spec.Memory/config.MiB),
		"--kernel", kernelFile,
		"--initramfs", initrdFile,
		"--cmdline", kernelCmdline(spec, console),
		"--serial", "tty",
		"--console", "off",
		"--vsock", fmt.Sprintf("cid=%d,socket=%s", guestContextID, vsockSocket),
		"--fs", fmt.Sprintf("tag=%s,socket=%s", proto.FilesTag, filesSocket),
	}
	if spec.Balloon {
		args = append(args, "--balloon", "size=0,free_page_reporting=on")
	}

	// Without image_type, cloud-hypervisor would guess the format from what the guest has written on the disk.
	args = append(args, "--disk")
	for _, name := range c.readOnlyDisks {
		args = append(args, "image_type=raw,readonly=on,path="+name)
	}
	args = append(args, "image_type=raw,path="+diskFile)
	c.args = args
}

// configureFirecracker passes Firecracker its settings, in the format of its --config-file.
func (c *command) configureFirecracker(spec backend.Spec, opened *fds.Files) error {
	type object = map[string]any
	// In its default mode, which it calls Unsafe, Firecracker ignores the guest's requests to sync.
	cache := "Writeback"
	if spec.Scratch {
		cache = "Unsafe"
	}
	var drives []object
	for i, name := range c.readOnlyDisks {
		id := fmt.Sprint("system", i)
		drives = append(drives, object{"drive_id": id, "path_on_host": name, "is_root_device": false, "is_read_only": true})
	}
	disk := object{"drive_id": "disk", "path_on_host": diskFile, "is_root_device": false, "cache_type": cache}
	drives = append(drives, disk)

	// Firecracker exits when the guest resets itself through the keyboard controller, which reboot=k selects.
	cmdline := "reboot=k i8042.noaux i8042.nokbd " + kernelCmdline(spec, "ttyS0")
	// Firecracker has no virtiofs, so a guest that needs the host's files must request them over vsock.
	if usesHostSoftware(spec.Boot) {
		cmdline = proto.FilesFlag + " " + cmdline
	}
	settings := object{
		"boot-source":    object{"kernel_image_path": kernelFile, "initrd_path": initrdFile, "boot_args": cmdline},
		"machine-config": object{"vcpu_count": spec.CPUs, "mem_size_mib": spec.Memory / config.MiB},
		"vsock":          object{"guest_cid": guestContextID, "uds_path": vsockSocket},
		"drives":         drives,
	}
	file, err := opened.Add(fds.MemoryFile("settings"))
	if err != nil {
		return err
	}
	c.pass(settingsFile, file)
	// PCI is enabled so that the guest can use the same drivers as on the other hypervisors.
	c.args = []string{"--no-api", "--enable-pci", "--level", "Warning", "--config-file", settingsFile}
	return json.NewEncoder(file).Encode(settings)
}
