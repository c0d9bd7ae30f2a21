//go:build vm

package e2e

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// This file has a bare guest that can be paused, saved and restored. bench_limits_test.go measures it.

// These paths are below the project's root.
const (
	diskFile    = "/disk.img"
	shareSocket = "/share.sock"
)

// These are QEMU's descriptions of the devices for the share. A share that is plugged in later needs a PCIe slot.
const (
	builtInShare   = "vhost-user-fs-pci,chardev=share,tag=share"
	shareSlot      = "pcie-root-port,chassis=1,id=share-port"
	pluggedInShare = `{"driver": "vhost-user-fs-pci", "bus": "share-port", "chardev": "share", "tag": "share"}`
)

// A resumableGuest is a [bareGuest] that runs testdata/tinysupervisor. Like a guest with the image "host", it gets
// `true` from its share. Its memory is a file, which outlasts QEMU.
type resumableGuest struct {
	bareGuest
	// shareDir is in memory too. When a guest flushes its share, virtiofsd flushes the whole file system of that
	// directory, which would take long on a disk.
	shareDir   string
	newCommand func() *exec.Cmd
}

func newResumableGuest(b *testing.B) resumableGuest {
	g := newBareGuest(b)
	g.commitAll()
	memoryDir, err := os.MkdirTemp("/dev/shm", "vivarium-test")
	testenv.Must(b, err)
	b.Cleanup(func() { testenv.Must(b, os.RemoveAll(memoryDir)) })
	g.memoryPath = memoryDir + "/memory"
	shareDir := memoryDir + "/share"

	const fillShare = `for file in /bin/true $(ldd /bin/true | grep -o '/[^ ]*'); do
		install -D "$file" "$0/usr/${file#/usr/}"
	done
	mkdir "$0/workspace"`
	g.succeed(exec.Command("sh", "-ec", fillShare, shareDir))

	devices := slices.Concat(sandboxDevices, []string{
		"-drive", "if=none,id=disk,format=raw,cache=unsafe,file=" + g.root + diskFile,
		"-chardev", "socket,id=share,path=" + g.root + shareSocket,
	})
	newCommand := g.qemuFunc(devices, "supervise=1", assets+"/bin/tinysupervisor")
	return resumableGuest{bareGuest: g, shareDir: shareDir, newCommand: newCommand}
}

// A qemuProcess is the running QEMU of a [resumableGuest].
type qemuProcess struct {
	guest        resumableGuest
	consoleInput io.Writer
	// consoleOutput also has QEMU's own errors.
	consoleOutput *bufio.Scanner
	monitor       *os.File
	messages      *json.Decoder
	kill          func()
}

// serveShare starts the virtiofsd for the next QEMU. The guest may cache the files for ever, which is fastest.
func (g resumableGuest) serveShare() (kill func()) {
	return g.startVirtiofsd(g.root+shareSocket, g.shareDir, "always")
}

// start starts QEMU with some extra arguments. Call [resumableGuest.serveShare] first.
func (g resumableGuest) start(args ...string) *qemuProcess {
	monitor, qemuEnd, err := fds.SocketPair()
	testenv.Must(g, err)
	g.Cleanup(func() { _ = monitor.Close() })
	defer qemuEnd.Close()

	cmd := g.newCommand()
	cmd.Args = append(cmd.Args, args...)
	const firstExtraFD = 3
	chardev := fmt.Sprint("socket,id=monitor,fd=", firstExtraFD+len(cmd.ExtraFiles))
	cmd.ExtraFiles = append(cmd.ExtraFiles, qemuEnd)
	cmd.Args = append(cmd.Args, "-chardev", chardev, "-mon", "chardev=monitor,mode=control")
	consoleInput, err := cmd.StdinPipe()
	testenv.Must(g, err)
	consoleOutput, err := cmd.StdoutPipe()
	testenv.Must(g, err)
	cmd.Stderr = cmd.Stdout

	kill := g.startKillable(cmd)
	// A guest that hangs is killed, which fails whatever is waiting for the guest.
	watchdog := time.AfterFunc(testenv.Timeout(time.Minute), kill)
	g.Cleanup(func() { watchdog.Stop() })

	return &qemuProcess{
		guest:         g,
		consoleInput:  consoleInput,
		consoleOutput: bufio.NewScanner(consoleOutput),
		monitor:       monitor,
		messages:      json.NewDecoder(monitor),
		kill:          kill,
	}
}

// bootAndPause starts a guest on a new disk, with one more device, sends its supervisor the commands, and pauses it.
// Call [resumableGuest.serveShare] first.
func (g resumableGuest) bootAndPause(device string, commands ...string) *qemuProcess {
	g.formatDisk(g.root + diskFile)
	vm := g.start("-device", device)
	vm.setUpMonitor()
	g.awaitReady(vm.consoleOutput)
	vm.send(commands...)
	time.Sleep(200 * time.Millisecond) // The guest finishes any work that it has put off.
	vm.execute("stop", "{}")
	return vm
}

// setUpMonitor makes QEMU accept commands, report a migration's progress, and leave the memory out of a migration.
func (vm *qemuProcess) setUpMonitor() {
	vm.execute("qmp_capabilities", "{}")
	vm.execute("migrate-set-capabilities", `{"capabilities": [
		{"capability": "x-ignore-shared", "state": true}, {"capability": "events", "state": true}]}`)
}

// A monitorMessage is the result of a command of QEMU's monitor, or an event.
type monitorMessage struct {
	Return, Error json.RawMessage
	Data          struct{ Status string }
}

// execute runs a command of QEMU's monitor. arguments is a JSON object.
func (vm *qemuProcess) execute(command, arguments string) {
	_, err := fmt.Fprintf(vm.monitor, `{"execute": %q, "arguments": %s}`, command, arguments)
	testenv.Must(vm.guest, err)
	vm.awaitMessage(func(m monitorMessage) bool { return m.Return != nil })
}

func (vm *qemuProcess) awaitMessage(isWanted func(monitorMessage) bool) {
	for {
		var message monitorMessage
		if err := vm.messages.Decode(&message); err != nil {
			vm.guest.awaitReady(vm.consoleOutput) // This reports QEMU's last words.
			vm.guest.Fatal(err)
		}
		if message.Error != nil || message.Data.Status == "failed" {
			vm.guest.Fatalf("QEMU has failed: %s", message.Error)
		}
		if isWanted(message) {
			return
		}
	}
}

// send gives the guest's supervisor some commands, and waits until they are done.
func (vm *qemuProcess) send(commands ...string) {
	_, err := fmt.Fprintln(vm.consoleInput, strings.Join(commands, " "))
	testenv.Must(vm.guest, err)
	vm.guest.awaitReady(vm.consoleOutput)
}

// saveDevices returns the state of the guest's devices.
func (vm *qemuProcess) saveDevices() []byte {
	socket := vm.guest.root + "/save.sock"
	listener, err := net.Listen("unix", socket)
	testenv.Must(vm.guest, err)
	defer listener.Close()

	vm.execute("migrate", fmt.Sprintf(`{"uri": "unix:%s"}`, socket))
	conn, err := listener.Accept()
	testenv.Must(vm.guest, err)
	defer conn.Close()
	state, err := io.ReadAll(conn)
	testenv.Must(vm.guest, err)
	return state
}

// restoreDevices gives the result of [qemuProcess.saveDevices] to a QEMU that was started with "-incoming defer".
func (vm *qemuProcess) restoreDevices(state []byte) {
	socket := vm.guest.root + "/restore.sock"
	vm.execute("migrate-incoming", fmt.Sprintf(`{"uri": "unix:%s"}`, socket))
	conn, err := net.Dial("unix", socket)
	testenv.Must(vm.guest, err)
	defer conn.Close()
	_, err = conn.Write(state)
	testenv.Must(vm.guest, err)
	vm.awaitMessage(func(m monitorMessage) bool { return m.Data.Status == "completed" })
}

// A memoryPart is a piece of a guest's memory.
type memoryPart struct {
	offset int64
	data   []byte
}

// saveMemory returns the runs of pages in the guest's memory that are not all zeros.
func (g resumableGuest) saveMemory() []memoryPart {
	const pageSize = 4096
	memory, err := os.ReadFile(g.memoryPath)
	testenv.Must(g, err)

	var parts []memoryPart
	zeros := make([]byte, pageSize)
	for start := 0; start < len(memory); {
		end := start
		for end < len(memory) && !bytes.Equal(memory[end:end+pageSize], zeros) {
			end += pageSize
		}
		if end > start {
			parts = append(parts, memoryPart{offset: int64(start), data: bytes.Clone(memory[start:end])})
		}
		start = end + pageSize
	}
	return parts
}

// writeMemory copies the result of [resumableGuest.saveMemory] into the file for a guest's memory.
func writeMemory(memory *os.File, parts []memoryPart) error {
	for _, part := range parts {
		if _, err := memory.WriteAt(part.data, part.offset); err != nil {
			return err
		}
	}
	return nil
}

// clearMemory frees all of the guest's memory, and returns the open file.
func (g resumableGuest) clearMemory() *os.File {
	memory, err := os.Create(g.memoryPath)
	testenv.Must(g, err)
	testenv.Must(g, memory.Truncate(bareMemoryMiB<<20))
	return memory
}
