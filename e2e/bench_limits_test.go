//go:build vm

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// This file measures how much of a command's time would remain after all tuning. See bench_bare_test.go too.

// BenchmarkLimitOfSnapshot shows how quick a start could be with the latest possible snapshot, and next to no
// supervisor. The host reads the configuration with `vivarium plan`, restores a bare guest that needs no setup, has the
// guest run `true`, and kills it. The file server's start is not timed.
func BenchmarkLimitOfSnapshot(b *testing.B) {
	b.Run("share plugged in later", func(b *testing.B) { compareRestoreWithColdRun(b, false /* savesShare */) })
	// This needs QEMU 8.2 or later, which Debian 12 has only in its backports.
	b.Run("share saved too", func(b *testing.B) {
		if newer := assets + "/tools/qemu/usr/bin/qemu-system-" + hostinfo.Arch(); hostcmd.IsExecutable(newer) {
			b.Setenv("VIVARIUM_QEMU", newer)
		}
		compareRestoreWithColdRun(b, true /* savesShare */)
	})
}

func compareRestoreWithColdRun(b *testing.B, savesShare bool) {
	g := newResumableGuest(b)
	original := g.bootAndPause(savesShare)
	deviceState := original.saveDevices()
	original.kill()
	savedMemory := g.saveMemory()

	args := []string{"-incoming", "defer"}
	if savesShare {
		args = append(args, "-device", shareDevice)
	}
	restore := func() time.Duration {
		stopServer := g.serveShare()
		defer stopServer()
		memory := g.clearMemory()
		defer memory.Close()

		start := time.Now()
		g.ok("plan")
		vm := g.start(args...)
		for offset, part := range savedMemory { // QEMU starts up meanwhile.
			_, err := memory.WriteAt(part, offset)
			testenv.Must(b, err)
		}
		vm.setUpMonitor()
		vm.restoreDevices(deviceState)
		if savesShare {
			vm.resumeAndSend("run")
		} else {
			vm.execute("device_add", shareDevice)
			vm.resumeAndSend("mount")
		}
		vm.kill()
		return time.Since(start)
	}
	coldRun := g.with("VIVARIUM_QEMU="+g.boot.QEMU).commandFunc("run", "--cold", "--", "true")
	compareTimes(b, 9, restore, g.timed(coldRun))
}

// BenchmarkLimitOfPool shows how quick a start from the pool could be, with next to no supervisor and no check of the
// workspace. The host reads the configuration with `vivarium plan`, resumes a bare guest whose share is mounted
// already, has the guest run `true`, and pauses it.
func BenchmarkLimitOfPool(b *testing.B) {
	g := newResumableGuest(b)
	podman := newPodmanPeer(g.project)
	vm := g.bootAndPause(true /* mountsShare */)
	resume := func() time.Duration {
		start := time.Now()
		g.ok("plan")
		vm.resumeAndSend("run")
		vm.execute("stop", "{}")
		return time.Since(start)
	}
	compareTimes(b, 31, resume, g.timed(podman.runTrue))
}

// guestCPUTimed is like [project.timed], but its function returns for how long the guest's CPU was busy during the
// command. That is the CPU time of QEMU's busiest thread.
func (p *project) guestCPUTimed(newCommand func() *exec.Cmd) func() time.Duration {
	return func() time.Duration {
		cmd := newCommand()
		before := qemuThreadTimes(p)
		p.succeed(cmd)

		var busiest time.Duration
		for thread, after := range qemuThreadTimes(p) {
			busiest = max(busiest, after-before[thread])
		}
		return busiest
	}
}

// qemuThreadTimes returns the CPU time of each thread of the test's only QEMU.
func qemuThreadTimes(p *project) map[string]time.Duration {
	paths, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", processes()[qemuName][0]))
	testenv.Must(p, err)

	times := map[string]time.Duration{}
	for _, path := range paths {
		content, _ := os.ReadFile(path) // A thread that has just ended counts as unused.
		var nanoseconds int64
		_, _ = fmt.Sscan(string(content), &nanoseconds)
		times[path] = time.Duration(nanoseconds)
	}
	return times
}
