//go:build vm

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// BenchmarkPeers compares vivarium with Podman and with Anthropic's srt.
func BenchmarkPeers(b *testing.B) {
	p := benchProject(b, "image = \"host\"\npool {}")
	p.commitAll()
	podman := newPodmanPeer(p).withTinyImage()
	p.ok("apply")
	whenReady := func(command func() *exec.Cmd) func() *exec.Cmd {
		return func() *exec.Cmd {
			p.awaitPool(1)
			return command()
		}
	}
	pooled := whenReady(p.commandFunc("run", "--", "true"))
	b.Run("podman run", func(b *testing.B) { compare(b, p.in(b), 15, pooled, whenReady(podman.runTrue)) })
	b.Run("srt", func(b *testing.B) {
		q := p.with("PATH="+assets+"/tools/srt/bin:"+os.Getenv("PATH"), "TMPDIR=/tmp")
		compare(b, p.in(b), 15, pooled, whenReady(func() *exec.Cmd { return q.program("srt", "true") }))
	})
	p.succeed(podman.run("--detach", "--name", "kept", "tiny", "busybox", "sleep", "600"))
	b.Run("podman exec", func(b *testing.B) {
		podmanExec := func() *exec.Cmd { return podman.command("exec", "kept", "busybox", "true") }
		compare(b, p.in(b), 31, p.commandFunc("exec", "--", "true"), podmanExec)
	})
}

// BenchmarkSnapshot compares a start from a snapshot with a cold boot.
func BenchmarkSnapshot(b *testing.B) {
	p := benchProject(b, `image = "host"`)
	compare(b, p, 9, p.commandFunc("run", "--", "true"), p.commandFunc("run", "--cold", "--", "true"))
}

// BenchmarkIdle measures the memory and CPU time of one idle sandbox, of 20, and of one with a pool of 4.
func BenchmarkIdle(b *testing.B) {
	const settling, window = 8 * time.Second, 8 * time.Second
	rounds := scaled(3)
	p := benchProject(b, "")
	p.write(map[string]string{
		"vivarium.hcl": sandboxBlocks(scaled(20), ""),
		"pool.hcl":     sandboxBlocks(1, "pool { size = 4 }"),
	})
	figures := map[string][]float64{}
	measure := func(what string, apply ...string) {
		p.ok(append([]string{"apply"}, apply...)...)
		time.Sleep(settling)
		before := cpuTime()
		time.Sleep(window)
		percent := 100 * float64(cpuTime()-before) / float64(window)
		used := memoryInUse(p)
		values := map[string]float64{"-heap-MB": used.heap, "-own-MB": used.own, "-MB": used.all, "-CPU-%": percent}
		for unit, value := range values {
			figures[what+unit] = append(figures[what+unit], value)
		}
		p.ok("destroy", "--all")
		p.ok("destroy", "-f", "pool.hcl")
	}
	for range rounds {
		measure("one", "-s", "s0")
		measure("many")
		measure("pool-of-4", "-f", "pool.hcl")
	}
	for unit, values := range figures {
		slices.Sort(values)
		b.ReportMetric(values[rounds/2], unit)
		b.Logf("%s: from %.1f to %.1f", unit, values[0], values[rounds-1])
	}
	b.ReportMetric(0, "ns/op")
}

// A memoryUse holds sizes in MB.
type memoryUse struct {
	// own is the proportional set size (PSS) of vivarium's processes.
	own float64
	// heap is the anonymous part of own, which includes stacks. The rest of own is mostly the binary's code.
	heap float64
	// all also includes QEMU and the guests.
	all float64
}

// memoryInUse measures the test's descendants. A guest's memory is counted by the size of its backing file. PSS would
// miss some of that memory, because no process maps a page that was restored from a snapshot until the guest uses the
// page.
func memoryInUse(p *project) memoryUse {
	var used memoryUse
	for name, pids := range processes() {
		for _, pid := range pids {
			rollup := fmt.Sprintf("/proc/%d/smaps_rollup", pid)
			megabytes := func(label string) float64 { return float64(numberAfter(p, rollup, label)<<10) / 1e6 }
			used.all += megabytes("\nPss:") - megabytes("Pss_Shmem:")
			if name == qemuName {
				used.all += float64(heldBytes(p, guestMemoryOf(p, pid))) / 1e6
				continue
			}
			used.own += megabytes("\nPss:")
			used.heap += megabytes("Pss_Anon:")
		}
	}
	return used
}

// cpuTime returns the total CPU time that the test's running descendants have used.
func cpuTime() (used time.Duration) {
	for _, pids := range processes() {
		for _, pid := range pids {
			var now unix.Timespec
			_ = unix.ClockGettime(int32(^pid<<3|2), &now) // the clock ID that clock_getcpuclockid returns for pid
			used += time.Duration(now.Nano())
		}
	}
	return used
}

// numberAfter returns the number that follows a label in a file.
func numberAfter(p *project, path, label string) (number int64) {
	content, _ := os.ReadFile(path)
	_, rest, _ := strings.Cut(string(content), label)
	_, err := fmt.Sscan(rest, &number)
	testenv.Must(p, err)
	return number
}

// BenchmarkContainers compares the start of a container with the default start, which restores a VM from a snapshot.
func BenchmarkContainers(b *testing.B) {
	for _, backend := range containers {
		b.Run(backend, func(b *testing.B) {
			p := newProjectOn(b, backend, "")
			p.ok("trust")
			inVM := p.commandFunc("run", "--isolation", "vm", "--", "true")
			compare(b, p, 9, p.commandFunc("run", "--", "true"), inVM)
		})
	}
}
