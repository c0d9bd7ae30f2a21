package runner

import (
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/gen"
	"github.com/vivarium-sandbox/vivarium/internal/policy"
	"github.com/vivarium-sandbox/vivarium/internal/share"
	"github.com/vivarium-sandbox/vivarium/internal/wire"
)

// This file says what a booted guest is given, which is the same in both images
// but for where its system comes from.

func (s *spec) exports() []share.Export {
	var exports []share.Export
	if s.Layout != nil {
		exports = slices.Clone(s.Layout.Exports)
	}
	for i, m := range s.Shares {
		exports = append(exports, share.Export{Name: exportName(i), Path: m.Source, Writable: m.Mode == config.ReadWrite, Owner: wire.UserID, Live: true})
	}
	return exports
}

func exportName(share int) string { return fmt.Sprintf("share-%d", share) }

func (s *spec) setup() *wire.Setup {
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

	for i, m := range s.Shares {
		setup.Shares = append(setup.Shares, wire.Mount{Kind: wire.FromHost, Export: exportName(i), Target: m.Target, ReadOnly: m.Mode != config.ReadWrite})
	}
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

var gitEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)

// gitConfig lets root use the user's repository too. And it keeps git from
// taking every file for changed because its owner differs from the host's.
func gitConfig(identity config.Git) string {
	text := "[safe]\n\tdirectory = *\n[core]\n\tcheckStat = minimal\n[user]\n"
	for _, entry := range [][2]string{{"name", identity.Name}, {"email", identity.Email}} {
		if entry[1] != "" {
			text += "\t" + entry[0] + ` = "` + gitEscaper.Replace(entry[1]) + "\"\n"
		}
	}
	return text
}
