package config

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zclconf/go-cty/cty"

	"github.com/vivarium-sandbox/vivarium/internal/policy/caps"
	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// decodeSandbox decodes a sandbox block of the file at path, and reports the settings that conflict with each other.
func decodeSandbox(b *block, path string, override Override) *Sandbox {
	// Each sandbox has its own origins, whose keys are relative to the sandbox block.
	b.origins = origins{sandboxBlock: b.origins["sandbox."+b.name]}
	b.path = ""
	s := &Sandbox{Name: b.name, Dir: filepath.Dir(path), File: filepath.Base(path), origins: b.origins}

	// The arguments of keyword, integer and size end with the default, followed by the choices or the range.
	s.Hypervisor = keyword(b, "hypervisor", override.Hypervisor, QEMU, hypervisors...)
	s.Isolation = keyword(b, "isolation", override.Isolation, VM, isolations...)
	s.Image = decodeImage(b, override.Image)
	s.Build = decodeBuild(b.single("build"))
	s.Devcontainer = decodeDevcontainer(b)
	s.Channel = keyword(b, "channel", noOverride, defaultChannel(s.Hypervisor), Serial, Vsock)

	s.CPUs = b.integer("cpus", 2, 1, caps.MaxCPUs)
	s.Memory = b.size("memory", 4*GiB, 256*MiB, 4*tib)
	s.Disk = b.size("disk", 20*GiB, 64*MiB, 15*tib)
	s.Swap = b.size("swap", 0, MiB, 4*tib)
	s.Persistent = b.boolean("persistent")
	s.PinCPUs = decodePinnedCPUs(b)

	s.Tools = decodeTools(b)
	s.Env = decodeEnv(b)
	s.Devshell = parsed(b, "devshell", "", `".#default"`, parseDevshell)
	s.Modules = decodeModules(b)

	s.Workspace, s.UndoLimit = decodeWorkspace(b.single("workspace"), defaultWorkspaceMode(s.Backend()))
	s.Shares = decodeEach(b, "share", decodeShare)
	s.Network = decodeNetwork(b.single("network"))
	s.Docker = decodeDocker(b.single("docker"))
	s.Git = decodeGit(b.single("git"))
	s.ForwardAgent = decodeForwardAgent(b.single("ssh"))
	s.Pool = decodePool(b.single("pool"))
	s.Setup = decodeSetup(b.single("setup"), s.Devcontainer != nil)
	s.Services = decodeEach(b, "service", decodeService)
	s.Secrets = decodeEach(b, "secret", decodeSecret)
	s.Dotenvs = decodeDotenvs(b)
	s.Agents = decodeEach(b, "agent", decodeAgent)
	s.Verify = decodeVerify(b.single("verify"))
	s.Notify = b.command("notify", `["notify-send", "A task has news"]`)
	s.MCPServers = decodeEach(b, "mcp", decodeMCPServer)
	s.Providers = decodeEach(b, "provider", decodeProvider)
	b.finish()

	conflicts := s.chooseImage(override.Image != "")
	s.addOwnImageRef()
	problems := slices.Concat(
		conflicts,
		s.imageProblems(),
		s.backendProblems(),
		s.targetProblems(),
		s.forwardProblems(),
		s.networkProblems(),
		s.dotenvProblems(),
		s.machineProblems(),
		s.agentProblems(),
		s.mcpProblems(),
	)
	b.found = append(b.found, s.locate(problems)...)
	return s
}

// decodeEach decodes the named blocks of one type that are nested in b, in the order of their names.
func decodeEach[T any](b *block, kind string, decode func(*block) T) []T {
	var decoded []T
	for _, nested := range b.labelled(kind) {
		decoded = append(decoded, decode(nested))
	}
	return decoded
}

func defaultChannel(hypervisor Hypervisor) Channel {
	if hypervisor == QEMU {
		return Serial
	}
	return Vsock
}

// defaultWorkspaceMode returns ReadWrite, or Clone if the backend cannot share directories. Clone needs a backend that
// vivarium can boot, as opposed to one for which it only generates a flake.
func defaultWorkspaceMode(backend string) ShareMode {
	can := caps.Of(backend)
	if can.Bootable && !can.HasShares {
		return Clone
	}
	return ReadWrite
}

// decodeForwardAgent decodes the ssh block, whose only setting is forward_agent.
func decodeForwardAgent(b *block) bool {
	defer b.finish()
	return b.boolean("forward_agent")
}

var toolPattern = lazy.Regexp(`^[A-Za-z0-9_][A-Za-z0-9_+'-]*(\.[A-Za-z0-9_][A-Za-z0-9_+'-]*)*$`)

func decodeTools(b *block) []string {
	var tools []string
	for _, tool := range b.items("tools", cty.List(cty.String), `["git", "ripgrep"]`) {
		name := strings.TrimPrefix(strings.TrimPrefix(strings.TrimSpace(tool.value), "nixpkgs#"), "pkgs.")
		if !toolPattern().MatchString(name) {
			b.add(tool.at, "Invalid tool", fmt.Sprintf(`%q is not a nixpkgs attribute name. `+
				`Give one per string, such as "ripgrep" or "python3Packages.pytest".`, name))
			continue
		}
		// The key leaves out b.path, so that an agent's tools have the same keys as the sandbox's. See [Problem.Setting].
		b.origins["tools."+name] = b.place(tool.at)
		tools = append(tools, name)
	}
	slices.Sort(tools)
	return slices.Compact(tools)
}

var envPattern = lazy.Regexp(`^[A-Za-z_][A-Za-z0-9_]*$`)

func decodeEnv(b *block) map[string]string {
	// The kernel limits each entry in a new process's environment to 128 KiB, including the "=" and the final NUL.
	const maxEntryLength = 128<<10 - len("=\x00")

	env := map[string]string{}
	for _, entry := range b.items("env", cty.Map(cty.String), `{ CI = "1" }`) {
		switch {
		case !envPattern().MatchString(entry.key):
			b.add(entry.at, "Invalid variable name",
				fmt.Sprintf(`Name %q with letters, digits and "_", and do not start with a digit.`, entry.key))
		case strings.ContainsRune(entry.value, 0) || len(entry.key)+len(entry.value) > maxEntryLength:
			b.add(entry.at, "Invalid variable value",
				"An environment holds no NUL characters, and no value over 128 KiB. Put this one in a file.")
		default:
			env[entry.key] = entry.value
		}
	}
	return env
}

func decodeDocker(b *block) *Docker {
	defer b.finish()
	if b.isOmitted() {
		return nil
	}
	defaultSubnet := netip.MustParsePrefix("172.20.0.0/14")
	return &Docker{Subnet: parsed(b, "subnet", defaultSubnet, `"172.20.0.0/14"`, parseDockerSubnet)}
}

func parseDockerSubnet(written string) (subnet netip.Prefix, complaint string) {
	// A subnet of this size still has room for the default bridge and a few networks.
	const maxPrefixLength = 24

	subnet, err := netip.ParsePrefix(strings.TrimSpace(written))
	switch {
	case err != nil || !subnet.Addr().Is4():
		return subnet, `Give an IPv4 range, such as "172.20.0.0/14".`
	case subnet != subnet.Masked():
		return subnet, fmt.Sprintf("Its address is not the first of its range. Did you mean %q?", subnet.Masked())
	case subnet.Bits() > maxPrefixLength:
		return subnet, fmt.Sprintf("Docker needs room for several networks. Use a /%d or larger.", maxPrefixLength)
	case subnet.Overlaps(netrule.Guest4):
		return subnet, fmt.Sprintf(`%s overlaps the guest's own link, %s. Use another range, such as "172.20.0.0/14".`,
			subnet, netrule.Guest4.Masked())
	}

	for _, r := range netrule.Private() {
		isRFC1918 := r.Prefix.Addr().IsPrivate() // netrule.Private also lists loopback, multicast and more.
		enclosesSubnet := r.Prefix.Contains(subnet.Addr()) && r.Prefix.Bits() <= subnet.Bits()
		if isRFC1918 && enclosesSubnet {
			return subnet, ""
		}
	}
	return subnet, "Use a range inside 10.0.0.0/8, 172.16.0.0/12 or 192.168.0.0/16."
}

func decodeGit(b *block) Git {
	defer b.finish()
	return Git{
		Name:      b.line("name", `"Agent"`),
		Email:     b.line("email", `"agent@example.com"`),
		DeployKey: b.boolean("deploy_key"),
	}
}
