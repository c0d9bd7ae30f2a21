package e2b

import (
	"cmp"
	"net/http"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/control/ondemand"
)

// defaultTemplates are the names that the SDKs send if a program names no template.
var defaultTemplates = []string{"", "base", "code-interpreter-v1", "mcp-gateway"}

type createRequest struct {
	lifetimeRequest
	TemplateID      string `json:"templateID"`
	AutoPause       bool   `json:"autoPause"`
	AutoPauseMemory *bool  `json:"autoPauseMemory"`
	AutoResume      struct {
		Enabled bool `json:"enabled"`
	} `json:"autoResume"`
	AllowInternetAccess *bool             `json:"allow_internet_access"`
	Network             networkRequest    `json:"network"`
	Metadata            map[string]string `json:"metadata"`
	EnvVars             map[string]string `json:"envVars"`

	// These features are not supported. They are decoded only so that a request for them can be refused.
	MCP          map[string]any `json:"mcp"`
	IAM          map[string]any `json:"iam"`
	VolumeMounts []any          `json:"volumeMounts"`
}

type networkRequest struct {
	AllowInternetAccess *bool    `json:"allow_internet_access"`
	AllowOut            []string `json:"allowOut"`
	DenyOut             []string `json:"denyOut"`
	AllowPublicTraffic  *bool    `json:"allowPublicTraffic"`
	MaskRequestHost     string   `json:"maskRequestHost"`

	// These features are not supported.
	Rules       map[string]any `json:"rules"`
	EgressProxy map[string]any `json:"egressProxy"`
	DNSServers  []string       `json:"dnsServers"`
	HTTPSPorts  []int          `json:"httpsPorts"`
}

// isFalse reports whether an optional JSON key is present and false.
func isFalse(value *bool) bool { return value != nil && !*value }

func (n networkRequest) restriction() (ondemand.Restriction, error) {
	restriction := ondemand.Restriction{Allow: n.AllowOut, Deny: n.DenyOut}
	if isFalse(n.AllowInternetAccess) && !slices.Contains(n.DenyOut, ondemand.Everything) {
		restriction.Deny = append(restriction.Deny, ondemand.Everything)
	}
	switch {
	case len(n.Rules) > 0:
		return restriction, errNoSecrets
	case len(n.EgressProxy) > 0 || len(n.DNSServers) > 0:
		return restriction, unsupported("choosing a sandbox's proxy or DNS servers",
			"the host's are used, so set HTTPS_PROXY for `vivarium serve`")
	case len(n.HTTPSPorts) > 0:
		return restriction, unsupported("HTTPS on a sandbox's ports", "serve plain HTTP there")
	}
	return restriction, nil
}

func (c createRequest) spec() (ondemand.Spec, error) {
	timeout, err := c.validTimeout()
	switch {
	case err != nil:
		return ondemand.Spec{}, err
	case c.MCP != nil:
		return ondemand.Spec{}, unsupported("E2B's MCP gateway", "start an MCP server with commands.run")
	case len(c.IAM) > 0:
		return ondemand.Spec{}, errNoSecrets
	case len(c.VolumeMounts) > 0:
		return ondemand.Spec{}, errNoVolumes
	case isFalse(c.AutoPauseMemory):
		return ondemand.Spec{}, errNoReboot
	}

	// This setting can be at the top level or under "network". The top level wins.
	c.Network.AllowInternetAccess = cmp.Or(c.AllowInternetAccess, c.Network.AllowInternetAccess)
	restriction, err := c.Network.restriction()
	if err != nil {
		return ondemand.Spec{}, err
	}
	return ondemand.Spec{
		Template:        c.TemplateID,
		IsDefault:       slices.Contains(defaultTemplates, c.TemplateID),
		Timeout:         timeout,
		PausesAtTimeout: c.AutoPause,
		ResumesOnUse:    c.AutoResume.Enabled,
		Env:             c.EnvVars,
		Metadata:        c.Metadata,
		Network:         restriction,
		PrivatePorts:    isFalse(c.Network.AllowPublicTraffic),
		PortHost:        c.Network.MaskRequestHost,
	}, nil
}

func (s *Server) create(w http.ResponseWriter, r *http.Request) error {
	var request createRequest
	if err := readJSON(r, &request); err != nil {
		return err
	}
	spec, err := request.spec()
	if err != nil {
		return err
	}
	sandbox, err := s.manager.Create(r.Context(), spec)
	if err != nil {
		return err
	}
	writeJSON(w, http.StatusCreated, describe(r, sandbox))
	return nil
}
