package hostimage

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

func TestToolsComeWithoutNeighbouringSettings(t *testing.T) {
	home := t.TempDir()
	const node = ".nvm/versions/node/v22"
	testenv.WriteFiles(t, home, map[string]string{
		node + "/bin/node":                            "",
		node + "/etc/npmrc":                           "token",
		node + "/lib/node_modules/npm/bin/npm-cli.js": "#!/usr/bin/env node\n",

		".npm-global/lib/node_modules/@openai/codex/bin/codex.js": "#!/usr/bin/env node\n",
		".npm-global/etc/npmrc":                                   "token",

		".local/share/claude/versions/2.1": "",
		".local/share/keyrings/login":      "token",
		".local/bin/single":                "",
		".cargo/bin/rg":                    "",
		".cargo/credentials.toml":          "token",
		"bin/fdfind":                       "",

		"miniconda3/bin/mamba":    "",
		"miniconda3/lib/x":        "",
		"miniconda3/conda-meta/x": "",

		".pyenv/shims/python3":          "",
		".pyenv/versions/3/bin/python3": "",
		".pyenv/versions/3/lib/os.py":   "",
		".pyenv/bin/pyenv":              "#!/bin/sh\necho $HOME/.pyenv/versions/3/bin/$2\n",
	})
	for link, target := range map[string]string{
		node + "/bin/npm":   "../lib/node_modules/npm/bin/npm-cli.js",
		node + "/share":     home,
		".local/bin/claude": "../share/claude/versions/2.1",
		".local/bin/codex":  "../../.npm-global/lib/node_modules/@openai/codex/bin/codex.js",
	} {
		testenv.Must(t, os.Symlink(target, home+"/"+link))
	}
	t.Setenv("HOME", home)
	const searchPath = "~/" + node + "/bin:~/.local/bin:~/.cargo/bin:~/bin:~/miniconda3/bin:~/.pyenv/shims:/usr/bin"
	t.Setenv("PATH", strings.ReplaceAll(searchPath, "~", home))

	for tool, want := range map[string]string{
		"nodejs_22":   "[~/N/bin ~/N/lib ~/N/lib/node_modules/npm]",
		"codex":       "[~/.npm-global/lib/node_modules/@openai/codex ~/N/bin ~/N/lib]",
		"claude-code": "[~/.local/share/claude/versions/2.1]",
		"single":      "[~/.local/bin/single]",
		"ripgrep":     "[~/.cargo/bin/rg]",
		"fd":          "[~/bin/fdfind]",
		"python312":   "[~/.pyenv/versions/3/bin ~/.pyenv/versions/3/lib]",
		"mamba":       "[~/miniconda3/bin ~/miniconda3/lib]",
		"coreutils":   "[]",
	} {
		var l Layout
		paths, err := l.AddTool(t.Context(), tool, false)
		got := strings.NewReplacer(home, "~", node, "N").Replace(fmt.Sprint(paths))
		if err != nil || got != want {
			t.Errorf("%s: got %s, %v; want %s", tool, got, err, want)
		}
	}

	_, err := new(Layout).AddTool(t.Context(), "kubernetes-helm-absent", false)
	if !errors.As(err, new(MissingError)) {
		t.Errorf("a missing tool: %v", err)
	}
}

func TestPackageFor(t *testing.T) {
	for word, want := range map[string]string{
		"rg":        "ripgrep",
		"node":      "nodejs",
		"rigrep":    "ripgrep",
		"ripgrep":   "",
		"terraform": "",
	} {
		if got := PackageFor(word); got != want {
			t.Errorf("%s: got %q, want %q", word, got, want)
		}
	}
}

func TestFromTreeLinksEveryFile(t *testing.T) {
	root := t.TempDir()
	testenv.WriteFiles(t, root, map[string]string{"etc/motd": "hello"})
	testenv.Must(t, os.Symlink("/nix/store/bash", root+"/sh"))

	files, err := FromTree(root)
	testenv.Must(t, err)
	links := map[string]string{}
	for _, file := range files {
		links[file.Path] = file.Link
	}
	testenv.Equal(t, links["/etc/motd"], root+"/etc/motd")
	testenv.Equal(t, links["/sh"], "/nix/store/bash")
}

func TestShebangOf(t *testing.T) {
	script := t.TempDir() + "/script"
	for line, want := range map[string]string{
		"#!/bin/sh -e":                             "/bin/sh -e",
		"#!/usr/bin/env node":                      "node",
		"#!/usr/bin/env /opt/node --flag":          "/opt/node --flag",
		"#!/usr/bin/env -S A=b/c node --flag":      "node --flag",
		"#!/usr/bin/env -S -u DEBUG -C /tmp node":  "node",
		"#!/usr/bin/env -S --unset=DEBUG python3":  "python3",
		"#!/usr/bin/env":                           "",
		"a line of text that names no interpreter": "",
	} {
		testenv.Must(t, os.WriteFile(script, []byte(line+"\n"), 0o755))
		testenv.Equal(t, strings.Join(shebangOf(script), " "), want)
	}
}
