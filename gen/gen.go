// Package gen turns a [config.Sandbox] into the files that define it: a Nix flake, the guest's firewall rules, the
// settings of its Docker daemon, an AppArmor profile for the hypervisor, and a manifest of the run-time settings.
// A sandbox with a container image has no flake, and its manifest names the image instead.
//
// [Generate] returns the files in memory, [Diff] compares two sets of files, and [Files.Write] puts them on disk.
// Generation is deterministic: the same sandbox gives the same bytes in any directory, for any user, at any time.
package gen

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"path"
	"slices"
	"sync"
	"text/template"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/templates"
)

// Files holds the text of generated files, keyed by their relative, slash-separated paths.
type Files map[string]string

// These are the keys in [Files] of the files that are passed to a guest at run time.
const (
	// NftablesFile holds the guest's firewall rules, in the format that `nft -f` reads.
	NftablesFile = "nftables.nft"
	// DockerFile holds the settings of the guest's Docker daemon. Only a sandbox with Docker has this file.
	DockerFile = "daemon.json"
)

// These files hold the same rules as NftablesFile, for iptables-restore and ip6tables-restore.
const (
	iptablesFile  = "iptables.rules"
	ip6tablesFile = "ip6tables.rules"
)

// Generate returns the files that define a sandbox. It reads and writes nothing on disk.
func Generate(s *config.Sandbox) (Files, error) {
	addSystem := addFlake
	if s.Image.IsContainerImage() {
		addSystem = addImageFiles
	}

	files := Files{}
	for _, add := range []func(Files, *config.Sandbox) error{addSystem, addFirewall, addDocker, addAppArmor, addManifest} {
		if err := add(files, s); err != nil {
			return nil, fmt.Errorf("generating sandbox %q: %w", s.Name, err)
		}
	}
	return files, nil
}

// Paths returns the paths of the files, sorted.
func (f Files) Paths() []string { return slices.Sorted(maps.Keys(f)) }

var parsedTemplates = sync.OnceValues(func() (*template.Template, error) {
	return template.New("").Funcs(template.FuncMap{
		"nixString":     nixString,
		"nixAttrPath":   nixAttrPath,
		"nixModulePath": nixModulePath,
		"nftFamily":     nftFamily,
	}).ParseFS(templates.Files, "*.tmpl")
})

// render executes the template named templateName plus ".tmpl" with view as its data, and stores the text in files at
// path.
func render[View flakeView | firewallView | *config.Sandbox](files Files, path, templateName string, view View) error {
	all, err := parsedTemplates()
	if err != nil {
		return err
	}
	var out bytes.Buffer
	err = all.ExecuteTemplate(&out, templateName+".tmpl", view)
	files[path] = out.String()
	return err
}

// renderJSON stores view in files at path, as indented JSON.
func renderJSON[View daemonConfig | manifest](files Files, path string, view View) error {
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	err := encoder.Encode(view)
	files[path] = out.String()
	return err
}

func addAppArmor(files Files, s *config.Sandbox) error {
	if s.InContainer() { // A container has no hypervisor to confine.
		return nil
	}
	return render(files, "apparmor.profile", "apparmor.profile", s)
}

// A manifest is the content of sandbox.json. It holds the settings that reach a guest at run time, and so are not in
// its flake. It is generated so that a change to those settings shows in `vivarium plan`.
type manifest struct {
	Isolation    config.Isolation    `json:"isolation"`
	Image        config.Image        `json:"image"`
	System       *imageManifest      `json:"system,omitempty"`
	Channel      config.Channel      `json:"channel"`
	Disk         string              `json:"disk"`
	Swap         config.Size         `json:"swap_bytes,omitempty"`
	Persistent   bool                `json:"persistent,omitempty"`
	PinCPUs      []int               `json:"pin_cpus,omitempty"`
	Pool         int                 `json:"pool,omitempty"`
	Mounts       []config.Share      `json:"mounts,omitempty"`
	Network      config.Network      `json:"network"`
	Presets      map[string][]string `json:"presets,omitempty"`
	Env          map[string]string   `json:"env,omitempty"`
	Devshell     string              `json:"devshell,omitempty"`
	Git          config.Git          `json:"git,omitzero"`
	ForwardAgent bool                `json:"forward_agent,omitempty"`
	Setup        *config.Setup       `json:"setup,omitempty"`
	Services     []config.Service    `json:"services,omitempty"`
	Secrets      []config.Secret     `json:"secrets,omitempty"`
	Dotenvs      []config.Dotenv     `json:"dotenvs,omitempty"`
	Agents       []config.Agent      `json:"agents,omitempty"`
	Verify       *config.Verify      `json:"verify,omitempty"`
	Notify       []string            `json:"notify,omitempty"`
	MCPServers   []config.MCPServer  `json:"mcp_servers,omitempty"`
	Providers    []config.Provider   `json:"providers,omitempty"`
}

// addManifest adds sandbox.json, and a copy of each of the agents' seccomp profiles.
func addManifest(files Files, s *config.Sandbox) error {
	for name, text := range s.Profiles {
		files[path.Join("seccomp", name)] = text
	}
	return renderJSON(files, "sandbox.json", manifest{
		Isolation:    s.Isolation,
		Image:        s.Image,
		System:       newImageManifest(s),
		Channel:      s.Channel,
		Disk:         s.Disk.String(),
		Swap:         s.Swap,
		Persistent:   s.Persistent,
		PinCPUs:      s.PinCPUs,
		Pool:         s.Pool,
		Mounts:       s.Mounts(),
		Network:      s.Network,
		Presets:      s.Presets(),
		Env:          s.Env,
		Devshell:     s.Devshell,
		Git:          s.Git,
		ForwardAgent: s.ForwardAgent,
		Setup:        s.Setup,
		Services:     s.Services,
		Secrets:      s.Secrets,
		Dotenvs:      s.Dotenvs,
		Agents:       s.Agents,
		Verify:       s.Verify,
		Notify:       s.Notify,
		MCPServers:   s.MCPServers,
		Providers:    s.Providers,
	})
}
