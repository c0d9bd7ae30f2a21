//go:build vm

package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/sys/procgroup"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
	"github.com/vivarium-sandbox/vivarium/internal/vm/backend"
	"github.com/vivarium-sandbox/vivarium/internal/vm/qemu"
)

// A user is the account that runs a test's commands. The prefix is put before each command to switch to that account.
type user struct {
	prefix []string
	uid    int
}

// ordinary returns an unprivileged user: uid 1234 if root runs the tests, and otherwise the user who runs them.
func ordinary() user {
	if os.Getuid() == 0 {
		return user{[]string{"setpriv", "--reuid=1234", "--regid=1234", "--clear-groups"}, 1234}
	}
	return user{[]string{"setpriv", "--inh-caps=-all", "--ambient-caps=-all"}, os.Getuid()}
}

// superuser returns root. Unless root runs the tests, that is the root of a new user namespace.
func superuser() user {
	if os.Getuid() == 0 {
		return user{[]string{"env"}, 0}
	}
	return user{[]string{"unshare", "--map-root-user"}, os.Getuid()}
}

// A project is a directory with a vivarium.hcl, together with its own home directory and environment.
type project struct {
	testing.TB
	user user
	// root is the temporary directory that contains dir, the project's directory, and home.
	root, dir, home string
	env             []string
	// backend names the sandbox's backend. settings is the HCL that selects the backend and the image, which configure
	// puts at the start of the sandbox block.
	backend, settings string
	// inputs are the flags that override the flake's inputs. See [project.building].
	inputs []string
}

// newProject returns a project with one sandbox, "dev", whose block contains body. When the test ends, the project is
// destroyed, and the test fails if a process, socket, port, mount or sandbox state is left.
func newProject(t testing.TB, u user, body string) *project {
	// A subreaper adopts orphaned processes, so they stay descendants of the test, and the final check finds them.
	testenv.Must(t, unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
	if accel == qemu.KVM {
		openToEveryone(t, backend.KVMDevice)
	}
	root, err := os.MkdirTemp("", "vivarium-test")
	testenv.Must(t, err)
	// The paths are as awkward as real ones can be: long, and with a space and a comma.
	long := root + "/a b,c" + strings.Repeat("/"+strings.Repeat("long", 12), 4)
	p := &project{TB: t, user: u, backend: "qemu", root: root, dir: long + "/project", home: long + "/home"}
	p.env = []string{
		"PATH=" + p.home + "/.local/bin:" + systemPath(),
		"HOME=" + p.home,
		"USER=tester",
		"TMPDIR=" + long,
		"XDG_CACHE_HOME=" + root + "/cache",
		"VIVARIUM_ACCEL=" + string(accel),
		"VIVARIUM_GUEST_TIMEOUT=" + os.Getenv("VIVARIUM_GUEST_TIMEOUT"),
		"VIVARIUM_KVM_TIMEOUT=" + os.Getenv("VIVARIUM_KVM_TIMEOUT"),
	}
	testenv.Must(t, os.MkdirAll(p.home, 0o755))
	if out, err := exec.Command("cp", "-a", assets+"/xdg", root+"/cache").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	p.configure(body)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(p.try("logs").out, p.try("console").out)
			p.try("destroy", "--all", "--force") // The test may have stopped while an agent was open.
		}
		p.ok("destroy", "--all")
		p.checkNothingRuns()
		left, _ := filepath.Glob(p.home + "/.local/state/vivarium/sandboxes/*")
		left = slices.DeleteFunc(left, func(root string) bool { return state.Dir{Root: root}.HasOnlyHistory() })
		for _, root := range left {
			t.Errorf("destroy left %s in %s", capture(exec.Command("ls", "-mAR", root)).out, root)
		}
		_ = exec.Command("chmod", "-R", "u+w", root).Run() // Nix's store is read-only
		testenv.Must(t, os.RemoveAll(root))
	})
	return p
}

// in returns a copy of the project that reports its failures to the subtest t.
func (p *project) in(t testing.TB) *project {
	same := *p
	same.TB = t
	return &same
}

// with returns a copy of the project with more environment variables, each given as NAME=VALUE.
func (p *project) with(env ...string) *project {
	same := *p
	same.env = slices.Concat(p.env, env)
	return &same
}

// addToPath appends the directory that has a program to the project's PATH.
func (p *project) addToPath(program string) {
	var path string
	for _, entry := range p.env {
		if strings.HasPrefix(entry, "PATH=") {
			path = entry
		}
	}
	p.env = append(p.env, path+":"+filepath.Dir(testenv.Binary(program)))
}

// configure writes a vivarium.hcl with one sandbox, "dev", whose block contains body.
func (p *project) configure(body string) {
	p.write(map[string]string{"vivarium.hcl": "sandbox \"dev\" {\n  memory = \"1GiB\"\n" + p.settings + body + "\n}\n"})
}

// write creates files, given as paths relative to the project's directory. It then makes the project's user the owner
// of everything under p.root.
func (p *project) write(files map[string]string) {
	testenv.WriteFiles(p, p.dir, files)
	testenv.Must(p, filepath.WalkDir(p.root, func(path string, _ fs.DirEntry, _ error) error {
		_ = os.Lchown(path, p.user.uid, -1) // a running sandbox's files come and go
		return nil
	}))
}

// read returns the content of a file in the project's directory, or "" if the file cannot be read.
func (p *project) read(name string) string {
	content, _ := os.ReadFile(filepath.Join(p.dir, name))
	return string(content)
}

// program returns a command that runs on the host as the project's user, in the project's directory and environment.
func (p *project) program(name string, args ...string) *exec.Cmd {
	cmd := exec.Command(p.user.prefix[0], slices.Concat(p.user.prefix[1:], []string{name}, args)...)
	cmd.Dir, cmd.Env = p.dir, p.env
	return cmd
}

// command returns a vivarium command for the project.
func (p *project) command(args ...string) *exec.Cmd { return p.program("vivarium", args...) }

// A result is the standard output, standard error and exit status of a command.
type result struct {
	out, err string
	status   int
}

func capture(cmd *exec.Cmd) result {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	if cmd.ProcessState == nil { // the command did not start
		stderr.WriteString(err.Error())
	}
	return result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

func (p *project) run(cmd *exec.Cmd) result {
	defer watchForHang(p, fmt.Sprint(cmd.Args))()
	return capture(cmd)
}

// try runs vivarium, and returns the result whatever the exit status is.
func (p *project) try(args ...string) result { return p.run(p.command(args...)) }

// succeed runs cmd, and returns its trimmed standard output. It stops the test if the command fails.
func (p *project) succeed(cmd *exec.Cmd) string {
	p.Helper()
	r := p.run(cmd)
	if r.status != 0 {
		p.Fatalf("%q: status %d\n%s%s", cmd.Args, r.status, r.out, r.err)
	}
	return strings.TrimSpace(r.out)
}

// ok runs vivarium, and returns its trimmed standard output. It stops the test if the command fails.
func (p *project) ok(args ...string) string {
	p.Helper()
	return p.succeed(p.command(args...))
}

// fails runs vivarium, and checks that it exits with status and that its standard error contains saying. With status 0,
// it checks a message from a command that succeeds.
func (p *project) fails(status int, saying string, args ...string) {
	p.Helper()
	if r := p.try(args...); r.status != status || !strings.Contains(r.err, saying) {
		p.Errorf("%q: want status %d and %q, got %d:\n%s", args, status, saying, r.status, r.err)
	}
}

// sh runs a bash script in the guest, like [project.ok].
func (p *project) sh(script string) string {
	p.Helper()
	return p.ok("exec", "--", "bash", "-ec", script)
}

// shAsRoot runs a bash script as the guest's root. A container has no root, so there it runs as the only user.
func (p *project) shAsRoot(script string) string {
	p.Helper()
	if !p.can().HasKernel {
		return p.sh(script)
	}
	return p.ok("exec", "--root", "--", "bash", "-ec", script)
}

func (p *project) expect(got, want string) {
	p.Helper()
	testenv.Equal(p, got, want)
}

func (p *project) contains(got string, wanted ...string) {
	p.Helper()
	for _, want := range wanted {
		if !strings.Contains(got, want) {
			p.Errorf("no %q in:\n%s", want, got)
		}
	}
}

func (p *project) status() keeperapi.Status {
	p.Helper()
	var all struct{ Sandboxes []keeperapi.Status }
	testenv.Must(p, json.Unmarshal([]byte(p.ok("status", "--json")), &all))
	return all.Sandboxes[0]
}

// processes returns the PIDs of the test's live descendants, by process name. It also reaps the dead orphans that the
// test has adopted as a subreaper.
func processes() map[string][]int {
	found := map[string][]int{}
	for _, pid := range procgroup.PIDs() {
		stat, ok := procgroup.ReadStat(pid)
		for at := stat; ok && at.Parent != 0; at, ok = procgroup.ReadStat(at.Parent) {
			if strings.HasPrefix(stat.Name, ".qemu-system") { // nixpkgs' wrapper starts QEMU under this name
				stat.Name = qemuName
			}
			if at.Parent == os.Getpid() && !stat.Zombie {
				found[stat.Name] = append(found[stat.Name], pid)
			}
		}
		if stat.Zombie && stat.Parent == os.Getpid() && stat.Group != unix.Getpgrp() {
			_, _ = unix.Wait4(pid, nil, unix.WNOHANG, nil)
		}
	}
	return found
}

// The kernel cuts a process's name to 15 bytes.
var qemuName = ("qemu-system-" + hostinfo.Arch())[:15]

const keeperName, filesName = "vivarium-keeper", "vivarium-files"

// signal sends sig to the test's descendant with the given name. There must be exactly one.
func (p *project) signal(name string, sig unix.Signal) {
	p.Helper()
	pids := processes()[name]
	if len(pids) != 1 {
		p.Fatalf("want exactly one process named %s, got %v", name, processes())
	}
	testenv.Must(p, unix.Kill(pids[0], sig))
}

// checkNothingRuns fails the test if a process, socket, listening port or mount is left.
func (p *project) checkNothingRuns() {
	p.Helper()
	// A command can return a moment before the keeper exits, because the keeper releases its lock first.
	testenv.Eventually(p, "no process is left", func() bool { return len(processes()) == 0 })
	_ = filepath.WalkDir(p.root, func(path string, entry fs.DirEntry, _ error) error {
		if entry != nil && entry.Type() == fs.ModeSocket && strings.Contains(path, "/vivarium/") {
			p.Errorf("a socket is left: %s", path)
		}
		return nil
	})
	p.expect(listening(), "")
	if mounts, _ := os.ReadFile("/proc/thread-self/mountinfo"); bytes.Contains(mounts, []byte(p.root)) {
		p.Errorf("a mount is left:\n%s", mounts)
	}
}

// listening returns the listening TCP and UDP sockets of the tests' network namespace, as ss prints them.
func listening() string { return capture(exec.Command(testenv.Binary("ss"), "-Hltu")).out }

func freePort(t testing.TB) int {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	testenv.Must(t, err)
	defer listener.Close()
	return listener.Addr().(*net.TCPAddr).Port
}
