//go:build vm

package e2e

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/vivarium-sandbox/vivarium/internal/image/kernel"
	"github.com/vivarium-sandbox/vivarium/internal/image/nix"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
	"github.com/vivarium-sandbox/vivarium/internal/vm/qemu"
)

// This file gives a project a Nix store, and the inputs from which Nix builds the nixos image.

var realNixOS = flag.Bool("real-nixos", false,
	"build the nixos image from the pinned nixpkgs, with this machine's Nix daemon, and not from the stand-ins")

// withNixOS lets a project build the nixos image: from the real nixpkgs with -real-nixos, and otherwise as
// [withStandIns] describes.
func withNixOS(p *project) *project {
	if !*realNixOS {
		return withStandIns(p)
	}
	// The Nix daemon runs outside the tests' network namespace, so it can download packages. The flake's inputs must
	// be in the store already.
	p.addToPath("nix")
	return p
}

// privateNix gives a project an empty /nix of its own, which only the tests' mount namespace sees.
func privateNix(p *project) *project {
	dir, err := os.MkdirTemp("", "vivarium-nix")
	testenv.Must(p, err)
	p.Cleanup(func() {
		_ = exec.Command("chmod", "-R", "u+w", dir).Run() // the store is read-only
		testenv.Must(p, os.RemoveAll(dir))
	})
	testenv.Must(p, os.Chmod(dir, 0o755))
	testenv.Must(p, os.Chown(dir, p.user.uid, -1))
	bindUntilEnd(p, dir, "/nix")
	p.Cleanup(func() { p.try("destroy", "--all") }) // a guest must not outlive its store
	p.succeed(p.program("mkdir", "/nix/store"))
	const nixConfig = `sandbox = false
substituters =
flake-registry =
build-users-group =
max-jobs = 2
store = local`
	return p.with("TMPDIR="+p.root, "NIX_CONFIG="+nixConfig)
}

// withStandIns makes the real Nix build the project's flakes from the stand-ins: the small imitations of nixpkgs and
// microvm.nix in testdata/standin, which need no downloads. It copies them to the directory "standin" in p.root.
//
// cloud-hypervisor and Firecracker are the fakes of standin_test.go, except for those that realHypervisors names.
func withStandIns(p *project, realHypervisors ...string) *project {
	p.Setenv("XDG_CACHE_HOME", p.root+"/cache")
	k, err := kernel.Find()
	testenv.Must(p, err)
	program, err := qemu.Find()
	testenv.Must(p, err)
	standin := p.root + "/standin"
	toolDirs := filepath.Dir(testenv.Binary("node")) + ":" + filepath.Dir(testenv.Binary("go"))
	host := map[string]string{
		"system":     nix.System(),
		"arch":       hostinfo.Arch(),
		"accel":      string(accel),
		"kernel":     k.Image,
		"modules":    k.Modules,
		"PATH":       "/usr/bin:/bin:/usr/sbin:/sbin:" + toolDirs,
		"qemu":       program,
		"mkfs":       testenv.Binary("mkfs.ext4"),
		"testBinary": standin + "/hypervisor",
		"agents":     assets + "/tools/agents-nixpkgs",
	}
	for _, name := range realHypervisors {
		host[name] = testenv.Binary(name)
	}
	facts, err := json.Marshal(host)
	testenv.Must(p, err)
	testenv.Must(p, os.CopyFS(standin, os.DirFS(repository+"/testdata/standin")))
	testenv.Must(p, exec.Command("install", fmt.Sprintf("/proc/%d/exe", os.Getpid()), standin+"/hypervisor").Run())
	testenv.WriteFiles(p, standin, map[string]string{"nixpkgs/host.json": string(facts)})
	p = privateNix(p)
	p.inputs = []string{
		"--override-input", "nixpkgs", "path:" + standin + "/nixpkgs",
		"--override-input", "microvm", "path:" + standin + "/microvm",
	}
	return p
}
