// Package agentkind is the table of the coding agents that vivarium supports.
//
// To add an agent, add a row here, and write its driver in internal/agent/driver.
package agentkind

import "github.com/vivarium-sandbox/vivarium/internal/sys/lazy"

// The names of the kinds. Each is the value of an agent's "kind" setting.
const (
	ClaudeCode = "claude-code"
	Codex      = "codex"
	GeminiCLI  = "gemini-cli"
	OpenCode   = "opencode"
	Pi         = "pi"
	Copilot    = "copilot"
)

// A Kind holds the facts about a coding agent that are needed to configure and install it. How to run the agent is left
// to its driver.
type Kind struct {
	Name string
	// Command is the executable that the agent's package puts on PATH.
	Command string
	// NPMPackage is the npm package that installs the agent on a host. No distribution has a package for the agents.
	NPMPackage string
	// TestedVersion is the version of NPMPackage that the tests run. vivarium installs this version unless vivarium.lock
	// pins another.
	TestedVersion string
	// NixPackage is the agent's attribute name in nixpkgs.
	NixPackage string
	// APIs are the model APIs that the agent can call. An agent that can call several APIs has no default provider or
	// model, and no login that vivarium can keep.
	APIs []string
}

// All returns every kind, in the order in which messages list them.
func All() []Kind {
	anyAPI := []string{"anthropic", "google", "openai"}
	return []Kind{
		// Name, Command, NPMPackage, TestedVersion, NixPackage, APIs
		{ClaudeCode, "claude", "@anthropic-ai/claude-code", "2.1.358", "claude-code", []string{"anthropic"}},
		{Codex, "codex", "@openai/codex", "0.177.3", "codex", []string{"openai"}},
		{GeminiCLI, "gemini", "@google/gemini-cli", "0.72.0", "gemini-cli", []string{"google"}},
		{OpenCode, "opencode", "opencode-ai", "1.19.5", "opencode", anyAPI},
		{Pi, "pi", "@earendil-works/pi-coding-agent", "1.10.0", "pi-coding-agent", anyAPI},
		{Copilot, "copilot", "@github/copilot", "1.0.102", "github-copilot-cli", []string{"anthropic", "openai"}},
	}
}

var versionPattern = lazy.Regexp(`^\d{1,9}\.\d{1,9}\.\d{1,9}(-[0-9A-Za-z.-]{1,60})?$`)

// IsVersion reports whether text is one exact version of an npm package, and not a range, a tag or an address.
func IsVersion(text string) bool { return versionPattern().MatchString(text) }

// Names returns the name of every kind.
func Names() []string {
	var names []string
	for _, kind := range All() {
		names = append(names, kind.Name)
	}
	return names
}

// Named returns the kind with the given name, or the zero Kind if there is no such kind.
func Named(name string) Kind {
	for _, kind := range All() {
		if kind.Name == name {
			return kind
		}
	}
	return Kind{}
}

// KeepsLoginOnHost reports whether the host keeps the tokens when an agent of the named kind logs in to a subscription.
func KeepsLoginOnHost(name string) bool { return name == ClaudeCode || name == Codex }
