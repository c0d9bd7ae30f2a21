package runner

import (
	"crypto/rand"
	"encoding/hex"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/gen"
	"github.com/vivarium-sandbox/vivarium/internal/git"
	"github.com/vivarium-sandbox/vivarium/internal/policy"
	"github.com/vivarium-sandbox/vivarium/internal/share"
	"github.com/vivarium-sandbox/vivarium/internal/wire"
)

// This file says what a booted guest is given, which is the same in both images
// but for where its system comes from.

func (m *Machine) exports() []share.Export {
	if m.spec.Layout == nil {
		return m.files.exports
	}
	return slices.Concat(m.spec.Layout.Exports, m.files.exports)
}

func (s *spec) setup(f *files) *wire.Setup {
	hostname := s.Sandbox.Hostname()
	setup := &wire.Setup{
		Version: wire.Version, Time: time.Now(), Seed: randomBytes(64), Hostname: hostname, Env: environ(s.Boot.Env),
		System:   []wire.Mount{{Kind: wire.OnDisk, Target: "/home"}},
		Firewall: []wire.Step{{Args: []string{"nft", "-f", "-"}, Stdin: s.Files[gen.NftablesFile]}},
	}
	if s.Layout != nil {
		setup.System, setup.Files = append(setup.System, s.Layout.Mounts...), slices.Clone(s.Layout.Files)
	} else { // NixOS's root is in memory
		setup.System = append(setup.System, wire.Mount{Kind: wire.OnDisk, Target: "/tmp"}, wire.Mount{Kind: wire.OnDisk, Target: "/root"},
			wire.Mount{Kind: wire.Overlay, Target: "/var"})
	}
	write := func(path, content string) {
		setup.Files = append(setup.Files, wire.File{Path: path, Content: []byte(content)})
	}
	write("/etc/hostname", hostname+"\n")
	write("/etc/hosts", "127.0.0.1 localhost\n::1 localhost\n127.0.1.1 "+hostname+"\n")
	write("/etc/resolv.conf", "nameserver "+policy.Resolver.Addr().String()+"\n")
	if s.Layout != nil { // on NixOS, systemd makes one at each boot
		write("/etc/machine-id", hex.EncodeToString(randomBytes(16))+"\n")
	}
	write("/etc/gitconfig", gitConfig(s.Boot.Git))

	setup.Files, setup.Shares = append(setup.Files, f.links...), f.mounts
	if s.Sandbox.Network.Mode != config.NoNetwork {
		setup.Link = &wire.Link{
			MTU:       policy.MTU,
			Addresses: []netip.Prefix{policy.Guest4, policy.Guest6},
			Gateways:  []netip.Addr{policy.Gateway4, policy.Gateway6},
		}
	}
	if s.Sandbox.Docker != nil {
		// Docker's own overlays cannot lie on another.
		setup.System = append(setup.System, wire.Mount{Kind: wire.OnDisk, Target: "/var/lib/docker"})
		write("/etc/docker/daemon.json", s.Files[gen.DockerFile])
		setup.Daemons = []wire.Daemon{{Args: []string{"dockerd"}, Ready: []string{"docker", "version"}}}
	}
	return setup
}

func randomBytes(n int) []byte {
	bytes := make([]byte, n)
	_, _ = rand.Read(bytes) // it never fails
	return bytes
}

func environ(variables map[string]string) (env []string) {
	for _, name := range slices.Sorted(maps.Keys(variables)) {
		env = append(env, name+"="+variables[name])
	}
	return env
}

func gitConfig(identity config.Git) string {
	settings := []git.Setting{
		{Key: "safe.directory", Value: "*"},             // root may use the user's repository too
		{Key: "core.checkStat", Value: "minimal"},       // a file has not changed because its owner differs from the host's
		{Key: "gc.worktreePruneExpire", Value: "never"}, // the user's other worktrees are not gone, only out of sight
		{Key: "user.name", Value: identity.Name},
		{Key: "user.email", Value: identity.Email},
	}
	return git.FormatConfig(slices.DeleteFunc(settings, func(s git.Setting) bool { return s.Value == "" })...)
}
