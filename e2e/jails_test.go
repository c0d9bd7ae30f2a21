//go:build vm

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// shellAgent returns the HCL block of an agent that runs each prompt as a bash script. settings are further lines of
// the block.
func shellAgent(name, settings string) string {
	return fmt.Sprintf(`agent %q {
kind = "command"
command = ["bash", "-ec", "eval \"$(cat)\""]
%s
}
`, name, settings)
}

// add queues a task for an agent, and returns the task's ID.
func (p *project) add(agent, prompt string, flags ...string) string {
	p.Helper()
	return p.ok(append(append([]string{"task", "add", "-a", agent}, flags...), "--", prompt)...)
}

// result runs a task that must succeed, and returns the task's result text.
func (p *project) result(agent, prompt string) string {
	p.Helper()
	id := p.add(agent, prompt)
	p.await(0, id)
	return p.task(id).Result
}

// asking starts a task that runs script and then asks a question. It returns the task's ID once the task is waiting
// for the answer, so a test can examine a running task.
func (p *project) asking(agent, script string) string {
	p.Helper()
	id := p.add(agent, script+"\nvivarium-ask 'Go on?' > answer")
	p.await(3, id)
	return id
}

// release answers the question of a task that [project.asking] started, and waits for the task to succeed.
func (p *project) release(id string) {
	p.Helper()
	p.ok("task", "answer", id, "yes")
	p.await(0, id)
}

// probe is a C program that makes a series of system calls, and prints the name of each with "ok" or its error.
const probe = `#define _GNU_SOURCE
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
#define TRY(call, argument) \
	printf(#call " %s\n", syscall(SYS_##call, argument, 0, 0, 0, 0) < 0 ? strerrorname_np(errno) : "ok")
int main(void) {
	TRY(getpriority, 0); TRY(ptrace, -1); TRY(mount, 0); TRY(reboot, 0);
	TRY(kexec_load, 0); TRY(init_module, 0); TRY(finit_module, -1); TRY(delete_module, 0);
	TRY(pivot_root, 0); TRY(chroot, 0); TRY(setns, -1); TRY(unshare, 0);
	TRY(keyctl, -1); TRY(bpf, -1); TRY(perf_event_open, 0); TRY(userfaultfd, 1);
	TRY(clone, CLONE_NEWUSER | CLONE_FS);
}`

// TestJails checks what a task can and cannot do from inside its jail. The subtests share one guest.
func TestJails(t *testing.T) {
	agents := shellAgent("sh", "concurrency = 3\nmemory = \"300MiB\"") +
		shellAgent("builder", `tools = ["go", "nodejs", "own-tool"]`) +
		shellAgent("logged", `seccomp = "log"`) +
		shellAgent("custom", `seccomp = "./profile.json"`) +
		shellAgent("audited", `seccomp = "./log-all.json"`) +
		shellAgent("free", "jail = false")
	p := newProject(t, ordinary(), `
  image = "host"
  network { mode = "none" }
  workspace { hide = ["deps", ".env"] }
  share "docs" {
    source = "./docs"
    mode   = "read-write"
  }
  setup {
    command = "mkdir deps; curl -sS internet.test | sed 's/.*/#define DEP \"&\"/' > deps/dep.h; echo cached > ~/cache"
    allow   = ["internet.test"]
  }
`+agents)
	p.write(map[string]string{
		"docs/page":                   "shared",
		"probe.c":                     probe,
		".gitignore":                  ".env\n",
		".env":                        "private",
		"../home/.local/bin/own-tool": "#!/bin/sh\necho own",
		"log-all.json":                `{"defaultAction": "SCMP_ACT_LOG"}`,
		"profile.json": `{"defaultAction": "SCMP_ACT_ALLOW", ` +
			`"syscalls": [{"names": ["getpriority"], "action": "SCMP_ACT_ERRNO", "errnoRet": 5}]}`,
	})
	p.onHost("gcc -o probe probe.c")
	p.commitAll()
	node, err := filepath.EvalSymlinks(testenv.Binary("node"))
	testenv.Must(t, err)
	pathDirs := []string{p.home + "/.local/bin", systemPath(), filepath.Dir(testenv.Binary("go")), filepath.Dir(node)}
	p = p.with("PATH=" + strings.Join(pathDirs, ":"))
	p.ok("apply", "--trust")
	for _, test := range []struct {
		name string
		run  func(*project)
	}{
		{"walls", testJailIsolation},
		{"seccomp", testSeccomp},
		{"tools", testToolsInAJail},
		{"neighbours", testResourceLimitsOfAJail},
	} {
		t.Run(test.name, func(t *testing.T) { test.run(p.in(t)) })
	}
}

func testJailIsolation(p *project) {
	p.sh("mkdir -p ~/.claude; echo login > ~/.claude/.credentials.json")

	// One task leaves files, a process and an environment variable. Commands in its own jail find all three.
	other := p.asking("sh",
		"echo theirs | tee mark-file ~/mark-file > /tmp/mark-file; id -u > uid; MARK=theirs sleep 601 &")
	const countMarks = `find /workspace /home /tmp /run /mnt -name mark-file 2>/dev/null | wc -l
		pgrep -fc '^sleep 601' || true
		cat /proc/*/environ 2>/dev/null | grep -ac MARK=[t]heirs || true`
	found := p.ok("exec", "--task", other, "--", "bash", "-c", "("+countMarks+") | sed 's/^[1-9].*/some/'; hostname")
	p.expect(found, "some\nsome\nsome\ntask-"+other)

	// A second task finds none of them. It has another user, and no access to the guest's logins, devices or sockets.
	otherUID := p.ok("exec", "--task", other, "cat", "uid")
	found = p.result("sh", countMarks+`
		test $(id -u) != `+otherUID+`; test $(id -u) -gt 100000
		cat /mnt/docs/page ~/cache; echo mine > ~/cache
		for path in /mnt/docs/new /usr/new /etc/new; do touch $path 2>/dev/null && echo wrote $path; done
		for path in .env ~/.claude/.credentials.json /dev/v[dpsh]* /dev/hvc* /dev/virtio-ports /run/vivarium/disk; do
			test -e $path && echo has $path
		done
		find /run /tmp -type s; sudo -n true 2>/dev/null || ls /proc/1/fd/ 2>/dev/null || echo powerless`)
	p.expect(found, "0\n0\n0\nsharedcached\npowerless")
	p.expect(p.sh("cat ~/cache; touch /mnt/docs/new; ls mark-file 2>/dev/null || true"), "cached")

	w := p.openWindow("shell", "--task", other)
	w.typeUntil("echo $(cat ~/mark-file)-$((6*7)); exit\r", "theirs-42")
	p.contains(p.ok("diff", other), "+theirs")
	p.release(other)
	p.fails(125, "only while it runs", "exec", "--task", other, "true")
	p.expect(p.shAsRoot("pgrep -fc '^sleep 601' || true"), "0")
	p.expect(p.result("free", "id -un; sudo -n id -un; echo work > edit"), "agent\nroot")
	p.absent("edit")
}

func testSeccomp(p *project) {
	refused := p.result("sh", "./probe")
	first, rest, _ := strings.Cut(refused, "\n")
	if first != "getpriority ok" || strings.Count(rest, " EPERM") != 16 {
		p.Errorf("want getpriority to succeed and the other 16 calls to fail with EPERM, got:\n%s", refused)
	}
	id := p.add("logged", "./probe")
	p.await(0, id)
	p.contains(p.task(id).Result, "unshare ok", "chroot EFAULT", "setns EBADF", "clone EINVAL")
	p.contains(p.ok("task", "log", id), "would have refused unshare to probe", "would have refused ptrace to probe")
	p.contains(p.result("custom", "./probe"), "getpriority EIO", "unshare ok")

	// A profile that logs every call must not block the jail's init, which answers for each logged call.
	id = p.add("audited", "true")
	p.await(0, id)
	p.contains(p.ok("task", "log", id), "would have refused openat")
}

func testToolsInAJail(p *project) {
	// Under emulation, compiling Go's runtime takes minutes, so the host fills a build cache for the task to copy.
	p.onHost(`echo 'package main; func main() { println("host") }' > main.go
		GOCACHE=$PWD/docs/go-cache go run main.go; echo go-cache >> .gitignore`)
	id := p.add("builder", `own-tool; node -p '"node"'; `+
		`python3 -c 'import threading; threading.Thread(target=print, args=["python"]).start()'
		printf '#include <stdio.h>\n#include "deps/dep.h"\nint main(void) { puts(DEP); }' > main.c
		gcc -o /tmp/c main.c; /tmp/c
		sed -i s/host/go/ main.go; cp -r /mnt/docs/go-cache /tmp; GOCACHE=/tmp/go-cache go run main.go 2>&1
		git add -A; git commit -qm 'Use the dependency'; curl -s internet.test || echo offline`)
	p.await(0, id)
	p.expect(p.task(id).Result, "own\nnode\npython\nhello from "+testenv.Internet4+":80\ngo\noffline")
	commit := p.onHost("git show --format='%an: %s' --name-only vivarium/" + id)
	p.expect(commit, "Host: Use the dependency\n\nmain.c\nmain.go")

	// An agent that does not list the tool does not get it.
	const findTool = `command -v own-tool || ls "$HOME"/../*/.local/bin/own-tool 2>/dev/null || echo lacks`
	p.expect(p.result("sh", findTool), "lacks")
}

// testResourceLimitsOfAJail checks that a task survives while other tasks use up their memory and their processes.
func testResourceLimitsOfAJail(p *project) {
	victim := p.asking("sh", "sleep 602 &")
	hog := p.add("sh", `python3 -c 'kept = [b"x" * 2**20 for _ in range(4000)]'`)
	p.await(1, hog)
	p.contains(p.ok("task", "show", hog), "ran out of memory")

	p.write(map[string]string{"bomb.c": `#include <unistd.h>
int main(void) { while (fork() >= 0); write(1, "full\n", 5); for (;;) sleep(9), fork(); }`})
	p.onHost("gcc -static -o bomb bomb.c")
	bomb := p.add("sh", "./bomb")
	testenv.Eventually(p, "the fork bomb has reached its limit", func() bool {
		return strings.Contains(p.ok("task", "log", bomb), "  full")
	})
	// The init of the full jail is still alive, and reports that it cannot start a command.
	p.fails(126, "resource temporarily unavailable", "exec", "--task", bomb, "true")
	p.expect(p.ok("exec", "--task", victim, "pgrep", "-fc", "^sleep 602"), "1")
	p.release(victim)
	p.ok("task", "cancel", bomb)
	p.contains(p.ok("task", "show", bomb), "cancelled", "limit of processes")
	testenv.Must(p, os.Remove(p.dir+"/bomb"))
}
