//go:build vm

package e2e

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/nix-community/go-nix/pkg/nar"

	"github.com/vivarium-sandbox/vivarium/internal/backend/qemu"
	"github.com/vivarium-sandbox/vivarium/internal/host"
	"github.com/vivarium-sandbox/vivarium/internal/kernel"
	"github.com/vivarium-sandbox/vivarium/internal/nix"
	"github.com/vivarium-sandbox/vivarium/internal/testenv"
)

// TestNixOSImage has real Nix build the generated flake against testdata/standin,
// and boots the result: the supervisor is started by nixlib's unit, under systemd.
func TestNixOSImage(t *testing.T) {
	p := newProject(t, ordinary(), "")
	t.Setenv("XDG_CACHE_HOME", p.root+"/cache")
	k, err := kernel.Find()
	testenv.Must(t, err)
	program, err := qemu.Find()
	testenv.Must(t, err)
	facts, err := json.Marshal(map[string]string{
		"system": nix.System(), "arch": host.Arch(), "PATH": "/usr/bin:/bin:/usr/sbin:/sbin", "kernel": k.Image, "modules": k.Modules,
		"qemu": program, "mkfs": testenv.Program("mkfs.ext4"), "nft": testenv.Program("nft"),
	})
	testenv.Must(t, err)
	standin, store := p.root+"/standin", p.root+"/nix"
	testenv.Must(t, os.CopyFS(standin, os.DirFS(repository+"/testdata/standin")))
	testenv.WriteFiles(t, standin, map[string]string{"nixpkgs/host.json": string(facts)})
	p = p.with("TMPDIR="+p.root, "NIX_CONFIG=sandbox = false\nsubstituters =\nflake-registry =\nbuild-users-group =\nstore = local?store="+store+"/store&state="+store+"/state&log="+store+"/log")
	with := func(args ...string) []string {
		return append(args, "--override-input", "nixpkgs", "path:"+standin+"/nixpkgs", "--override-input", "microvm", "path:"+standin+"/microvm")
	}
	// The project is a git repository in which nothing is tracked.
	p.configure("image = \"nixos\"\ntools = [\n\"hello\",\n\"helo\",\n]")
	p.succeed(p.program("git", "init", "-q"))

	p.fails(1, "Unknown package \"helo\"\n\n  on vivarium.hcl line 6", with("validate", "--eval")...)
	p.fails(1, `Unknown package "helo"`, with("apply")...)
	p.configure("image = \"nixos\"\ntools = [\"hello\"]")
	p.ok(with("validate", "--eval")...)
	r := p.try(with("apply")...)
	p.contains(r.out+r.err, "] building guest", "dev: created (nixos image)")
	p.expect(p.sh(`cat /proc/1/comm /proc/self/cgroup; hello; id -un; echo made > file; echo kept > ~/note; stat -fc %T ~ /tmp /var /`),
		"systemd\n0::/system.slice/vivarium-guest.service\nhello from Nix\nagent\next2/ext3\next2/ext3\noverlayfs\ntmpfs")
	p.expect(p.read("file"), "made\n")
	p.contains(p.shAsRoot(`nft list tables; exec 3<>/dev/tcp/internet.test/7; echo echoed >&3; read line <&3; echo $line`), "table inet vivarium\nechoed")
	p.contains(p.ok(with("apply")...), "dev: no changes")

	// What was built survives the collector, and nothing of the project or its disk is in the store.
	p.succeed(p.program("nix-store", "--gc"))
	kept := p.succeed(p.program("find", store+"/store"))
	if !strings.Contains(kept, "store.erofs") || strings.Contains(kept, "disk.img") || strings.Contains(kept, "vivarium.hcl") {
		t.Errorf("the store holds:\n%s", kept)
	}

	// A failed build is an error, and leaves the old machine running.
	p.configure("image = \"nixos\"\ntools = [\"broken\"]")
	p.fails(1, "this package does not build", with("apply")...)
	p.expect(p.ok("exec", "hello"), "hello from Nix")

	// A change of policy builds nothing. A change of tools never boots the old image.
	p.configure("image = \"nixos\"\ntools = [\"hello\"]\nnetwork { mode = \"none\" }")
	p.contains(p.ok(with("plan")...), "dev: restart")
	p.configure("image = \"nixos\"")
	p.contains(p.ok(with("plan")...), "-            pkgs.hello", "dev: rebuild")
	p.contains(p.ok(with("apply")...), "dev: rebuilt")
	p.expect(p.sh("cat ~/note; command -v hello || echo gone"), "kept\ngone")
	if roots := strings.Count(p.ok("gc"), "removed cached"); roots != 1 {
		t.Errorf("gc removed %d roots, not just the old one", roots)
	}
}

// TestVendorHash keeps the project's flake buildable where it cannot be built.
func TestVendorHash(t *testing.T) {
	vendor, path := assets+"/vendored", repository+"/nix/package.nix"
	digest := sha256.New()
	testenv.Must(t, nar.DumpPath(digest, vendor))
	current, err := os.ReadFile(path)
	testenv.Must(t, err)
	want := regexp.MustCompile(`sha256-[^"]*`).ReplaceAllLiteral(current, []byte("sha256-"+base64.StdEncoding.EncodeToString(digest.Sum(nil))))
	if *update {
		testenv.Must(t, os.WriteFile(path, want, 0o644))
	} else if string(current) != string(want) {
		t.Error("vendorHash in nix/package.nix is stale: run `make vendor-hash`")
	}
}

// TestInstall runs what `make install` made, away from the checkout. The other
// tests run what `go install` makes.
func TestInstall(t *testing.T) {
	p := newProject(t, ordinary(), `image = "host"`)
	p.succeed(exec.Command("cp", "-r", assets+"/installed", p.root))
	p.expect(p.with("PATH="+p.root+"/installed/bin:/usr/bin:/bin").ok("run", "ls"), "vivarium.hcl")
}
