package manager

// This file runs an agent's own interactive interface, as the guest's user and in the sandbox's own workspace.

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/driver"
	"github.com/vivarium-sandbox/vivarium/internal/agent/modelproxy"
	"github.com/vivarium-sandbox/vivarium/internal/agent/term"
	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
	"github.com/vivarium-sandbox/vivarium/runner"
)

var errDraining = errors.New("the sandbox is being stopped")

// RunInteractive runs an agent's own interface, with cmd.Args as extra arguments, and returns the exit status.
//
// If cmd has a terminal, the agent keeps running after ctx is cancelled. If the agent is open on a terminal already,
// RunInteractive attaches to that terminal, and starts nothing.
func (m *Manager) RunInteractive(
	ctx context.Context, name string, cmd runner.Command, stdio runner.Stdio,
) (int, error) {
	agent, err := m.Check(name, false)
	if err != nil {
		return 0, err
	}
	if cmd.Terminal == nil {
		return m.runPiped(ctx, agent, cmd, stdio)
	}

	terminal, isNew, err := m.openTerminal(agent.Name, cmd)
	if err != nil {
		return 0, err
	}
	start := func() {
		if isNew {
			go m.runOnTerminal(agent, cmd, terminal)
		}
	}
	return terminal.Attach(ctx, cmd.Terminal.Size, stdio, start)
}

// runPiped runs an agent without a terminal. The agent counts as open until it ends.
func (m *Manager) runPiped(
	ctx context.Context, agent config.Agent, cmd runner.Command, stdio runner.Stdio,
) (int, error) {
	if err := m.addPipedRun(agent.Name); err != nil {
		return 0, err
	}
	defer m.removePipedRun(agent.Name)

	onlyLogin, err := m.handleLogin(ctx, agent, cmd, stdio)
	if err != nil {
		return 0, err
	}
	if onlyLogin {
		return 0, nil
	}
	return m.execInteractive(ctx, agent, cmd, stdio)
}

func (m *Manager) addPipedRun(name string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.draining {
		return errDraining
	}
	m.pipedRuns[name]++
	return nil
}

func (m *Manager) removePipedRun(name string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.pipedRuns[name]--
	if m.pipedRuns[name] == 0 {
		delete(m.pipedRuns, name)
	}
}

// openTerminal returns an agent's terminal, and creates the terminal if the agent is not open.
// If the terminal is new, the caller must call [Manager.runOnTerminal].
func (m *Manager) openTerminal(name string, cmd runner.Command) (terminal *term.Terminal, isNew bool, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.draining {
		return nil, false, errDraining
	}

	if existing, ok := m.terminals[name]; ok {
		if len(cmd.Args) > 0 {
			return nil, false, hint.Wrap(fmt.Errorf("agent %q is open already, and so takes no arguments", name),
				"return to it with `vivarium attach`")
		}
		return existing, false, nil
	}

	terminal = term.New(cmd.Terminal.Size)
	m.terminals[name] = terminal
	m.terminalRuns.Add(1)
	return terminal, true, nil
}

// runOnTerminal runs an agent until it ends, whether or not a user is attached, and then removes its terminal.
func (m *Manager) runOnTerminal(agent config.Agent, cmd runner.Command, terminal *term.Terminal) {
	defer m.terminalRuns.Done()
	status, err := m.execOnTerminal(agent, cmd, terminal)

	m.mu.Lock()
	delete(m.terminals, agent.Name)
	m.mu.Unlock()
	terminal.Finish(status, err)
}

// execOnTerminal runs an agent's login if the agent needs one, and then the agent.
func (m *Manager) execOnTerminal(agent config.Agent, cmd runner.Command, terminal *term.Terminal) (int, error) {
	ctx := terminal.Context()
	// The login has a context of its own. Cancelling it ends the login's input, so that the agent gets all later keys.
	loginCtx, endLogin := context.WithCancel(ctx)
	cmd.Terminal = &runner.Terminal{Size: terminal.Size(), Stderr: true}
	onlyLogin, err := m.handleLogin(loginCtx, agent, cmd, terminal.Stdio(loginCtx))
	endLogin()
	if err != nil {
		return 0, err
	}
	if onlyLogin {
		return 0, nil
	}

	cmd.Terminal = &runner.Terminal{Size: terminal.Size(), Stderr: true} // The size may have changed during the login.
	return m.execInteractive(ctx, agent, cmd, terminal.Stdio(ctx))
}

// execInteractive prepares and runs an interactive agent, and records its start and end in the audit log.
func (m *Manager) execInteractive(
	ctx context.Context, agent config.Agent, cmd runner.Command, stdio runner.Stdio,
) (int, error) {
	var output termtext.Ring
	if err := m.execLike(cmd).Script(ctx, nil, &output, "git rev-parse --show-toplevel || pwd -P"); err != nil {
		return 0, err
	}
	rootDir := output.Tail(1)

	// The agent's start and each prompt begin a new checkpoint in the undo history. If that fails, nothing is lost: the
	// agent's changes then belong to the previous checkpoint.
	history := m.stateDir.History()
	_ = history.Mark(ctx, checkpoint.Agent, termtext.Command(append([]string{agent.Name}, cmd.Args...)))
	markPrompt := func(prompt string) { _ = history.Mark(ctx, checkpoint.Prompt, prompt) }
	callsProviderDirectly := agent.Login && !m.hasSubscription(agent)
	if callsProviderDirectly && cmd.Terminal != nil { // The model proxy cannot report the prompts, so watch the typing.
		stdio.Stdin = term.WatchLines(stdio.Stdin, markPrompt)
	}

	launch := driver.Launch{Agent: agent, Root: rootDir}
	agentCmd, cleanup, err := m.prepare(ctx, launch, cmd, modelproxy.Client{Agent: agent.Name, Prompted: markPrompt})
	if err != nil {
		return 0, err
	}
	defer cleanup()

	started := audit.Event{
		Kind:    audit.Command,
		Agent:   agent.Name,
		Action:  "started",
		Subject: termtext.Command(append([]string{agent.Kind}, cmd.Args...)),
	}
	m.Audit.Add(started)
	status, err := m.Machine.Exec(ctx, agentCmd, stdio)
	m.Audit.Add(started.Ended(status, err))
	return status, err
}

// Attach connects the user's terminal to an agent that is open. If name is "", exactly one agent must be open.
func (m *Manager) Attach(ctx context.Context, name string, size runner.WindowSize, stdio runner.Stdio) (int, error) {
	terminal, err := m.findTerminal(name)
	if err != nil {
		return 0, err
	}
	return terminal.Attach(ctx, size, stdio, func() {})
}

func (m *Manager) findTerminal(name string) (*term.Terminal, error) {
	m.mu.Lock()
	defer m.mu.Unlock()

	open := slices.Sorted(maps.Keys(m.terminals))
	if len(open) == 0 {
		return nil, errors.New("no agent is open; `vivarium agent` opens one")
	}
	if name == "" && len(open) == 1 {
		name = open[0]
	}
	terminal, ok := m.terminals[name]
	if !ok {
		return nil, errors.New("name one of the agents that are open: " + strings.Join(open, ", "))
	}
	return terminal, nil
}

// OpenAgents returns the sorted names of the agents that are running interactively, with or without a terminal.
func (m *Manager) OpenAgents() []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.openAgentsLocked()
}

func (m *Manager) openAgentsLocked() []string {
	names := slices.Collect(maps.Keys(m.terminals))
	names = slices.AppendSeq(names, maps.Keys(m.pipedRuns))
	slices.Sort(names)
	return slices.Compact(names)
}

// CheckIdle returns an error that names an open agent, if any agent is running interactively.
func (m *Manager) CheckIdle() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.checkIdleLocked()
}

func (m *Manager) checkIdleLocked() error {
	open := m.openAgentsLocked()
	if len(open) > 0 {
		return fmt.Errorf("agent %q is open", open[0])
	}
	return nil
}

// Drain keeps interactive agents from starting until resume is called. Without force, it fails if an agent is open.
// With force, it stops the agents that run on a terminal, and waits for them to end.
func (m *Manager) Drain(force bool) (resume func(), err error) {
	if err := m.startDraining(force); err != nil {
		return nil, err
	}
	m.terminalRuns.Wait()
	return m.stopDraining, nil
}

func (m *Manager) startDraining(force bool) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !force {
		if err := m.checkIdleLocked(); err != nil {
			return err
		}
	}

	m.draining = true
	for _, terminal := range m.terminals {
		terminal.Stop(errDraining)
	}
	return nil
}

func (m *Manager) stopDraining() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.draining = false
}
