package e2b

import (
	"cmp"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/ondemand"
)

// This file has the REST API, apart from creating and listing sandboxes.

const (
	defaultTimeout = 5 * time.Minute
	maxTimeout     = 30 * 24 * time.Hour
)

func (s *Server) routeREST() http.Handler {
	mux := http.NewServeMux()
	for _, version := range []string{"", "/v2"} {
		mux.Handle("POST "+version+"/sandboxes", handler(s.create))
		mux.Handle("GET "+version+"/sandboxes", handler(s.list))
		mux.Handle("POST "+version+"/sandboxes/{id}/connect", s.forSandbox(resume))
	}
	mux.Handle("GET /sandboxes/{id}", s.forSandbox(getInfo))
	mux.Handle("DELETE /sandboxes/{id}", s.forSandbox(kill))
	mux.Handle("POST /sandboxes/{id}/timeout", s.forSandbox(setTimeout))
	mux.Handle("POST /sandboxes/{id}/pause", s.forSandbox(pause))
	mux.Handle("POST /sandboxes/{id}/resume", s.forSandbox(resume))
	mux.Handle("GET /sandboxes/{id}/metrics", s.forSandbox(getMetrics))
	mux.Handle("PUT /sandboxes/{id}/network", s.forSandbox(updateNetwork))
	mux.Handle("/", handler(func(_ http.ResponseWriter, r *http.Request) error { return unsupportedCall(r) }))
	return mux
}

func unsupportedCall(r *http.Request) error {
	has := func(word string) bool { return strings.Contains(r.URL.Path, "/"+word) }
	switch {
	case has("templates"):
		return unsupported("building or managing templates",
			"declare a sandbox in vivarium.hcl, with an image, a build block or a setup, and pass its name as the template")
	case has("snapshots"), has("fork"):
		return unsupported("snapshots or forks of a sandbox",
			"pause the sandbox to keep it, or prepare the state in the template's setup block, which is cached")
	case has("volumes"):
		return errNoVolumes
	case has("secrets"):
		return errNoSecrets
	case has("logs"):
		return unsupported("a sandbox's logs", "`vivarium audit` lists its commands and connections")
	}
	return unsupported(r.Method+" "+r.URL.Path, "docs/e2b.md lists the supported calls")
}

var (
	errNoVolumes = unsupported("volumes", "add a share to the template in vivarium.hcl, or copy files with files.write")
	errNoSecrets = unsupported("E2B's secrets, workload identities or header rules",
		"add a secret block to the template in vivarium.hcl")
)

// forSandbox returns a handler for the sandbox that a request's path names.
func (s *Server) forSandbox(handle func(http.ResponseWriter, *http.Request, *ondemand.Sandbox) error) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		sandbox, err := s.manager.Find(r.PathValue("id"))
		if err != nil {
			return err
		}
		return handle(w, r, sandbox)
	}
}

// sandboxInfo is the API's description of a sandbox.
type sandboxInfo struct {
	SandboxID  string `json:"sandboxID"`
	TemplateID string `json:"templateID"`
	Alias      string `json:"alias"`
	ClientID   string `json:"clientID"`
	// Domain is the suffix of the host name that reaches a port of the sandbox, as in PORT-ID.DOMAIN.
	Domain             string `json:"domain"`
	EnvdVersion        string `json:"envdVersion"`
	EnvdAccessToken    string `json:"envdAccessToken,omitempty"`
	TrafficAccessToken string `json:"trafficAccessToken,omitempty"`

	State     string    `json:"state"`
	StartedAt time.Time `json:"startedAt"`
	EndAt     time.Time `json:"endAt"`
	// The SDKs require these two keys. They are null, because a paused sandbox lasts as long as the server.
	PausedRetentionSeconds *int       `json:"pausedRetentionSeconds"`
	ExpiresAt              *time.Time `json:"expiresAt"`

	CPUCount            int               `json:"cpuCount"`
	MemoryMB            int64             `json:"memoryMB"`
	DiskSizeMB          int64             `json:"diskSizeMB"`
	Metadata            map[string]string `json:"metadata,omitempty"`
	AllowInternetAccess bool              `json:"allowInternetAccess"`
	Network             networkInfo       `json:"network"`
	Lifecycle           lifecycleInfo     `json:"lifecycle"`
}

type networkInfo struct {
	AllowOut           []string `json:"allowOut,omitempty"`
	DenyOut            []string `json:"denyOut,omitempty"`
	AllowPublicTraffic bool     `json:"allowPublicTraffic"`
	MaskRequestHost    string   `json:"maskRequestHost,omitempty"`
}

type lifecycleInfo struct {
	AutoResume bool   `json:"autoResume"`
	OnTimeout  string `json:"onTimeout"`
}

// describe returns the API's description of a sandbox. r supplies the port at which the client reaches this server.
func describe(r *http.Request, sandbox *ondemand.Sandbox) sandboxInfo {
	domain := "localhost"
	if _, port, _ := net.SplitHostPort(r.Host); port != "" {
		domain += ":" + port
	}
	state, template := sandbox.State(), sandbox.Template
	deniesEverything := slices.Contains(state.Network.Deny, ondemand.Everything) && len(state.Network.Allow) == 0
	info := sandboxInfo{
		SandboxID:           sandbox.ID,
		TemplateID:          template.Name,
		Alias:               template.Name,
		ClientID:            "vivarium",
		Domain:              domain,
		EnvdVersion:         envdVersion,
		EnvdAccessToken:     sandbox.Token,
		TrafficAccessToken:  sandbox.Token,
		State:               "running",
		StartedAt:           sandbox.StartedAt.UTC(),
		EndAt:               state.EndAt.UTC(),
		CPUCount:            template.CPUs,
		MemoryMB:            int64(template.Memory / config.MiB),
		DiskSizeMB:          int64(template.Disk / config.MiB),
		Metadata:            sandbox.Spec.Metadata,
		AllowInternetAccess: !deniesEverything && template.Network.Mode != config.NoNetwork,
		Network: networkInfo{
			AllowOut: state.Network.Allow, DenyOut: state.Network.Deny,
			AllowPublicTraffic: !sandbox.Spec.PrivatePorts, MaskRequestHost: sandbox.Spec.PortHost,
		},
		Lifecycle: lifecycleInfo{AutoResume: sandbox.Spec.ResumesOnUse, OnTimeout: "kill"},
	}
	if state.Paused {
		info.State = "paused"
	}
	if sandbox.Spec.PausesAtTimeout {
		info.Lifecycle.OnTimeout = "pause"
	}
	return info
}

func getInfo(w http.ResponseWriter, r *http.Request, sandbox *ondemand.Sandbox) error {
	writeJSON(w, http.StatusOK, describe(r, sandbox))
	return nil
}

func kill(w http.ResponseWriter, _ *http.Request, sandbox *ondemand.Sandbox) error {
	sandbox.Kill()
	w.WriteHeader(http.StatusNoContent)
	return nil
}

// A lifetimeRequest has the keys shared by the requests that create, pause or resume a sandbox, or set its timeout.
type lifetimeRequest struct {
	// Timeout is in seconds.
	Timeout *float64 `json:"timeout"`
	// Memory is false to keep only the disk across a pause.
	Memory   *bool `json:"memory"`
	CPUCount int   `json:"cpuCount"`
	MemoryMB int   `json:"memoryMB"`
}

var errNoReboot = unsupported("keeping only a sandbox's disk across a pause", "pause it with its memory")

// validTimeout returns the request's timeout, or an error if any of the request's keys asks for something that is not
// supported.
func (l lifetimeRequest) validTimeout() (time.Duration, error) {
	switch {
	case isFalse(l.Memory):
		return 0, errNoReboot
	case l.CPUCount != 0 || l.MemoryMB != 0:
		return 0, unsupported("choosing a sandbox's CPUs or memory", "set cpus and memory in the template in vivarium.hcl")
	case l.Timeout == nil:
		return defaultTimeout, nil
	case *l.Timeout < 0 || *l.Timeout > maxTimeout.Seconds():
		return 0, badRequest("the timeout must be from 0 seconds to %.0f days", maxTimeout.Hours()/24)
	}
	return time.Duration(*l.Timeout * float64(time.Second)), nil
}

func readTimeout(r *http.Request) (time.Duration, error) {
	var request lifetimeRequest
	if err := readJSON(r, &request); err != nil {
		return 0, err
	}
	return request.validTimeout()
}

func setTimeout(w http.ResponseWriter, r *http.Request, sandbox *ondemand.Sandbox) error {
	timeout, err := readTimeout(r)
	if err != nil {
		return err
	}
	if err := sandbox.SetTimeout(timeout); err != nil {
		return err
	}
	w.WriteHeader(http.StatusNoContent)
	return nil
}

func pause(w http.ResponseWriter, r *http.Request, sandbox *ondemand.Sandbox) error {
	// A pause has no timeout. The body is read only to refuse unsupported options.
	if _, err := readTimeout(r); err != nil {
		return err
	}
	if err := sandbox.Pause(); err != nil {
		return err
	}
	w.WriteHeader(http.StatusNoContent)
	return nil
}

func resume(w http.ResponseWriter, r *http.Request, sandbox *ondemand.Sandbox) error {
	timeout, err := readTimeout(r)
	if err != nil {
		return err
	}
	wasPaused, err := sandbox.Resume(timeout)
	if err != nil {
		return err
	}
	status := http.StatusOK
	if wasPaused {
		status = http.StatusCreated
	}
	writeJSON(w, status, describe(r, sandbox))
	return nil
}

type metricInfo struct {
	Timestamp     time.Time `json:"timestamp"`
	TimestampUnix int64     `json:"timestampUnix"`
	CPUCount      int       `json:"cpuCount"`
	CPUUsedPct    float64   `json:"cpuUsedPct"`
	MemUsed       uint64    `json:"memUsed"`
	MemTotal      int64     `json:"memTotal"`
	// MemCache is always 0, since it is not measured.
	MemCache  uint64 `json:"memCache"`
	DiskUsed  uint64 `json:"diskUsed"`
	DiskTotal int64  `json:"diskTotal"`
}

func getMetrics(w http.ResponseWriter, r *http.Request, sandbox *ondemand.Sandbox) error {
	start, startErr := strconv.ParseInt(cmp.Or(r.URL.Query().Get("start"), "0"), 10, 64)
	end, endErr := strconv.ParseInt(cmp.Or(r.URL.Query().Get("end"), fmt.Sprint(time.Now().Unix())), 10, 64)
	if startErr != nil || endErr != nil {
		return badRequest("start and end must be seconds since 1970")
	}
	template := sandbox.Template
	metrics := []metricInfo{}
	for _, m := range sandbox.Metrics() {
		if at := m.Time.Unix(); start <= at && at <= end {
			metrics = append(metrics, metricInfo{
				Timestamp: m.Time.UTC(), TimestampUnix: at, CPUCount: template.CPUs, CPUUsedPct: m.CPUPercent,
				MemUsed: m.Memory, MemTotal: int64(template.Memory), DiskUsed: m.Disk, DiskTotal: int64(template.Disk),
			})
		}
	}
	writeJSON(w, http.StatusOK, metrics)
	return nil
}

func updateNetwork(w http.ResponseWriter, r *http.Request, sandbox *ondemand.Sandbox) error {
	var request networkRequest
	if err := readJSON(r, &request); err != nil {
		return err
	}
	restriction, err := request.restriction()
	if err != nil {
		return err
	}
	if err := sandbox.Restrict(restriction); err != nil {
		return err
	}
	w.WriteHeader(http.StatusNoContent)
	return nil
}
