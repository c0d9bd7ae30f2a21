// Package gen turns a sandbox into the files that define it. It is pure: the
// same sandbox gives the same bytes in any folder, for any user, at any time.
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

// Files holds the text of generated files by their slash-separated paths.
type Files map[string]string

// The generated files that are used at run time.
const (
	NftablesFile  = "nftables.nft"
	iptablesFile  = "iptables.rules"
	ip6tablesFile = "ip6tables.rules"
	DockerFile    = "daemon.json"
)

// Generate returns the files of a sandbox.
func Generate(s *config.Sandbox) (Files, error) {
	files := Files{}
	for _, add := range []func(Files, *config.Sandbox) error{addFlake, addFirewall, addDocker, addAppArmor, addManifest} {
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
	if s.InContainer() { // it has no hypervisor to confine
		return nil
	}
	return render(files, "apparmor.profile", "apparmor.profile", s)
}

// A manifest holds the settings that reach a guest at run time and so are not in
// its flake. It is how they show in a plan.
type manifest struct {
	Isolation    config.Isolation  `json:"isolation"`
	Image        config.Image      `json:"image"`
	Channel      config.Channel    `json:"channel"`
	Disk         string            `json:"disk"`
	Swap         config.Size       `json:"swap_bytes,omitempty"`
	Persistent   bool              `json:"persistent,omitempty"`
	PinCPUs      []int             `json:"pin_cpus,omitempty"`
	Pool         int               `json:"pool,omitempty"`
	Mounts       []config.Share    `json:"mounts,omitempty"`
	Network      config.Network    `json:"network"`
	Env          map[string]string `json:"env,omitempty"`
	Devshell     string            `json:"devshell,omitempty"`
	Git          config.Git        `json:"git,omitzero"`
	ForwardAgent bool              `json:"forward_agent,omitempty"`
	Setup        *config.Setup     `json:"setup,omitempty"`
	Services     []config.Service  `json:"services,omitempty"`
	Secrets      []config.Secret   `json:"secrets,omitempty"`
	Agents       []config.Agent    `json:"agents,omitempty"`
	Providers    []config.Provider `json:"providers,omitempty"`
}

func addManifest(files Files, s *config.Sandbox) error {
	for name, text := range s.Profiles {
		files[path.Join("seccomp", name)] = text
	}
	return renderJSON(files, "sandbox.json", manifest{
		s.Isolation, s.Image, s.Channel, s.Disk.String(), s.Swap, s.Persistent, s.PinCPUs, s.Pool, s.Mounts(), s.Network, s.Env, s.Devshell, s.Git, s.ForwardAgent, s.Setup, s.Services, s.Secrets, s.Agents, s.Providers,
	})
}
