package microvm

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"syscall"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// A call is one way to control a hypervisor: an HTTP request to its API socket, or a signal if signal is not zero.
type call struct {
	method, path string
	signal       syscall.Signal
}

// An api holds the calls that control one hypervisor.
type api struct{ pause, resume, powerOff call }

// apiOf returns the calls for a hypervisor. The requests to cloud-hypervisor follow its docs/api.md.
func apiOf(b Backend) api {
	if !b.isFirecracker() {
		return api{
			pause:    call{method: http.MethodPut, path: "/api/v1/vm.pause"},
			resume:   call{method: http.MethodPut, path: "/api/v1/vm.resume"},
			powerOff: call{method: http.MethodPut, path: "/api/v1/vmm.shutdown"},
		}
	}

	// Firecracker is controlled by signals. In version 1.16, its own pause request breaks vsock permanently. Its API also
	// has no request that ends the process: on x86 the API can only press Ctrl-Alt-Del, which means waiting for all of
	// NixOS to shut down. SIGTERM loses no data, because the guest has already synced its disk.
	return api{
		pause:    call{signal: syscall.SIGSTOP},
		resume:   call{signal: syscall.SIGCONT},
		powerOff: call{signal: syscall.SIGTERM},
	}
}

// Pause implements [backend.Pauser].
func (vm *vm) Pause() error { return vm.send(context.Background(), vm.api.pause) }

// Resume implements [backend.Pauser].
func (vm *vm) Resume() error { return vm.send(context.Background(), vm.api.resume) }

// PowerOff implements [backend.Guest].
func (vm *vm) PowerOff(ctx context.Context) error { return vm.send(ctx, vm.api.powerOff) }

// send makes a call to the hypervisor. If the hypervisor refuses a request, the error includes its response.
func (vm *vm) send(ctx context.Context, c call) error {
	const (
		timeout        = 30 * time.Second
		maxErrorLength = 1024
	)
	if c.signal != 0 {
		return vm.Signal(c.signal)
	}

	request, err := http.NewRequestWithContext(ctx, c.method, "http://localhost"+c.path, nil)
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "application/json")

	transport := &http.Transport{
		DisableCompression: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return vm.dial(ctx, apiSocket)
		},
	}
	defer transport.CloseIdleConnections()
	client := &http.Client{Transport: transport, Timeout: timeout}
	response, err := client.Do(request)
	if err != nil {
		return fmt.Errorf("asking %s: %w", vm.Name, err)
	}
	defer response.Body.Close()

	if succeeded := response.StatusCode >= 200 && response.StatusCode < 300; succeeded {
		return nil
	}
	body, _ := io.ReadAll(io.LimitReader(response.Body, maxErrorLength))
	return fmt.Errorf("%s refused %s: %s %s", vm.Name, c.path, response.Status, termtext.Line(string(body)))
}
