package qemu

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
)

// monitorTimeout is how long QEMU may take to answer a command.
const monitorTimeout = 30 * time.Second

// A monitor is a client of QMP, QEMU's machine protocol.
type monitor struct {
	socket *os.File
	// results receives the result of each command. It is closed when QEMU ends.
	results chan error
	// migrated receives the final status of a migration. It is closed when QEMU ends.
	migrated chan string
	// commandMu is held from sending a command until its result has arrived.
	commandMu sync.Mutex
}

// A qmpMessage is the result of a command, or an event.
type qmpMessage struct {
	Return json.RawMessage
	Error  *struct{ Desc string }
	Event  string
	Data   struct {
		Nospace bool
		Status  string
	}
}

func (m qmpMessage) endsMigration() bool {
	return m.Event == "MIGRATION" && (m.Data.Status == "completed" || m.Data.Status == "failed")
}

// start begins the QMP session without waiting for QEMU. diskFull is called if the host's disk fills up.
func (m *monitor) start(diskFull func()) {
	m.results = make(chan error, 1)
	m.migrated = make(chan string, 1)
	go m.listen(diskFull)

	// QEMU accepts no other command, and sends no event, before qmp_capabilities. Taking the lock here, and not in the
	// goroutine, makes qmp_capabilities the first command.
	m.commandMu.Lock()
	go func() {
		defer m.commandMu.Unlock()
		_ = m.roundTrip("qmp_capabilities", "{}") // If this fails, every later command fails too.
	}()
}

// listen dispatches QEMU's messages until the socket is closed.
func (m *monitor) listen(diskFull func()) {
	defer close(m.results)
	defer close(m.migrated)

	decoder := json.NewDecoder(m.socket)
	for {
		var message qmpMessage
		if err := decoder.Decode(&message); err != nil {
			return
		}

		switch {
		case message.Error != nil:
			m.results <- errors.New(message.Error.Desc)
		case message.Return != nil:
			m.results <- nil
		case message.Event == "BLOCK_IO_ERROR" && message.Data.Nospace:
			diskFull()
		case message.endsMigration():
			select {
			case m.migrated <- message.Data.Status:
			default: // An earlier status is still unread, so the new one is dropped.
			}
		}
	}
}

// roundTrip sends a command and waits for its result. It returns [io.EOF] if QEMU ends first.
// The caller must hold m.commandMu.
func (m *monitor) roundTrip(command, arguments string, files ...*os.File) error {
	request := fmt.Appendf(nil, `{"execute":%q,"arguments":%s}`+"\n", command, arguments)
	if err := fds.Send(m.socket, request, files...); err != nil {
		return err
	}

	select {
	case err, open := <-m.results:
		if !open {
			return io.EOF
		}
		return err
	case <-time.After(monitorTimeout):
		// Close the socket, because a late result would be mistaken for the result of the next command.
		return errors.Join(os.ErrDeadlineExceeded, m.socket.Close())
	}
}

// execute runs a QMP command. arguments is a JSON object, and files are passed to QEMU along with the command.
func (m *monitor) execute(command, arguments string, files ...*os.File) error {
	m.commandMu.Lock()
	defer m.commandMu.Unlock()

	if err := m.roundTrip(command, arguments, files...); err != nil {
		return fmt.Errorf("asking QEMU to %s: %w", command, err)
	}
	return nil
}

// Pause stops the guest's CPUs and devices. It then stops the QEMU process too, which would otherwise keep waking up to
// check a timer that cannot expire while the guest's clock is stopped.
func (vm *vm) Pause() error {
	if err := vm.monitor.execute("stop", "{}"); err != nil {
		return err
	}
	return vm.Signal(unix.SIGSTOP)
}

// Resume undoes [vm.Pause].
func (vm *vm) Resume() error {
	if err := vm.Signal(unix.SIGCONT); err != nil {
		return err
	}
	return vm.monitor.execute("cont", "{}")
}
