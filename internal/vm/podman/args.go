//go:build linux

package podman

import (
	"errors"
	"os"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/policy/seccomp"
)

// These files replace the host's and the user's Podman settings, which could add mounts, devices or privileges.
const (
	settingsFile = stateDir + "/containers.conf"
	storageFile  = stateDir + "/storage.conf"
	profileFile  = stateDir + "/seccomp.json"
)

// writeSettings writes Podman's settings and the container's seccomp profile. Podman is given no resource limits,
// because it already runs in a cgroup that enforces them.
func writeSettings(onGVisor bool) error {
	const settings = "[containers]\ndefault_sysctls = []\npids_limit = 0\n"
	const storage = "[storage]\ndriver = 'vfs'\n" +
		"graphroot = '" + stateDir + "/storage'\n" +
		"runroot = '" + stateDir + "/state'\n"

	profile, err := seccomp.ForContainer(onGVisor)
	return errors.Join(
		err,
		os.Mkdir(stateDir+"/runtime", 0o700),
		os.WriteFile(settingsFile, []byte(settings), 0o644),
		os.WriteFile(storageFile, []byte(storage), 0o644),
		os.WriteFile(profileFile, profile, 0o644),
	)
}

// environment is Podman's whole environment.
var environment = []string{
	"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
	"HOME=" + stateDir,
	"TMPDIR=" + stateDir,
	"XDG_RUNTIME_DIR=" + stateDir + "/runtime",
	"CONTAINERS_CONF=" + settingsFile,
	"CONTAINERS_STORAGE_CONF=" + storageFile,
	// `podman unshare` sets these variables, which tell Podman that it is already in its user namespace.
	"_CONTAINERS_USERNS_CONFIGURED=done",
	"_CONTAINERS_ROOTLESS_UID=1000",
	"_CONTAINERS_ROOTLESS_GID=1000",
}

// capabilities lists the capabilities of the supervisor, vivarium's process in the container. They apply only within
// the launcher's user namespace. The processes that the supervisor starts have none.
const capabilities = "SYS_ADMIN,SYS_CHROOT,NET_ADMIN,NET_BIND_SERVICE,SETFCAP,DAC_OVERRIDE"

// podmanArgs returns Podman's command line, which holds no text that the user wrote.
// passesTap says that Podman inherits a tap device, which it must pass on to the container.
func (c launchConfig) podmanArgs(passesTap bool) []string {
	engine := []string{
		"podman",
		"--tmpdir", stateDir + "/tmp",
		"--cgroup-manager", "cgroupfs",
		"--events-backend", "none",
		"--hooks-dir", stateDir + "/runtime",
		"--default-mounts-file", "/dev/null",
		"--runtime", c.Runtime,
	}
	if c.GVisor {
		// dcache=0 turns off gVisor's dentry cache. The cache would keep files open after the guest has closed them, which
		// would delay the work that the file server does when a file is closed.
		for _, flag := range []string{"network=none", "ignore-cgroups", "oci-seccomp", "dcache=0"} {
			engine = append(engine, "--runtime-flag", flag)
		}
	}

	run := []string{
		"run", "--log-driver", "passthrough", "--systemd", "false", "--http-proxy=false",
		// To Podman, "host" means the network namespace that Podman runs in. That is the launcher's empty namespace, and not
		// the real host's network.
		"--network", "host", "--no-hosts", "--dns", "none",
		"--read-only", "--read-only-tmpfs=false", "--tmpfs", "/run:exec,notmpcopyup,mode=755",
		"--cap-drop", "all", "--cap-add", capabilities,
		"--security-opt", "no-new-privileges",
		"--security-opt", "label=disable",
		"--security-opt", "seccomp=" + profileFile,
		// The kernel lets a jail mount its own /proc only if no part of the container's /proc is masked. Unmasking reveals
		// little: of the paths that Podman would mask, the guest can read only the names in /proc/keys.
		"--security-opt", "unmask=/proc/*",
		"--volume", proto.BinDir + ":" + proto.BinDir + ":ro",
		"--volume", proto.FilesDir + ":" + proto.FilesDir,
		"--volume", proto.DiskDir + ":" + proto.DiskDir,
		"--env", "LD_LIBRARY_PATH=" + proto.BinDir,
	}
	if c.ImageDisk != "" {
		run = append(run, "--volume", proto.ImageDir+":"+proto.ImageDir+":ro")
	}
	if passesTap {
		run = append(run, "--preserve-fds", "1")
	}

	command := []string{"--rootfs", stateDir + "/root", proto.BinDir + "/start", proto.ContainerArgument}
	return slices.Concat(engine, run, command)
}
