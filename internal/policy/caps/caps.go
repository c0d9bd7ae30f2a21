// Package caps states, as data, what each backend can do. A backend is the hypervisor or container runtime that runs a
// guest. The configuration is checked against this data, and the runner acts on it.
package caps

// Capabilities describes what one backend can do.
type Capabilities struct {
	// Bootable is true if vivarium can start the backend. For the other backends, vivarium only writes the flake.
	Bootable bool
	// HasKernel is true if the guest has its own kernel. Such a guest has a root user, a writable system, a block
	// device, and cgroups that it can delegate.
	HasKernel bool
	// HasShares is true if the backend can show the guest directories of the host.
	HasShares bool
	// HasControlChannel is true if the backend gives the host a way to connect to the guest.
	HasControlChannel bool
	// HasNIC is true if the backend gives the guest a network interface. Otherwise the guest's network traffic travels
	// over the control channel.
	HasNIC bool
	// SeccompNotify is true if a seccomp filter in the guest can report a system call and then let the call proceed.
	SeccompNotify bool
	// SharesByFD is true if the backend reaches the host's files through file descriptors. That has two drawbacks. If the
	// host replaces a file, the backend keeps the old file's descriptor, and cannot look the name up again. And there is
	// no cheap way to tell the guest's file watchers about the host's edits, because the backend notifies a watcher only
	// if the file is opened for writing.
	SharesByFD bool
	// PairsCPUs is true if the backend presents CPUs in pairs, so that their number must be one or even.
	PairsCPUs bool
	// MaxCPUs is the largest number of CPUs that a guest of the backend can have.
	MaxCPUs int
}

// MaxCPUs is the largest number of CPUs on any backend. On x86, more CPUs would need an IOMMU for interrupt remapping.
const MaxCPUs = 255

// byBackend describes each backend. The hypervisors are described as the pinned microvm.nix configures them.
var byBackend = map[string]Capabilities{
	"qemu": {
		Bootable:          true,
		HasKernel:         true,
		HasShares:         true,
		HasControlChannel: true,
		HasNIC:            true,
		SeccompNotify:     true,
		MaxCPUs:           MaxCPUs,
	},
	"cloud-hypervisor": {
		Bootable:          true,
		HasKernel:         true,
		HasShares:         true,
		HasControlChannel: true,
		SeccompNotify:     true,
		MaxCPUs:           MaxCPUs - 1,
	},
	"firecracker": {
		Bootable:          true,
		HasKernel:         true,
		HasControlChannel: true,
		SeccompNotify:     true,
		PairsCPUs:         true,
		MaxCPUs:           32,
	},
	"container": {
		Bootable:          true,
		HasShares:         true,
		HasControlChannel: true,
		SeccompNotify:     true,
		MaxCPUs:           MaxCPUs,
	},
	"gvisor": {
		Bootable:          true,
		HasShares:         true,
		HasControlChannel: true,
		SharesByFD:        true,
		MaxCPUs:           MaxCPUs,
	},

	// vivarium cannot boot the backends below. It only writes their flakes.
	"crosvm": {
		HasKernel:         true,
		HasShares:         true,
		HasControlChannel: true,
		SeccompNotify:     true,
		MaxCPUs:           MaxCPUs,
	},
	"kvmtool": {
		HasKernel:         true,
		HasControlChannel: true,
		SeccompNotify:     true,
		MaxCPUs:           MaxCPUs,
	},
	"stratovirt": {
		HasKernel:     true,
		SeccompNotify: true,
		MaxCPUs:       MaxCPUs - 1,
	},
	"alioth": {
		HasKernel:         true,
		HasControlChannel: true,
		SeccompNotify:     true,
		MaxCPUs:           MaxCPUs,
	},
	"vfkit": {
		HasKernel:     true,
		HasShares:     true,
		SeccompNotify: true,
		MaxCPUs:       MaxCPUs,
	},
}

// Of returns the capabilities of a backend. backend is the name of a hypervisor, or the isolation "container" or
// "gvisor". An unknown backend has no capabilities.
func Of(backend string) Capabilities { return byBackend[backend] }
