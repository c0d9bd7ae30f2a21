//go:build vm

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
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
	testenv.Report(b, [2][]time.Duration{times[0][1:], times[1][1:]})
}

// benchProject uses what `make install` builds.
func benchProject(b *testing.B, body string) *project {
	return newProject(b, ordinary(), body).with("PATH=" + assets + "/installed/bin:" + systemPath())
}

// withDevice has the project's guest started with more arguments to QEMU, so that a
// baseline runs in the very same guest.
func (p *project) withDevice(args string) *project {
	program, err := qemu.Find()
	testenv.Must(p, err)
	wrapper := p.root + "/with-baseline/" + filepath.Base(program)
	testenv.WriteFiles(p, "/", map[string]string{wrapper: fmt.Sprintf("#!/bin/sh\nexec %s \"$@\" %s\n", program, args)})
	return p.with("VIVARIUM_QEMU="+wrapper, "PATH="+assets+"/faults:"+systemPath())
}

// tree makes a repository of files of 13 KB, in folders of 50.
func (p *project) tree(dir string, files int) {
	content, tree := string(randomBytes(13<<10)), map[string]string{"../home/.gitconfig": testenv.GitConfig}
	for i := range files {
		tree[fmt.Sprintf("%s/%d/%d/%d", dir, i/500, i/50, i)] = content
	}
	p.write(tree)
	p.onHost("cd " + dir + "; sleep 1; git init -q; git add -A; git commit -qm tree")
}

// BenchmarkFiles has as its baseline QEMU's virtiofsd, which serves the same folder to the same
// guest. Both cache names and attributes for a second. Each round starts with the guest's caches empty.
func BenchmarkFiles(b *testing.B) {
	p := newProject(b, superuser(), `image = "host"`)
	p.tree(".", 5000)
	socket := p.root + "/virtiofsd.sock"
	server := p.program("/usr/lib/qemu/virtiofsd", "--socket-path="+socket, "-o", "source="+strings.ReplaceAll(p.dir, ",", `\,`), "-o", "cache=auto")
	testenv.Must(b, server.Start())
	b.Cleanup(func() { _, _ = server.Process.Kill(), server.Wait() })
	testenv.Eventually(b, "virtiofsd listens", func() bool { _, err := os.Stat(socket); return err == nil })
	p = p.withDevice("-chardev socket,id=peer,path=" + socket + " -device vhost-user-fs-pci,chardev=peer,queue-size=1024,tag=peer")
	p.shAsRoot("mkdir /peer; mount -t virtiofs peer /peer")
	for _, work := range [][2]string{
		{"git status", "git --no-optional-locks status --short"},
		{"full read", "tar -c --exclude .git . | cat >/dev/null"},
		{"500 creates", "mkdir new; for i in {1..500}; do echo $i > new/$i; done; rm -r new"},
	} {
		in := func(dir string) func() *exec.Cmd {
			return func() *exec.Cmd {
				p.shAsRoot("echo 3 > /proc/sys/vm/drop_caches; git version; tar --version")
				return p.command("exec", "--root", "--", "bash", "-ec", "cd "+dir+"; "+work[1])
			}
		}
		b.Run(work[0], func(b *testing.B) { compare(b, p.in(b), 5, in("/workspace"), in("/peer")) })
	}
	p.ok("destroy") // while virtiofsd still answers
}

// BenchmarkFileServerMemory compares a guest that knows 50,000 files with one that knows 5,000.
func BenchmarkFileServerMemory(b *testing.B) {
	p := benchProject(b, `image = "host"`)
	p.onHost("for i in {1..1000}; do mkdir -p $((i<=100 ? 1 : 2))/$i; (cd $((i<=100 ? 1 : 2))/$i; touch {1..50}); done")
	var sizes [2]float64
	for i, dirs := range []string{"1", "1 2"} {
		p.sh("du -s " + dirs)
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", processes()[filesName][0]))
		testenv.Must(b, err)
		_, figure, _ := strings.Cut(string(status), "RssAnon:")
		_, err = fmt.Sscan(figure, &sizes[i])
		testenv.Must(b, err)
	}
	b.ReportMetric(sizes[0]/1024, "MiB-at-5k")
	b.ReportMetric(sizes[1]/1024, "MiB-at-50k")
	b.ReportMetric(sizes[1]/sizes[0], "ratio")
	b.ReportMetric(0, "ns/op")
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
	args, cmdline := qemu.MachineArgs(qemu.TCG, 2, 1024, "")
	compare(b, p, 9, func() *exec.Cmd { return p.command("run", "--", "true") }, func() *exec.Cmd {
		cmd := exec.Command(program, append(args, "-serial", "stdio", "-kernel", image, "-initrd", "/proc/self/fd/3", "-append", fmt.Sprint(cmdline, " ", bundle.Cmdline))...)
		cmd.ExtraFiles = []*os.File{initramfs}
		return cmd
	})
}

// BenchmarkDownload has as its baseline QEMU's -netdev user, on a second card of the same guest.
func BenchmarkDownload(b *testing.B) {
	p := newProject(b, ordinary(), `image = "host"`).withDevice("-netdev user,id=peer,net=10.0.9.0/24,ipv6=off -device virtio-net-pci,netdev=peer,romfile=")
	p.shAsRoot("nft flush ruleset; ip address add 10.0.9.15/24 dev eth1; ip link set eth1 up; ip route add default via 10.0.9.2 metric 9")
	download := func(args ...string) func() *exec.Cmd {
		return func() *exec.Cmd {
			return p.command(append([]string{"exec", "--root", "curl", "-fsSo", "/dev/null"}, args...)...)
		}
	}
	const path = "/?zeros=200000000"
	baseline := download("--interface", "eth1", testenv.Internet4+path)
	b.Run("internet", func(b *testing.B) { compare(b, p.in(b), 5, download(testenv.Internet4+path), baseline) })
	p.configure("image = \"host\"\nnetwork { allow = [\"internet.test\"] }")
	p.ok("apply")
	p.shAsRoot("nft flush ruleset")
	b.Run("allowlist", func(b *testing.B) { compare(b, p.in(b), 5, download("internet.test"+path), baseline) })
}

// BenchmarkTaskList has 100,000 tasks, and as its baseline a queue of one.
func BenchmarkTaskList(b *testing.B) {
	p := benchProject(b, "")
	p.write(map[string]string{"vivarium.hcl": fmt.Sprintf("sandbox \"many\" {\n%s}\nsandbox \"one\" {\n%[1]s}", "image = \"host\"\n"+shellAgent("a", ""))})
	for _, name := range []string{"many", "one"} {
		p.ok("task", "run", "-s", name, "echo "+strings.Repeat("word ", 100))
	}
	p.onHost(`sqlite3 ~/.local/state/vivarium/sandboxes/many-*/tasks.db "INSERT INTO tasks (id, agent, state, priority, task, control)
		SELECT value, agent, state, priority, json_set(task, '$.id', '' || value), control FROM tasks, generate_series(2, 100000)"`)
	list := func(name string) func() *exec.Cmd {
		return func() *exec.Cmd { return p.command("task", "list", "-s", name) }
	}
	compare(b, p, 21, list("many"), list("one"))
}
