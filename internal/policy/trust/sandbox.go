package trust

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// This file derives grants from a sandbox's settings. Approvals are stored by a grant's kind and subject, so changing
// the text of a subject would make every user approve the grant again.

// ForSandbox returns the grants that a sandbox's settings ask for. shares are the sandbox's shares, with their sources
// resolved. The grants for tools are not included, because they are known only once the tools have been found.
func ForSandbox(sandbox *config.Sandbox, shares []config.Share) []Grant {
	var grants []Grant
	for _, share := range shares {
		grants = append(grants, forShare(sandbox, share)...)
	}
	grants = append(grants, forNetwork(sandbox.Network)...)
	for _, s := range sandbox.Secrets {
		grants = append(grants, forSecret(sandbox, s)...)
	}
	for _, dotenv := range sandbox.Dotenvs {
		grants = append(grants, forDotenv(sandbox, dotenv)...)
	}
	for _, agent := range sandbox.Agents {
		grants = append(grants, ForAgent(sandbox, agent)...)
	}
	if sandbox.Notify != nil {
		grants = append(grants, ForNotify(sandbox))
	}
	if sandbox.ForwardAgent {
		const subject = "every key in your SSH agent while you are connected with ssh -A"
		grants = append(grants, Grant{Kind: Secret, Subject: subject, For: "ssh"})
	}
	if sandbox.Devshell != "" {
		grants = append(grants, forDevshell(sandbox))
	}
	mayBuildWithNix := sandbox.Image != config.HostImage && !sandbox.Image.IsContainerImage()
	if mayBuildWithNix {
		grants = append(grants, forNixImage(sandbox)...)
	}
	return append(grants, forIsolation(sandbox)...)
}

// ForNotify returns the grant to run a sandbox's notify command.
func ForNotify(sandbox *config.Sandbox) Grant {
	return Grant{Kind: Notify, Subject: fmt.Sprintf("%q", sandbox.Notify), For: "notify"}
}

// forShare returns the grants that a share needs: one if it lies outside the project, one if it is writable without
// undo, and one for each protect pattern that starts with "!".
func forShare(sandbox *config.Sandbox, share config.Share) []Grant {
	setting := "workspace"
	if share.Name != "" {
		setting = "share " + share.Name
	}
	access := Read
	if share.Mode == config.ReadWrite {
		access = Write
	}

	var grants []Grant
	if !hostfs.Within(share.Source, sandbox.Dir) {
		grants = append(grants, Grant{Kind: access, Subject: share.Source, For: setting})
	}
	if share.NoUndo && share.Mode == config.ReadWrite {
		grants = append(grants, Grant{Kind: NoUndo, Subject: share.Source, For: setting})
	}
	for _, line := range share.Protect {
		if pattern, ok := strings.CutPrefix(line, "!"); ok {
			subject := fmt.Sprintf("%q in %s", pattern, share.Source)
			grants = append(grants, Grant{Kind: Unprotect, Subject: subject, For: setting})
		}
	}
	return grants
}

func forNetwork(network config.Network) []Grant {
	var grants []Grant
	for _, forward := range network.Forwards {
		if forward.Address.IsValid() && !forward.Address.IsLoopback() {
			address := netip.AddrPortFrom(forward.Address, forward.Host)
			grants = append(grants, Grant{Kind: Listen, Subject: address.String(), For: "forward " + forward.Name})
		}
	}
	for _, rule := range network.AllowPrivate {
		grants = append(grants, Grant{Kind: Reach, Subject: rule, For: "allow_private"})
	}
	if network.Mode == config.Bridged {
		grants = append(grants, Grant{Kind: Bridge, Subject: network.Bridge, For: "network"})
	}
	return grants
}

func forSecret(sandbox *config.Sandbox, s config.Secret) []Grant {
	source := secret.Describe(sandbox, s.Source)
	setting := "secret " + s.Name

	var grants []Grant
	if s.Expose {
		grants = append(grants, forExposed(source, setting))
	}
	for _, host := range s.Hosts {
		subject := source + " in requests to " + host + describeLimits(s)
		grants = append(grants, Grant{Kind: Secret, Subject: subject, For: setting})
	}
	return grants
}

// limitsPrefix starts the part of a secret's grant that says what git_push allows.
const limitsPrefix = ", only to read and to push to "

// describeLimits returns the text that a secret's git_push and allow_writes add to the subject of its grant. The limits
// are part of the subject, so that a change to vivarium.hcl cannot widen or remove them without a new approval.
func describeLimits(s config.Secret) string {
	if len(s.GitPush) == 0 {
		return ""
	}
	if len(s.AllowWrites) == 0 {
		return fmt.Sprintf("%s%q", limitsPrefix, s.GitPush)
	}
	return fmt.Sprintf("%s%q, and for %q", limitsPrefix, s.GitPush, s.AllowWrites)
}

// forDotenv returns the grants to use the real values in a .env file. If the file lies outside the project, for example
// behind a symbolic link, it also returns a grant to read the file, because the guest sees the names of all its keys.
func forDotenv(sandbox *config.Sandbox, dotenv config.Dotenv) []Grant {
	file := secret.Path(sandbox, config.Source{File: dotenv.Path})
	setting := "dotenv " + dotenv.Path

	var grants []Grant
	if !hostfs.Within(file, sandbox.Dir) {
		grants = append(grants, Grant{Kind: Read, Subject: file, For: setting})
	}
	if len(dotenv.Expose) > 0 {
		subject := fmt.Sprintf("%q of the file %s inside the guest, which can send them anywhere", dotenv.Expose, file)
		grants = append(grants, Grant{Kind: Secret, Subject: subject, For: setting})
	}
	for _, key := range slices.Sorted(maps.Keys(dotenv.Secrets)) {
		for _, host := range dotenv.Secrets[key] {
			subject := fmt.Sprintf("%s of the file %s in requests to %s", key, file, host)
			grants = append(grants, Grant{Kind: Secret, Subject: subject, For: setting})
		}
	}
	return grants
}

// ForExposedVariable returns the grant to pass a variable of the host into the guest. setting names the setting that
// asks for the grant.
func ForExposedVariable(name, setting string) Grant {
	source := secret.Describe(nil, config.Source{Env: name}) // The sandbox is nil, because only a file's path needs it.
	return forExposed(source, setting)
}

// forExposed returns the grant to put the real value of a secret into the guest. source describes the secret.
func forExposed(source, setting string) Grant {
	return Grant{Kind: Secret, Subject: source + " inside the guest, which can send it anywhere", For: setting}
}

// forDevshell returns the grant to build a sandbox's dev shell. For a local flake, the subject includes a hash of the
// flake, so that each change needs a new approval. That matters because a flake can name any file of the host as an
// input.
func forDevshell(sandbox *config.Sandbox) Grant {
	subject := "the dev shell " + sandbox.Devshell
	hash := DevshellHash(sandbox)
	if hash != "" {
		subject += ", with the content " + hash
	}
	return Grant{Kind: Build, Subject: subject, For: "devshell"}
}

// forNixImage returns the grants for the Nix code that builds a sandbox's image: its pins and its modules.
func forNixImage(sandbox *config.Sandbox) []Grant {
	grants := ForPins(sandbox.Pins())
	if len(sandbox.Modules) == 0 {
		return grants
	}

	// The subject includes a hash of the modules, because `git pull` can change them without changing vivarium.hcl.
	files, _ := json.Marshal(sandbox.ModuleFiles)
	subject := fmt.Sprintf("%q, with the content %x", sandbox.Modules, sha256.Sum256(files))
	return append(grants, Grant{Kind: Build, Subject: subject, For: "modules"})
}

// forIsolation returns the grant, if any, for a setting that weakens the isolation between the guest and the host.
func forIsolation(sandbox *config.Sandbox) []Grant {
	if sandbox.InContainer() {
		return []Grant{{Kind: Kernel, Subject: string(sandbox.Isolation), For: "isolation"}}
	}
	// Only QEMU uses the host kernel's vsock, on which the host's other services may listen. The other hypervisors connect
	// the guest's vsock to a private Unix socket.
	if sandbox.Channel == config.Vsock && sandbox.Hypervisor == config.QEMU {
		return []Grant{{Kind: Vsock, For: "channel"}}
	}
	return nil
}

// ForFlake returns only the grants for the Nix code in a sandbox's flake: its modules and its pins.
func ForFlake(sandbox *config.Sandbox) []Grant {
	return forNixImage(sandbox)
}

// ForAgent returns the grants for an agent's API keys and files.
func ForAgent(sandbox *config.Sandbox, agent config.Agent) []Grant {
	var grants []Grant
	for _, provider := range sandbox.ProvidersOf(agent) {
		grants = append(grants, Grant{Kind: Secret, Subject: secret.KeyUse(sandbox, provider), For: "agent " + agent.Name})
	}
	for _, dotfile := range FindDotfiles(agent.Files) {
		grants = append(grants, Grant{Kind: Read, Subject: dotfile.Source, For: "files of agent " + agent.Name})
	}
	return grants
}

// DevshellHash returns a hash of the dev shell's flake and lock file, or "" if the dev shell is not a local flake.
func DevshellHash(sandbox *config.Sandbox) string {
	var contents []string
	for _, path := range sandbox.DevshellFiles() {
		contents = append(contents, hostfs.ReadHead(hostfs.Resolve(path)))
	}
	if contents == nil { // Only a local flake has files.
		return ""
	}
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q", contents)))
}

// ForPins returns a grant for each pin that is not one of vivarium's built-in pins. A pin is a revision of nixpkgs or
// microvm.nix. Even a revision in the official repository, such as NixOS/nixpkgs, needs a grant, because GitHub also
// serves the commits of every fork under that repository's name.
func ForPins(pins config.Pins) []Grant {
	builtin := config.BuiltinPins()
	var grants []Grant
	for _, pin := range []config.Pin{pins.Microvm, pins.Nixpkgs} {
		if pin != builtin.Microvm && pin != builtin.Nixpkgs {
			subject := pin.URL() + " (" + pin.NarHash + ")"
			grants = append(grants, Grant{Kind: Build, Subject: subject, For: config.LockFileName})
		}
	}
	return grants
}
