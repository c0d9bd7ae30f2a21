//go:build vm

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// This file measures how much of a command's time would remain after all tuning. See bench_bare_test.go too.

// BenchmarkLimitOfSnapshot shows how quick a start could be with the latest possible snapshot, and next to no
// supervisor. The host reads the configuration with `vivarium validate`, and restores a bare guest whose disk is
// mounted already. The guest takes new entropy, and runs `true`. The host then kills the guest, and checks the
// repository. The file server's start is not timed.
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
	var args, commands []string
	if savesShare {
		args = []string{"-device", shareDevice}
		commands = []string{"mount"}
	}
	g.commitAll()
	g.serveShare()
	original := g.bootAndPause(args, commands...)
	deviceState := original.saveDevices()
	original.kill()
	savedMemory := g.saveMemory()

	restore := func() time.Duration {
		stopServer := g.serveShare()
		memory := g.clearMemory()
		defer memory.Close()

		start := time.Now()
		g.ok("validate")
		vm := g.start(slices.Concat(args, []string{"-incoming", "defer"})...)
		for _, part := range savedMemory { // QEMU starts up meanwhile.
			_, err := memory.WriteAt(part.data, part.offset)
			testenv.Must(b, err)
		}
		vm.setUpMonitor()
		vm.restoreDevices(deviceState)
		if savesShare {
			vm.execute("cont", "{}")
			vm.send("reseed", "run")
		} else {
			vm.execute("device_add", shareDevice)
			vm.execute("cont", "{}")
			vm.send("reseed", "mount", "run")
		}

		var killing sync.WaitGroup
		killing.Go(vm.kill)
		stopServer()
		g.checkRepository()
		killing.Wait()
		return time.Since(start)
	}
	coldRun := g.with("VIVARIUM_QEMU="+g.boot.QEMU).commandFunc("run", "--cold", "--", "true")
	compareTimes(b, 9, restore, g.timed(coldRun))
}

// BenchmarkLimitOfPool shows how quick a start from the pool could be, with next to no supervisor. The host reads the
// configuration with `vivarium validate`, and resumes a bare guest, which mounts its share and runs `true`. The host
// then stops the file server, and checks the repository. Killing the guest is not timed.
func BenchmarkLimitOfPool(b *testing.B) {
	g := newResumableGuest(b)
	g.commitAll()
	podman := newPodmanPeer(g.project).withTinyImage()
	resume := func() time.Duration {
		stopServer := g.serveShare()
		// A first mount makes QEMU translate the kernel's code for mounting.
		vm := g.bootAndPause([]string{"-device", shareDevice}, "mount", "unmount")
		defer vm.kill()

		start := time.Now()
		g.ok("validate")
		vm.execute("cont", "{}")
		vm.send("mount", "run")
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
