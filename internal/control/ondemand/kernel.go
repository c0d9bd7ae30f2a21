package ondemand

import (
	"context"
	_ "embed" // for the scripts
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// This file runs code in a Jupyter kernel. kernel.py starts the kernel in the guest, and relays its messages.

//go:embed kernel.py
var kernelScript string

//go:embed pythonsetup.py
var pythonSetup string

// runScript runs its first argument as Python code. It first removes the working directory from sys.path, or a
// client's file such as queue.py would shadow a standard module.
const runScript = `import sys; sys.path = [entry for entry in sys.path if entry]; exec(sys.argv.pop(1))`

// maxKernelMessageSize bounds one output of a cell, such as a plot.
const maxKernelMessageSize = 32 << 20

// A Kernel is a Jupyter kernel in a sandbox. Its methods are safe for concurrent use.
type Kernel struct {
	helper   *helper
	requests *json.Encoder
	// turn holds a value while a cell, one piece of submitted code, runs. It is a channel instead of a mutex so that
	// waiting for it can be cancelled.
	turn chan struct{}
}

// A KernelMessage is a message that a kernel has published, in the terms of Jupyter's messaging protocol.
type KernelMessage struct {
	Type    string          `json:"type"`
	Content json.RawMessage `json:"content"`
}

// A kernelRequest is a line of kernel.py's input.
type kernelRequest struct {
	Code      string            `json:"code"`
	Env       map[string]string `json:"env,omitempty"`
	Interrupt bool              `json:"interrupt,omitempty"`
}

// ErrKernelEnded means that a kernel has died, or has been stopped.
var ErrKernelEnded = errors.New("the kernel has ended")

// StartKernel starts a kernel for a language, and returns when the kernel is ready. The kernel lasts until it is
// stopped or the sandbox ends.
func (s *Sandbox) StartKernel(language, dir string) (*Kernel, error) {
	reader, writer := io.Pipe()
	// E2B's SDKs run their commands in a login shell, so use one here to find the same Python.
	shell := []string{"sh", "-lc", `exec python3 -c "$0" "$@"`}
	// The shell runs `python3 -c runScript kernelScript language pythonSetup`.
	cmd := Command{Args: append(shell, runScript, kernelScript, language, pythonSetup), Dir: dir}
	h := s.startHelper(s.ctx, cmd, reader)
	context.AfterFunc(h.ctx, func() { _ = reader.Close() })

	const startTimeout = 5 * time.Minute
	starting, cancelTimeout := context.WithCancel(h.ctx)
	defer cancelTimeout()
	go s.afterRunningFor(starting, startTimeout, h.stop) // Stopping the helper makes the read below fail.

	var ready KernelMessage
	if err := h.next(&ready, maxKernelMessageSize); err != nil {
		h.stop()
		return nil, hint.Wrap(fmt.Errorf("starting a Jupyter kernel for %q: %w", language, err),
			"the template needs Python with ipykernel, and a kernel for any other language; "+
				"examples/code-interpreter shows such a template")
	}
	return &Kernel{helper: h, requests: json.NewEncoder(writer), turn: make(chan struct{}, 1)}, nil
}

// Stop ends the kernel.
func (k *Kernel) Stop() { k.helper.stop() }

// Run runs a cell, after any cell that is running already, and calls report with each message that the cell causes. env
// holds variables for this cell alone. If ctx is cancelled, the cell is interrupted, and Run returns once it has ended.
func (k *Kernel) Run(ctx context.Context, code string, env map[string]string, report func(KernelMessage)) error {
	select {
	case k.turn <- struct{}{}:
		defer func() { <-k.turn }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if ctx.Err() != nil { // If both cases were ready, the select may have taken the turn although ctx is cancelled.
		return context.Cause(ctx)
	}
	if err := k.requests.Encode(kernelRequest{Code: code, Env: env}); err != nil {
		return ErrKernelEnded
	}

	interruptSent := make(chan struct{})
	stopWatching := context.AfterFunc(ctx, func() {
		defer close(interruptSent)
		_ = k.requests.Encode(kernelRequest{Interrupt: true}) // If the kernel has ended, the read below fails too.
	})
	defer func() {
		// If the interrupt is being sent, keep the turn until it is out. Otherwise it could hit the next cell.
		isInterrupting := !stopWatching()
		if isInterrupting {
			<-interruptSent
		}
	}()

	for {
		var message KernelMessage
		if err := k.helper.next(&message, maxKernelMessageSize); err != nil {
			k.Stop()
			return fmt.Errorf("%w: %w", ErrKernelEnded, err)
		}
		if message.Type == "done" {
			return nil
		}
		report(message)
	}
}
