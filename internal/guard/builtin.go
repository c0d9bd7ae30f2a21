package guard

import (
	"strings"
	"sync"
)

// Why a path is held. Each completes "held as".
const (
	WhyConfig  = "vivarium's configuration"
	WhyGit     = "part of a git repository"
	WhyHooks   = "git hooks, or their manager's settings"
	whyShell   = "a shell's environment"
	whyEditor  = "an editor's settings"
	whyCluster = "a cluster's settings"
	whyAgent   = "a coding agent's settings"
	whyOtherVC = "a version control system's settings"
	whyUser    = "protected by the configuration"
	whyLink    = "a link on the way to a guarded path"
)

// Builtin lists what is held at any depth unless a "!" pattern lifts it.
var Builtin = []struct{ Why, Patterns string }{
	{WhyConfig, "vivarium.hcl vivarium.local.hcl vivarium.lock"},
	{WhyGit, ".git *.git/"},
	{WhyHooks, ".husky .huskyrc* husky.config.* .githooks .git-hooks .cargo-husky .pre-commit-config.y*ml prek.toml hk.pkl .overcommit.yml " +
		".lefthook* lefthook*.y*ml lefthook*.toml lefthook*.json* .simple-git-hooks* simple-git-hooks.*js* .lintstagedrc* lint-staged.config.*"},
	{whyShell, ".envrc .envrc.* .direnv .tool-versions .rtx.toml mise.lock mise.toml mise.*.toml .mise*.toml .mise .mise-tasks mise-tasks " +
		"mise/config*.toml mise/conf.d mise/tasks .config/mise"},
	{whyEditor, ".vscode *.code-workspace .devcontainer .devcontainer.json .idea .run .fleet .vs .zed .helix *.sublime-project " +
		".exrc .vimrc .nvimrc .nvim.lua .lazy.lua .dir-locals*.el"},
	{whyCluster, ".kube"},
	{whyAgent, ".mcp.json .claude .claude.json .codex .gemini .cursor .windsurf .opencode opencode.json* .aider.conf.yml .continue " +
		".cline .clinerules/hooks .roo .kiro .amazonq .qwen .junie .factory .crush.json .github/hooks .github/copilot"},
	{whyOtherVC, ".hg/hgrc .sl/config .jj/repo/config.toml .jj/workspace-config.toml"},
}

var builtinRules = sync.OnceValue(func() (rules []*rule) {
	for _, group := range Builtin {
		for line := range strings.FieldsSeq(group.Patterns) {
			p, _ := parsePattern("**/" + line) // a test checks them
			rules = append(rules, &rule{pattern: p, why: group.Why})
		}
	}
	return rules
})
