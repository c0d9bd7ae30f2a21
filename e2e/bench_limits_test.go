//go:build vm

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// This file measures how much of a command's time would remain after all tuning. See bench_bare_test.go too.

// BenchmarkLimitOfColdRun shows how close to bare QEMU a cold start could come, with next to no supervisor. The host
// reads the configuration with `vivarium validate`, starts the file server, and boots a bare guest. The guest loads its
// drivers, mounts its disk and share, sets up its firewall, network and identity, and runs `true`. The host then checks
// the repository. Making the disk is not timed, because it could overlap with the boot.
func BenchmarkLimitOfColdRun(b *testing.B) {
	g := newResumableGuest(b)
	boot := func() time.Duration {
		g.formatDisk(g.root + diskFile)
		testenv.Must(b, g.clearMemory().Close())

		start := time.Now()
		g.ok("validate")
		stopServer := g.serveShare()
		vm := g.start("-device", builtInShare)
		g.awaitReady(vm.consoleOutput)
		vm.send("identify", "mount-system", "mount-workspace", "run", "flush")
		g.finishRun(vm, stopServer)
		return time.Since(start)
	}
	baseline := g.bareGuest
	baseline.memoryPath = "" // as in the baseline of BenchmarkColdRun
	compareTimes(b, 15, boot, g.timed(baseline.qemuFunc(nil, "")))
}

// BenchmarkLimitOfSnapshot shows how quick a start could be with the latest possible snapshot, and next to no
// supervisor. The host reads the configuration with `vivarium validate`, starts the file server, and restores a bare
// guest whose disk, firewall and network are set up already. The guest takes an identity, mounts whatever the snapshot
// could not hold, and runs `true`.
func BenchmarkLimitOfSnapshot(b *testing.B) {
	b.Run("share plugged in later", func(b *testing.B) {
		compareRestoreWithColdRun(b, newResumableGuest(b), false /* savesShare */)
	})
	b.Run("share saved too", func(b *testing.B) {
		// Debian 12 has a QEMU that can save the share only in its backports.
		if newer := backportedQEMU(); hostcmd.IsExecutable(newer) {
			b.Setenv("VIVARIUM_QEMU", newer)
		}
		g := newResumableGuest(b)
		version := g.succeed(exec.Command(g.boot.QEMU, "--version"))
		if regexp.MustCompile(`version ([0-7]\.|8\.[01]\.)`).MatchString(version) {
			b.Skip("only QEMU 8.2 and later can save a vhost-user device")
		}
		compareRestoreWithColdRun(b, g, true /* savesShare */)
	})
}

func compareRestoreWithColdRun(b *testing.B, g resumableGuest, savesShare bool) {
	device := shareSlot
	beforeSaving := []string{"rehearse"}
	afterRestoring := []string{"identify", "mount-system", "mount-workspace", "run", "flush"}
	if savesShare {
		device = builtInShare
		beforeSaving = []string{"identify", "mount-system", "mount-workspace", "run", "flush"}
		afterRestoring = []string{"identify", "run", "flush"}
	}

	g.serveShare()
	original := g.bootAndPause(device, beforeSaving...)
	deviceState := original.saveDevices()
	original.kill()
	savedMemory := g.saveMemory()

	restore := func() time.Duration {
		memory := g.clearMemory()
		defer memory.Close()

		start := time.Now()
		g.ok("validate")
		var copying errgroup.Group
		copying.Go(func() error { return writeMemory(memory, savedMemory) })
		stopServer := g.serveShare()
		vm := g.start("-device", device, "-incoming", "defer")
		vm.setUpMonitor()
		testenv.Must(b, copying.Wait())
		vm.restoreDevices(deviceState)
		if !savesShare {
			vm.execute("device_add", pluggedInShare)
		}
		vm.execute("cont", "{}")
		vm.send(afterRestoring...)
		g.finishRun(vm, stopServer)
		return time.Since(start)
	}
	coldRun := g.with("VIVARIUM_QEMU="+g.boot.QEMU).commandFunc("run", "--cold", "--", "true")
	compareTimes(b, 9, restore, g.timed(coldRun))
}

// finishRun kills a guest. Meanwhile it stops the guest's file server, and then checks the repository.
func (g resumableGuest) finishRun(vm *qemuProcess, stopServer func()) {
	var killing sync.WaitGroup
	killing.Go(vm.kill)
	stopServer()
	g.checkRepository()
	killing.Wait()
}

// BenchmarkLimitOfPool shows how quick a start from the pool could be, with next to no supervisor. The host reads the
// configuration with `vivarium validate`, and resumes a bare guest, which sets its clock, mounts its workspace and
// runs `true`. The host then stops the file server, and checks the repository. Killing the guest is not timed.
func BenchmarkLimitOfPool(b *testing.B) {
	g := newResumableGuest(b)
	podman := newPodmanPeer(g.project).withTinyImage()
	resume := func() time.Duration {
		stopServer := g.serveShare()
		// A rehearsal makes QEMU translate the guest's code for every step. Like a VM of the pool, the guest runs twice.
		vm := g.bootAndPause(builtInShare,
			"identify", "mount-system", "mount-workspace", "run", "run", "flush", "unmount-workspace")
		defer vm.kill()

		start := time.Now()
		g.ok("validate")
		vm.execute("cont", "{}")
		vm.send("set-clock", "mount-workspace", "run", "flush")
		stopServer()
		g.checkRepository()
		return time.Since(start)
	}
	compareTimes(b, 15, resume, g.timed(podman.runTrue))
}

// checkRepository does the least that finds a guest's commits and staged changes.
func (p *project) checkRepository() {
	var commands errgroup.Group
	commands.Go(p.program("git", "rev-list", "--all").Run)
	commands.Go(p.program("git", "diff-index", "--cached", "HEAD").Run)
	testenv.Must(p, commands.Wait())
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
