package config

import (
	"fmt"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/policy/caps"
)

// A Hypervisor names a virtual machine monitor that microvm.nix can run.
type Hypervisor string

// These are the values of [Sandbox.Hypervisor]. The default is QEMU.
const (
	QEMU            Hypervisor = "qemu"
	CloudHypervisor Hypervisor = "cloud-hypervisor"
	Firecracker     Hypervisor = "firecracker"
	Crosvm          Hypervisor = "crosvm"
	Kvmtool         Hypervisor = "kvmtool"
	StratoVirt      Hypervisor = "stratovirt"
	Alioth          Hypervisor = "alioth"
	Vfkit           Hypervisor = "vfkit"
)

var hypervisors = []Hypervisor{QEMU, Alioth, CloudHypervisor, Crosvm, Firecracker, Kvmtool, StratoVirt, Vfkit}

// An Isolation is the kind of boundary between a guest and the host.
type Isolation string

// These are the values of [Sandbox.Isolation].
const (
	// VM is a virtual machine with its own kernel. It is the default.
	VM Isolation = "vm"
	// Container is a container that shares the host's kernel.
	Container Isolation = "container"
	// GVisor is a container whose system calls are answered by gVisor, a kernel in user space.
	GVisor Isolation = "gvisor"
)

var isolations = []Isolation{VM, Container, GVisor}

// InContainer reports whether the sandbox runs on Podman, in which case [Sandbox.Hypervisor] is not used.
func (s *Sandbox) InContainer() bool { return s.Isolation == Container || s.Isolation == GVisor }

// Backend returns the name of what runs the sandbox: the hypervisor for a [VM], and otherwise the isolation.
func (s *Sandbox) Backend() string {
	if s.InContainer() {
		return string(s.Isolation)
	}
	return string(s.Hypervisor)
}

// An unsupported describes one setting that the sandbox's backend does not support.
type unsupported struct {
	setting string
	// action completes the sentence "BACKEND cannot ...".
	action string
	// fix says why the backend cannot do the action, and what to change. It has no final full stop, because
	// backendProblems appends an alternative such as `, or use hypervisor "qemu".`
	fix string
}

// backendProblems lists the settings of s that its backend does not support.
func (s *Sandbox) backendProblems() []Problem {
	can := caps.Of(s.Backend())
	found := slices.Concat(s.unsupportedShares(can), s.unsupportedDevices(can))
	if can.Bootable {
		found = slices.Concat(found, s.unsupportedAtRunTime(can), s.unsupportedWithoutKernel(can))
	}

	name := s.Backend()
	backendSetting := "hypervisor"
	defaultBackend := string(QEMU)
	if s.InContainer() {
		name = map[Isolation]string{Container: "A container", GVisor: "gVisor"}[s.Isolation]
		backendSetting = "isolation"
		defaultBackend = string(VM)
	}

	var problems []Problem
	for _, u := range found {
		setting := u.setting
		if !s.isWritten(setting) {
			// The setting has its default value, and so has no line to point at. Point at the line that chose the backend.
			setting = backendSetting
		}
		problems = append(problems, Problem{
			Setting: setting,
			Summary: fmt.Sprintf("%s cannot %s", name, u.action),
			Detail:  fmt.Sprintf("%s, or use %s %q.", u.fix, backendSetting, defaultBackend),
		})
	}
	return problems
}

// isWritten reports whether a setting appears in the configuration.
func (s *Sandbox) isWritten(setting string) bool {
	_, found := s.origins[setting]
	return found
}

// unsupportedList collects the settings that a backend does not support.
type unsupportedList []unsupported

func (l *unsupportedList) add(setting, action, fix string) {
	*l = append(*l, unsupported{setting: setting, action: action, fix: fix})
}

// unsupportedShares lists the settings that need virtiofs, if the backend lacks it.
func (s *Sandbox) unsupportedShares(can caps.Capabilities) unsupportedList {
	if can.HasShares {
		return nil
	}

	usableMode := NoShare
	if can.Bootable {
		usableMode = Clone // A clone needs no virtiofs, but works only if vivarium boots the backend itself.
	}

	var found unsupportedList
	if s.Workspace.Mode != NoShare && s.Workspace.Mode != usableMode {
		found.add("workspace", "share the workspace",
			fmt.Sprintf("It has no virtiofs. Set workspace { mode = %q }", usableMode))
	}
	if s.Devshell != "" {
		found.add("devshell", "use a dev shell",
			"It has no virtiofs to show the host's Nix store. List the packages in `tools`")
	}
	for _, share := range s.Shares {
		found.add(share.Setting(), "share a directory", "It has no virtiofs. Remove this share")
	}
	return found
}

// unsupportedDevices lists the settings that need a control channel or a number of CPUs that the backend lacks.
func (s *Sandbox) unsupportedDevices(can caps.Capabilities) unsupportedList {
	var found unsupportedList
	if !can.HasControlChannel {
		for _, forward := range s.Network.Forwards {
			found.add("network.forward."+forward.Name, "forward a port",
				"It has no vsock to carry the connection. Remove this forward")
		}
	}

	// The control channel is a serial port or vsock. QEMU has both, and any other hypervisor has at most vsock.
	isOtherHypervisor := !s.InContainer() && s.Hypervisor != QEMU
	lacksChannel := isOtherHypervisor && (s.Channel == Serial || !can.HasControlChannel)
	if s.isWritten("channel") && lacksChannel {
		found.add("channel", fmt.Sprintf("use the %s channel", s.Channel), "Remove this line")
	}

	if s.CPUs > can.MaxCPUs {
		found.add("cpus", fmt.Sprintf("run more than %d CPUs", can.MaxCPUs), "Ask for fewer")
	}
	if can.PairsCPUs && s.CPUs > 1 && s.CPUs%2 == 1 {
		found.add("cpus", fmt.Sprintf("run %d CPUs", s.CPUs), "Ask for one or an even number")
	}
	return found
}

// unsupportedAtRunTime lists the network and agent settings that the backend does not support. They matter only if
// vivarium boots the backend itself, and not if it only generates a flake.
func (s *Sandbox) unsupportedAtRunTime(can caps.Capabilities) unsupportedList {
	var found unsupportedList
	if !can.HasNIC && s.Network.Mode == Bridged {
		found.add("network.bridge", "join a bridge", "Its network always goes through vivarium. Use another mode")
	}

	for _, agent := range s.Agents {
		setting := "agent." + agent.Name
		if !can.SeccompNotify && agent.Seccomp == SeccompLog {
			found.add(setting+".seccomp", "log system calls", `Use "enforce", "off" or a profile`)
		}
		if !can.HasKernel && agent.NoJail {
			found.add(setting+".jail", "run a task outside a jail", "It has no sudo or Docker to give one. Remove this line")
		}
		if !can.HasKernel && agent.Memory > 0 {
			found.add(setting+".memory", "limit the memory of one task",
				"Only the sandbox's own limit holds there. Remove this line")
		}
	}
	return found
}

// unsupportedWithoutKernel lists the settings that need a guest kernel. It returns nil if the backend has a guest
// kernel.
func (s *Sandbox) unsupportedWithoutKernel(can caps.Capabilities) unsupportedList {
	if can.HasKernel {
		return nil
	}

	const noRoot = "It has no root user, and its system is read-only. "
	var found unsupportedList
	if s.Docker != nil {
		found.add("docker", "run Docker", noRoot+"Remove this block")
	}
	if slices.Contains(s.Packages(), "nix") {
		found.add("tools.nix", "run Nix", noRoot+"Remove this tool")
	}
	if len(s.Modules) > 0 {
		found.add("modules", "run NixOS modules", "It has no systemd. List their packages in `tools`")
	}
	for _, share := range s.Mounts() {
		if strings.HasPrefix(share.Target, "/usr/") {
			found.add(share.Setting()+".target", "mount a share in /usr", "That is read-only. Choose another target")
		}
	}
	if s.Swap > 0 {
		found.add("swap", "have swap", "That takes a kernel of its own. Remove this line")
	}
	if len(s.PinCPUs) > 0 {
		found.add("pin_cpus", "be pinned to CPUs", "Its processes could undo that. Remove this line")
	}
	return found
}
