package spec

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/image/guestimage"
	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// warnings lists what works, but perhaps not as the user expects. r.Built must be set.
func (r *Resolved) warnings(ctx context.Context) []string {
	return slices.Concat(
		r.Workspace.Warnings(),
		gitWarnings(r.Sandbox, r.Built.User.Git),
		r.ToolWarnings(ctx),
		cpuWarnings(r.Sandbox),
		secretWarnings(r.Sandbox),
		loginWarnings(r.Sandbox),
	)
}

// ToolWarnings warns if a tool's package name includes a version, but the guest will get a different version. It also
// names the parts of a devcontainer that have no effect.
func (r *Resolved) ToolWarnings(ctx context.Context) []string {
	imageWarnings := guestimage.For(r.Image.Kind).Warnings(ctx, r.Sandbox, r.Workspace.Shares)
	return append(imageWarnings, mountWarnings(r.Sandbox, r.Workspace.Shares)...)
}

// mountWarnings names each mount of a devcontainer that is not among the shares that the guest gets.
func mountWarnings(sandbox *config.Sandbox, mounted []config.Share) []string {
	var warnings []string
	for _, declared := range sandbox.Shares {
		isMounted := slices.ContainsFunc(mounted, func(share config.Share) bool { return share.Name == declared.Name })
		if !isMounted && strings.HasPrefix(declared.Name, config.DevcontainerMountPrefix) {
			warnings = append(warnings, fmt.Sprintf(
				"warning: the devcontainer's mount of %s is left out, because it is not a directory that can be shared",
				termtext.Line(declared.Source)))
		}
	}
	return warnings
}

// gitWarnings warns if one of the user's git settings could run code that the guest wrote. If the guest changes a file
// that such a setting names, the change is held for review. That is not enough, because the setting's command also
// loads other files from the workspace.
func gitWarnings(sandbox *config.Sandbox, user git.UserSettings) []string {
	if sandbox.Workspace.Mode != config.ReadWrite {
		return nil
	}
	var warnings []string
	for _, key := range slices.Sorted(maps.Keys(user.LoadingFromTree)) {
		command := strings.TrimSpace(user.LoadingFromTree[key])
		warnings = append(warnings, fmt.Sprintf(
			"warning: your git runs `%s` for %s, and that loads code from the workspace, which the guest can change\n"+
				`hint: name a command outside the workspace, or use workspace { mode = "clone" }`,
			termtext.Line(command), termtext.Line(key)))
	}
	return warnings
}

// cpuWarnings warns of more CPUs than the host has. Such a guest works, but slowly.
func cpuWarnings(sandbox *config.Sandbox) []string {
	available := cmp.Or(len(sandbox.PinCPUs), runtime.NumCPU())
	if sandbox.CPUs <= available {
		return nil
	}
	return []string{fmt.Sprintf(
		"warning: the guest's %d CPUs share %d of the host's, which slows it\nhint: set cpus = %d, here or in %s",
		sandbox.CPUs, available, available, config.LocalFileName)}
}

// secretWarnings warns if a secret is meant for a network host, but the allowlist keeps the guest from reaching that
// host.
func secretWarnings(sandbox *config.Sandbox) []string {
	if sandbox.Network.Mode != config.Allowlist {
		return nil
	}
	allowed := sandbox.Network.Allow
	if sandbox.Setup != nil {
		allowed = slices.Concat(allowed, sandbox.Setup.Allow)
	}
	policy := netrule.New(true, allowed, sandbox.Network.AllowPrivate)

	var warnings []string
	for _, secret := range sandbox.Secrets {
		for _, host := range netrule.ParseAll(secret.Hosts) {
			if policy.HasName(host.Name) || strings.HasPrefix(host.Name, "*") {
				continue
			}
			warnings = append(warnings, fmt.Sprintf(
				"warning: secret %q is for %s, which the guest cannot reach\nhint: add %q to allow",
				secret.Name, host.Name, host))
		}
	}
	return warnings
}

// loginWarnings names each agent that logs in by itself in a sandbox that has no network.
func loginWarnings(sandbox *config.Sandbox) []string {
	if sandbox.Network.Mode != config.NoNetwork {
		return nil
	}
	var warnings []string
	for _, agent := range sandbox.Agents {
		if agent.Login {
			warnings = append(warnings, fmt.Sprintf(
				"warning: agent %q logs in itself, and has no network to do it with\n"+
					"hint: allow its provider's hosts, or use the gateway", agent.Name))
		}
	}
	return warnings
}
