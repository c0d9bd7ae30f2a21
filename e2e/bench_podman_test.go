//go:build vm

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// A podmanPeer runs Podman in its fastest form: on runc, and with no network. Podman is rootless unless root runs the
// benchmarks.
type podmanPeer struct{ project *project }

func newPodmanPeer(p *project) podmanPeer {
	own := p.in(p.TB)
	own.env = []string{"PATH=" + systemPath(), "HOME=" + p.root, "XDG_RUNTIME_DIR=" + p.root}
	own.user = superuser()
	if os.Getuid() != 0 {
		own.user = p.startUserNamespace()
		// These variables tell a rootless Podman that it is in its namespaces already.
		own = own.with("_CONTAINERS_USERNS_CONFIGURED=done",
			fmt.Sprint("_CONTAINERS_ROOTLESS_UID=", os.Getuid()), fmt.Sprint("_CONTAINERS_ROOTLESS_GID=", os.Getgid()))
	}

	podman := podmanPeer{own}
	p.Cleanup(func() {
		p.succeed(podman.command("rm", "--all", "--force", "--time=0"))
		p.succeed(podman.command("rmi", "--all"))
	})
	return podman
}

// startUserNamespace makes user and mount namespaces that last until the benchmark ends, and returns their root.
// Podman cannot make its own, because the tests' namespace lacks the user's subordinate IDs.
func (p *project) startUserNamespace() user {
	holder := exec.Command("unshare", "--map-root-user", "--mount", "sh", "-c", "echo; exec sleep infinity")
	output, err := holder.StdoutPipe()
	testenv.Must(p, err)
	p.startKillable(holder)
	_, err = output.Read(make([]byte, 1)) // The namespaces exist once the shell has run.
	testenv.Must(p, err)

	target := fmt.Sprint("--target=", holder.Process.Pid)
	return user{[]string{"nsenter", target, "--user", "--mount", "--preserve-credentials", "--wd=."}, os.Getuid()}
}

// withTinyImage imports the image "tiny".
func (podman podmanPeer) withTinyImage() podmanPeer {
	podman.project.makeImage()
	podman.project.succeed(podman.command("import", "image.tar", "tiny"))
	return podman
}

func (podman podmanPeer) command(args ...string) *exec.Cmd {
	p := podman.project
	globalFlags := []string{
		"--root", p.root + "/podman", "--runroot", p.root + "/podman-run", "--tmpdir", p.root + "/podman-tmp",
		"--runtime", "runc", "--cgroup-manager", "cgroupfs", "--events-backend", "none", "--storage-driver", "overlay",
	}
	return p.program(testenv.Binary("podman"), append(globalFlags, args...)...)
}

func (podman podmanPeer) run(args ...string) *exec.Cmd {
	// Podman's default ulimits are higher than a build machine allows.
	command := []string{"run", "--rm", "--network=none", "--ulimit", "nofile=1024:1024", "--ulimit", "nproc=4096:4096"}
	return podman.command(slices.Concat(command, args)...)
}

func (podman podmanPeer) runTrue() *exec.Cmd { return podman.run("tiny", "busybox", "true") }
