//go:build vm

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"testing"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/backend/qemu"
	"github.com/vivarium-sandbox/vivarium/internal/bundle"
	"github.com/vivarium-sandbox/vivarium/internal/kernel"
	"github.com/vivarium-sandbox/vivarium/internal/testenv"
)

// compare runs two commands turn about, after one warming run each, and reports
// their medians and the ratio.
func compare(b *testing.B, p *project, rounds int, ours, theirs func() *exec.Cmd) {
	var times [2][]time.Duration
	for range rounds + 1 {
		for i, command := range []func() *exec.Cmd{ours, theirs} {
			cmd, start := command(), time.Now()
			p.succeed(cmd)
			times[i] = append(times[i], time.Since(start))
		}
	}
	var medians [2]float64
	for i, unit := range []string{"ms", "baseline-ms"} {
		sorted := slices.Sorted(slices.Values(times[i][1:]))
		medians[i] = sorted[rounds/2].Seconds() * 1000
		b.ReportMetric(medians[i], unit)
		b.Logf("%s: from %v to %v, in %d rounds", unit, sorted[0].Round(100*time.Microsecond), sorted[rounds-1].Round(100*time.Microsecond), rounds)
	}
	b.ReportMetric(medians[0]/medians[1], "ratio")
	b.ReportMetric(0, "ns/op")
}

// benchProject uses what `make install` builds.
func benchProject(b *testing.B, body string) *project {
	return newProject(b, ordinary(), body).with("PATH=" + assets + "/installed/bin:" + systemPath())
}

// BenchmarkPlan has `vivarium version`, which only starts and ends, as its baseline.
func BenchmarkPlan(b *testing.B) {
	p := benchProject(b, "")
	example, err := os.ReadFile(repository + "/vivarium.hcl.example")
	testenv.Must(b, err)
	p.write(map[string]string{"vivarium.hcl": string(example)})
	compare(b, p, 51, func() *exec.Cmd { return p.command("plan") }, func() *exec.Cmd { return p.command("version") })
}

// BenchmarkColdRun has as its baseline bare QEMU, with the same kernel and machine,
// no devices, and an init that powers off.
func BenchmarkColdRun(b *testing.B) {
	p := benchProject(b, `image = "host"`)
	b.Setenv("XDG_CACHE_HOME", assets+"/xdg")
	k, err := kernel.Find()
	testenv.Must(b, err)
	image, err := kernel.Fast(b.Context(), k.Image)
	testenv.Must(b, err)
	p.write(map[string]string{"init.c": "#include <sys/reboot.h>\nint main(void) { return reboot(RB_POWER_OFF); }\n"})
	p.succeed(p.program("gcc", "-static", "-O", "-s", "-o", "init", "init.c"))
	initramfs, err := bundle.Initramfs(p.dir+"/init", nil)
	testenv.Must(b, err)
	defer initramfs.Close()
	program, err := qemu.Find()
	testenv.Must(b, err)
	args, cmdline := qemu.MachineArgs(qemu.TCG, 2, 1024)
	compare(b, p, 9, func() *exec.Cmd { return p.command("run", "--", "true") }, func() *exec.Cmd {
		cmd := exec.Command(program, append(args, "-serial", "stdio", "-kernel", image, "-initrd", "/proc/self/fd/3", "-append", fmt.Sprint(cmdline, " ", bundle.Cmdline))...)
		cmd.ExtraFiles = []*os.File{initramfs}
		return cmd
	})
}
