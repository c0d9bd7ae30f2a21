//go:build vm

package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// This file follows tasks from a prompt to merged code: verification, attempts, chains, landing and pull requests.

// fixer is an agent whose work passes only once it has been told of a failure.
const fixer = `agent "fixer" {
  kind    = "command"
  command = "if grep -q 'answer is wrong'; then echo right; else echo wrong; fi >answer"
}
`

// picker is an agent that runs only those lines of its prompt that start with git or sed.
const picker = `agent "picker" {
  kind    = "command"
  command = "grep '^git \\|^sed ' | sh"
}
`

const checkAnswer = `grep -qx right answer || { echo the answer is wrong; exit 3; }`

func TestLanding(t *testing.T) { testLanding(t, "container") }

func TestLongLandingInAVM(t *testing.T) { testLanding(t, "qemu") }

func testLanding(t *testing.T, backend string) {
	p := newProjectOn(t, backend, "")
	_, url := startProvider(p)
	p.configure(fmt.Sprintf(`
  network { mode = "none" }
  notify = "echo \"$VIVARIUM_STATE $VIVARIUM_MESSAGE\" >>\"$HOME/notices\""
  verify {
    command = "test ! -e broken"
    retries = 1
  }
  provider "anthropic" { base_url = %q }
  agent "spender" {
    kind    = "command"
    command = %q
    budget { tokens = 100 }
  }
`, url, strings.ReplaceAll(callModel, "%", "%%")) + shellAgent("sh", "") + fixer + picker)
	p.write(map[string]string{".gitignore": "ignored\n"})
	p.onHost("seq 20 >text")
	p.commitAll()
	p = p.with("ANTHROPIC_API_KEY=" + modelKey)
	p.contains(p.ok("plan"), "needs approval: run")
	p.ok("apply", "--trust")

	for _, test := range []struct {
		name string
		run  func(*project)
	}{
		{"verify", testVerification},
		{"attempts", testAttempts},
		{"chain", testChains},
		{"rebase", testRebase},
		{"protected", testLandingProtectedFiles},
		{"pr", testPullRequest},
		{"notify", testNotifications},
	} {
		t.Run(test.name, func(t *testing.T) {
			p := p.in(t)
			p.onHost("git reset -q --hard; git clean -fdq")
			test.run(p)
		})
	}
}

func testVerification(p *project) {
	fixed := p.add("fixer", "Answer", "--verify", checkAnswer)
	p.contains(p.await(0, fixed), "verified")
	p.expect(fmt.Sprint(p.task(fixed).Verification.Tries, " ", p.onHost("git show vivarium/"+fixed+":answer")), "2 right")
	p.contains(p.ok("task", "log", fixed), "failed with status 3", "the answer is wrong", "passed")

	// The check sees only the branch: no ignored file, home directory or process of the agent's.
	const cheat = "touch ignored ~/cheat; sleep 600 & echo All tests pass; exit"
	cheater := p.add("sh", cheat, "--verify", "test -e ignored || test -e ~/cheat || pgrep -x sleep")
	p.contains(p.await(1, cheater), "failed, on branch", "verification:")

	// The agent's git filter gives other content each time that the work is collected.
	const twoFaced = `git config filter.f.clean 'if mkdir .git/seen; then echo right; else echo wrong; fi'
		echo 'answer filter=f' >.git/info/attributes; touch answer; exit`
	sly := p.add("sh", twoFaced, "--verify", checkAnswer)
	p.try("task", "wait", sly)
	if delivered := p.task(sly); delivered.Verification.Commit != delivered.Commit {
		p.Errorf("checked %s, but delivered %s", delivered.Verification.Commit, delivered.Commit)
	}

	broken := p.add("sh", "touch broken; exit")
	p.await(1, broken)
	p.contains(p.ok("task", "show", broken), "`test ! -e broken` failed with status 1, on try 2", "A broken")
	p.fails(1, "--allow-failed", "task", "land", broken)

	// The second try has only what the first has left of the budget.
	spender := p.add("spender", "Spend", "--verify", "false")
	p.contains(p.await(1, spender), "over-budget")
}

func testAttempts(p *project) {
	p.write(map[string]string{"draft": "mine"})
	ids := strings.Fields(p.ok("task", "add", "--attempts", "3", "-a", "sh", "-a", "fixer", "--verify", checkAnswer,
		"cp draft answer; exit"))
	p.try("task", "wait")
	rows := strings.Split(p.ok("task", "compare", ids[2]), "\n")
	p.expect(strings.Join(strings.Fields(rows[1])[:6], " "), ids[1]+" fixer verified 1 +1 -0")
	p.contains(rows[2]+rows[3], ids[0], ids[2], "failed verification")

	p.contains(p.ok("task", "land", "--clean", ids[1]), "Landed task", "A answer", "removed "+ids[0], "removed "+ids[2])
	p.expect(p.onHost("cat answer; git status --short; git branch --list vivarium/"+ids[0]), "right\n?? draft")
	p.contains(p.ok("task", "land", ids[1]), "already has")

	idle := strings.Fields(p.ok("task", "add", "--attempts", "2", "-a", "sh", "true"))
	p.ok("task", "wait")
	p.fails(1, "the other attempts are kept", "task", "land", "--clean", idle[0])
	p.ok("task", "show", idle[1])
}

func testChains(p *project) {
	first := p.add("sh", "sleep 1; echo 1 >chain")
	p.write(map[string]string{"../list": "\ufeff# Two of them.\r\necho 2 >>chain\r\n\r\ncp chain copy\r\n"})
	later := strings.Fields(p.ok("task", "add", "-a", "sh", "--after", first[:5], "--from", "../list"))
	p.await(0, later[0])
	p.await(0, later[1])
	p.ok("task", "land", first)
	p.ok("task", "land", later[0])
	p.ok("task", "land", "--squash", later[1])
	p.expect(p.onHost("cat chain copy; git status --short"), "1\n2\n1")
}

func testRebase(p *project) {
	id := p.add("picker", "sed -i 5s/5/theirs/ text")
	p.await(0, id)
	p.onHost("sed -i 5s/5/mine/ text; git commit -qam mine")
	p.fails(1, "conflict in:\n  text\nhint: nothing has changed", "task", "land", id)

	const resolve = "sed -i '/^[<=>]/d' text; git commit -qam resolved"
	p.ok("task", "continue", "--rebase", id, resolve)
	p.await(0, id)
	p.ok("task", "land", id)
	p.expect(p.onHost("sed -n 5,6p text; git log -2 --format=%s; git show vivarium/"+id+".run-1:text | sed -n 5p"),
		"mine\ntheirs\nresolved\nmine\ntheirs")
}

func testLandingProtectedFiles(p *project) {
	id := p.add("sh", "echo 'touch /tmp/owned' >.envrc")
	p.await(0, id)
	p.fails(1, ".envrc", "task", "land", id)
	p.expect(p.read(".envrc"), "")
	p.ok("task", "land", "--allow-protected", id)
	p.contains(p.read(".envrc"), "owned")
	p.onHost("git reset -q --hard HEAD^; git branch -qD vivarium/" + id)
}

// fakeGH stands in for GitHub's command, and records how it was called.
const fakeGH = "#!/bin/sh\nprintf '%s\\n' \"$PWD\" \"$@\" >\"$HOME/gh-call\"; echo https://github.test/pull/1\n"

func testPullRequest(p *project) {
	p.write(map[string]string{"../home/.local/bin/gh": fakeGH, "private": "not for the remote"})
	pointer := p.onHost("echo large | git lfs clean")
	id := p.add("sh", "echo '"+pointer+"' >public; echo Ask @somebody")
	p.await(0, id)
	p.fails(1, `no remote "origin"`, "task", "pr", id)
	p.onHost("git init -q --bare ../remote; git remote add origin \"file://$PWD/../remote\"")

	for range 2 {
		p.expect(p.ok("task", "pr", "--draft", id), "https://github.test/pull/1")
	}
	p.expect(p.onHost("git --git-dir ../remote show --format= --name-only vivarium/"+id+
		"; git --git-dir ../remote log --all --format=%s -- private"), "public")
	p.expect(p.onHost("cat ../remote/lfs/objects/*/*/*"), "large")
	p.contains(p.read("../home/gh-call"), "/\npr\ncreate\n", "--head=vivarium/"+id, "--draft",
		"\n    Ask @somebody\n", "`test ! -e broken` passed")
}

func testNotifications(p *project) {
	id := p.add("sh", "vivarium-ask 'Is $(touch ~/owned) fine?'")
	told := func(text string) {
		testenv.Eventually(p, "the user is told: "+text, func() bool {
			notices, _ := os.ReadFile(p.home + "/notices")
			return strings.Contains(string(notices), text)
		})
	}
	told("waiting Task " + id + " in project has a question: Is $(touch ~/owned) fine?")
	p.ok("task", "answer", id, "No")
	told("succeeded Task " + id)
	p.await(0, id)
}
