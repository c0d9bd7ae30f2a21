// Package driver knows how each kind of coding agent is started, which files it keeps in its home directory, and how
// to read what it prints. It only computes: package manager runs the commands and copies the files.
//
// To add an agent:
//
//  1. Add a name and a row to the table in internal/policy/agentkind.
//  2. Write a file like codex.go, with a [Driver] whose functions plan the agent's start and read its events.
//  3. Add the driver to the table in driver.go.
package driver

import (
	"encoding/json"
	"maps"
	"slices"

	"github.com/tidwall/gjson"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/modelproxy"
	"github.com/vivarium-sandbox/vivarium/internal/policy/agentkind"
)

// drivers holds the driver of each kind of agent, by the kind's name.
var drivers = map[string]Driver{
	agentkind.ClaudeCode: claudeCode,
	agentkind.Codex:      codex,
	agentkind.GeminiCLI:  geminiCLI,
	agentkind.OpenCode:   openCode,
	agentkind.Pi:         pi,
	agentkind.Copilot:    copilot,
	config.ACPAgent:      acpAgent,
	config.CommandAgent:  commandAgent,
}

// For returns the driver of a kind of agent, or the zero Driver if there is no such kind.
func For(kind string) Driver { return drivers[kind] }

// A Driver holds everything that differs between kinds of agent. Its paths are relative to the home directory.
type Driver struct {
	// Plan works out how to start the agent.
	Plan func(Launch) Plan
	// SettingsFile is the JSON file into which [Plan.Settings] is merged.
	SettingsFile string
	// LoginFiles hold the credentials of an agent that logs in by itself.
	LoginFiles []string
	// SessionDir holds what the agent needs to resume a conversation. It is empty if the agent cannot resume.
	SessionDir string
	// GivesUpInOverload means that the agent cannot be configured to keep retrying until an overloaded provider recovers.
	// When such an agent runs a task, the model proxy does the retrying instead.
	GivesUpInOverload bool

	// privatePaths are the paths, besides LoginFiles and SessionDir, that hold keys or conversations.
	privatePaths []string
	// unsharedPaths are further paths that a task does not inherit from the user's home directory in the guest.
	unsharedPaths []string
	// readEvent interprets one JSON event that the agent has printed. It is nil if the agent prints no events.
	readEvent func(*Reader, gjson.Result)
}

// A Launch describes one start of an agent.
type Launch struct {
	Agent config.Agent
	// Headless means that the agent runs a task, and does not show its interactive interface.
	Headless bool
	// Resume is the ID of the session that a task continues, or "" for a new session.
	Resume string
	// Root is the top directory of the repository in which an interactive agent starts.
	Root string
	// Env holds the variables that make the agent call the model proxy with its token.
	Env []string
	// Routes are the providers that the agent may call through the model proxy.
	Routes []modelproxy.Route
	// Token is what the agent sends to the model proxy in place of a key.
	Token string
	// SubscriptionPlan is the type of the subscription whose login the host keeps for the agent, if the type is known.
	SubscriptionPlan string
	// Sandbox holds the settings of the agent's sandbox.
	Sandbox config.Sandbox
}

// route returns the agent's only route. It is for the kinds of agent that cannot log in and call a single provider.
// Package manager does not start such an agent without a route.
func (l Launch) route() modelproxy.Route { return l.Routes[0] }

// customProviderID is the [Launch.providerID] of every provider that is not a standard provider, such as "anthropic".
const customProviderID = "vivarium"

// providerID returns the name under which the agent is told of its provider. A standard provider, such as "anthropic",
// keeps its name, because the agent knows that name and the limits of that provider's models.
func (l Launch) providerID() string {
	if l.route().IsStandard() {
		return l.route().Name
	}
	return customProviderID
}

// A Plan is the command that starts an agent, and what the agent's home directory needs first.
type Plan struct {
	// Args is the command line, starting with the command's name.
	Args []string
	// Settings is a JSON object to merge into [Driver.SettingsFile], or "" if there is nothing to merge.
	Settings string
	// Files holds the contents of files that belong to vivarium, by their paths relative to the home directory.
	Files map[string]string

	// env holds the variables that are always set, as NAME=VALUE.
	env []string
	// defaultEnv holds the variables that the sandbox's own "env" setting overrides.
	defaultEnv map[string]string
}

// Environment returns the variables to set for the agent, as NAME=VALUE. sandboxEnv is the sandbox's own "env" setting.
// If sandboxEnv sets a variable, the result leaves out the plan's default for that variable.
func (p Plan) Environment(sandboxEnv map[string]string) []string {
	env := slices.Clone(p.env)
	for _, name := range slices.Sorted(maps.Keys(p.defaultEnv)) {
		if _, overridden := sandboxEnv[name]; !overridden {
			env = append(env, name+"="+p.defaultEnv[name])
		}
	}
	return env
}

// PrivatePaths returns, sorted, the paths in a home directory where any kind of agent keeps a login, a key or
// a conversation.
func PrivatePaths() []string {
	var paths []string
	for _, d := range drivers {
		paths = slices.Concat(paths, d.LoginFiles, d.privatePaths)
		if d.SessionDir != "" {
			paths = append(paths, d.SessionDir)
		}
	}
	slices.Sort(paths)
	return paths
}

// UnsharedPaths returns, sorted, the paths in a home directory that a task must not inherit, beyond [PrivatePaths].
func UnsharedPaths() []string {
	var paths []string
	for _, d := range drivers {
		paths = append(paths, d.unsharedPaths...)
	}
	slices.Sort(paths)
	return paths
}

// An agent waits this long for the answer to a question. It is about 23 days, because the number of milliseconds has to
// fit in 31 bits.
const (
	askTimeoutSeconds      = 2_000_000
	askTimeoutMilliseconds = askTimeoutSeconds * 1000
)

// quote returns s as a JSON string, which is also a valid TOML string.
func quote(s string) string { return encode(s) }

// encode returns a value as JSON.
func encode(value any) string {
	encoded, _ := json.Marshal(value) // The drivers pass only values that can be encoded.
	return string(encoded)
}

// optionalFlag returns the argument "flag=value", or no argument if value is empty.
func optionalFlag(flag, value string) []string {
	if value == "" {
		return nil
	}
	return []string{flag + "=" + value}
}

// lacksHostedTools reports whether the model proxy removes the provider's web search from the agent's calls. The agent
// should then not offer that tool, because the model would answer a search from memory.
func (l Launch) lacksHostedTools() bool {
	return slices.ContainsFunc(l.Routes, func(route modelproxy.Route) bool { return route.NoHostedTools })
}
