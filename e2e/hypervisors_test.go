//go:build vm && hosts

package e2e

import (
	"fmt"
	"testing"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// This file runs the real cloud-hypervisor and Firecracker, which must be on PATH.

func TestKVMConformanceOfCloudHypervisor(t *testing.T) {
	requireKVM(t)
	conform(t, "cloud-hypervisor", archived("debian"))
}

func TestKVMConformanceOfFirecracker(t *testing.T) {
	requireKVM(t)
	conform(t, "firecracker", archived("debian"))
}

func TestKVMHostImageOnOtherHypervisors(t *testing.T) {
	requireKVM(t)
	for _, hypervisor := range []string{"cloud-hypervisor", "firecracker"} {
		t.Run(hypervisor, func(t *testing.T) {
			p := newProjectWithImage(t, hypervisor, config.HostImage, "cpus = 1\nworkspace { mode = \"none\" }")
			p.expect(p.ok("run", "sh", "-ec", "sudo id -un; curl -sS internet.test"),
				fmt.Sprintf("root\nhello from %s:80", testenv.Internet4))
		})
	}
}

func TestKVMNixOSOnOtherHypervisors(t *testing.T) {
	requireKVM(t)
	// The guests share a project, so that Nix builds their packages only once.
	p := withStandIns(newProject(t, ordinary(), ""), otherHypervisors...)
	p.write(map[string]string{"source": "from the host\n"})
	p.commitAll()
	for _, hypervisor := range otherHypervisors {
		t.Run(hypervisor, func(t *testing.T) {
			p := p.in(t)
			p.configure(fmt.Sprintf("image = \"nixos\"\nhypervisor = %q\ncpus = 1\ntools = [\"curl\"]", hypervisor))
			p.ok(p.building("apply")...)
			p.expect(p.sh("cat source /etc/os-release; curl -sS internet.test"),
				fmt.Sprintf("from the host\nID=nixos\nhello from %s:80", testenv.Internet4))
			p.ok("destroy", "--force")
			p.checkNothingRuns()
		})
	}
}
