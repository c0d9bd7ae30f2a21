//go:build vm

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/control/pool"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
	"github.com/vivarium-sandbox/vivarium/internal/vm/qemu"
)

// snapshots returns the paths of the VM snapshots in the project's cache.
func (p *project) snapshots() []string {
	paths, _ := filepath.Glob(p.root + "/cache/vivarium/snapshots/" + strings.Repeat("?", 16))
	return paths
}

// identity is a script that fails if another guest's marker files are visible, and then prints six lines. The first
// four must differ between guests: random bytes, the machine ID, the boot ID and a stack address. The fifth is the
// time. The sixth is a kernel message whose timestamp tells one boot of a kernel from another.
const identity = `test ! -e ~/mark -a ! -e /tmp/mark -a ! -e /dev/shm/mark -a ! -e /usr/mark
	sudo touch ~/mark /tmp/mark /dev/shm/mark /usr/mark
	od -An -N16 -tx1 /dev/urandom
	cat /etc/machine-id /proc/sys/kernel/random/boot_id
	grep -m1 stack /proc/self/maps
	date +%s
	sudo dmesg | grep -m1 'Freeing unused kernel'`

// checkDistinctIdentities takes the output of [identity] from two guests. It checks that both were restored from
// the same boot, that they share no identifying value, and that the second guest's clock is not earlier than since.
func (p *project) checkDistinctIdentities(a, b string, since time.Time) {
	p.Helper()
	first, second := strings.Split(a, "\n"), strings.Split(b, "\n")
	if len(first) < 6 || len(second) < 6 {
		p.Fatalf("want six lines from each guest, got:\n%s\n%s", a, b)
	}
	clock, _ := strconv.ParseInt(second[4], 10, 64)
	sharesValue := first[0] == second[0] || first[1] == second[1] || first[2] == second[2] || first[3] == second[3]
	sameBoot := first[5] == second[5]
	if sharesValue || clock < since.Unix()-1 || !sameBoot {
		p.Errorf("want distinct guests from one boot, with a clock of at least %d, got:\n%s\n%s", since.Unix(), a, b)
	}
}

func TestSnapshots(t *testing.T) {
	p := newProject(t, ordinary(), "")
	p.configure(`
  image = "host"
  secret "S" {
    from_env = "S"
    expose   = true
  }
  provider "openai" { from_env = "S" }
` + shellAgent("a", ""))
	p = p.with("S=" + token)
	p.write(map[string]string{"name-in-the-workspace": ""})
	p.ok("run", "--trust", "--cold", "true")
	p.expect(fmt.Sprint(p.snapshots()), "[]")
	first := p.ok("run", "bash", "-ec", "ls >&2;"+identity)
	path := p.snapshots()[0]
	leaked := holds(p, path, token) || holds(p, path, "name-in-the-workspace") || holds(p, path, "127.0.1.1 dev")
	// Every snapshot contains the kernel flag vivarium.settle, so finding that flag proves that the search works.
	if leaked || !holds(p, path, "vivarium.settle") {
		t.Error("the snapshot contains the sandbox's secret, file name or hostname, or cannot be searched")
	}
	start := time.Now()
	p.checkDistinctIdentities(first, p.ok("run", "bash", "-ec", identity), start)
	tokenOf := func() string {
		return regexp.MustCompile(`vivarium-token-\w+`).FindString(p.ok("task", "run", "--json", "echo $OPENAI_API_KEY"))
	}
	if firstToken, secondToken := tokenOf(), tokenOf(); firstToken == secondToken || firstToken == "" {
		t.Errorf("want two different gateway tokens, got %q and %q", firstToken, secondToken)
	}

	// A damaged snapshot gives way to a cold boot and is then made again. A guest with another number of CPUs gets its
	// own snapshot.
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	testenv.Must(t, err)
	_, err = file.WriteAt([]byte("damaged here"), 20<<20)
	testenv.Must(t, err)
	testenv.Must(t, file.Close())
	p.ok("run", "true")
	p.expect(fmt.Sprint(p.snapshots()), "[]")
	p.ok("run", "true")
	p.configure("image = \"host\"\ncpus = 1")
	p.expect(p.ok("run", "nproc"), "1")
	if holds(p, path, "damaged here") || len(p.snapshots()) != 2 {
		t.Errorf("want two undamaged snapshots, got %v", p.snapshots())
	}
	if newer := backportedQEMU(); hostcmd.IsExecutable(newer) {
		r := p.with("VIVARIUM_QEMU="+newer).try("run", "nproc")
		if r != (result{out: "1\n"}) || len(p.snapshots()) != 3 {
			t.Errorf("on a newer QEMU: %+v", r)
		}
	}
	p.contains(p.ok("gc"), "removed snapshot "+path)
	p.expect(fmt.Sprint(p.snapshots()), "[]")

	// If QEMU cannot restore a snapshot, guests still boot. Only the first run tries to restore, and prints the error.
	program, err := qemu.Find()
	testenv.Must(t, err)
	wrapper := "#!/bin/sh\ncase $* in *-incoming*) echo unable >&2; exit 1; esac\nexec " + program + ` "$@"`
	p.write(map[string]string{"../fake/bin/qemu": wrapper})
	unable := p.with("VIVARIUM_QEMU=" + p.dir + "/../fake/bin/qemu")
	unable.fails(0, "unable", "run", "true")
	p.expect(fmt.Sprint(unable.try("run", "echo", "booted")), "{booted\n  0}")
}

// awaitPool waits until the pool has the given size, and all of its guests are ready.
func (p *project) awaitPool(size int) {
	p.Helper()
	testenv.Eventually(p, "the pool is full", func() bool {
		time.Sleep(100 * time.Millisecond) // poll slowly, because `status` competes with the boot for a CPU
		return p.status().Pool == pool.Status{Size: size, Ready: size}
	})
}

// runFromPool runs vivarium, and checks that the command used a VM from the pool. A pooled VM ends after its command,
// so exactly one of the QEMU processes that existed before the command must exit.
func (p *project) runFromPool(args ...string) result {
	p.Helper()
	before := processes()[qemuName]
	r := p.try(args...)
	testenv.Eventually(p, fmt.Sprintf("%q, which gave %+v, has used a VM from the pool", args, r), func() bool {
		return len(slices.DeleteFunc(slices.Clone(before), func(pid int) bool { return unix.Kill(pid, 0) == nil })) == 1
	})
	return r
}

func TestPool(t *testing.T) {
	const body = `pool { size = %d }
  env = { MODE = %q }
  workspace { mode = %q }
  network { allow = ["internet.test"] }
  setup { command = "cat version > ~/set-up" }
  secret "S" {
    from_env = "S"
    expose   = true
  }`
	p := newProject(t, ordinary(), fmt.Sprintf(body, 2, "old", "read-write")).with("S=first")
	p.write(map[string]string{"version": "1"})
	p.commitAll()
	p.ok("apply", "--trust")
	p.awaitPool(2)

	p.write(map[string]string{"version": "2"})
	first := p.runFromPool("run", "bash", "-ec", identity)
	p.awaitPool(2)
	start := time.Now()
	p.checkDistinctIdentities(first.out, p.runFromPool("run", "bash", "-ec", identity).out, start)
	p.awaitPool(2)
	r := p.with("S=second").runFromPool("run", "sh", "-c", `echo $(cat version ~/set-up /run/secrets/S) $S $MODE
		echo new > made; echo hook > .envrc; curl -s other.example.test; exit 7`)
	p.expect(fmt.Sprint(r.out, r.status, p.read("made")), "22second second old\n7new\n")
	p.contains(r.err, "Running the setup", "other.example.test", ".envrc")
	p.absent(".envrc")
	p.ok("reject", ".envrc")

	// After a change to vivarium.hcl, `run` bypasses the pool. Applying the change replaces the pool's VMs.
	p.awaitPool(2)
	p.configure(fmt.Sprintf(body, 1, "new", "read-write"))
	p.expect(p.ok("run", "printenv", "MODE"), "new")
	p.expect(fmt.Sprint(p.status().Pool), "{2 2 0}")
	p.contains(p.ok("apply"), "updated")
	p.awaitPool(1)
	p.expect(p.runFromPool("run", "printenv", "MODE").out, "new\n")

	// A VM that waits in the pool is stopped, and is replaced if it dies. If `run` dies, the VM that it took ends too.
	p.awaitPool(1)
	for _, pid := range processes()[qemuName] {
		if group, _ := unix.Getpgid(pid); group != p.status().Group {
			testenv.Eventually(t, "the pooled VM is stopped", func() bool {
				status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
				return strings.Contains(string(status), "State:\tT")
			})
			testenv.Must(t, unix.Kill(pid, unix.SIGKILL))
		}
	}
	testenv.Eventually(t, "the keeper logs the VM's death", func() bool {
		return strings.Contains(p.ok("logs"), "a VM of the pool ended")
	})
	p.awaitPool(1)
	client, _ := p.start("run", "sh", "-c", "echo; exec sleep 600")
	p.fails(1, "from its pool", "stop")
	_ = client.Process.Kill()
	_ = client.Wait()
	p.awaitPool(1)
	p.expect(fmt.Sprint(len(processes()[qemuName])), "2")

	p.configure(fmt.Sprintf(body, 1, "new", "clone"))
	p.ok("apply")
	p.awaitPool(1)
	p.onHost("echo 3 > version; git commit -qam later")
	const look = "git status --short; git log -1 --format=%s; git show HEAD:version"
	p.expect(p.runFromPool("run", "sh", "-ec", look).out, "?? made\nlater\n3\n")

	// A pooled clone reads its history from the host's .git, so it is not used once .git is gone. The next pooled VM
	// treats the workspace as a plain directory.
	p.awaitPool(1)
	p.onHost("mv .git ../aside")
	p.expect(p.ok("run", "sh", "-ec", look), "The workspace as it was copied\n3")
	p.awaitPool(1)
	p.onHost("echo 4 > version")
	p.expect(p.runFromPool("run", "sh", "-ec", look).out, "The workspace as it was copied\n4\n")
	p.awaitPool(1)
	p.onHost("mv ../aside .git")
	p.ok("stop")
	p.checkNothingRuns()
}
