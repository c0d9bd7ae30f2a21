package config

import "fmt"

// A Hypervisor is one of those that microvm.nix can run.
type Hypervisor string

// The hypervisors.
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

// abilities are what a hypervisor offers under the pinned microvm.nix.
type abilities struct {
	virtiofs bool
	vsock    bool
	maxCPUs  int
}

const mostCPUs = 255 // more needs an IOMMU for interrupt remapping on x86

var hypervisors = map[Hypervisor]abilities{
	QEMU:            {virtiofs: true, vsock: true, maxCPUs: mostCPUs},
	CloudHypervisor: {virtiofs: true, vsock: true, maxCPUs: mostCPUs - 1},
	Firecracker:     {vsock: true, maxCPUs: 32},
	Crosvm:          {virtiofs: true, vsock: true, maxCPUs: mostCPUs},
	Kvmtool:         {vsock: true, maxCPUs: mostCPUs},
	StratoVirt:      {maxCPUs: mostCPUs - 1},
	Alioth:          {vsock: true, maxCPUs: mostCPUs},
	Vfkit:           {virtiofs: true, maxCPUs: mostCPUs},
}

// HasVsock reports whether the host can dial a guest of h by vsock.
func (h Hypervisor) HasVsock() bool { return hypervisors[h].vsock }

// hypervisorProblems lists what s asks of its hypervisor in vain.
func (s *Sandbox) hypervisorProblems() []Problem {
	var problems []Problem
	can := hypervisors[s.Hypervisor]
	refuse := func(setting, what, mend string) {
		if _, written := s.origins[setting]; !written {
			setting = "hypervisor" // a default asked for it, so blame the choice
		}
		problems = append(problems, Problem{setting, fmt.Sprintf("%s cannot %s", s.Hypervisor, what), mend + `, or use hypervisor "qemu".`})
	}
	if !can.virtiofs {
		if s.Workspace.Mode != NoShare {
			refuse("workspace", "share the workspace", `It has no virtiofs. Set workspace { mode = "none" }`)
		}
		for _, share := range s.Shares {
			refuse(share.Setting(), "share a folder", "It has no virtiofs. Remove this share")
		}
	}
	if !can.vsock {
		for _, forward := range s.Network.Forwards {
			refuse("network.forward."+forward.Name, "forward a port", "It has no vsock to carry the connection. Remove this forward")
		}
	}
	if _, written := s.origins["channel"]; written && s.Hypervisor != QEMU && (s.Channel == Serial || !can.vsock) {
		refuse("channel", fmt.Sprintf("use the %s channel", s.Channel), "Remove this line")
	}
	if s.CPUs > can.maxCPUs {
		refuse("cpus", fmt.Sprintf("run more than %d CPUs", can.maxCPUs), "Ask for fewer")
	}
	return problems
}
