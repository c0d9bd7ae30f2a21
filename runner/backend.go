package runner

import (
	"context"
	"fmt"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/ability"
	"github.com/vivarium-sandbox/vivarium/internal/backend"
	"github.com/vivarium-sandbox/vivarium/internal/backend/microvm"
	"github.com/vivarium-sandbox/vivarium/internal/backend/podman"
	"github.com/vivarium-sandbox/vivarium/internal/backend/qemu"
	"github.com/vivarium-sandbox/vivarium/internal/host"
	"github.com/vivarium-sandbox/vivarium/internal/nix"
	"github.com/vivarium-sandbox/vivarium/internal/text"
)

// This file is the only one that knows the backends by name.

func (s *spec) backend() backend.Backend {
	switch {
	case s.Sandbox.InContainer():
		return podman.Backend(s.Sandbox.Isolation)
	case s.Sandbox.Hypervisor == config.QEMU:
		return qemu.Backend{}
	}
	return microvm.Backend(s.Sandbox.Hypervisor)
}

func (s *spec) can() ability.Set { return ability.Of(s.Sandbox.Backend()) }

// chooseBackend settles the image, and says what keeps the backend from running here. No other is ever taken in its place.
func (s *spec) chooseBackend(ctx context.Context) []config.Problem {
	if !host.RunsGuests {
		if s.Image = s.Sandbox.Image; s.Image == config.AutoImage {
			s.Image = config.NixOSImage
		}
		return []config.Problem{{Summary: "Sandboxes run on Linux", Detail: "Here vivarium can " + host.ElsewhereHint + "."}}
	}
	var unfit error
	if s.Image = s.Sandbox.Image; s.Image == config.AutoImage {
		if s.Image, unfit = config.NixOSImage, nix.Check(ctx); unfit != nil && (s.can().HostImage || !s.can().Boots) {
			s.Image, unfit = config.HostImage, nil
		} else if unfit != nil {
			unfit = text.Hint(fmt.Errorf("it starts through the flake, and %w", unfit), text.HintOf(unfit)+"; or pass --hypervisor qemu")
		}
	}
	problem := config.Problem{Setting: "hypervisor", Summary: "Cannot run " + s.Sandbox.Backend() + " here"}
	if s.Sandbox.InContainer() {
		problem.Setting = "isolation"
	}
	if !s.can().Boots {
		problem.Summary = "Only `vivarium gen` supports " + s.Sandbox.Backend()
		problem.Detail = "That writes its flake. To apply the sandbox, use qemu, cloud-hypervisor or firecracker, as with --hypervisor qemu."
		return []config.Problem{problem}
	} else if unfit == nil {
		unfit = s.backend().Check(ctx)
	}
	if unfit == nil {
		return nil
	}
	problem.Detail = text.Line(fmt.Sprintf("On this host %v: %s.", unfit, text.HintOf(unfit)))
	return []config.Problem{problem}
}
