//go:build vm

package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/creack/pty"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// modelKey is the API key that the fake model provider accepts.
const modelKey = "sk-made-up-7c1f0a9e5b3d"

// startProvider serves a fake model API until the test ends.
func startProvider(p *project) (provider *testenv.Provider, url string) {
	provider = &testenv.Provider{Key: modelKey}
	server := httptest.NewServer(provider)
	p.Cleanup(server.Close)
	return provider, server.URL
}

// A shownTask is what `task show --json` prints.
type shownTask struct {
	task.Task
	Finished   bool
	Transcript string
	Usage      task.Usage
}

func (p *project) task(id string) (t shownTask) {
	p.Helper()
	testenv.Must(p, json.Unmarshal([]byte(p.ok("task", "show", "--json", id)), &t))
	return t
}

// await waits for a task, checks that `task wait` exits with status, and returns that command's output.
func (p *project) await(status int, id string) string {
	p.Helper()
	r := p.try("task", "wait", "--timeout="+testenv.Timeout(10*time.Minute).String(), id)
	if r.status != status {
		log := p.try("task", "log", id).out
		p.Fatalf("task wait exited with %d, want %d:\n%s%s%s", r.status, status, r.out, r.err, log)
	}
	return r.out + r.err
}

// commitAll makes the project a git repository, with all of its files in one commit named "first".
func (p *project) commitAll() {
	p.write(map[string]string{"../home/.gitconfig": testenv.GitConfig})
	p.onHost("git init -q; git add -A; git commit -qm first")
}

var realAgents = []string{"claude", "codex", "gemini"}

// agentProject returns a project that declares the three real agents, and the fake provider that they call.
// The nixos image has the agents in the versions of the pinned nixpkgs. For the host image, the newest versions are
// installed in the home directory, as after `npm install -g`.
func agentProject(t *testing.T, backend string, image config.Image) (*project, *testenv.Provider) {
	p := newProjectWithImage(t, backend, image, "")
	provider, url := startProvider(p)
	body := p.settings + `  network { mode = "none" }
  agent "claude" {
    kind  = "claude-code"
    files = ["~/.claude"]
  }
  agent "codex" { kind = "codex" }
  agent "gemini" {
    kind  = "gemini-cli"
    model = "gemini-2.5-pro"
    files = ["~/.gemini/settings.json"]
  }
`
	const providerBlock = `provider %q {
  base_url = %q
  price "*" {
    input  = 1
    output = 10
  }
}
`
	for _, name := range []string{"anthropic", "openai", "google"} {
		body += fmt.Sprintf(providerBlock, name, url)
	}
	p.write(map[string]string{
		"vivarium.hcl":                      "sandbox \"dev\" {\nmemory = \"2GiB\"\n" + body + "}\n",
		"../home/dotfiles/claude.md":        "Always mind the walrus.",
		"../home/.claude/.credentials.json": `{"own":"` + modelKey + `"}`,
		"../home/.gemini/settings.json":     "{ // mine\n\"ui\": {\"hideBanner\": true},\n}",
	})
	testenv.Must(t, os.Symlink("../dotfiles/claude.md", p.home+"/.claude/CLAUDE.md"))
	p.commitAll()
	if image != config.NixOSImage {
		p.installAgents("newest")
	}
	return p, provider
}

// installAgents mounts the real agents of .cache/tools/agents-SET in the project's home directory, and puts them on
// the project's PATH.
func (p *project) installAgents(set string) {
	p.write(map[string]string{"../home/.npm-global/.keep": ""})
	prefix := p.home + "/.npm-global"
	bindUntilEnd(p, assets+"/tools/agents-"+set, prefix)
	nodeDir := filepath.Dir(testenv.Binary("node"))
	p.env = append(p.env, "PATH="+prefix+"/bin:"+assets+"/bin:"+assets+"/tools/gvisor:"+nodeDir+":"+systemPath())
}

// withKeys returns a copy of the project that has every agent's API key in its environment. Claude Code's key goes in
// the variable that claudeVariable names.
func (p *project) withKeys(claudeVariable string) *project {
	return p.with(claudeVariable+"="+modelKey, "OPENAI_API_KEY="+modelKey, "GEMINI_API_KEY="+modelKey)
}

// runTaskWithQuestion has a real agent ask a question and then edit a file. It checks the task's branch, log and usage.
func runTaskWithQuestion(p *project, provider *testenv.Provider, agent string) (id string) {
	provider.Script(
		testenv.ToolCall{Question: "Which colour?"},
		testenv.ToolCall{Shell: "echo " + agent + " > edit"},
	)
	id = p.ok("task", "add", "-a", agent, "--", "--paint the shed")
	p.contains(p.await(3, id), id+" asks: Which colour?")
	if p.can().HasKernel {
		memory := guestMemoryFile(p)
		if holds(p, memory, modelKey) || !holds(p, memory, "vivarium-token-") {
			p.Error("the guest's memory contains the API key, or the search cannot find the gateway token there")
		}
	}
	p.ok("task", "answer", id, "Vermilion, please")
	p.await(0, id)
	p.contains(provider.RequestBodies(), "--paint the shed", "Vermilion, please")
	p.expect(p.onHost("git show vivarium/"+id+":edit; git log --format='%an <%ae> %cn: %s' main..vivarium/"+id),
		agent+"\nHost <host@example.com> Host: --paint the shed")
	p.contains(p.ok("task", "log", id),
		"? Which colour?", "> Vermilion", "$ ", "echo "+agent, "  "+testenv.FinalAnswer, "= succeeded")
	t := p.task(id)
	p.expect(t.Result, testenv.FinalAnswer)
	// Every response of the fake provider reports the same usage, which agentProject's prices turn into this cost.
	const tokensPerCall, dollarsPerCall = 127, 190e-6
	u := t.Usage
	cost, wantCost := fmt.Sprintf("%.6f", u.USD), fmt.Sprintf("%.6f", dollarsPerCall*float64(u.Calls))
	if u.Calls < 3 || u.Total() != tokensPerCall*u.Calls || u.Estimated > 0 || cost != wantCost {
		p.Errorf("unexpected usage for the task: %+v", u)
	}
	return id
}

// An agent is slow in an emulated VM, so only Claude Code runs in a VM here. `make test-long` covers the other agents.
func TestRealAgents(t *testing.T) {
	t.Run("qemu", func(t *testing.T) { testRealAgents(t, "qemu", "claude") })
	t.Run("container", func(t *testing.T) { testRealAgents(t, "container", realAgents...) })
}

func testRealAgents(t *testing.T, backend string, agents ...string) {
	keyless, provider := agentProject(t, backend, config.HostImage)
	keyless.fails(1, "dotfiles/claude.md", "apply")
	keyless.fails(0, "ANTHROPIC_API_KEY", "apply", "--trust")
	keyless.fails(1, "OPENAI_API_KEY", "task", "add", "-a", "codex", "x")
	p := keyless.withKeys("ANTHROPIC_API_KEY")
	for _, agent := range agents {
		t.Run(agent, func(t *testing.T) {
			p := p.in(t)
			id := runTaskWithQuestion(p, provider, agent)
			if sent := strings.Contains(provider.RequestBodies(), "walrus"); sent != (agent == "claude") {
				t.Errorf("the model was sent CLAUDE.md: %v, want true only for claude", sent)
			}
			provider.Script(testenv.ToolCall{Shell: "echo again >> edit"})
			p.ok("task", "continue", id, "And the fence")
			p.await(0, id)
			p.contains(provider.RequestBodies(), "Vermilion, please", "And the fence")
			p.expect(p.onHost("git show vivarium/"+id+":edit"), agent+"\nagain")
		})
		t.Run(agent+" on a terminal", func(t *testing.T) { chatOnTerminal(p.in(t), provider, agent) })
	}
	p.contains(p.ok("usage", "--by", "agent"), append([]string{"$0.0"}, agents...)...)
	log := p.ok("audit", "--kind", "command,model")
	p.contains(log, "reported", "called")
	for _, agent := range agents {
		p.contains(log, "echo "+agent)
	}
	if slices.Contains(agents, "gemini") {
		p.contains(log, "google gemini-2.5-pro")
	}
}

func TestAgentsOnNixOS(t *testing.T) { testAgentsOnNixOS(t, "container") }

func testAgentsOnNixOS(t *testing.T, backend string) {
	p, provider := agentProject(t, backend, config.NixOSImage)
	p = p.withKeys("CLAUDE_CODE_OAUTH_TOKEN")
	p.ok(p.building("apply", "--trust")...)
	for _, agent := range realAgents {
		t.Run(agent, func(t *testing.T) { runTaskWithQuestion(p.in(t), provider, agent) })
	}
}

// A window is a vivarium command that runs on a pseudo-terminal, together with everything that it has printed.
type window struct {
	*project
	cmd      *exec.Cmd
	terminal *os.File
	mu       sync.Mutex
	shown    []byte
}

func (w *window) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.shown = append(w.shown, p...)
	return len(p), nil
}

// openWindow starts vivarium on a pseudo-terminal, and kills it when the test ends.
func (p *project) openWindow(args ...string) *window {
	w := &window{project: p, cmd: p.with("TERM=xterm-256color").command(args...)}
	var err error
	w.terminal, err = pty.StartWithSize(w.cmd, &pty.Winsize{Rows: 40, Cols: 120})
	testenv.Must(p, err)
	go func() { _, _ = io.Copy(w, w.terminal) }()
	p.Cleanup(func() {
		_ = w.cmd.Process.Kill()
		_ = w.terminal.Close()
		if p.Failed() {
			p.Log(w.text())
		}
		_ = w.cmd.Wait()
	})
	return w
}

var whitespace = regexp.MustCompile(`\s`)

// text returns what the command has printed. It removes all whitespace, because programs often move the cursor
// instead of printing a space.
func (w *window) text() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return whitespace.ReplaceAllString(termtext.Plain(string(w.shown)), "")
}

// typeUntil types keys, and then waits until the terminal's output contains shown.
func (w *window) typeUntil(keys, shown string) {
	w.Helper()
	_, err := w.terminal.WriteString(keys)
	testenv.Must(w, err)
	// Gemini CLI can take minutes to start in an emulated VM.
	testenv.EventuallyWithin(w, 6*time.Minute, "the terminal shows "+shown, func() bool {
		return strings.Contains(w.text(), whitespace.ReplaceAllString(shown, ""))
	})
}

// chatOnTerminal sends one message to an interactive agent, and then attaches to that agent from a second terminal.
// It types nothing but the message, so it times out if the agent opens with a dialog.
func chatOnTerminal(p *project, provider *testenv.Provider, agent string) {
	provider.Script(testenv.ToolCall{Shell: "echo typed > " + agent})
	w := p.openWindow("agent", agent)
	readyText := map[string]string{
		"claude": "bypass permissions on",
		"codex":  "OpenAI Codex",
		"gemini": "Type your message",
	}
	w.typeUntil("", readyText[agent])
	w.typeUntil("\x1b[200~hello there\x1b[201~", "hello there")
	testenv.Eventually(p, "the message is sent", func() bool {
		// An agent treats an Enter that comes soon after a paste as part of the paste, so keep pressing Enter.
		_, _ = w.terminal.WriteString("\r")
		_ = task.SleepOnePoll(p.Context())
		return strings.Contains(provider.RequestBodies(), "hello there")
	})
	testenv.Must(p, w.cmd.Process.Kill())
	testenv.Eventually(p, "the agent has written its file", func() bool { return p.read(agent) == "typed\n" })
	w = p.openWindow("attach", agent)
	w.typeUntil("", testenv.FinalAnswer)
	w.typeUntil("\x1d", "vivarium attach")
	p.fails(1, "--force", "stop")
	p.sh("kill -KILL -1")
	testenv.Eventually(p, "no agent is open", func() bool { return len(p.status().Agents) == 0 })

	// The agent's change is undone by its prompt. A slow agent may have sent the message once for each Enter.
	undone := p.ok("undo")
	p.contains(undone, fmt.Sprintf("Went back to checkpoint %d (prompt: hello there", p.checkpoints()[1].ID),
		"):\n  D "+agent)
	p.absent(agent)
}
