//go:build vm

package e2e

import (
	"bufio"
	"bytes"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/creack/pty"

	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// tutorialTaskID is the ID that the tutorial shows for its task.
const tutorialTaskID = "k3xq7mzp"

// TestLongTutorial follows docs/tutorial.md on a terminal, with a real guest, the real Claude Code and a mock model.
//
// It runs each command in the page's "console" blocks, and compares what the command prints with the
// page. In the page, "..." stands for any text. The page's "hcl" block is written to vivarium.hcl.
// The "sh" block, which installs vivarium and Claude Code, needs the internet. TestInstall covers `make install`.
func TestLongTutorial(t *testing.T) {
	page, err := os.ReadFile(repository + "/docs/tutorial.md")
	testenv.Must(t, err)

	p := newProject(t, ordinary(), "")
	p.installAgents("newest")
	provider, providerURL := startProvider(p)
	provider.Script(testenv.ToolCall{Shell: "sed -i s/Helo/Hello/ hello.sh"})
	p = p.with("ANTHROPIC_API_KEY="+modelKey, "ANTHROPIC_BASE_URL="+providerURL, "TERM=dumb", "GIT_PAGER=cat")
	p.write(map[string]string{"../home/.gitconfig": testenv.GitConfig})
	testenv.Must(t, os.Remove(p.dir+"/vivarium.hcl"))
	asInThePage := strings.NewReplacer(
		p.dir, "/home/you/hello",
		p.home, "/home/you",
		providerURL, "https://api.anthropic.com",
	)

	taskID := tutorialTaskID
	blocks := regexp.MustCompile("(?s)```(console|hcl)\n(.*?)```").FindAllStringSubmatch(string(page), -1)
	for _, block := range blocks {
		language, content := block[1], block[2]
		if language == "hcl" {
			p.write(map[string]string{"vivarium.hcl": content})
			continue
		}
		for _, step := range strings.Split("\n"+content, "\n$ ")[1:] {
			command, want, _ := strings.Cut(step, "\n")
			got := p.runOnTerminal(strings.ReplaceAll(command, tutorialTaskID, taskID))
			if strings.HasPrefix(command, "vivarium task add") {
				taskID = got
			}
			got = strings.ReplaceAll(asInThePage.Replace(got), taskID, tutorialTaskID)
			if !matchesWithEllipses(got, strings.TrimSpace(want)) {
				t.Errorf("$ %s\n%s\n\nThe tutorial shows:\n%s", command, got, want)
			}
		}
	}
	p.expect(p.onHost("git show HEAD:hello.sh"), "echo Hello, world")
}

// runOnTerminal runs a shell command that must succeed, answers yes to its questions, and returns what the terminal
// shows.
func (p *project) runOnTerminal(command string) string {
	defer watchForHang(p, command)()
	cmd := p.program("sh", "-c", command)
	terminal, err := pty.StartWithSize(cmd, &pty.Winsize{Rows: 40, Cols: 120})
	testenv.Must(p, err)
	defer terminal.Close()

	var shown []byte
	for screen := bufio.NewReader(terminal); ; {
		next, err := screen.ReadByte()
		if err != nil { // the command has ended
			break
		}
		shown = append(shown, next)
		if bytes.HasSuffix(shown, []byte("[y/N] ")) {
			_, _ = terminal.WriteString("y\n")
		}
	}
	text := strings.TrimSpace(termtext.Plain(string(shown)))
	if err := cmd.Wait(); err != nil {
		p.Fatalf("$ %s\n%s\n%v", command, text, err)
	}
	return text
}

// matchesWithEllipses reports whether text equals pattern, in which "..." stands for any text.
func matchesWithEllipses(text, pattern string) bool {
	expression := strings.ReplaceAll(regexp.QuoteMeta(pattern), regexp.QuoteMeta("..."), ".*")
	return regexp.MustCompile("(?s)^" + expression + "$").MatchString(text)
}
