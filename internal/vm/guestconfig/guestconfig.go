// Package guestconfig computes what the host tells a booted guest: its mounts, files, firewall rules, daemons and
// environment. A guest boots without any of its sandbox's settings, and learns all of them from the host in this way.
//
// [LoadCABundle] and [CABundle.WithJavaTrustStore] read the host's files, and [NewEntropy] returns random bytes.
// Everything else in the package is pure: equal inputs give equal results.
package guestconfig

import (
	"crypto/rand"
	"slices"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/policy/firewall"
	"github.com/vivarium-sandbox/vivarium/internal/policy/seccomp"
	"github.com/vivarium-sandbox/vivarium/internal/sys/failpoint"
	"github.com/vivarium-sandbox/vivarium/internal/vm/spec"
)

// These paths in the guest are in memory, so their files never reach the guest's disk.
const (
	// AgentCommandsDir is on the PATH of every task.
	AgentCommandsDir = "/run/vivarium/commands"
	// AskCommand is the command with which a task asks the user a question.
	AskCommand = AgentCommandsDir + "/vivarium-ask"
	// ACPCommand is the command that gives a prompt to an agent over the Agent Client Protocol.
	ACPCommand = AgentCommandsDir + "/vivarium-acp"
	// CABundlePath is the bundle of CA certificates that the guest's environment variables point to.
	CABundlePath = "/run/vivarium/ca-bundle.pem"
	// JavaTrustStorePath has the certificates of CABundlePath as a Java trust store. The file exists only if the host
	// decrypts any of the guest's requests.
	JavaTrustStorePath = "/run/vivarium/truststore.p12"

	deployKeyPath = "/run/vivarium/deploy_key"
	secretsDir    = "/run/secrets/"
)

// Config is everything that is fixed about one guest when it boots.
type Config struct {
	// Spec describes the sandbox. [spec.Resolved.Build] must have succeeded on it, so that Spec.Built is set.
	Spec *spec.Resolved
	// Link configures the guest's network interface. It is nil for a guest with no network.
	Link     *proto.Link
	CABundle CABundle
	// DeployKey is the content of the private key's file, or nil.
	DeployKey []byte
	// FromSnapshot means that the guest was restored, and so has the same memory as other guests.
	FromSnapshot bool
	// DiskIsNew means that no guest has used the disk before.
	DiskIsNew bool
}

func (c Config) hasContainerImage() bool { return c.Spec.Image.Root != nil }

// Entropy is the randomness that makes one guest differ from the others restored from the same snapshot.
type Entropy struct {
	KernelSeed  [64]byte
	MachineID   [16]byte
	SystemdSeed [32]byte
}

// NewEntropy returns fresh randomness.
func NewEntropy() Entropy {
	var entropy Entropy
	for _, field := range [][]byte{entropy.KernelSeed[:], entropy.MachineID[:], entropy.SystemdSeed[:]} {
		_, _ = rand.Read(field) // rand.Read never fails
	}
	return entropy
}

// Setup returns the first request that a guest gets. The request has neither shares nor secrets.
func (c Config) Setup(now time.Time, entropy Entropy) (*proto.Setup, error) {
	sandbox := c.Spec.Sandbox
	rules, err := Firewall(sandbox)
	if err != nil {
		return nil, err
	}
	setup := &proto.Setup{
		Version:   proto.Version,
		Time:      now,
		Seed:      entropy.KernelSeed[:],
		Hostname:  sandbox.Hostname(),
		Swap:      int64(sandbox.Swap),
		Env:       c.helperEnv(),
		Link:      c.Link,
		Root:      c.Spec.Image.Root,
		System:    c.systemMounts(),
		Files:     c.systemFiles(entropy),
		Firewall:  failpoint.Firewall(rules), // rules itself, unless a test damages it
		DiskIsNew: c.DiskIsNew,
	}
	if c.Spec.Capabilities().HasKernel {
		return setup, nil
	}

	// A container shares the host's kernel, so all of its processes run under a seccomp filter.
	filter, err := seccomp.ForCommands()
	if err != nil {
		return nil, err
	}
	setup.Filter = filter
	return setup, nil
}

// Firewall returns the netlink messages that load a sandbox's firewall rules in its guest. It returns nil for a
// container, which has no kernel to load them into.
func Firewall(sandbox *config.Sandbox) ([]byte, error) {
	if sandbox.InContainer() {
		return nil, nil
	}
	return firewall.For(sandbox).Netlink()
}

// Daemons returns the commands that run as root for the whole life of the guest.
func Daemons(s *spec.Resolved) []proto.Daemon {
	var daemons []proto.Daemon
	if hasOwnNix(s) {
		daemons = append(daemons, nixDaemon(s))
	}
	if s.Sandbox.Docker != nil {
		daemons = append(daemons, proto.Daemon{
			Name:  "dockerd",
			Args:  []string{"dockerd"},
			Ready: []string{"docker", "version"},
		})
	}
	return daemons
}

// Exports returns every directory that the file server serves to the guest: first the image's directories, then the
// host's Nix store if the guest needs it, and then the exports in shares, which hold the user's own files.
func Exports(s *spec.Resolved, shares []proto.Export) []proto.Export {
	capabilities := s.Capabilities()
	exports := slices.Concat(s.Image.Exports, storeExports(s), shares)
	for i := range exports {
		// gVisor reaches files through descriptors. If the host replaces a file that gVisor has cached, gVisor returns an
		// error instead of looking the name up again. So such a guest must cache nothing.
		exports[i].Uncached = capabilities.SharesByFD
		exports[i].LongCache = exports[i].Live && capabilities.HasKernel
		if !capabilities.HasKernel { // a container has only one user
			exports[i].Owner = 0
		}
		// Some images run the user's commands as root. Agents are never root, but must be able to change the files that
		// those commands create. Without an OwnerTable, every file belongs to the export's Owner, whoever created it.
		if s.Image.RunsAsRoot {
			exports[i].OwnerTable = ""
		}
	}
	return exports
}

// systemMounts returns the mounts that are made before any file is written, in order.
func (c Config) systemMounts() []proto.Mount {
	s := c.Spec
	var mounts []proto.Mount
	switch {
	// A container image has files of its own in /home and /var, which must stay visible. So of /home, only the user's home
	// directory is mounted.
	case c.hasContainerImage():
		// The other images mount all of /home from a directory named "%2Fhome" on the disk. Use the same place, so that the
		// user's home survives a change of image.
		const homeOnDisk = "%2Fhome/" + proto.User
		for _, home := range slices.Compact([]string{proto.HomeDir, s.Image.Root.Account.Home}) {
			mounts = append(mounts, proto.Mount{Kind: proto.OnDisk, Target: home, DiskDirName: homeOnDisk})
		}
		if !s.Capabilities().HasKernel {
			mounts = append(mounts, onDisk("/tmp"), onDisk("/var/tmp"))
		}
	// A container's root directory is read-only, so /tmp and /var need writable directories on the disk.
	case !s.Capabilities().HasKernel:
		mounts = []proto.Mount{onDisk("/home"), onDisk("/tmp"), onDisk("/var")}
	// This VM's root directory is in memory, so the directories that fill up are moved to the disk.
	case !s.Image.RootOnDisk:
		mounts = []proto.Mount{onDisk("/home"), onDisk("/tmp"), onDisk("/root"), {Kind: proto.Overlay, Target: "/var"}}
	default:
		mounts = []proto.Mount{onDisk("/home")}
	}

	// The Nix store comes before the image's mounts, because the mount of a tool may lie inside the store.
	mounts = slices.Concat(mounts, storeMounts(s), s.Image.Mounts)
	if hasOwnNix(s) {
		mounts = append(mounts, onDisk("/nix/var"))
	}

	const dockerDir = "/var/lib/docker" // Docker's own overlays cannot lie on another overlay.
	if s.Sandbox.Docker != nil && !slices.Contains(s.Image.Volumes, dockerDir) {
		mounts = append(mounts, onDisk(dockerDir))
	}
	for _, volume := range s.Image.Volumes {
		mounts = append(mounts, onDisk(volume))
	}
	return mounts
}

func onDisk(target string) proto.Mount { return proto.Mount{Kind: proto.OnDisk, Target: target} }
