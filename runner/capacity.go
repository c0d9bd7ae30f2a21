package runner

import (
	"cmp"
	"fmt"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/config"
)

// capacityProblems lists what a sandbox asks for that the host does not have.
func capacityProblems(sandbox *config.Sandbox) (problems []config.Problem) {
	var info unix.Sysinfo_t
	if err := unix.Sysinfo(&info); err == nil {
		if has := config.Size(info.Totalram*uint64(info.Unit)) / config.MiB * config.MiB; sandbox.Memory > has {
			problems = append(problems, config.Problem{Setting: "memory", Summary: "More memory than the host has",
				Detail: fmt.Sprintf("The sandbox asks for %s, and this host has %s. Ask for less, here or in %s.", sandbox.Memory, has, config.LocalFileName)})
		}
	}
	var usable unix.CPUSet
	_ = unix.SchedGetaffinity(0, &usable) // it fails only beyond 1,024 CPUs
	for _, cpu := range sandbox.PinCPUs {
		if !usable.IsSet(cpu) {
			return append(problems, config.Problem{Setting: "pin_cpus", Summary: "No such CPU",
				Detail: fmt.Sprintf("This host lets you use %d CPUs, and number %d is not among them. `taskset -cp $$` lists them.", usable.Count(), cpu)})
		}
	}
	return problems
}

// cpuWarnings are no problems: a guest with too many CPUs is only slow.
func cpuWarnings(sandbox *config.Sandbox) []string {
	has := cmp.Or(len(sandbox.PinCPUs), runtime.NumCPU())
	if sandbox.CPUs <= has {
		return nil
	}
	return []string{fmt.Sprintf("warning: the guest's %d CPUs share %d of the host's, which slows it\nhint: set cpus = %[2]d, here or in %s", sandbox.CPUs, has, config.LocalFileName)}
}
