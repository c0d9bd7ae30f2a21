package gen

import (
	"github.com/vivarium-sandbox/vivarium/config"
)

// A sandbox with a container image has no Nix flake. This file generates the files that such a sandbox uses instead.

// addImageFiles adds a copy of the sandbox's Dockerfile and devcontainer.json, so that a plan shows their changes.
func addImageFiles(files Files, s *config.Sandbox) error {
	if s.Image == config.DockerfileImage {
		files["Dockerfile"] = s.Build.Text
	}
	if s.Devcontainer != nil {
		files["devcontainer.json"] = s.Devcontainer.Text
	}
	return nil
}

// An imageManifest is the part of sandbox.json that only a sandbox with a container image has. It holds the settings
// that other sandboxes have in their flake.
type imageManifest struct {
	// Digests has an entry for each of [config.Sandbox.ImageRefs] that is pinned.
	Digests      map[string]string `json:"digests,omitempty"`
	Build        *config.Build     `json:"build,omitempty"`
	Devcontainer string            `json:"devcontainer,omitempty"`
	Hypervisor   config.Hypervisor `json:"hypervisor"`
	CPUs         int               `json:"cpus"`
	Memory       string            `json:"memory"`
	Tools        []string          `json:"tools,omitempty"`
}

// newImageManifest returns nil unless the sandbox has a container image.
func newImageManifest(s *config.Sandbox) *imageManifest {
	if !s.Image.IsContainerImage() {
		return nil
	}
	m := &imageManifest{
		Digests:    map[string]string{},
		Hypervisor: s.Hypervisor,
		CPUs:       s.CPUs,
		Memory:     s.Memory.String(),
		Tools:      s.Packages(),
	}
	for _, ref := range s.ImageRefs {
		if digest := s.ImageDigest(ref); digest != "" {
			m.Digests[ref] = digest
		}
	}
	if s.Build != nil {
		build := *s.Build
		build.Text = "" // addImageFiles puts the Dockerfile's text in a file of its own.
		m.Build = &build
	}
	if s.Devcontainer != nil {
		m.Devcontainer = s.Devcontainer.Path
	}
	return m
}
