package config

import (
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/zclconf/go-cty/cty"

	"github.com/vivarium-sandbox/vivarium/internal/policy/agentkind"
)

// An Agent is a coding agent that is installed in the guest, with the settings for its tasks.
type Agent struct {
	// Name is the label of the agent block.
	Name string `json:"name"`
	// Kind says which agent this is.
	Kind string `json:"kind"`
	// Command holds the arguments that start a [CommandAgent] or an [ACPAgent].
	Command []string `json:"command,omitempty"`
	// Login means that the agent logs in to its provider, and uses no API key.
	Login bool `json:"login,omitempty"`
	// Provider is the name of the provider that the agent calls. It may be empty; see [Sandbox.ProvidersOf].
	Provider string `json:"provider,omitempty"`
	// Model is the name of the model that the agent is told to use. It may be empty.
	Model string `json:"model,omitempty"`
	// Tools are the nixpkgs attribute names of the packages that this agent needs in addition to the sandbox's.
	Tools []string `json:"tools,omitempty"`
	// Files are the user's files and directories that the agent gets. Each path is relative to the home directory, both on
	// the host and in the guest.
	Files []string `json:"files,omitempty"`

	// Concurrency is how many of the agent's tasks may run at once.
	Concurrency int `json:"concurrency"`
	// Memory limits the memory of each task. It is zero if the setting is left out.
	Memory Size `json:"memory,omitempty"`
	// Timeout limits how long each task runs. It is zero if the setting is left out.
	Timeout time.Duration `json:"timeout,omitempty"`
	// NoJail runs the agent's tasks outside a jail.
	NoJail bool `json:"no_jail,omitempty"`
	// Seccomp chooses the jail's filter for system calls. It is [SeccompEnforce], [SeccompLog], [SeccompOff] or the path
	// of a profile, which is a key of [Sandbox.Profiles].
	Seccomp string `json:"seccomp,omitempty"`
	// Budget limits what each run of a task may spend on model calls.
	Budget Budget `json:"budget,omitzero"`
}

// These are the values of [Agent.Kind].
const (
	ClaudeCode   = agentkind.ClaudeCode
	Codex        = agentkind.Codex
	GeminiCLI    = agentkind.GeminiCLI
	OpenCode     = agentkind.OpenCode
	Pi           = agentkind.Pi
	Copilot      = agentkind.Copilot
	CommandAgent = "command"
	// ACPAgent is a command that speaks the Agent Client Protocol.
	ACPAgent = "acp"
)

// These are the values of [Agent.Seccomp] that do not name a profile.
const (
	SeccompEnforce = "enforce"
	SeccompLog     = "log"
	SeccompOff     = "off"
)

// A Budget limits the tokens and the US dollars that one run of a task may spend. A zero field sets no limit.
type Budget struct {
	Tokens int64   `json:"tokens,omitempty"`
	USD    float64 `json:"usd,omitempty"`
}

// Packages returns the nixpkgs names of the agent and of [Agent.Tools].
func (a Agent) Packages() []string {
	if a.HasOwnCommand() {
		return slices.Clone(a.Tools)
	}
	return append([]string{agentkind.Named(a.Kind).NixPackage}, a.Tools...)
}

// HasOwnCommand reports whether the agent is started with [Agent.Command].
func (a Agent) HasOwnCommand() bool { return a.Kind == CommandAgent || a.Kind == ACPAgent }

// hasProfile reports whether a.Seccomp is the path of a profile rather than a built-in mode.
func (a Agent) hasProfile() bool {
	return !slices.Contains([]string{"", SeccompEnforce, SeccompLog, SeccompOff}, a.Seccomp)
}

func decodeAgent(b *block) Agent {
	defer b.finish()
	const maxConcurrency = 256

	b.require("kind", `"claude-code"`)
	agent := Agent{
		Name:        b.name,
		Kind:        keyword(b, "kind", noOverride, "", append(agentkind.Names(), ACPAgent, CommandAgent)...),
		Command:     b.command("command", `["./my-agent"]`),
		Login:       keyword(b, "auth", noOverride, "gateway", "gateway", "login") == "login",
		Provider:    b.line("provider", `"anthropic"`),
		Model:       b.line("model", `"some-model"`),
		Tools:       decodeTools(b),
		Files:       decodeHomeFiles(b),
		Concurrency: b.integer("concurrency", 1, 1, maxConcurrency),
		Memory:      b.size("memory", 0, 32*MiB, 4*tib),
		Timeout:     parsed(b, "timeout", 0, `"1h"`, parseTimeout),
		NoJail:      b.isSet("jail") && !b.boolean("jail"),
		Seccomp:     parsed(b, "seccomp", SeccompEnforce, `"log"`, parseSeccomp),
		Budget:      decodeBudget(b.single("budget")),
	}
	// A problem with a package, such as Nix not finding it, is shown at the line that lists the package as a tool. The
	// agent's own package has no such line, so use the line that sets the kind.
	b.origins["tools."+agentkind.Named(agent.Kind).NixPackage] = b.origins[b.path+"kind"]

	checkAgentConflicts(b, agent)
	if agent.NoJail {
		agent.Seccomp = SeccompOff
	}
	return agent
}

func decodeBudget(b *block) Budget {
	defer b.finish()
	const (
		maxTokens = 1 << 50
		mayBeZero = false // A zero in a Budget would mean no limit.
	)

	return Budget{
		Tokens: int64(b.integer("tokens", 0, 1, maxTokens)),
		USD:    b.dollars("usd", 0, mayBeZero),
	}
}

// checkAgentConflicts reports the settings of an agent block that contradict each other.
func checkAgentConflicts(b *block, agent Agent) {
	reportSetting := func(name, summary, detail string) {
		b.add(b.attribute(name).Expr.Range(), summary, detail)
	}

	// An agent that speaks several APIs has no default model, and no login that vivarium can keep.
	speaksSeveralAPIs := len(agentkind.Named(agent.Kind).APIs) > 1
	if speaksSeveralAPIs && agent.Model == "" {
		b.add(b.at, "This agent needs a model", `Name one of its provider's models, as in model = "claude-sonnet-5-5".`)
	}

	switch {
	case agent.HasOwnCommand() && agent.Login:
		reportSetting("auth", "A command has no login",
			`vivarium would not know which files to keep. Give it a "provider" or a "secret".`)
	case speaksSeveralAPIs && agent.Login:
		reportSetting("auth", "vivarium cannot keep this agent's login",
			`Remove this line, and give the agent a "provider".`)
	case agent.Login && agent.Provider != "":
		reportSetting("provider", "A provider needs the gateway", `Remove this line, or auth = "login".`)
	case agent.HasOwnCommand():
		b.require("command", `["./my-agent"]`)
	case agent.Kind != "" && agent.Command != nil: // An empty kind was missing or invalid, and has been reported.
		reportSetting("command", fmt.Sprintf(`"command" does not go with kind %q`, agent.Kind),
			`Remove it, or write kind = "command".`)
	case agent.Login && !agentkind.KeepsLoginOnHost(agent.Kind) && agent.Budget != Budget{}:
		reportSetting("auth", "A budget needs the gateway",
			"With a login, this agent calls its provider directly, so nothing counts its tokens. Remove one of the two.")
	}

	if agent.NoJail && b.isSet("seccomp") && agent.Seccomp != SeccompOff {
		reportSetting("seccomp", "Seccomp needs a jail", `Remove this line, or "jail = false".`)
	}
}

// decodeHomeFiles returns the paths of the "files" setting, sorted and relative to the home directory.
func decodeHomeFiles(b *block) []string {
	var files []string
	for _, item := range b.items("files", cty.List(cty.String), `["~/.claude/CLAUDE.md"]`) {
		relative, inHome := strings.CutPrefix(strings.TrimSpace(item.value), "~/")
		relative = path.Clean(relative)
		if !inHome || !filepath.IsLocal(relative) || relative == "." || strings.ContainsFunc(relative, unicode.IsControl) {
			b.add(item.at, "Invalid file", `Give a file or directory in your home directory, such as "~/.claude/skills". `+
				`The agent has the project's files already.`)
			continue
		}
		files = append(files, relative)
	}
	slices.Sort(files)
	return slices.Compact(files)
}

func parseTimeout(written string) (timeout time.Duration, complaint string) {
	timeout, err := time.ParseDuration(strings.ToLower(strings.ReplaceAll(written, " ", "")))
	if err != nil || timeout <= 0 {
		return 0, `Give a time with its unit, such as "90s", "20m" or "1h30m".`
	}
	return timeout, ""
}

func parseSeccomp(written string) (modeOrPath, complaint string) {
	written = strings.TrimSpace(written)
	mode := strings.ToLower(written)
	if mode == SeccompEnforce || mode == SeccompLog || mode == SeccompOff {
		return mode, ""
	}

	looksLikePath := strings.ContainsAny(written, "./")
	isInProject := filepath.IsLocal(written) && !strings.HasPrefix(written, "~")
	if !looksLikePath || !isInProject {
		return "", `Use "enforce", "log", "off", or the path of a profile inside the project, such as "./seccomp.json".`
	}
	return "./" + path.Clean(written), ""
}

// agentProblems lists the settings of agents that conflict with the rest of the sandbox.
func (s *Sandbox) agentProblems() []Problem {
	var problems []Problem
	for _, agent := range s.Agents {
		if agent.Memory > s.Memory {
			problems = append(problems, Problem{
				Setting: "agent." + agent.Name + ".memory",
				Summary: "More memory than the sandbox has",
				Detail:  fmt.Sprintf("Use at most %s, or raise the sandbox's.", s.Memory),
			})
		}
		problems = append(problems, s.providerProblems(agent)...)
		problems = append(problems, budgetProblems(agent, s.ProvidersOf(agent))...)
	}
	return problems
}

// budgetProblems lists the reasons why an agent's budget could not be enforced with the given providers.
func budgetProblems(agent Agent, providers []Provider) []Problem {
	setting := "agent." + agent.Name + ".budget"
	if agent.HasOwnCommand() && len(providers) == 0 && agent.Budget != (Budget{}) {
		return []Problem{{
			Setting: setting,
			Summary: "Budget counts nothing",
			Detail: `A command calls models through the providers that the sandbox declares. ` +
				`Add one, such as provider "anthropic" {}.`,
		}}
	}

	var problems []Problem
	for _, provider := range providers {
		// With several providers, there is no telling which of them serves the model. Check each as if no model were named.
		model := agent.Model
		if len(providers) > 1 {
			model = ""
		}
		if agent.Budget.USD > 0 && !mayHavePrice(provider, model) {
			problems = append(problems, Problem{
				Setting: setting + ".usd",
				Summary: "A budget in dollars needs a price",
				Detail: fmt.Sprintf(`vivarium has no list price for this model. In provider %q, `+
					`give the prices of a million tokens: price "%s*" { input = ..., output = ... }, with a line for each.`,
					provider.Name, agent.Model),
			})
		}
	}
	return problems
}

// mayHavePrice reports whether the calls for an agent's model are likely to have a price.
func mayHavePrice(provider Provider, model string) bool {
	name, _, _ := strings.Cut(model, "[") // Claude Code takes options, as in "sonnet[1m]".
	_, hasOwnPrice := provider.PriceOf(model)
	_, hasListPrice := provider.ListPriceOf(name)
	if hasOwnPrice || hasListPrice {
		return true
	}

	// If the name is empty, or is a one-word alias such as "opus", the agent chooses the real model at run time. It is
	// then enough that the provider has prices for some of its models.
	isFullModelName := strings.ContainsAny(name, "-:/.0123456789")
	hasSomePrices := provider.IsStandard() || len(provider.Prices) > 0
	return !isFullModelName && hasSomePrices
}

// readProfiles reads the agents' seccomp profiles into s.Profiles, and returns a problem for each unreadable file.
func (s *Sandbox) readProfiles() []Problem {
	var problems []Problem
	for _, agent := range s.Agents {
		if !agent.hasProfile() {
			continue
		}

		content, err := readProjectText(filepath.Join(s.Dir, agent.Seccomp))
		if err != nil {
			problems = append(problems, Problem{
				Setting: "agent." + agent.Name + ".seccomp",
				Summary: "Cannot read this profile",
				Detail:  fmt.Sprintf("Correct the path or the file: %v.", err),
			})
		}

		if s.Profiles == nil {
			s.Profiles = map[string]string{}
		}
		const byteOrderMark = "\ufeff"
		s.Profiles[agent.Seccomp] = strings.ReplaceAll(strings.TrimPrefix(content, byteOrderMark), "\r\n", "\n")
	}
	return problems
}
