package qemu

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"
)

// A monitor speaks QMP, QEMU's machine protocol.
type monitor struct {
	socket *os.File
	// results has one entry for each command, and is closed when QEMU ends.
	results chan error
	asking  sync.Mutex
}

func (m *monitor) start(diskFull func()) {
	m.results = make(chan error, 1)
	go m.listen(diskFull)
	// QEMU takes no other command, and sends no event, before this one.
	m.asking.Lock()
	go func() {
		defer m.asking.Unlock()
		_ = m.ask("qmp_capabilities") // if it fails, so do the others
	}()
}

func (m *monitor) listen(diskFull func()) {
	defer close(m.results)
	for messages := json.NewDecoder(m.socket); ; {
		var message struct {
			Return json.RawMessage
			Error  *struct{ Desc string }
			Event  string
			Data   struct{ Nospace bool }
		}
		switch {
		case messages.Decode(&message) != nil:
			return
		case message.Error != nil:
			m.results <- errors.New(message.Error.Desc)
		case message.Return != nil:
			m.results <- nil
		case message.Event == "BLOCK_IO_ERROR" && message.Data.Nospace && diskFull != nil:
			diskFull()
		}
	}
}

func (m *monitor) ask(command string) error {
	const patience = 30 * time.Second
	if _, err := fmt.Fprintf(m.socket, "{\"execute\":%q}\n", command); err != nil {
		return err
	}
	select {
	case err, open := <-m.results:
		if !open {
			return io.EOF
		}
		return err
	case <-time.After(patience):
		// A late answer would be taken for that of the next command.
		return errors.Join(os.ErrDeadlineExceeded, m.socket.Close())
	}
}

func (m *monitor) execute(command string) error {
	m.asking.Lock()
	defer m.asking.Unlock()
	if err := m.ask(command); err != nil {
		return fmt.Errorf("asking QEMU to %s: %w", command, err)
	}
	return nil
}

// Pause stops the guest's CPUs and devices.
func (vm *VM) Pause() error { return vm.monitor.execute("stop") }

// Resume undoes [VM.Pause].
func (vm *VM) Resume() error { return vm.monitor.execute("cont") }
