//go:build vm

package e2e

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
)

// This file tests undo with real guests. Package fileserver has the property test.

func (p *project) checkpoints() []checkpoint.Checkpoint {
	p.Helper()
	var listing checkpoint.Listing
	testenv.Must(p, json.Unmarshal([]byte(p.ok("history", "--json")), &listing))
	return listing.Checkpoints
}

func (p *project) readTree() testenv.Tree { return testenv.ReadTree(p, p.dir) }

func (p *project) requireTree(what string, want testenv.Tree) {
	p.Helper()
	testenv.RequireSameTree(p, what, want, p.readTree())
}

// newUndoProject returns a repository with a file of every sort, whose guest has made a commit.
func newUndoProject(t *testing.T, backend string) *project {
	p := newProjectOn(t, backend, `network { mode = "none" }`)
	p.write(map[string]string{"src/a.go": "one\n", ".gitignore": "ignored\n", ".vscode/tasks.json": "{}"})
	p.commitAll()
	p.onHost(`mkdir -p ignored/empty; head -c 8192 /dev/urandom > ignored/data; ln ignored/data twin; ln -s src link
		echo untracked > "$(printf 'odd\377\nname')"; mkfifo pipe; chmod 400 src/a.go; chmod 555 ignored/empty`)
	p.ok("apply", "--trust")
	p.sh("echo two > src/b.go; git add src; git commit -qm second")
	return p
}

func TestUndo(t *testing.T) {
	p := newUndoProject(t, "qemu")
	for _, test := range []struct {
		name string
		run  func(*project)
	}{
		{"everything", testUndoOfEverything},
		{"an edit of the same size", testGuestSeesAnEditOfTheSameSize},
		{"open files", testUndoOfOpenFiles},
		{"the user's edits", testUndoKeepsTheUsersEdits},
		{"the user's git", testUndoBesideTheUsersGit},
		{"locked directories", testUndoBehindALockedDirectory},
		{"held files", testUndoAndHeldFiles},
		{"kills", testKilledUndo},
		{"lifetime", testHistoryOutlivesTheGuest},
	} {
		t.Run(test.name, func(t *testing.T) { test.run(p.in(t)) })
	}
}

func TestUndoInContainers(t *testing.T) {
	for _, backend := range containers {
		t.Run(backend, func(t *testing.T) {
			p := newUndoProject(t, backend)
			testUndoOfEverything(p)
			testUndoLimit(p)
		})
	}
}

func testUndoOfEverything(p *project) {
	before := p.readTree()
	p.sh(`echo more >> twin; rm -rf .git .vscode *; mkdir -p made/deep; echo new > made/deep/file; chmod 0 made/deep made`)
	p.absent("src", ".git/HEAD")
	p.contains(p.ok("history"), "exec: bash -ec 'echo more >> twin; rm -rf .git")
	p.contains(p.ok("undo", "--dry-run"), "Would go back to checkpoint")
	p.absent("src")

	p.contains(p.ok("undo"), "M .git/, ", "A src/, 2 files", "D made/, 1 file", `A odd\xff\nname`)
	p.requireTree("after the undo", before)
	p.expect(p.onHost("git fsck --strict 2>&1; git log --format=%s"), "second\nfirst")
	p.expect(p.sh("git log -1 --format=%s; cat src/a.go .vscode/tasks.json; test -f vivarium.hcl; test ! -e made"),
		"second\none\n{}")
	p.fails(0, "Nothing is waiting", "diff")

	p.ok("redo")
	p.absent("src")
	p.ok("undo")
	p.requireTree("after the second undo", before)
}

// testGuestSeesAnEditOfTheSameSize checks what an undo relies on when it rewrites a file that the guest has cached.
func testGuestSeesAnEditOfTheSameSize(p *project) {
	p.onHost("echo old > cached")
	p.expect(p.sh("cat cached"), "old")
	p.onHost("echo new > cached; sleep 0.5") // The guest's watchers hear of the edit before anything reads the file.
	p.expect(p.sh("cat cached"), "new")
}

// testUndoOfOpenFiles changes files through a descriptor and a mapping that are older than the checkpoint.
func testUndoOfOpenFiles(p *project) {
	const program = `
import mmap, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
log = open("log", "a", buffering=1)
data = open("twin", "r+b")
mapped = mmap.mmap(data.fileno(), 0)
log.write("before\n")
print(flush=True)
signal.sigwait([signal.SIGTERM])
log.write("after\n")
mapped[:4] = b"evil"
mapped.flush()`
	cmd, _ := p.start("exec", "python3", "-c", program)
	p.ok("checkpoint", "while-open")
	before := p.readTree()
	testenv.Must(p, cmd.Process.Signal(unix.SIGTERM))
	testenv.Must(p, cmd.Wait())
	p.expect(p.read("log")+p.read("ignored/data")[:4], "before\nafter\nevil")

	p.contains(p.ok("diff", "--since", "while-open"), " before\n+after", "M twin")
	p.ok("undo", "--to", "while-open")
	p.requireTree("after the undo", before)
	p.expect(p.sh("cat log; sha256sum < twin"), p.onHost("cat log; sha256sum < twin"))
}

func testUndoKeepsTheUsersEdits(p *project) {
	p.sh("echo theirs | tee src/b.go > src/c.go")
	p.onHost("echo mine >> src/b.go")
	edited := p.readTree()
	p.fails(1, "src/b.go: you have changed it since the guest did", "undo")
	p.contains(p.try("undo", "--json").out, `"conflicts": [`, "src/b.go", `"applied": false`)
	p.requireTree("after the refusal", edited)

	p.expect(p.ok("undo", "src/c.go"), fmt.Sprintf(
		"Went back to checkpoint %d (exec: bash -ec 'echo theirs | tee src/b.go > src/c.go'):\n  D src/c.go",
		p.checkpoints()[1].ID))
	p.ok("undo", "--force")
	p.expect(p.read("src/b.go"), "two\n")
	p.ok("redo")
	p.expect(p.read("src/b.go"), "theirs\nmine\n")
}

func testUndoBesideTheUsersGit(p *project) {
	p.sh("echo three > src/b.go; git commit -qam third")
	p.onHost("touch src/a.go; git status; git branch keep")
	p.sh("touch src/a.go; git status")
	p.contains(p.ok("undo"), "git commit -qam third")
	p.expect(p.onHost("git fsck --strict 2>&1; git log -1 --format=%s; git show keep:src/b.go"), "second\nthree")
}

// testUndoBehindALockedDirectory writes through an open file whose name is out of date and out of reach.
func testUndoBehindALockedDirectory(p *project) {
	p.onHost("mkdir locked; echo mine > locked/file")
	before := p.readTree()
	p.sh("ln locked/file other; exec 3<>other; rm other; chmod 0 locked; echo evil >&3")
	p.ok("undo")
	p.requireTree("after the undo", before)
}

func testUndoAndHeldFiles(p *project) {
	p.sh("mkdir hooks; echo evil > hooks/pre-commit")
	p.sh("rm hooks/pre-commit; echo evil > .envrc")
	p.onHost("git config core.hooksPath hooks")
	p.fails(1, "hooks/pre-commit: the path is protected now", "undo", "--force")
	p.absent("hooks/pre-commit", ".envrc")
	p.contains(p.ok("diff"), "A .envrc")
	p.ok("reject", "--all")
	p.onHost("git config --unset core.hooksPath")

	// A held deletion is a change set too, so this undo must not reach the command before it.
	p.sh("echo good > work")
	p.sh("rm -r .vscode")
	p.fails(0, "are discarded", "undo")
	p.expect(p.sh("cat work .vscode/tasks.json"), "good\n{}")
}

// testKilledUndo kills a real undo at each of its steps. The next command must finish the undo or roll it back.
func testKilledUndo(p *project) {
	p.ok("checkpoint", "clean")
	clean := p.readTree()
	p.sh("rm -r link src; mkdir src; echo more >> twin")
	changed := p.readTree()
	p.ok("stop") // An undo would wait a second for a running guest's cache.

	faulty := p.with("PATH="+assets+"/faults:"+systemPath(), "VIVARIUM_FAULT_COUNTER="+p.root+"/steps")
	outcomes := map[bool]int{}
	for step := 1; ; step++ {
		p.onHost(": > " + p.root + "/steps")
		r := faulty.with(fmt.Sprint("VIVARIUM_FAULT=kill ", step)).try("undo", "--to", "clean")
		if wasKilled := r.status < 0; !wasKilled {
			p.expect(r.err, "")
			break
		}
		isFinished := strings.Contains(p.try("status").err, "has now been finished")
		outcomes[isFinished]++
		if isFinished {
			p.requireTree(fmt.Sprint("finished from step ", step), clean)
			p.ok("redo")
		}
		p.requireTree(fmt.Sprint("after step ", step), changed)
	}
	p.requireTree("after the last undo", clean)
	if outcomes[true] < 5 || outcomes[false] == 0 {
		p.Errorf("%d undos were finished, and %d rolled back", outcomes[true], outcomes[false])
	}
}

func testHistoryOutlivesTheGuest(p *project) {
	before := p.readTree()
	p.ok("run", "rm", "-rf", "src")
	p.contains(p.ok("history"), "run: rm -rf src")

	// The guest is in the middle of its changes when the keeper and the recorder in it die.
	cmd, _ := p.start("exec", "bash", "-c", "rm twin; echo; for ((i = 0; ; i++)); do echo $i > a; mv a b$((i % 9)); done")
	testenv.Eventually(p, "the guest is writing", func() bool { return p.read("b8") != "" })
	p.signal(keeperName, unix.SIGKILL)
	_ = cmd.Wait()
	testenv.Eventually(p, "no process is left", func() bool { return len(processes()) == 0 })

	p.fails(0, "Keeping the undo history", "destroy")
	p.expect(p.ok("destroy"), "dev: nothing to destroy")
	p.ok("undo")
	p.ok("undo")
	p.requireTree("after two undos", before)
	p.fails(0, "Dropping the undo history", "destroy", "--force")
	p.fails(1, "no history", "undo")
}

func testUndoLimit(p *project) {
	p.onHost("head -c 2M /dev/urandom > large")
	p.configure(`workspace { undo_limit = "1MiB" }`)
	p.ok("apply")
	p.fails(1, "No space left on device", "exec", "rm", "large")
	p.contains(p.ok("logs"), "refused a change that could not be undone", "large", "undo_limit")
	p.contains(p.ok("audit", "--kind", "undo"), "refused", "undone")
	p.sh("cp large theirs")
	p.sh("rm theirs")

	p.configure("workspace { undo = false }")
	p.fails(1, "with no way to undo that", "apply")
	p.ok("apply", "--trust")
	p.ok("history", "--clear")
	p.sh("rm large")
	p.fails(1, "nothing to undo", "undo")
}
