package spec

import (
	"context"
	"fmt"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/image/nix"
	"github.com/vivarium-sandbox/vivarium/internal/policy/caps"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/vm/backend"
	"github.com/vivarium-sandbox/vivarium/internal/vm/microvm"
	"github.com/vivarium-sandbox/vivarium/internal/vm/podman"
	"github.com/vivarium-sandbox/vivarium/internal/vm/qemu"
)

// This file is the only one that knows the backends by name.

// testBackend replaces every backend if it is not nil.
var testBackend backend.Backend

// UseTestBackend makes every sandbox of this process run on b. Only a test's TestMain calls it.
func UseTestBackend(b backend.Backend) { testBackend = b }

func backendFor(sandbox *config.Sandbox) backend.Backend {
	switch {
	case testBackend != nil:
		return testBackend
	case sandbox.InContainer():
		return podman.Backend(sandbox.Isolation)
	case sandbox.Hypervisor == config.QEMU:
		return qemu.Backend{}
	default:
		return microvm.Backend(sandbox.Hypervisor)
	}
}

// chooseImage returns the image that the sandbox boots, and the problems that keep the sandbox's backend from running
// on this host. A backend that cannot run is never replaced by another backend.
//
// If the sandbox's image is "auto", chooseImage uses preferredImage, such as the image that the sandbox had before. If
// preferredImage is "auto" too, or is a container image, it uses NixOS where Nix works, and the host image elsewhere.
func chooseImage(
	ctx context.Context, sandbox *config.Sandbox, preferredImage config.Image,
) (config.Image, []config.Problem) {
	requested := sandbox.Image
	if requested == config.AutoImage && !preferredImage.IsContainerImage() {
		requested = preferredImage
	}
	image := requested
	if requested == config.AutoImage {
		image = config.NixOSImage
	}
	if problems := unsupportedProblems(sandbox); problems != nil {
		return image, problems
	}

	if requested == config.AutoImage && nix.Check(ctx) != nil {
		image = config.HostImage
	}
	if reasons := describeErrors(backendFor(sandbox).Check(ctx)); len(reasons) > 0 {
		return image, backendProblems(sandbox, reasons)
	}
	if requested == config.NixOSImage {
		return image, problemsIfNixIsMissing("image", "The nixos image")
	}
	return image, nil
}

// unsupportedProblems returns a problem if vivarium cannot boot any guest on the host's operating system, or on the
// sandbox's hypervisor.
func unsupportedProblems(sandbox *config.Sandbox) []config.Problem {
	if !hostinfo.RunsGuests {
		return []config.Problem{{
			Summary: "Sandboxes run on Linux",
			Detail:  "Here vivarium can " + hostinfo.ElsewhereHint + ".",
		}}
	}
	if !caps.Of(sandbox.Backend()).Bootable {
		return []config.Problem{{
			Setting: backendSetting(sandbox),
			Summary: "Only `vivarium gen` supports " + sandbox.Backend(),
			Detail: "`vivarium gen` writes its flake. To apply the sandbox, use qemu, cloud-hypervisor or " +
				"firecracker, as with --hypervisor qemu.",
		}}
	}
	return nil
}

// backendProblems reports the reasons why the sandbox's backend cannot run.
func backendProblems(sandbox *config.Sandbox, reasons []string) []config.Problem {
	setting := backendSetting(sandbox)
	return []config.Problem{{
		Setting: setting,
		Summary: fmt.Sprintf("This host cannot run %s %q", setting, sandbox.Backend()),
		Detail:  termtext.Block(strings.Join(reasons, "\n")),
	}}
}

// backendSetting returns the name of the setting that selects the sandbox's backend.
func backendSetting(sandbox *config.Sandbox) string {
	if sandbox.InContainer() {
		return "isolation"
	}
	return "hypervisor"
}

// describeErrors returns one list item, with its hint, for each of the errors that err joins.
func describeErrors(err error) []string {
	if err == nil {
		return nil
	}
	joined, ok := err.(interface{ Unwrap() []error })
	if !ok {
		return []string{fmt.Sprintf("- %v: %s", err, hint.Of(err))}
	}
	var items []string
	for _, each := range joined.Unwrap() {
		items = append(items, describeErrors(each)...)
	}
	return items
}
