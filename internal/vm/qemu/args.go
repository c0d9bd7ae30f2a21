package qemu

import (
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/vm/backend"
)

// A commandLine holds QEMU's arguments and the files that they refer to. Every file and socket is passed as a
// descriptor, so QEMU never parses a path or any other text of the user's, and no socket is left in the file system.
type commandLine struct {
	args     []string
	files    []*os.File
	emulated bool
}

func (c *commandLine) add(args ...string) { c.args = append(c.args, args...) }

// fd passes a file to QEMU, and returns the number that its descriptor will have there.
func (c *commandLine) fd(file *os.File) string {
	const firstExtraFD = 3
	c.files = append(c.files, file)
	return strconv.Itoa(firstExtraFD + len(c.files) - 1)
}

// path passes a file to QEMU, and returns the path by which QEMU can open it.
func (c *commandLine) path(file *os.File) string { return "/proc/self/fd/" + c.fd(file) }

func (c *commandLine) chardev(id string, socket *os.File) {
	c.add("-chardev", "socket,id="+id+",fd="+c.fd(socket))
}

// device adds a virtio device with no legacy interface and no boot ROM.
func (c *commandLine) device(description string) {
	// In emulation, a virtio notification can be lost: QEMU runs the guest's CPUs in a single thread, and the guest's
	// memory barriers then have no effect on QEMU's other threads. The next notification normally makes up for the loss.
	// Virtio's event indexes would suppress that next notification, so they are turned off.
	if c.emulated {
		description += ",event_idx=off"
	}
	c.add("-device", description+",disable-legacy=on,romfile=")
}

func (c *commandLine) disk(name string, image *os.File, options string) {
	c.add("-drive", fmt.Sprintf("if=none,id=%s,file=%s,%s", name, c.path(image), options))
	c.device(fmt.Sprintf("virtio-blk-pci,drive=%s,num-queues=1,serial=%[1]s", name))
}

// filesQueueSize is the number of entries in each queue of the virtiofs device.
const filesQueueSize = 1024

// MachineArgs returns the arguments for a bare machine with its console on the first serial port, and the kernel
// parameters that go with them. memoryPath names the file that holds the guest's memory, or is empty for a memfd.
func MachineArgs(accel Accel, cpus int, memoryMiB int64, memoryPath string) (args []string, cmdline string) {
	memory := "memory-backend-memfd"
	if memoryPath != "" {
		memory = "memory-backend-file,mem-path=" + memoryPath
	}

	machine := "q35,sata=off,smbus=off,smm=off,vmport=off"
	cpu := "host"
	accelerator := string(accel)
	cmdline = "console=ttyS0 8250.nr_uarts=1 no_timer_check i8042.nokbd i8042.noaux"
	if accel == TCG {
		// These features make up x86-64-v2, which Claude Code needs. More features would slow the emulation down.
		cpu = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+aes,+pclmulqdq,+smep,+smap,+rdrand"
		// All CPUs are emulated in one thread. With a thread for each CPU, a guest on QEMU 7.2 can run a stale copy of code
		// that its kernel has just patched, and panic.
		accelerator += ",tb-size=256,thread=single"
		// An emulated CPU runs too unevenly for the kernel to calibrate its clock, so the kernel is told the rate.
		cmdline += fmt.Sprintf(" tsc_early_khz=%d tsc=reliable", counterKHz())
	}
	if runtime.GOARCH == "arm64" { // The values above are for x86. Only accelerator carries over.
		machine = "virt,gic-version=max"
		cpu = "max"
		cmdline = "console=ttyAMA0"
	}

	return []string{
		"-nodefaults", "-no-user-config", "-display", "none", "-no-reboot",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
		"-machine", machine + ",memory-backend=ram", "-accel", accelerator, "-cpu", cpu,
		"-smp", strconv.Itoa(cpus), "-m", fmt.Sprintf("%dM", memoryMiB),
		// The memory is shared, because the file server maps it too.
		"-object", fmt.Sprintf("%s,id=ram,size=%dM,share=on", memory, memoryMiB),
	}, cmdline + " quiet panic=-1 cryptomgr.notests"
}

// childFiles are the files and the ends of sockets that QEMU inherits. A field is nil if the guest does not need it.
type childFiles struct {
	kernel, initrd, store, supervisor, image  *os.File
	virtiofs, console, monitor, serial, vsock *os.File
	// contextID is the guest's address on the vsock device.
	contextID uint32
}

// newCommandLine returns the command line for a guest. [Backend.Key] hashes the arguments, so reordering them
// invalidates the cached snapshots.
func newCommandLine(spec backend.Spec, child childFiles) *commandLine {
	c := &commandLine{emulated: Accel(spec.Boot.Accel) == TCG}
	c.addMachine(spec, child)
	c.addChannels(child)
	c.addDisks(spec, child)
	if spec.Balloon {
		c.device("virtio-balloon-pci,free-page-reporting=on")
	}
	c.addFileSharing(spec, child)
	c.addNetwork(spec)
	return c
}

// addMachine adds the CPUs, the memory, the kernel and the initrd.
func (c *commandLine) addMachine(spec backend.Spec, child childFiles) {
	memoryPath := ""
	if spec.RAM != nil {
		memoryPath = c.path(spec.RAM)
	}
	args, cmdline := MachineArgs(Accel(spec.Boot.Accel), spec.CPUs, int64(spec.Memory/config.MiB), memoryPath)
	c.add(args...)
	if spec.Incoming {
		c.add("-incoming", "defer")
	}

	if child.vsock != nil {
		cmdline += " " + proto.VsockFlag
	}
	if spec.Portable {
		cmdline += " " + proto.SettleFlag
	}
	c.add("-kernel", c.path(child.kernel), "-append", strings.TrimSpace(cmdline+" "+spec.Boot.Cmdline))
	if child.initrd != nil {
		c.add("-initrd", c.path(child.initrd))
	}
}

// addChannels adds the console, QEMU's monitor, and the control channel to the supervisor.
func (c *commandLine) addChannels(child childFiles) {
	c.chardev("console", child.console)
	c.chardev("monitor", child.monitor)
	c.add("-serial", "chardev:console", "-mon", "chardev=monitor,mode=control")

	if child.vsock != nil {
		c.device(fmt.Sprintf("vhost-vsock-pci,guest-cid=%d,vhostfd=%s", child.contextID, c.fd(child.vsock)))
		return
	}
	c.chardev("control", child.serial)
	c.device("virtio-serial-pci,max_ports=2")
	c.add("-device", "virtserialport,chardev=control,name="+proto.PortName)
}

func (c *commandLine) addDisks(spec backend.Spec, child childFiles) {
	const readOnly = "format=raw,readonly=on,file.locking=off"
	if spec.Boot.StoreDisk != "" {
		c.disk("nix-store", child.store, readOnly)
		c.disk("vivarium-guest", child.supervisor, readOnly)
	}
	if spec.Boot.ImageDisk != "" {
		c.disk("vivarium-image", child.image, readOnly)
	}
	if spec.Disk == nil {
		return
	}

	options := "format=raw"
	if spec.BaseDisk != nil {
		options = "format=qcow2,backing.driver=raw,backing.file.locking=off,backing.file.filename=" + c.path(spec.BaseDisk)
	}
	options += ",discard=unmap"
	if spec.Scratch {
		options += ",cache=unsafe"
	}
	c.disk("vivarium-disk", spec.Disk, options)
}

// addFileSharing adds the virtiofs device. QEMU cannot save that device, so if the guest may be saved
// ([backend.Spec.Portable]), it gets only an empty PCIe port. [vm.Restore] later plugs the device into that port.
func (c *commandLine) addFileSharing(spec backend.Spec, child childFiles) {
	if spec.Files != nil {
		c.chardev("files", child.virtiofs)
	}

	switch {
	case spec.Portable:
		c.add("-device", "pcie-root-port,chassis=1,id="+filesPort)
	case spec.Files != nil:
		c.add("-device", fmt.Sprintf("vhost-user-fs-pci,chardev=files,queue-size=%d,tag=%s", filesQueueSize, proto.FilesTag))
	}
}

func (c *commandLine) addNetwork(spec backend.Spec) {
	switch {
	case spec.Network != nil:
		c.add("-netdev", "socket,id=net,fd="+c.fd(spec.Network))
		c.device(fmt.Sprintf("virtio-net-pci,netdev=net,host_mtu=%d", netrule.MTU))
	case spec.Tap != nil:
		c.add("-netdev", "tap,id=net,fd="+c.fd(spec.Tap))
		c.device("virtio-net-pci,netdev=net,mac=" + spec.MAC.String())
	}
}
