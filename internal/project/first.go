package project

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// toolsByFile says what a file at the top of a repository calls for.
var toolsByFile = map[string][]string{
	".git":             {"git"},
	"Cargo.toml":       {"cargo", "gcc", "rustc"},
	"Makefile":         {"gnumake"},
	"go.mod":           {"go"},
	"package.json":     {"nodejs"},
	"pyproject.toml":   {"python3"},
	"requirements.txt": {"python3"},
}

const firstFile = `# vivarium plan shows what this makes, and vivarium apply boots it.
# Settings that are yours alone go in an untracked vivarium.local.hcl.
sandbox "dev" {
  cpus   = 2
  memory = "4GiB"
  tools  = [%s] # nixpkgs attribute names

  # This folder is the guest's /workspace. It reaches the internet, and not your LAN.
  # network {
  #   forward "web" { guest = 3000 }
  # }

  # agent "claude" { kind = "claude-code" }
}
`

// FirstFile returns a configuration that fits the repository in dir.
func FirstFile(dir string) string {
	var quoted []string
	for file, tools := range toolsByFile {
		if _, err := os.Stat(filepath.Join(dir, file)); err == nil {
			for _, tool := range tools {
				quoted = append(quoted, strconv.Quote(tool))
			}
		}
	}
	slices.Sort(quoted)
	return fmt.Sprintf(firstFile, strings.Join(slices.Compact(quoted), ", "))
}
