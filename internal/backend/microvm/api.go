package microvm

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"runtime"
	"strings"
	"syscall"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/text"
)

type call struct{ method, path, body string }

// An api is what a hypervisor is asked on its socket.
type api struct{ pause, resume, powerOff call }

// These follow cloud-hypervisor's docs/api.md and Firecracker's swagger/firecracker.yaml.
var apis = map[config.Hypervisor]api{
	config.CloudHypervisor: {
		pause:    call{http.MethodPut, "/api/v1/vm.pause", ""},
		resume:   call{http.MethodPut, "/api/v1/vm.resume", ""},
		powerOff: call{http.MethodPut, "/api/v1/vmm.shutdown", ""},
	},
	config.Firecracker: {
		pause:    call{http.MethodPatch, "/vm", `{"state":"Paused"}`},
		resume:   call{http.MethodPatch, "/vm", `{"state":"Resumed"}`},
		powerOff: ctrlAltDel,
	},
}

// ctrlAltDel has the guest reboot, at which Firecracker ends. On Arm it has no keyboard, and no call that ends it.
var ctrlAltDel = call{http.MethodPut, "/actions", `{"action_type":"SendCtrlAltDel"}`}

func (vm *vm) Pause() error  { return vm.ask(context.Background(), vm.api.pause) }
func (vm *vm) Resume() error { return vm.ask(context.Background(), vm.api.resume) }

func (vm *vm) PowerOff(ctx context.Context) error {
	if vm.api.powerOff == ctrlAltDel && runtime.GOARCH == "arm64" {
		return vm.Signal(syscall.SIGTERM)
	}
	return vm.ask(ctx, vm.api.powerOff)
}

func (vm *vm) ask(ctx context.Context, c call) error {
	const patience, longestAnswer = 30 * time.Second, 1024
	request, err := http.NewRequestWithContext(ctx, c.method, "http://localhost"+c.path, strings.NewReader(c.body))
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "application/json")
	transport := &http.Transport{DisableCompression: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return (&net.Dialer{}).DialContext(ctx, "unix", vm.path(apiSocket))
	}}
	defer transport.CloseIdleConnections()
	response, err := (&http.Client{Transport: transport, Timeout: patience}).Do(request)
	if err != nil {
		return fmt.Errorf("asking %s: %w", vm.Name, err)
	}
	defer response.Body.Close()
	if response.StatusCode/100 == http.StatusOK/100 {
		return nil
	}
	complaint, _ := io.ReadAll(io.LimitReader(response.Body, longestAnswer))
	return fmt.Errorf("%s refused %s: %s %s", vm.Name, c.path, response.Status, text.Line(string(complaint)))
}
