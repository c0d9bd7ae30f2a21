package pathrule

import (
	"strings"
	"sync"
)

// The reasons for which a path is held, which means that a guest's changes to it wait for review. Each reason completes
// the phrase "held as".
const (
	WhyConfig     = "vivarium's configuration"
	WhyGit        = "part of a git repository"
	WhyHooks      = "git hooks, or their manager's settings"
	WhyGitProgram = "a program that git's settings name"
	WhyDirenv     = "a file that .envrc loads"
	WhyGitConfig  = "git's settings"
	whyShell      = "a shell's environment"
	whyPackages   = "a package manager's or build tool's settings"
	whyEditor     = "an editor's settings"
	whyCluster    = "a cluster's settings"
	whyAgent      = "a coding agent's settings"
	whyOtherVC    = "a version control system's settings"
	whyUser       = "protected by the configuration"
	whyLink       = "a link on the way to a guarded path"
)

// A builtinRow is one row of the table of held files. A test writes the table into docs/workspace.md.
type builtinRow struct {
	// why is the short label that `vivarium diff` prints.
	why string
	// reason is the longer explanation for the docs. It says what the host would do with a guest's version of the files.
	reason string
	// patterns are in gitignore syntax, separated by spaces. Each pattern matches at any depth.
	patterns string
}

// builtin lists the files that are held by default. A "!" pattern in the configuration can take a file off the list.
var builtin = []builtinRow{
	{
		why:      WhyConfig,
		reason:   "vivarium grants what its configuration asks for",
		patterns: "vivarium.hcl vivarium.local.hcl vivarium.lock",
	},
	{
		why:      WhyGit,
		reason:   "Git runs the hooks and obeys the settings of any repository that you enter",
		patterns: ".git *.git/",
	},
	{
		why:      WhyGitConfig,
		reason:   "Git's settings name programs to run, and URLs to fetch submodules and large files from",
		patterns: ".gitconfig .config/git .gitmodules .lfsconfig",
	},
	{
		why:    WhyHooks,
		reason: "A hook manager runs these at your next commit, checkout or push",
		patterns: ".husky .huskyrc* husky.config.* .githooks .git-hooks .cargo-husky .pre-commit-config.y*ml prek.toml " +
			"hk.pkl hk.local.pkl .hkrc.pkl .overcommit.yml .lefthook* lefthook*.y*ml lefthook*.toml lefthook*.json* " +
			".simple-git-hooks* simple-git-hooks.*js* .lintstagedrc* lint-staged.config.*",
	},
	{
		why:    whyShell,
		reason: "direnv and mise load these when you enter the directory",
		patterns: ".envrc .envrc.* .direnv .tool-versions .rtx.toml mise.lock mise.toml mise.*.toml .mise*.toml .mise " +
			".mise-tasks mise-tasks mise/config*.toml mise/conf.d mise/tasks .config/mise",
	},
	{
		why: whyShell,
		reason: "Shell plugins and Gemini CLI load these variables, and variables can choose the programs that they " +
			"start",
		patterns: ".env",
	},
	{
		why: whyShell,
		reason: "The directory may be, or link to, a home directory. There, a shell runs its startup files, and " +
			"ripgrep runs the preprocessor that `.ripgreprc` names",
		patterns: ".profile .bashrc .bash_profile .bash_login .bash_logout .bash_aliases .zshrc .zshenv .zprofile .zlogin " +
			".zlogout .config/fish .ripgreprc",
	},
	{
		why:    whyPackages,
		reason: "Any command of npm, Yarn, pnpm or Bun loads these, even a command that builds nothing",
		patterns: ".npmrc .yarnrc .yarnrc.yml .yarn/releases .yarn/plugins .yarn/sdks .pnp.cjs .pnp.loader.mjs " +
			".pnpmfile.*js bunfig.toml .bunfig.toml",
	},
	{
		why: whyPackages,
		reason: "These choose the compiler, wrapper or extension that Cargo, Maven, Gradle or Bazel starts, also when an " +
			"editor calls them",
		patterns: ".cargo/config .cargo/config.toml .mvn maven-wrapper.properties gradle-wrapper.properties .bazelrc " +
			".bazelversion .bazeliskrc",
	},
	{
		why:    whyEditor,
		reason: "An editor runs the tasks, plugins and language servers that these name when you open the project",
		patterns: ".vscode *.code-workspace .devcontainer .devcontainer.json .idea .run .fleet .vs .zed .helix " +
			"*.sublime-project .exrc .vimrc .nvimrc .nvim.lua .lazy.lua .dir-locals*.el pyrightconfig.json",
	},
	{
		why:      whyCluster,
		reason:   "kubectl runs the credential command of a kubeconfig",
		patterns: ".kube",
	},
	{
		why:    whyAgent,
		reason: "A coding agent on the host starts the hooks, skills, and MCP and language servers that these name",
		patterns: ".mcp.json .claude .claude.json .codex .agents .gemini .cursor .windsurf .opencode opencode.json* " +
			".aider.conf.yml .continue .cline .clinerules/hooks .roo .kiro .amazonq .qwen .junie .factory .pi .crush.json " +
			"crush.json .crushrc crushrc .github/hooks .github/copilot .github/extensions .github/lsp.json .github/mcp.json",
	},
	{
		why:      whyOtherVC,
		reason:   "Mercurial, Sapling and Jujutsu run the hooks and tools that their settings name",
		patterns: ".hg/hgrc .sl/config .jj/repo/config.toml .jj/workspace-config.toml",
	},
}

// direnvNix lists the files that are also held if [Findings.DirenvUsesNix] is set.
var direnvNix = builtinRow{
	why: WhyDirenv,
	reason: "Held only if an `.envrc` has `use flake`, `use nix` or `use devenv`. At your next prompt, direnv has " +
		"Nix evaluate these files, and runs the resulting shell code",
	patterns: "*.nix flake.lock devenv.lock devenv.yaml devenv.local.yaml .devenv npins nix/sources.json",
}

// agentWorktrees is the directory in which Claude Code keeps whole checkouts. The checkouts are source code, and not
// the agent's settings.
const agentWorktrees = ".claude/worktrees/"

// builtinRules returns the compiled form of [builtin], with the exemption for [agentWorktrees].
var builtinRules = sync.OnceValue(func() []*rule {
	worktrees, _ := parsePattern("**/" + agentWorktrees) // A test checks that the pattern is valid.
	return append(compileRows(builtin...), &rule{pattern: worktrees, exempts: true})
})

// direnvNixRules returns the compiled form of [direnvNix].
var direnvNixRules = sync.OnceValue(func() []*rule { return compileRows(direnvNix) })

func compileRows(rows ...builtinRow) []*rule {
	var rules []*rule
	for _, row := range rows {
		for line := range strings.FieldsSeq(row.patterns) {
			p, _ := parsePattern("**/" + line) // A test checks that the patterns are valid.
			rules = append(rules, &rule{pattern: p, why: row.why})
		}
	}
	return rules
}
