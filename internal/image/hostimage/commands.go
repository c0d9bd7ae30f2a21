package hostimage

import (
	"maps"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/policy/agentkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// commands maps a nixpkgs package to the commands that it puts on PATH, separated by spaces. A "|" separates the names
// that one command may have on the host: in "fd|fdfind", fd is the command and fdfind is its name on Debian.
//
// A package counts as installed if the host has its first command. The other commands are optional. A package need not
// be listed if its only command has the same name as the package.
var commands = withAgents(map[string]string{
	"awscli":           "aws",
	"awscli2":          "aws",
	"azure-cli":        "az",
	"bash-interactive": "bash",
	"bashInteractive":  "bash",
	"bat":              "bat|batcat",
	"binutils":         "ld as ar nm objdump strip",
	"bubblewrap":       "bwrap",
	"bun":              "bun bunx",
	"clang":            "clang clang++",
	"clippy":           "cargo-clippy clippy-driver",
	"coreutils":        "ls",
	"diffutils":        "diff",
	"dnsutils":         "dig nslookup",
	"dotnet-sdk":       "dotnet",
	"docker":           "dockerd docker containerd runc containerd-shim-runc-v2 docker-proxy docker-init",
	"fd":               "fd|fdfind",
	"findutils":        "find xargs",
	"gawk":             "gawk awk",
	"gcc":              "gcc g++ cc c++",
	"git":              "git",
	"gnugrep":          "grep",
	"gnumake":          "make",
	"gnupg":            "gpg",
	"gnused":           "sed",
	"gnutar":           "tar",
	"go":               "go gofmt",
	"google-cloud-sdk": "gcloud",
	"imagemagick":      "magick|convert",
	"iproute":          "ip ss",
	"iptables":         "iptables ip6tables",
	"jdk":              "java javac jar",
	"jre":              "java",
	"kubernetes-helm":  "helm",
	"maven":            "mvn",
	"neovim":           "nvim",
	"netcat":           "nc",
	"nftables":         "nft",
	"nodejs":           "node npm npx corepack",
	"openjdk":          "java javac jar",
	"openssh":          "ssh scp ssh-keygen",
	"opentofu":         "tofu",
	"postgresql":       "psql",
	"procps":           "ps",
	"protobuf":         "protoc",
	"python":           "python3 python pip3 pip",
	"redis":            "redis-server redis-cli",
	"ripgrep":          "rg",
	"ruby":             "ruby gem bundle",
	"rustc":            "rustc rustdoc",
	"rustfmt":          "rustfmt cargo-fmt",
	"sqlite":           "sqlite3",
	"typescript":       "tsc",
	"util-linux":       "mount",
	"uv":               "uv uvx",
	"yq-go":            "yq",
})

// withAgents adds the command of each coding agent to a table of commands.
func withAgents(table map[string]string) map[string]string {
	for _, kind := range agentkind.All() {
		table[kind.NixPackage] = kind.Command
	}
	return table
}

// InstallHint says how to install a command on this host. Unlike [hostcmd.InstallHint], it knows the coding agents.
func InstallHint(command string) string {
	for _, kind := range agentkind.All() {
		if kind.Command == command {
			return "npm install -g " + kind.NPMPackage
		}
	}
	return hostcmd.InstallHint(command)
}

// versionSuffix matches the end of nodejs_22, go_1_26, python312 or jdk21_headless.
var versionSuffix = lazy.Regexp(`[-_]?\d[\d_]*(headless|Full|Minimal)?$|Full$|Minimal$`)

// commandsOf returns the commands of a package, each as the list of names that it may have on the host. attribute is
// the package's name in nixpkgs. A version in that name is ignored, because the host has only one version of a tool.
func commandsOf(attribute string) [][]string {
	var found [][]string
	for command := range strings.FieldsSeq(commandList(packageName(attribute))) {
		found = append(found, strings.Split(command, "|"))
	}
	return found
}

// mainCommandOf returns the first command of a package, which the host must have for the package to count as installed.
func mainCommandOf(attribute string) string {
	namesOfFirst := commandsOf(attribute)[0]
	return namesOfFirst[0]
}

// packageName returns the last part of a dotted attribute name, such as "pytest" for python3Packages.pytest.
func packageName(attribute string) string {
	return attribute[strings.LastIndexByte(attribute, '.')+1:]
}

// commandList returns a package's entry in the commands table, or a guess if the table has no entry for it.
func commandList(name string) string {
	if list, ok := commands[name]; ok {
		return list
	}

	unversioned := versionSuffix().ReplaceAllString(name, "")
	if list, ok := commands[unversioned]; ok {
		return list
	}
	// A number after an underscore is a version, as in zig_0_13. Otherwise it is probably part of the command's name, as
	// in bzip2.
	if strings.Contains(name, "_") && unversioned != "" {
		return unversioned
	}
	return name
}

// PackageFor returns the well-known package that the user most likely meant by word. word may be one of the package's
// commands, or a misspelling of the package's name. It returns "" if there is no such package.
func PackageFor(word string) string {
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(commands)), func(name string) bool { return name == word })
	for _, name := range names {
		if slices.Contains(strings.Fields(commands[name]), word) {
			return name
		}
	}
	return hint.Closest(word, names)
}
