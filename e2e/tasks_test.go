//go:build vm

package e2e

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// tasks returns the tasks that `vivarium task list` shows with the given flags.
func (p *project) tasks(flags ...string) []shownTask {
	p.Helper()
	var list struct{ Tasks []shownTask }
	testenv.Must(p, json.Unmarshal([]byte(p.ok(append([]string{"task", "list", "--json"}, flags...)...)), &list))
	return list.Tasks
}

// ended checks that a task has finished in the given state, that the file "edit" on its branch has the content edit,
// and that the last line of its transcript names the same state and branch.
func (p *project) ended(id string, state task.State, edit string) {
	p.Helper()
	t := p.task(id)
	p.expect(string(t.State)+" "+p.onHost("git show "+t.Branch+":edit"), string(state)+" "+edit)
	transcript, _ := os.ReadFile(t.Transcript)
	var last task.Entry
	for line := range strings.Lines(string(transcript)) {
		testenv.Must(p, json.Unmarshal([]byte(line), &last))
	}
	p.expect(fmt.Sprint(last.Type, " ", last.State, " ", last.Branch), "end "+string(state)+" "+t.Branch)
}

// callModel is a shell command that calls the model through the gateway. Its output ends with the HTTP status.
const callModel = `curl -sS -w ' %{http_code}\n' -H "x-api-key: $ANTHROPIC_API_KEY" -d '{"model":"m"}' ` +
	`$ANTHROPIC_BASE_URL/v1/messages | tail -1`

// TestTasks runs in a container, because its subtests are about tasks and not about the VM.
func TestTasks(t *testing.T) { testTasks(t, "container") }

func testTasks(t *testing.T, backend string) {
	p := newProjectOn(t, backend, "")
	_, url := startProvider(p)
	agents := shellAgent("sh", "") +
		shellAgent("brief", `timeout = "4s"`) +
		shellAgent("frugal", "budget { tokens = 200 }") +
		"agent \"own\" {\nkind = \"claude-code\"\nauth = \"login\"\n}"
	p.configure(fmt.Sprintf(`network { allow = ["internet.test"] }
provider "anthropic" { base_url = %q }
`, url) + agents)
	// No test can log in to Claude Code, so this script replaces it. In a task, the script prints the stored login.
	// It always stores a new login, which names the task or "user".
	p.write(map[string]string{"../home/.local/bin/claude": `#!/bin/sh
if [ -n "$VIVARIUM_TASK" ]; then tr -d "{}" < ~/.claude/.credentials.json; fi
mkdir -p ~/.claude
echo "{\"by\":\"${VIVARIUM_TASK:-user}$ANTHROPIC_API_KEY$ANTHROPIC_AUTH_TOKEN\"}" > ~/.claude/.credentials.json`})
	p.commitAll()
	p = p.with("ANTHROPIC_API_KEY=" + modelKey)
	p.ok("trust")
	for _, test := range []struct {
		name string
		run  func(*project)
	}{
		{"endings", testEndings},
		{"follow-ups", testFollowUps},
		{"order", testOrder},
		{"budget", testBudget},
		{"audit", testAudit},
		{"tmux", testTmux},
		{"mcp", testMCP},
		{"stopping", testStoppingWithTasks},
		{"run", testTaskRun},
	} {
		t.Run(test.name, func(t *testing.T) { test.run(p.in(t)) })
	}
}

// testEndings checks that a task's work is kept when the task fails, times out or destroys its repository.
func testEndings(p *project) {
	failed := p.add("sh", "echo half > edit; printf 'oops\\033[2J\\n' >&2; exit 7")
	slow := p.add("brief", "echo slow > edit; trap '' TERM; sleep 600")
	testenv.Eventually(p, "the failing task has finished", func() bool { return p.task(failed).Finished })
	r := p.try("task", "wait")
	p.contains(fmt.Sprint(r.status, " ", r.out), "1 "+failed+": failed", "status 7: oops", slow+": timed-out")
	p.ok("task", "wait")
	p.ended(failed, task.Failed, "half")
	log := p.ok("task", "log", "-f", failed)
	if !strings.Contains(log, "  oops\n") || *p.task(failed).ExitStatus != 7 {
		p.Errorf("want exit status 7, and a line with only \"oops\" in the log:\n%s", log)
	}
	p.ended(slow, task.TimedOut, "slow")

	// An agent may leave its repository in any state.
	wrecked := p.add("sh", "echo kept > edit; rm -rf .git")
	p.try("task", "wait", wrecked)
	t := p.task(wrecked)
	_, dir, _ := strings.Cut(t.Error, " are in ")
	kept, _ := os.ReadFile(dir + "/edit")
	p.expect(string(t.State)+" "+string(kept), "failed kept\n")

	// If a task's work can be neither delivered as a branch nor copied out, the guest's disk is kept.
	vast := p.add("sh", "rm -rf .git; truncate -s 1T vast")
	p.contains(p.await(1, vast), "stay on the guest's disk")
	p.fails(1, "only on the guest's disk", "destroy")
	p.fails(1, "only on the guest's disk", "task", "retry", vast)
	p.ok("task", "rm", vast)
}

func testFollowUps(p *project) {
	p.write(map[string]string{"draft": "mine"})
	id := p.add("sh", "cat draft > edit; echo 'exit 1' > .envrc", "--branch", "topic")
	p.contains(p.await(0, id), "on branch topic", ".envrc")
	testenv.Must(p, os.Remove(p.dir+"/draft"))
	p.expect(p.onHost("git log --format=%s main..topic; git status --short"),
		"cat draft > edit; echo 'exit 1' > .envrc\nUncommitted work from before the task")
	p.fails(1, "there is a branch topic already", "task", "add", "-a", "sh", "--branch", "topic/x", "true")
	p.ok("task", "retry", id[:5])
	p.await(0, id)
	p.ok("task", "continue", id, "vivarium-ask 'And?' >> edit")
	p.contains(p.await(3, id), "And?")
	p.ok("task", "answer", id, "$(yours)")
	p.await(0, id)
	p.ended(id, task.Succeeded, "mine$(yours)")
	p.expect(p.onHost("git show topic.run-1:edit"), "mine")

	// A retry also keeps the extra branches of the first run.
	const commitOnSideBranch = "git checkout -qb side; git commit -qm $RANDOM$RANDOM --allow-empty; git checkout -q -"
	sided := p.add("sh", commitOnSideBranch, "--branch", "sided")
	p.await(0, sided)
	first := p.onHost("git rev-parse sided.side")
	p.ok("task", "retry", sided)
	p.await(0, sided)
	p.expect(p.onHost("git rev-parse sided.run-1.side; git rev-list --count sided.run-1.side..sided.side"), first+"\n1")
	p.ok("task", "rm", id)
	p.fails(1, "there is no task", "task", "show", id)
	p.onHost("git rev-parse topic")
}

func testOrder(p *project) {
	first := p.asking("sh", "echo begun > edit")
	low, dropped, high := p.add("sh", "true"), p.add("sh", "true"), p.add("sh", "true", "--priority", "1")
	p.fails(124, "", "task", "wait", "--timeout", "1s", low)
	p.fails(1, "has not finished", "task", "rm", first)
	p.ok("task", "cancel", first, dropped)
	p.ended(first, task.Cancelled, "begun")
	p.ok("task", "wait", low, high)
	if p.task(low).Started.Before(p.task(high).Ended) || p.task(dropped).Runs > 0 {
		p.Errorf("the priority was ignored, or a cancelled task ran:\n%s", p.ok("task", "list"))
	}
}

func testBudget(p *project) {
	id := p.add("frugal", "echo $ANTHROPIC_API_KEY > token; echo paid > edit; while true; do "+callModel+"; done")
	p.contains(p.await(1, id), "200 tokens is spent")
	p.ended(id, task.OverBudget, "paid")
	p.expect(fmt.Sprint(p.task(id).Usage.Total()), "254")

	// Another task can call the model with its own token, but not with the token of the task that has ended.
	oldToken := p.onHost("git show vivarium/" + id + ":token")
	p.expect(p.result("sh", callModel+"; ANTHROPIC_API_KEY="+oldToken+"; "+callModel), "200\n 403")
	p.contains(strings.Join(strings.Fields(p.ok("usage")), " "), "dev frugal "+id+" 2 200 14 40 0 -", "total 3 300")
}

func testAudit(p *project) {
	p.shAsRoot("curl -sS internet.test; curl -s other.example.test || echo hook > .envrc")
	p.ok("reject", ".envrc")
	p.contains(p.ok("audit", "--kind", "command"), "echo hook > .envrc", "status 0")
	p.contains(p.ok("audit", "--kind", "network"), "internet.test", "refused", "other.example.test")
	p.contains(p.ok("audit", "--kind", "held", "--json"), `"action":"held","subject":"`, `"action":"rejected"`, ".envrc")
	p.contains(p.ok("audit", "--kind", "model"), "called", "is not the token of a running agent")
}

func testTmux(p *project) {
	p = p.with("TMUX_TMPDIR=" + p.root)
	session := p.ok("tmux")
	defer p.onHost("tmux kill-server")
	p.expect(p.ok("tmux", "--detach"), session)
	p.expect(p.onHost("tmux list-panes -s -F '#{pane_title}' | sort | xargs"), "brief console frugal own queue sh")
	id := p.asking("sh", "echo $((6*7))")
	testenv.Eventually(p, "the panes show the task", func() bool {
		panes := p.onHost("for pane in $(tmux list-panes -s -F '#D'); do tmux capture-pane -pJt $pane; done")
		return strings.Contains(panes, id+"   42") && strings.Contains(panes, "waiting")
	})
	p.release(id)
}

func testMCP(p *project) {
	client := mcp.NewClient(&mcp.Implementation{Name: "test"}, nil)
	session, err := client.Connect(p.Context(), &mcp.CommandTransport{Command: p.command("mcp")}, nil)
	testenv.Must(p, err)
	defer session.Close()
	call := func(tool, arguments string) string {
		r, err := session.CallTool(p.Context(), &mcp.CallToolParams{Name: tool, Arguments: json.RawMessage(arguments)})
		testenv.Must(p, err)
		return r.Content[0].(*mcp.TextContent).Text
	}
	p.contains(call("status", "{}"), `"running"`, `"frugal"`)
	p.contains(call("exec", `{"command": "cat; exit 3", "stdin": "said"}`), `"exit_status":3`, `"stdout":"said"`)
	var added shownTask
	reply := call("task_add", `{"agent": "sh", "prompt": "vivarium-ask Which? > edit"}`)
	testenv.Must(p, json.Unmarshal([]byte(reply), &added))
	id := `{"id": "` + added.ID + `"`
	p.contains(call("task_wait", `{"timeout_seconds": 300}`), "Which?")
	call("task_answer", id+`, "text": "this"}`)
	p.contains(call("task_wait", `{"ids": ["`+added.ID+`"], "timeout_seconds": 300}`), "succeeded")
	p.contains(call("task_diff", id+"}"), "+this")

	var attempts struct{ Tasks []shownTask }
	reply = call("task_add_attempts",
		`{"agent": "sh", "prompt": "true", "attempts": 2, "verify": "grep this edit", "after": "`+added.ID+`"}`)
	testenv.Must(p, json.Unmarshal([]byte(reply), &attempts))
	call("task_wait", `{"timeout_seconds": 300}`)
	p.expect(fmt.Sprint(strings.Count(call("task_compare", `{"id": "`+attempts.Tasks[1].ID+`"}`), `"passed":true`)), "2")

	p.ok("trust", "--revoke")
	p.contains(call("task_add", `{"agent": "sh", "prompt": "true"}`), "Only the user can approve")
	p.ok("trust")
}

func testStoppingWithTasks(p *project) {
	p.fails(1, "has not logged in", "task", "add", "-a", "own", "x")
	p.ok("agent", "own")
	running, queued := p.asking("sh", "echo cut > edit"), p.add("sh", "echo later > edit")
	p.fails(1, "task "+running+" is running", "stop")
	p.fails(1, "--force", "apply", "--fresh")
	p.ok("stop", "--force")
	p.ended(running, task.Interrupted, "cut")
	p.fails(1, queued+" has not finished", "destroy")
	p.await(0, queued)
	p.ended(queued, task.Succeeded, "later")

	// The login has survived the loss of the guest's disk. When a task renews the login, the next task gets the new one.
	renews := p.add("own", "x")
	p.await(0, renews)
	p.expect(p.task(renews).Result+p.result("own", "x"), `"by":"user""by":"`+renews+`"`)
}

func testTaskRun(p *project) {
	p.ok("destroy")
	p.onHost("mv .git ../aside")
	cmd := p.command("task", "run", "-a", "sh", "--json", "--transcript", "../log.jsonl", "--prompt-file", "-")
	cmd.Stdin = strings.NewReader("\ufeffvivarium-ask Well? > edit\r\n" + callModel + "\r\n")
	r := capture(cmd)
	var t shownTask
	if err := json.Unmarshal([]byte(r.out), &t); err != nil || r.status != 0 || t.Usage.Calls != 1 {
		p.Fatalf("want a successful task with one model call, got %+v", r)
	}
	testenv.Eventually(p, "the task's guest is gone", func() bool { return len(processes()) == 0 })
	p.contains(r.err, "? Well?", "= succeeded")
	p.contains(p.read("../log.jsonl"), `"type":"answer"`)
	p.contains(p.onHost(fmt.Sprintf("git --work-tree=. apply %q; cat edit", t.Patch)), "Nobody is here")

	// A CI job's time limit ends `task run` with SIGTERM, and the work so far must reach the branch.
	p.onHost("mv ../aside .git")
	cmd = p.command("task", "run", "-a", "sh", "--branch", "cut-short", "echo begun > edit; echo working; sleep 600")
	cmd.Stderr = &termtext.Ring{}
	testenv.Must(p, cmd.Start())
	testenv.Eventually(p, "the agent is at work", func() bool { return strings.Count(stderrTail(cmd), "working") > 1 })
	testenv.Must(p, cmd.Process.Signal(unix.SIGTERM))
	_ = cmd.Wait()
	p.expect(p.onHost("git show cut-short:edit"), "begun")
}

var taskCount = flag.Int("tasks", 18, "number of tasks in TestLongManyTasksAndAKill")

// TestLongManyTasksAndAKill kills the keeper when about half of the tasks are done. No task may be lost or run twice.
func TestLongManyTasksAndAKill(t *testing.T) {
	const agents = 12
	total := *taskCount
	body := `image = "host"
  workspace { mode = "clone" }
  network { mode = "none" }
  setup {
    command = "curl -sS internet.test > dependency"
    allow   = ["internet.test"]
  }
`
	p := newProject(t, ordinary(), "")
	provider, url := startProvider(p)
	for i := range agents {
		body += shellAgent(fmt.Sprint("a", i), "")
	}
	p.configure(body + fmt.Sprintf("provider \"anthropic\" { base_url = %q }", url))
	p.write(map[string]string{".gitignore": "dependency"})
	p.commitAll()
	p = p.with("ANTHROPIC_API_KEY=" + modelKey)
	p.ok("apply", "--trust")
	// Each task sends its ID to the fake provider. The provider runs in the test's process, so its count of starts
	// survives the crash.
	const script = `grep -q hello dependency; echo $VIVARIUM_TASK > edit; exec 3<>/dev/tcp/127.0.0.1/986
		printf 'POST /anthropic/v1/messages HTTP/1.0\r\nX-Api-Key: %s\r\nContent-Length: 8\r\n\r\n%s' \
			$ANTHROPIC_API_KEY $VIVARIUM_TASK >&3; read <&3`
	waiting := p.asking("a0", script+"; sync")
	for i := 1; i < total; i++ {
		p.add(fmt.Sprint("a", 1+i%(agents-1)), script)
	}
	for done := range total / 2 {
		// Eleven jails start at once on one emulated CPU, so the first task is slow.
		testenv.EventuallyWithin(p, 10*time.Minute, "another task has succeeded", func() bool {
			_ = task.SleepOnePoll(t.Context())
			return len(p.tasks("--state", "succeeded")) > done
		})
	}
	p.signal(keeperName, unix.SIGKILL)
	p.awaitFailure("keeper was killed")
	p.fails(1, "", "task", "wait", "--timeout=20m")

	all := p.tasks()
	var interrupted []string
	for _, each := range all {
		starts := strings.Count(provider.RequestBodies(), each.ID)
		if each.State == task.Interrupted && starts <= 1 && each.Runs == 1 && each.Commit != "" {
			interrupted = append(interrupted, each.ID)
			continue
		}
		succeededOnce := each.State == task.Succeeded && starts == 1 && each.Runs == 1
		if !succeededOnce || p.onHost("git show "+each.Branch+":edit") != each.ID {
			t.Errorf("a task that started %d times ended as %+v", starts, each)
		}
	}
	t.Logf("%d tasks were interrupted", len(interrupted))
	if len(all) != total || len(interrupted) > agents || !slices.Contains(interrupted, waiting) {
		t.Errorf("there are %d tasks, of which %v were interrupted", len(all), interrupted)
	}
	p.ended(waiting, task.Interrupted, waiting)
}
