// Package scaffold writes the first vivarium.hcl of a repository, for `vivarium init`.
package scaffold

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/image/devcontainer"
	"github.com/vivarium-sandbox/vivarium/internal/image/nix"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/textfile"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// toolsByFile maps a file at the top of a repository to the tools that such a repository needs.
var toolsByFile = map[string][]string{
	".git":             {"git"},
	"Cargo.toml":       {"cargo", "gcc", "rustc"},
	"Makefile":         {"gnumake"},
	"go.mod":           {"go"},
	"package.json":     {"nodejs"},
	"pyproject.toml":   {"python3"},
	"requirements.txt": {"python3"},
}

// dockerFiles are the files that show that a repository uses Docker.
var dockerFiles = []string{"Dockerfile", "compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"}

// setupCommands pairs a file that lists dependencies with the command that fetches them. The first match is used.
var setupCommands = []struct {
	file, command string
	// inputs are the globs for the files that the command may read.
	inputs []string
}{
	{"package-lock.json", "npm ci", []string{"package.json", "package-lock.json", "patches"}},
	{"pnpm-lock.yaml", "pnpm install --frozen-lockfile", []string{"package.json", "pnpm-*.yaml", "patches"}},
	{"yarn.lock", "yarn install --frozen-lockfile", []string{"package.json", "yarn.lock", "patches"}},
	{"uv.lock", "uv sync --frozen", []string{"pyproject.toml", "uv.lock", ".python-version"}},
	{"go.mod", "go mod download", []string{"go.mod", "go.sum", "go.work", "go.work.sum"}},
	{"Cargo.toml", "cargo fetch", []string{"Cargo.toml", "Cargo.lock"}},
}

// presetsByFile maps a file at the top of a repository to the allowlist preset for the registry from which the
// repository's dependencies come.
var presetsByFile = map[string]string{
	"package-lock.json": "@npm",
	"yarn.lock":         "@npm",
	"pnpm-lock.yaml":    "@npm",
	"bun.lock":          "@npm",
	"package.json":      "@npm",
	"uv.lock":           "@pypi",
	"poetry.lock":       "@pypi",
	"Pipfile.lock":      "@pypi",
	"pyproject.toml":    "@pypi",
	"requirements.txt":  "@pypi",
	"go.sum":            "@go",
	"go.mod":            "@go",
	"Cargo.lock":        "@crates",
	"Cargo.toml":        "@crates",
	"gradle.lockfile":   "@maven",
	"build.gradle":      "@maven",
	"build.gradle.kts":  "@maven",
	"pom.xml":           "@maven",
	"Gemfile.lock":      "@rubygems",
	"flake.lock":        "@nix",
}

// template is the format string of the new file. Its arguments are:
//
//  1. the settings that fit the repository;
//  2. the workspace's name in the guest, such as "/workspace";
//  3. the entries of the suggested allow list.
const template = `# vivarium plan shows what this makes, and vivarium apply boots it.
# Settings that are yours alone go in an untracked vivarium.local.hcl.
sandbox "dev" {
  cpus   = 2
  memory = "4GiB"
%s
  # This directory is the guest's %s. The guest reaches the internet, and not your LAN.
  # To narrow that, use this allowlist. You are asked about any other host.
  # network {
  #   allow = [%s]
  #   ask   = true
  #
  #   forward "web" { guest = 3000 }
  # }

  # agent "claude" { kind = "claude-code" }
}
`

// FirstFile returns a configuration that fits the repository in dir.
func FirstFile(ctx context.Context, dir string) string {
	usable, skipped := findDevcontainer(dir)
	if usable != "" {
		setting := fmt.Sprintf("\n  devcontainer = %q\n", usable)
		// A devcontainer chooses the workspace's path, so the comment says "workspace" instead of "/workspace".
		return fmt.Sprintf(template, setting+workspaceBlock(ctx, dir), "workspace", presetList(dir))
	}
	tools := fmt.Sprintf("  tools  = [%s] # nixpkgs attribute names\n", toolList(dir))
	blocks := dockerBlock(ctx, dir) + devshellSetting(dir) + workspaceBlock(ctx, dir) + setupBlock(dir)
	if skipped != "" {
		blocks += "\n  # vivarium cannot use this file. If you uncomment the line, `vivarium validate` says why.\n"
		blocks += fmt.Sprintf("  # devcontainer = %q\n", skipped)
	}
	return fmt.Sprintf(template, tools+blocks, "/workspace", presetList(dir))
}

// findDevcontainer looks for a devcontainer.json in the places that the Dev Container specification names, in order.
// usable is the first file that vivarium can use, relative to dir. If there is no such file, skipped is the last file
// that was rejected, or "".
func findDevcontainer(dir string) (usable, skipped string) {
	named, _ := fs.Glob(os.DirFS(dir), ".devcontainer/*/devcontainer.json")
	for _, file := range append([]string{".devcontainer/devcontainer.json", ".devcontainer.json"}, named...) {
		if !hasFile(dir, file) || strings.ContainsAny(file, "$%") { // HCL would interpolate "${" or "%{" in the path.
			continue
		}
		text := textfile.Decode([]byte(hostfs.ReadHead(filepath.Join(dir, file))))
		parsed, err := devcontainer.Parse(string(text))
		if err == nil && (parsed.Image != "" || parsed.Build.Dockerfile != "") {
			return file, ""
		}
		skipped = file
	}
	return "", skipped
}

// toolList returns the quoted names of the tools that the repository needs, sorted and separated by commas.
func toolList(dir string) string {
	var quoted []string
	for file, tools := range toolsByFile {
		if !hasFile(dir, file) {
			continue
		}
		for _, tool := range tools {
			quoted = append(quoted, strconv.Quote(tool))
		}
	}
	slices.Sort(quoted)
	return strings.Join(slices.Compact(quoted), ", ")
}

// presetList returns the quoted names of the presets that fit the repository, sorted and separated by commas.
func presetList(dir string) string {
	var quoted []string
	for file, preset := range presetsByFile {
		if hasFile(dir, file) {
			quoted = append(quoted, strconv.Quote(preset))
		}
	}
	if usesDocker(dir) {
		quoted = append(quoted, `"@docker"`)
	}
	slices.Sort(quoted)
	return strings.Join(slices.Compact(quoted), ", ")
}

func usesDocker(dir string) bool {
	return slices.ContainsFunc(dockerFiles, func(file string) bool { return hasFile(dir, file) })
}

// dockerBlock enables Docker for a repository that uses it. If neither dockerd nor Nix is available, the first apply
// would fail, so the block is commented out.
func dockerBlock(ctx context.Context, dir string) string {
	if !usesDocker(dir) {
		return ""
	}
	if hasCommand("dockerd") || nix.Check(ctx) == nil {
		return "\n  docker {}\n"
	}
	return "\n  # docker {} # the host image needs the host's dockerd\n"
}

// devshellSetting selects the dev shell of the repository's flake, if the flake has a dev shell and the host has Nix.
func devshellSetting(dir string) string {
	if !hasCommand("nix") || !hasFile(dir, "flake.nix") {
		return ""
	}
	if !strings.Contains(hostfs.ReadHead(filepath.Join(dir, "flake.nix")), "devShell") {
		return ""
	}
	return "\n  devshell = \".\"\n"
}

// workspaceBlock hides an untracked .env file from the guest, and offers a dotenv block for it in a comment.
func workspaceBlock(ctx context.Context, dir string) string {
	if !hasFile(dir, ".env") || isTracked(ctx, dir, ".env") {
		return ""
	}
	return `
  workspace { hide = [".env"] }

  # If your app needs its .env, this block gives the guest the same keys, without the secrets.
  # dotenv ".env" {
  #   secrets = { API_KEY = ["api.example.com"] } # placeholders, swapped on the way to those hosts
  #   expose  = ["PORT", "LOG_*"]                 # real values; all other keys get dummies
  # }
`
}

// setupBlock suggests, in a comment, a command that fetches the repository's dependencies.
func setupBlock(dir string) string {
	for _, setup := range setupCommands {
		if !hasFile(dir, setup.file) {
			continue
		}
		var quoted []string
		for _, input := range setup.inputs {
			if matches, _ := fs.Glob(os.DirFS(dir), input); len(matches) > 0 {
				quoted = append(quoted, strconv.Quote(input))
			}
		}
		const block = `
  # setup {
  #   command = %q
  #   inputs  = [%s] # the result is cached until one of these changes
  # }
`
		return fmt.Sprintf(block, setup.command, strings.Join(quoted, ", "))
	}
	return ""
}

func hasFile(dir, name string) bool {
	_, err := os.Stat(filepath.Join(dir, name))
	return err == nil
}

func hasCommand(name string) bool {
	_, err := hostcmd.Find(name)
	return err == nil
}

func isTracked(ctx context.Context, dir, name string) bool {
	repo, ok := git.Enclosing(dir)
	if !ok {
		return false
	}
	listed, _ := repo.Run(ctx, "ls-files", "--", filepath.Join(dir, name))
	return listed != ""
}
