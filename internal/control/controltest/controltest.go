// Package controltest gives tests a project whose sandboxes have real keepers and fake guests.
package controltest

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeper"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/control/plan"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
	"github.com/vivarium-sandbox/vivarium/internal/vm/fakevm"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// ScriptAgent declares an agent that runs each prompt as a script of [fakevm.Command].
func ScriptAgent(name, settings string) string {
	return fmt.Sprintf("agent %q {\nkind = \"command\"\ncommand = [%q]\n%s\n}\n", name, fakevm.Command, settings)
}

// NoWorkspace is the setting for a sandbox without a workspace. A test whose tasks must finish needs it, because a fake
// guest cannot deliver a branch.
const NoWorkspace = "workspace { mode = \"none\" }\n"

// RunTests is the body of a TestMain.
func RunTests(m *testing.M) int {
	fakevm.Install()
	keeper.RunIfKeeper()
	return fakevm.RunTests(m)
}

// A Project is a project with one sandbox, named "dev". It approves every grant.
type Project struct {
	*project.Project
	Dir    state.Dir
	Keeper keeperclient.Client

	t        *testing.T
	mu       sync.Mutex
	messages []string
}

// NewProject creates a temporary project whose vivarium.hcl declares one sandbox with the given settings. The sandbox
// is destroyed when the test ends.
func NewProject(t *testing.T, settings string) *Project {
	p := &Project{t: t}
	p.Project = &project.Project{
		Path:     fakevm.WriteConfig(t, t.TempDir(), settings),
		Approve:  func(string, []trust.Grant) error { return nil },
		Progress: p.recordMessage,
	}
	dir, err := p.StateDir()
	testenv.Must(t, err)
	p.Dir = dir
	p.Keeper = keeperclient.For(dir)
	t.Cleanup(func() { testenv.Must(t, p.Destroy(context.Background(), dir, true /* force */)) })
	return p
}

func (p *Project) recordMessage(message string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.messages = append(p.messages, message)
}

// Messages returns the progress messages and warnings so far, one on each line.
func (p *Project) Messages() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return strings.Join(p.messages, "\n")
}

// Configure replaces the sandbox's settings in the file.
func (p *Project) Configure(settings string) { fakevm.WriteConfig(p.t, filepath.Dir(p.Path), settings) }

// Declared returns the sandbox as the file declares it.
func (p *Project) Declared() *config.Sandbox {
	p.t.Helper()
	sandbox, err := p.Sandbox()
	testenv.Must(p.t, err)
	return sandbox
}

// MustApply applies the file, and returns the action that the apply took.
func (p *Project) MustApply(opts plan.Options) plan.Action {
	p.t.Helper()
	change, err := p.Apply(p.t.Context(), p.Declared(), opts)
	testenv.Must(p.t, err)
	return change.Plan.Action
}

// Status returns the sandbox's status.
func (p *Project) Status() keeperapi.Status { return p.Keeper.Status(p.t.Context()) }

// Script returns the command that runs a script of [fakevm.Command].
func Script(script string) runner.Command {
	return runner.Command{Args: []string{fakevm.Command, script}}
}

// An Execer is a machine that runs commands.
type Execer interface {
	Exec(context.Context, runner.Command, runner.Stdio) (int, error)
}

// Output runs a script that must succeed, and returns what it printed.
func Output(t *testing.T, machine Execer, script string) string {
	t.Helper()
	var stdout strings.Builder
	status, err := machine.Exec(t.Context(), Script(script), runner.Stdio{Stdout: &stdout})
	if err != nil || status != 0 {
		t.Fatalf("%q: status %d, error %v", script, status, err)
	}
	return strings.TrimSpace(stdout.String())
}

// KillKeeper kills the sandbox's keeper as a crash would, and returns once the keeper is gone.
func (p *Project) KillKeeper() {
	p.t.Helper()
	pid, err := p.Keeper.KeeperPID()
	testenv.Must(p.t, err)
	testenv.Must(p.t, syscall.Kill(pid, syscall.SIGKILL))
	testenv.Eventually(p.t, "the keeper is gone", func() bool { return !p.Dir.KeeperAlive() })
}
