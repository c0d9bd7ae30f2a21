package guestconfig

import (
	"encoding/hex"
	"fmt"
	"maps"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/gen"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/lfs"
)

const (
	globalIgnorePath = "/etc/gitignore"
	// zoneDir has "zoneinfo" in its path, because ICU and Java take the zone's name from what follows that word.
	zoneDir = "/etc/host-zone/zoneinfo/"
)

// systemFiles returns the files that a guest gets before it has any share or secret.
func (c Config) systemFiles(entropy Entropy) []proto.File {
	s := c.Spec
	files := slices.Concat(
		s.Image.Files,
		registrationFiles(s),
		[]proto.File{roleScript(AskCommand, proto.AskArgument), roleScript(ACPCommand, proto.ACPArgument)},
		HostnameFiles(s.Sandbox.Hostname()),
		[]proto.File{TextFile("/etc/resolv.conf", "nameserver "+netrule.Resolver.Addr().String()+"\n")},
		c.identityFiles(entropy),
		c.gitFiles(),
		timeZoneFiles(s.Built.User.Zone),
	)
	for _, path := range c.CABundle.Paths {
		files = append(files, proto.File{Path: path, CopyOf: c.CABundle.CopyOf, Content: c.CABundle.PEM, Mode: 0o644})
	}
	if c.CABundle.ForJava != nil {
		files = append(files, proto.File{Path: JavaTrustStorePath, Content: c.CABundle.ForJava, Mode: 0o644})
	}
	if s.Sandbox.Docker != nil {
		files = append(files, TextFile("/etc/docker/daemon.json", s.Files[gen.DockerFile]))
	}
	return files
}

// roleScript returns a script that runs the supervisor's binary as another command, such as vivarium-ask. role is the
// argument that selects the command.
// The binary needs its own LD_LIBRARY_PATH, so the script saves the caller's value in [proto.LibraryPathVariable].
func roleScript(path, role string) proto.File {
	const format = "#!/bin/sh\n%s=$LD_LIBRARY_PATH LD_LIBRARY_PATH=%s exec %[2]s/start %s \"$@\"\n"
	script := fmt.Appendf(nil, format, proto.LibraryPathVariable, proto.BinDir, role)
	return proto.File{Path: path, Content: script, Mode: 0o755}
}

// TextFile returns a file with the given content and the default mode.
func TextFile(path, content string) proto.File {
	return proto.File{Path: path, Content: []byte(content)}
}

// HostnameFiles returns /etc/hostname and /etc/hosts for a guest or a jail.
func HostnameFiles(hostname string) []proto.File {
	return []proto.File{
		TextFile("/etc/hostname", hostname+"\n"),
		TextFile("/etc/hosts", "127.0.0.1 localhost\n::1 localhost\n127.0.1.1 "+hostname+"\n"),
	}
}

// identityFiles gives the guest a machine ID and a random seed that no other guest has.
func (c Config) identityFiles(entropy Entropy) []proto.File {
	bootedSystemd := c.Spec.Image.RunsSystemd && c.Spec.Capabilities().HasKernel
	if bootedSystemd && !c.FromSnapshot { // systemd has just generated both the ID and the seed.
		return nil
	}
	files := []proto.File{TextFile("/etc/machine-id", hex.EncodeToString(entropy.MachineID[:])+"\n")}
	if bootedSystemd {
		seed := proto.File{Path: "/var/lib/systemd/random-seed", Content: entropy.SystemdSeed[:], Mode: 0o600}
		files = append(files, seed)
	}
	return files
}

func (c Config) gitFiles() []proto.File {
	user := c.Spec.Built.User.Git
	settings := []git.Setting{
		// Git refuses a repository that belongs to another user, but root may need to use the user's repository too.
		{Key: "safe.directory", Value: "*"},
		// A file's owner in the guest differs from the owner that the host's git recorded in the index. Git must not
		// conclude that the file has changed.
		{Key: "core.checkStat", Value: "minimal"},
		{Key: "core.excludesFile", Value: globalIgnorePath},
		// The guest cannot see the user's other worktrees, and must not prune them as if they had been deleted.
		{Key: "gc.worktreePruneExpire", Value: "never"},
		{Key: "user.name", Value: user.Identity.Name},
		{Key: "user.email", Value: user.Identity.Email},
	}
	if user.LFS {
		settings = append(settings, lfs.FilterSettings()...)
	}
	if c.DeployKey != nil {
		// Nobody is there to answer ssh's question about an unknown server's key.
		command := "ssh -o StrictHostKeyChecking=accept-new -i " + deployKeyPath
		settings = append(settings, git.Setting{Key: "core.sshCommand", Value: command})
	}
	settings = slices.DeleteFunc(settings, func(setting git.Setting) bool { return setting.Value == "" })

	return []proto.File{
		TextFile("/etc/gitconfig", git.FormatConfig(settings...)),
		TextFile(globalIgnorePath, user.Ignores),
	}
}

func timeZoneFiles(zone hostinfo.TimeZone) []proto.File {
	// If the host has no zone file, the link dangles, which means UTC. The link is written even then, to replace any link
	// that an earlier boot left on the disk.
	files := []proto.File{{Path: "/etc/localtime", Link: zoneDir + zone.Name}}
	if zone.Data != nil {
		files = append(files, proto.File{Path: zoneDir + zone.Name, Content: zone.Data})
	}
	return files
}

// DeployKeyFiles returns the file of the deploy key, if the guest has a deploy key.
func (c Config) DeployKeyFiles() []proto.File {
	if c.DeployKey == nil {
		return nil
	}
	return []proto.File{{Path: deployKeyPath, Content: c.DeployKey, Private: true}}
}

// SecretFiles returns one file for each of a sandbox's secrets.
func SecretFiles(sandbox *config.Sandbox, secrets secret.Values) []proto.File {
	var files []proto.File
	values := secretsInGuest(sandbox, secrets)
	for _, name := range slices.Sorted(maps.Keys(values)) {
		files = append(files, proto.File{Path: secretsDir + name, Content: []byte(values[name]), Private: true})
	}
	return files
}

// secretsInGuest returns what the guest holds for each secret: the real value if the secret is exposed, and otherwise a
// placeholder.
func secretsInGuest(sandbox *config.Sandbox, secrets secret.Values) map[string]string {
	values := map[string]string{}
	for _, declared := range sandbox.Secrets {
		if declared.Expose {
			values[declared.Name] = string(secrets[declared.Name])
		} else {
			values[declared.Name] = secret.Placeholder(sandbox, declared.Name)
		}
	}
	return values
}
