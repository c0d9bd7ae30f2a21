//go:build vm

package e2e

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
	"github.com/vivarium-sandbox/vivarium/internal/vm/qemu"
)

// scaled returns a count of rounds, files, bytes or sandboxes. With -short, it returns a twentieth of count, and at
// least 1. Such a run shows only that the benchmarks work, and its figures mean little.
func scaled(count int) int {
	if testing.Short() {
		return max(1, count/20)
	}
	return count
}

// compare runs two commands alternately, and reports their median times and the ratio of those.
func compare(b *testing.B, p *project, rounds int, ours, theirs func() *exec.Cmd) {
	compareTimes(b, rounds, p.timed(ours), p.timed(theirs))
}

// compareTimes takes two measurements alternately, and reports their medians and the ratio of those. The first round is
// a warm-up, and is not counted.
func compareTimes(b *testing.B, rounds int, ours, theirs func() time.Duration) {
	var times [2][]time.Duration
	for range scaled(rounds) + 1 {
		times[0] = append(times[0], ours())
		times[1] = append(times[1], theirs())
	}
	testenv.Report(b, [2][]time.Duration{times[0][1:], times[1][1:]})
}

// timed returns a function that runs a new command, and returns how long the command took. Making the command is not
// timed.
func (p *project) timed(newCommand func() *exec.Cmd) func() time.Duration {
	return func() time.Duration {
		cmd := newCommand()
		start := time.Now()
		p.succeed(cmd)
		return time.Since(start)
	}
}

// startKillable starts a command, which runs until kill is called or the benchmark ends.
func (p *project) startKillable(cmd *exec.Cmd) (kill func()) {
	testenv.Must(p, cmd.Start())
	kill = sync.OnceFunc(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	p.Cleanup(kill)
	return kill
}

// startVirtiofsd starts the Rust virtiofsd with the given cache policy. A client can connect to socket at once.
func (p *project) startVirtiofsd(socket, dir, cachePolicy string) (kill func()) {
	testenv.Must(p, os.RemoveAll(socket))
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket})
	testenv.Must(p, err)
	listener.SetUnlinkOnClose(false)
	defer listener.Close()
	listenerFile, err := listener.File()
	testenv.Must(p, err)
	defer listenerFile.Close()

	asRoot := p.in(p.TB)
	asRoot.user = superuser()
	cmd := asRoot.program(assets+"/tools/bin/virtiofsd", "--fd=3", "--shared-dir="+dir, "--cache="+cachePolicy)
	cmd.ExtraFiles = []*os.File{listenerFile}
	return p.startKillable(cmd)
}

// commandFunc returns a function that makes a new vivarium command on each call, as [compare] needs.
func (p *project) commandFunc(args ...string) func() *exec.Cmd {
	return func() *exec.Cmd { return p.command(args...) }
}

// benchProject returns a project that runs the binaries which `make install` builds.
func benchProject(b *testing.B, body string) *project {
	return newProject(b, ordinary(), body).with("PATH=" + assets + "/installed/bin:" + systemPath())
}

// withDevice returns a copy of the project that passes extra arguments to QEMU. A benchmark uses them to add the
// baseline's device to the same guest.
func (p *project) withDevice(args string) *project {
	program, err := qemu.Find()
	testenv.Must(p, err)
	wrapper := p.root + "/with-baseline/" + filepath.Base(program)
	testenv.WriteFiles(p, "/", map[string]string{wrapper: fmt.Sprintf("#!/bin/sh\nexec %s \"$@\" %s\n", program, args)})
	return p.with("VIVARIUM_QEMU="+wrapper, "PATH="+assets+"/faults:"+systemPath())
}

// BenchmarkPlan compares `vivarium plan` with `vivarium version`, which only starts and exits.
func BenchmarkPlan(b *testing.B) {
	p := benchProject(b, "")
	example, err := os.ReadFile(repository + "/vivarium.hcl.example")
	testenv.Must(b, err)
	p.write(map[string]string{"vivarium.hcl": string(example)})
	compare(b, p, 51, p.commandFunc("plan"), p.commandFunc("version"))
}

// BenchmarkPlanOfMany compares the plan of 100 sandboxes with the plan of 10.
func BenchmarkPlanOfMany(b *testing.B) {
	p := benchProject(b, "")
	p.write(map[string]string{"100.hcl": sandboxBlocks(100, ""), "10.hcl": sandboxBlocks(10, "")})
	p.commitAll()
	compare(b, p, 15, p.commandFunc("plan", "-f", "100.hcl"), p.commandFunc("plan", "-f", "10.hcl"))
}

// sandboxBlocks returns a vivarium.hcl with count sandboxes, named s0, s1 and so on, that all contain body.
func sandboxBlocks(count int, body string) (file string) {
	for i := range count {
		file += fmt.Sprintf("sandbox \"s%d\" {\nimage = \"host\"\nmemory = \"1GiB\"\n%s\n}\n", i, body)
	}
	return file
}

// BenchmarkDownload compares vivarium's network stack with QEMU's -netdev user, on a second network interface of the
// same guest.
func BenchmarkDownload(b *testing.B) {
	const device = "-netdev user,id=peer,net=10.0.9.0/24,ipv6=off -device virtio-net-pci,netdev=peer,romfile="
	p := newProject(b, ordinary(), `image = "host"`).withDevice(device)
	p.ok("apply", "--cold")
	p.shAsRoot(`nft flush ruleset
		ip address add 10.0.9.15/24 dev eth1
		ip link set eth1 up
		ip route add default via 10.0.9.2 metric 9`)
	download := func(args ...string) func() *exec.Cmd {
		return func() *exec.Cmd {
			return p.command(append([]string{"exec", "--root", "curl", "-fsSo", "/dev/null"}, args...)...)
		}
	}
	path := fmt.Sprint("/?zeros=", scaled(200_000_000))
	baseline := download("--interface", "eth1", testenv.Internet4+path)
	b.Run("internet", func(b *testing.B) { compare(b, p.in(b), 5, download(testenv.Internet4+path), baseline) })
	p.configure("image = \"host\"\nnetwork { allow = [\"internet.test\"] }")
	p.ok("apply")
	p.shAsRoot("nft flush ruleset")
	b.Run("allowlist", func(b *testing.B) { compare(b, p.in(b), 5, download("internet.test"+path), baseline) })
}

// BenchmarkTaskList compares `task list` on a queue of 100,000 tasks with the same command on a queue of one.
func BenchmarkTaskList(b *testing.B) {
	p := benchProject(b, "")
	p.write(map[string]string{"vivarium.hcl": sandboxBlocks(2, shellAgent("a", ""))})
	for _, name := range []string{"s0", "s1"} {
		p.ok("task", "run", "-s", name, "echo "+strings.Repeat("word ", 100))
	}
	p.onHost(fmt.Sprintf(`sqlite3 ~/.local/state/vivarium/sandboxes/s0-*/tasks.db "
		INSERT INTO tasks (id, agent, state, priority, task, control)
		SELECT value, agent, state, priority, json_set(task, '$.id', '' || value), control
		FROM tasks, generate_series(2, %d)"`, scaled(100_000)))
	compare(b, p, 21, p.commandFunc("task", "list", "-s", "s0"), p.commandFunc("task", "list", "-s", "s1"))
}

// BenchmarkPathRule compares a download that a path rule allows with a download from a host that receives a secret.
// The host decrypts both.
func BenchmarkPathRule(b *testing.B) {
	p := benchProject(b, `image = "host"
  network { allow = ["GET https://path.example.test/files/**", "secret.example.test"] }
  secret "TOKEN" {
    from_env = "TOKEN"
    hosts    = ["secret.example.test"]
  }`)
	s := startSite(p)
	content := randomBytes(scaled(100 << 20))
	s.mux.HandleFunc("/files/", func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(content) })
	p = p.with(s.trustedBy(p), "TOKEN="+token)
	p.ok("apply", "--trust")
	download := func(host string) func() *exec.Cmd {
		return p.commandFunc("exec", "curl", "-fsSo", "/dev/null", "https://"+host+"/files/large")
	}
	compare(b, p, 5, download("path.example.test"), download("secret.example.test"))
}

// reportTimes is [testenv.Report] for times that a script has measured in some unit.
func reportTimes(b *testing.B, measured [2][]float64, unit time.Duration) {
	var times [2][]time.Duration
	for i, side := range measured {
		for _, amount := range side {
			times[i] = append(times[i], time.Duration(amount*float64(unit)))
		}
	}
	testenv.Report(b, times)
}
