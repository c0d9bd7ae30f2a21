package doctor

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// A Fact is one line of a bug report.
type Fact struct {
	Name  string `json:"name"`
	Value string `json:"value"`
}

// HostFacts describes the host for a bug report. Pass each value through a [Redactor].
func HostFacts(ctx context.Context) []Fact {
	if !hostinfo.RunsGuests {
		return nil
	}
	memory, cpus := hostinfo.Resources()
	return []Fact{
		{"distribution", findInFile("/etc/os-release", `PRETTY_NAME="?([^"\n]*)`)},
		{"host kernel", firstLine("/proc/sys/kernel/osrelease")},
		{"processor", findInFile("/proc/cpuinfo", `(?:model name|CPU part)\s*: (.+)`)},
		{"virtualization flags", cpuFlags()},
		{"resources", fmt.Sprintf("cpus=%d memory=%.1fGiB", len(cpus), float64(memory)/float64(config.GiB))},
		{"user", userKind()},
		{"devices", devices()},
		{"cgroup v2", firstLine("/sys/fs/cgroup/cgroup.controllers")},
		{"LSMs", firstLine("/sys/kernel/security/lsm")},
		{"namespaces", namespaceSettings()},
		{"state file system", stateFileSystem(ctx)},
		{"git", gitVersion(ctx)},
		{"bubblewrap", versionOf(ctx, "bwrap")},
		{"Nix", versionOf(ctx, "nix")},
		{"Podman", pathOf("podman")}, // only the path, because `podman --version` leaves directories in /tmp
		{"variables set", environment()},
	}
}

// none is a fact's value if the host lacks the file, command or setting that the fact describes.
const none = "(none)"

// findInFile returns the first group of the first match of a pattern in a file, or none.
func findInFile(path, pattern string) string {
	content, _ := os.ReadFile(path) // a host may have no such file
	match := regexp.MustCompile(pattern).FindSubmatch(content)
	if match == nil {
		return none
	}
	return string(match[1])
}

func firstLine(path string) string { return findInFile(path, `(.+)`) }

func userKind() string {
	if os.Getuid() == 0 {
		return "the superuser"
	}
	return "an ordinary user"
}

func namespaceSettings() string {
	return fmt.Sprintf("max_user_namespaces=%s apparmor_restrict_unprivileged_userns=%s",
		firstLine("/proc/sys/user/max_user_namespaces"),
		firstLine("/proc/sys/kernel/apparmor_restrict_unprivileged_userns"))
}

// cpuFlags returns the flags that say whether the host offers virtualization, and whether it is a VM itself.
func cpuFlags() string {
	flags := strings.Fields(findInFile("/proc/cpuinfo", `flags\s*: (.+)`))
	relevant := []string{"vmx", "svm", "hypervisor"}
	flags = slices.DeleteFunc(flags, func(flag string) bool { return !slices.Contains(relevant, flag) })
	return cmp.Or(strings.Join(flags, " "), none)
}

// devices lists the device files that guests can make use of, with their permissions.
func devices() string {
	var found []string
	for _, path := range []string{"/dev/kvm", "/dev/vhost-vsock", "/dev/fuse", "/dev/net/tun"} {
		info, err := os.Stat(path)
		if err == nil {
			found = append(found, fmt.Sprintf("%s (%#o)", path, info.Mode().Perm()))
		}
	}
	return cmp.Or(strings.Join(found, ", "), none)
}

func stateFileSystem(ctx context.Context) string {
	dir, err := existingStateDir()
	if err != nil {
		return none
	}
	name, _ := hostcmd.Run(ctx, "/", "stat", "--file-system", "--format=%T", dir)
	return cmp.Or(strings.TrimSpace(name), none)
}

func gitVersion(ctx context.Context) string {
	version, _ := git.Repo{}.Run(ctx, "version") // git may not be installed
	return cmp.Or(version, none)
}

func versionOf(ctx context.Context, command string) string {
	out, _ := hostcmd.Run(ctx, "/", command, "--version") // the command may not be installed
	first, _, _ := strings.Cut(out, "\n")
	return cmp.Or(first, none)
}

func pathOf(command string) string {
	path, _ := hostcmd.Find(command) // the command may not be installed
	return cmp.Or(path, none)
}

// environment lists the environment variables that are set and that change how a guest boots.
func environment() string {
	var set []string
	// These variables hold a keyword or a duration, so their values are safe to show.
	for _, name := range []string{"VIVARIUM_ACCEL", "VIVARIUM_GUEST_TIMEOUT", "VIVARIUM_KVM_TIMEOUT"} {
		value := os.Getenv(name)
		if value != "" {
			set = append(set, name+"="+value)
		}
	}

	// The rest may hold private paths or passwords, so only their names are shown.
	otherPrivate := []string{"NIX_CONFIG", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"}
	for _, name := range slices.Concat(pathVariables, otherPrivate) {
		if os.Getenv(name) != "" {
			set = append(set, name)
		}
	}
	return cmp.Or(strings.Join(set, " "), none)
}

// SandboxFact describes the nth sandbox of a project. It uses only keywords and numbers,
// because everything else in vivarium.hcl is the user's own text.
func SandboxFact(n int, sandbox *config.Sandbox, image config.Image, state string) Fact {
	if image.IsContainerImage() {
		image = "container"
	}
	parts := []string{
		fmt.Sprintf("state=%s image=%s backend=%s channel=%s", state, image, sandbox.Backend(), sandbox.Channel),
		fmt.Sprintf("cpus=%d memory=%s disk=%s", sandbox.CPUs, sandbox.Memory, sandbox.Disk),
		fmt.Sprintf("workspace=%s network=%s", sandbox.Workspace.Mode, sandbox.Network.Mode),
		fmt.Sprintf("docker=%t", sandbox.Docker != nil),
		fmt.Sprintf("tools=%d shares=%d secrets=%d", len(sandbox.Tools), len(sandbox.Shares), len(sandbox.Secrets)),
		fmt.Sprintf("agents=%d modules=%d pool=%d", len(sandbox.Agents), len(sandbox.Modules), sandbox.Pool),
	}
	return Fact{Name: fmt.Sprint("sandbox #", n), Value: strings.Join(parts, " ")}
}
