package cli

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
)

// This file describes a new sandbox in a few lines: what will be built, and what the guest can reach.

// summarizeSandbox returns the lines that plan prints between a new sandbox's action and its grants.
func summarizeSandbox(planned view.PlannedSandbox, sandbox *config.Sandbox, shares []config.Share) string {
	var out strings.Builder
	row := func(label, value string) {
		if value != "" {
			fmt.Fprintf(&out, "    %-9s %s\n", label, termtext.Line(value))
		}
	}

	out.WriteString("  builds\n")
	row("system", summarizeImage(planned.Image, sandbox))
	row("pulls", shortList(sandbox.ImageRefs))
	row("machine", summarizeMachine(sandbox))
	row("tools", shortList(sandbox.Packages()))
	row("agents", shortList(mapSlice(sandbox.Agents, func(agent config.Agent) string { return agent.Name })))
	if sandbox.Setup != nil && sandbox.Setup.Command != nil {
		row("setup", shortList([]string{termtext.Command(sandbox.Setup.Command)}))
	}
	row("mcp", shortList(mapSlice(sandbox.MCPServers, func(server config.MCPServer) string { return server.Name })))
	if sandbox.Verify != nil {
		row("verify", shortList([]string{termtext.Command(sandbox.Verify.Command)}))
	}
	row("services", shortList(serviceNames(sandbox.Services)))

	out.WriteString("  the guest can reach\n")
	row("files", summarizeShares(shares))
	row("network", summarizeNetwork(sandbox.Network))
	row("private", shortList(sandbox.Network.AllowPrivate))
	if sandbox.Build != nil {
		row("in build", shortList(sandbox.Build.Allow))
	}
	if sandbox.Setup != nil {
		row("in setup", shortList(sandbox.Setup.Allow))
	}
	presets := sandbox.Presets()
	for _, name := range slices.Sorted(maps.Keys(presets)) {
		label := name
		for _, rule := range presets[name] {
			fmt.Fprintf(&out, "    %-9s %s\n", label, rule)
			label = strings.Repeat(" ", len(name)) // Only a preset's first rule is labelled.
		}
	}
	row("dotenv", shortList(mapSlice(sandbox.Dotenvs, func(dotenv config.Dotenv) string { return dotenv.Path })))
	row("secrets", shortList(mapSlice(sandbox.Secrets, summarizeSecret)))
	row("ports", shortList(mapSlice(sandbox.Network.Forwards, summarizeForward)))

	if len(planned.Grants) == 0 {
		out.WriteString("  needs no approval\n")
	}
	return out.String()
}

func summarizeImage(image config.Image, sandbox *config.Sandbox) string {
	switch image {
	case config.NixOSImage:
		return "a pinned NixOS, which Nix builds"
	case config.HostImage:
		return "this host's own programs, under a private overlay"
	case config.DockerfileImage:
		return "the image of " + sandbox.Build.Dockerfile + ", which a separate guest builds"
	default:
		return "the container image " + string(image)
	}
}

func summarizeMachine(sandbox *config.Sandbox) string {
	cpuUnit := "CPUs"
	if sandbox.CPUs == 1 {
		cpuUnit = "CPU"
	}
	summary := fmt.Sprintf("%d %s, %s of memory, %s of disk", sandbox.CPUs, cpuUnit, sandbox.Memory, sandbox.Disk)
	if sandbox.Persistent {
		summary += " (persistent)"
	}
	if sandbox.Docker != nil {
		summary += ", Docker"
	}
	return summary
}

func summarizeShares(shares []config.Share) string {
	if len(shares) == 0 {
		return "none of yours"
	}
	return shortList(mapSlice(shares, func(share config.Share) string {
		return fmt.Sprintf("%s (%s)", displayPath(share.Source), share.Mode)
	}))
}

func summarizeNetwork(network config.Network) string {
	switch {
	case network.Mode == config.Internet:
		return "the whole internet, but not this host or its LAN"
	case network.Mode == config.Bridged:
		return "all that the bridge " + network.Bridge + " reaches"
	case network.Asks():
		return shortList(append([]string{"what you approve when asked"}, network.Allow...))
	case network.Mode == config.NoNetwork || len(network.Allow) == 0:
		return "nothing"
	default:
		return "only " + shortList(network.Allow)
	}
}

func summarizeSecret(secret config.Secret) string {
	if secret.Expose {
		return secret.Name + " (its value)"
	}
	return secret.Name + " (a placeholder)"
}

func summarizeForward(forward config.Forward) string {
	return fmt.Sprintf("%s (guest port %d)", forward.Name, forward.Guest)
}

// shortList joins as many names as fit on a line, and counts the rest.
func shortList(names []string) string {
	const maxWidth = 48
	if len(names) == 0 {
		return ""
	}

	list := termtext.Summary(names[0], maxWidth)
	for i := 1; i < len(names); i++ {
		longer := list + ", " + names[i]
		if len(longer) > maxWidth {
			return fmt.Sprintf("%s and %d more", list, len(names)-i)
		}
		list = longer
	}
	return list
}
