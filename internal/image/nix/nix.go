// Package nix runs the host's Nix. It builds and evaluates generated flakes, builds dev shells, and looks up the latest
// revisions of flake inputs.
package nix

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/gen"
	"github.com/vivarium-sandbox/vivarium/internal/image/hostimage"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// Inputs maps the name of a flake's input to the flake reference that overrides it.
type Inputs map[string]string

var versionPattern = lazy.Regexp(`(\d+)\.(\d+)\S*\s*$`)

var enableFlakes = []string{"--extra-experimental-features", "nix-command flakes"}

// Check returns nil if Nix can build a guest, and this host can boot the result.
func Check(ctx context.Context) error {
	if _, err := hostcmd.Find("nix"); err != nil {
		return err
	}
	// Without /nix, Nix builds in a private store whose paths exist only for Nix's own processes, so the host could not
	// boot the result.
	if _, err := os.Stat("/nix/store"); err != nil {
		return hint.Wrap(errors.New("there is no /nix/store"), "finish installing Nix: https://nixos.org/download")
	}
	if err := checkVersion(ctx); err != nil {
		return err
	}
	_, err := hostcmd.Run(ctx, "/", "nix", append(enableFlakes, "store", "ping")...)
	if err != nil {
		return hint.Wrap(err, "start nix-daemon, and join the group that may use it")
	}
	return nil
}

func checkVersion(ctx context.Context) error {
	out, err := hostcmd.Run(ctx, "/", "nix", "--version")
	if err != nil {
		return err
	}

	firstLine, _, _ := strings.Cut(out, "\n")
	if isSupportedVersion(firstLine) {
		return nil
	}
	return hint.Wrap(fmt.Errorf("%s is older than 2.18, which nixpkgs needs", firstLine),
		"upgrade Nix: https://nixos.org/download")
}

// isSupportedVersion reports whether the first line of `nix --version` ends in a version of 2.18 or later.
func isSupportedVersion(line string) bool {
	match := versionPattern().FindStringSubmatch(line)
	if match == nil {
		return false
	}
	major, _ := strconv.Atoi(match[1])
	minor, _ := strconv.Atoi(match[2])
	return major > 2 || (major == 2 && minor >= 18)
}

// A Boot is the content of a flake's boot output, a JSON file that lists what is needed to start the guest.
type Boot struct {
	// Path is the store path of the boot output itself.
	Path string            `json:"path"`
	Mkfs string            `json:"mkfs"`
	Env  map[string]string `json:"env"`

	// These fields are set for a virtual machine.
	Kernel    string `json:"kernel"`
	Initrd    string `json:"initrd"`
	Cmdline   string `json:"cmdline"`
	StoreDisk string `json:"storeDisk"`
	// QEMU is the path of QEMU, and Hypervisor is the path of cloud-hypervisor or Firecracker. At most one is set.
	QEMU       string `json:"qemu"`
	Hypervisor string `json:"hypervisor"`

	// Root is the tree of links that forms a container's root directory.
	// Closure is a file that lists the store paths that the container needs.
	Root    string `json:"root"`
	Closure string `json:"closure"`
}

// System returns the host's system as Nix names it, such as "x86_64-linux".
func System() string { return hostinfo.Arch() + "-linux" }

// Root returns the path of a flake's GC root: the symlink that keeps Nix's garbage collector from deleting what the
// flake builds.
func Root(flake gen.Files, inputs Inputs) (string, error) {
	hash, err := flake.Hash()
	if err != nil {
		return "", err
	}
	return hostfs.CacheDir("nix", hostfs.Key(append(inputs.args(), hash)...))
}

// Build builds a flake's boot output, and returns its content. If a flake with the same content has been built before,
// Build reuses the result and does not run Nix. If an input is overridden, Nix always runs, since the override may have
// changed.
func Build(ctx context.Context, flake gen.Files, inputs Inputs, progress func(string)) (Boot, error) {
	root, err := Root(flake, inputs)
	if err != nil {
		return Boot{}, err
	}
	cached, err := readBoot(root)
	if err == nil && len(inputs) == 0 {
		return cached, nil
	}

	progress("Building the guest with Nix")
	if err := os.MkdirAll(filepath.Dir(root), 0o700); err != nil {
		return Boot{}, err
	}
	output := "path:.#packages." + System() + ".boot"
	if _, err := run(ctx, flake, inputs, progress, "build", output, "--out-link", root); err != nil {
		return Boot{}, err
	}

	boot, err := readBoot(root)
	if err != nil {
		return boot, hint.Wrap(fmt.Errorf("what Nix built cannot be read: %w", err),
			`Nix must use /nix/store itself; or use image = "host"`)
	}
	return boot, nil
}

// readBoot reads the boot output that a GC root links to.
func readBoot(root string) (Boot, error) {
	content, err := os.ReadFile(root)
	if err != nil {
		return Boot{}, err
	}

	boot := Boot{Path: hostfs.Resolve(root)}
	err = json.Unmarshal(content, &boot)
	return boot, err
}

// Evaluate checks that Nix can compute a guest's derivation, without building it.
func Evaluate(ctx context.Context, flake gen.Files, inputs Inputs) error {
	// This Nix function picks the host's package out of the flake's packages. Asking for drvPath forces its evaluation.
	derivationPath := "all: let own = " + forHost("all") + "; in (own.boot or own.default).drvPath"
	_, err := run(ctx, flake, inputs, func(string) {}, "eval", "--json", "path:.#packages", "--apply", derivationPath)
	return err
}

// forHost returns the Nix expression that selects the host's system from an attribute set. It falls back to
// aarch64-darwin, which is the only system in a flake for vfkit, the hypervisor of macOS.
func forHost(set string) string {
	return fmt.Sprintf("(%s.%s or %[1]s.aarch64-darwin)", set, System())
}

// ExplainFailure improves the error from building or evaluating a sandbox's flake. If the sandbox names tools that
// nixpkgs does not have, it returns an error that points at their lines. Otherwise it returns failure unchanged.
func ExplainFailure(ctx context.Context, failure error, sandbox *config.Sandbox, flake gen.Files, inputs Inputs) error {
	names := sandbox.Packages()
	if failure == nil || len(names) == 0 {
		return failure
	}
	unknown := unknownPackages(ctx, flake, inputs, names)
	if len(unknown) == 0 {
		return failure
	}

	var problems []config.Problem
	for _, name := range unknown {
		detail := "nixpkgs has no package of this name. Look for it at https://search.nixos.org/packages."
		suggestion := hostimage.PackageFor(name)
		if suggestion != "" {
			detail = fmt.Sprintf("Did you mean %q?", suggestion)
		}
		problems = append(problems, config.Problem{
			Setting: "tools." + name,
			Summary: fmt.Sprintf("Unknown package %q", name),
			Detail:  detail,
		})
	}
	return sandbox.Report(problems...)
}

// unknownPackages returns the names that are not packages in a flake's nixpkgs, or nil if Nix cannot tell.
// The names need no escaping, because package config allows no double quote or dollar sign in them.
func unknownPackages(ctx context.Context, flake gen.Files, inputs Inputs, names []string) []string {
	// In this Nix function, find looks up a dotted name such as "python3Packages.pytest". A name is unknown if the result
	// has no outPath, or if looking it up throws an error.
	const filter = `all: let
	  find = name: builtins.foldl' (set: part: set.${part} or { }) %s.pkgs ` +
		`(builtins.filter builtins.isString (builtins.split "\\." name));
	in builtins.filter (name: !(builtins.tryEval (find name ? outPath)).value) [ "%s" ]`

	// If Nix fails, out is empty, and decoding it fails below.
	out, _ := run(ctx, flake, inputs, func(string) {}, "eval", "--json", "path:.#nixosConfigurations",
		"--apply", fmt.Sprintf(filter, forHost("all"), strings.Join(names, `" "`)))
	var unknown []string
	if err := json.Unmarshal(out, &unknown); err != nil {
		return nil
	}
	return unknown
}

// args returns the arguments that make Nix override the inputs, in a fixed order.
func (inputs Inputs) args() []string {
	var args []string
	for _, name := range slices.Sorted(maps.Keys(inputs)) {
		args = append(args, "--override-input", name, inputs[name])
	}
	return args
}

// run runs Nix in a private copy of the flake, which no guest can have touched. The arguments must refer to the flake
// as `path:.`, the only form that works with every version of Nix and every directory name.
func run(ctx context.Context, flake gen.Files, inputs Inputs, progress func(string), args ...string) ([]byte, error) {
	hash, err := flake.Hash()
	if err != nil {
		return nil, err
	}
	dir, err := hostfs.CacheDir("flakes", hostfs.Key(hash))
	if err != nil {
		return nil, err
	}
	if err := hostfs.MakeOnce(ctx, dir, flake.Write); err != nil {
		return nil, err
	}
	return runIn(ctx, dir, progress, append(args, inputs.args()...)...)
}

// runIn runs Nix in dir, reports its progress, and returns its standard output. args starts with Nix's subcommand.
func runIn(ctx context.Context, dir string, progress func(string), args ...string) ([]byte, error) {
	binary, err := hostcmd.Find("nix")
	if err != nil {
		return nil, err
	}

	log := &logReader{progress: progress}
	fullArgs := slices.Concat(enableFlakes, args, []string{"--no-write-lock-file", "--log-format", "internal-json"})
	cmd := hostcmd.Command(ctx, dir, binary, fullArgs...)
	cmd.Stderr = log
	out, err := cmd.Output()
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	if err == nil {
		return out, nil
	}

	failure := fmt.Errorf("nix %s failed:\n%s", args[0], log.failure())
	if log.steps > 0 {
		return nil, failure
	}
	// Nix failed before it built or fetched anything, so its installation may be at fault.
	if installErr := Check(ctx); installErr != nil {
		return nil, hint.Wrap(failure, fmt.Sprintf("%v; %s", installErr, hint.Of(installErr)))
	}
	return nil, failure
}
