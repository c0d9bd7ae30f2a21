package manager

import (
	"errors"
	"fmt"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// FindAgent returns the sandbox's agent with the given name. If name is "", it returns the sandbox's only agent.
func FindAgent(sandbox *config.Sandbox, name string) (config.Agent, error) {
	if name == "" && len(sandbox.Agents) == 1 {
		return sandbox.Agents[0], nil
	}
	var names []string
	for _, agent := range sandbox.Agents {
		if agent.Name == name {
			return agent, nil
		}
		names = append(names, agent.Name)
	}

	switch {
	case len(names) == 0:
		return config.Agent{}, hint.Wrap(fmt.Errorf("sandbox %q has no agent", sandbox.Name),
			"declare one, as in agent \"claude\" { kind = \"claude-code\" }, and run `vivarium apply`")
	case name == "":
		return config.Agent{}, hint.Wrap(fmt.Errorf("sandbox %q has %d agents", sandbox.Name, len(names)),
			"name "+hint.OneOf(names)+", for a task with --agent")
	default:
		return config.Agent{}, hint.Wrap(fmt.Errorf("sandbox %q has no agent %q", sandbox.Name, name),
			hint.Suggest(name, names)+" If you have just declared the agent, run `vivarium apply`.")
	}
}

// RequiredPackages returns the packages that an agent needs in order to start. If forTask is true, the result also
// includes the packages that only a task needs.
func RequiredPackages(agent config.Agent, forTask bool) []string {
	packages := agent.Packages()
	if !forTask {
		return packages
	}
	packages = append(packages, "git")
	if !agent.NoJail {
		packages = append(packages, "bubblewrap")
	}
	return packages
}

// Check finds an agent as [FindAgent] does, and returns an error unless the agent can start now. forTask says whether
// the agent is to run a task or its interactive interface. If the agent exists but cannot start, Check returns the
// agent along with the error.
func (m *Manager) Check(name string, forTask bool) (config.Agent, error) {
	agent, err := FindAgent(m.Sandbox(), name)
	if err != nil {
		return config.Agent{}, err
	}
	if err := m.checkCanStart(agent, forTask); err != nil {
		return agent, fmt.Errorf("agent %q: %w", agent.Name, err)
	}
	return agent, nil
}

func (m *Manager) checkCanStart(agent config.Agent, forTask bool) error {
	if agent.Kind == config.ACPAgent && !forTask {
		return hint.Wrap(errors.New("an ACP agent has no interface for a terminal"), "use `vivarium task add`")
	}
	if err := m.Machine.Lacks(RequiredPackages(agent, forTask)...); err != nil {
		return err
	}
	if _, err := m.routesOf(agent); err != nil {
		return err
	}
	if forTask && agent.Login { // Only an interactive agent can log in as it starts.
		return m.checkLogin(agent)
	}
	return nil
}
