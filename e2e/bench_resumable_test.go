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
	"testing"

	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// This file has a bare guest that can be paused, saved and restored. bench_limits_test.go measures it.

const (
	// shareSocket is the path of virtiofsd's socket, below the project's root.
	shareSocket = "/share.sock"
	// shareDevice is the guest's shared file system, for QEMU's -device or device_add.
	shareDevice = `{"driver": "vhost-user-fs-pci", "bus": "share-port", "chardev": "share", "tag": "share"}`
)

// A resumableGuest is a [bareGuest] that runs testdata/tinysupervisor, and has its own copy of `true`.
// Its memory is a file, which outlasts QEMU.
type resumableGuest struct {
	bareGuest
	newCommand func() *exec.Cmd
}

func newResumableGuest(b *testing.B) resumableGuest {
	g := newBareGuest(b)
	memoryDir, err := os.MkdirTemp("/dev/shm", "vivarium-test")
	testenv.Must(b, err)
	b.Cleanup(func() { testenv.Must(b, os.RemoveAll(memoryDir)) })
	g.memoryPath = memoryDir + "/memory"

	files := g.root + "/on-disk"
	g.succeed(exec.Command("go", "build", "-buildvcs=false", "-o", files+"/", "./testdata/tinysupervisor"))
	const copyTrue = `for file in /bin/true $(ldd /bin/true | grep -o '/[^ ]*'); do
		install -D "$file" "$0/usr/${file#/usr/}"
	done`
	g.succeed(exec.Command("sh", "-ec", copyTrue, files))
	disk := g.root + "/disk.img"
	g.formatDisk(disk)

	devices := slices.Concat(sandboxDevices, []string{
		"-drive", "if=none,id=disk,format=raw,cache=unsafe,file=" + disk,
		"-chardev", "socket,id=monitor,fd=4", "-mon", "chardev=monitor,mode=control",
		"-chardev", "socket,id=share,path=" + g.root + shareSocket, "-device", "pcie-root-port,chassis=1,id=share-port",
	})
	return resumableGuest{bareGuest: g, newCommand: g.qemuFunc(devices, "supervise=1")}
}

// A bareVM is the running QEMU of a [resumableGuest].
type bareVM struct {
	guest    resumableGuest
	keyboard io.Writer
	console  *bufio.Scanner
	monitor  *os.File
	messages *json.Decoder
	kill     func()
}

// serveShare starts the virtiofsd for the next QEMU.
func (g resumableGuest) serveShare() (kill func()) {
	return g.startVirtiofsd(g.root+shareSocket, g.dir)
}

// start starts QEMU with some extra arguments. Call [resumableGuest.serveShare] first.
func (g resumableGuest) start(args ...string) *bareVM {
	monitor, qemuEnd, err := fds.SocketPair()
	testenv.Must(g, err)
	g.Cleanup(func() { _ = monitor.Close() })
	defer qemuEnd.Close()

	cmd := g.newCommand()
	cmd.Args = append(cmd.Args, args...)
	cmd.ExtraFiles = append(cmd.ExtraFiles, qemuEnd)
	keyboard, err := cmd.StdinPipe()
	testenv.Must(g, err)
	console, err := cmd.StdoutPipe()
	testenv.Must(g, err)

	return &bareVM{
		guest:    g,
		keyboard: keyboard,
		console:  bufio.NewScanner(console),
		monitor:  monitor,
		messages: json.NewDecoder(monitor),
		kill:     g.startKillable(cmd),
	}
}

// bootAndPause returns a guest that has run `true` a few times, and is paused.
func (g resumableGuest) bootAndPause(mountsShare bool) *bareVM {
	g.serveShare()
	var vm *bareVM
	if mountsShare {
		vm = g.start("-device", shareDevice)
	} else {
		vm = g.start()
	}
	vm.setUpMonitor()
	g.awaitReady(vm.console)

	if mountsShare {
		vm.resumeAndSend("mount")
	}
	for range 3 {
		vm.resumeAndSend("run")
	}
	vm.execute("stop", "{}")
	return vm
}

// setUpMonitor makes QEMU accept commands, report a migration's progress, and leave the memory out of a migration.
func (vm *bareVM) setUpMonitor() {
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
func (vm *bareVM) execute(command, arguments string) {
	_, err := fmt.Fprintf(vm.monitor, `{"execute": %q, "arguments": %s}`, command, arguments)
	testenv.Must(vm.guest, err)
	vm.awaitMessage(func(m monitorMessage) bool { return m.Return != nil })
}

func (vm *bareVM) awaitMessage(isWanted func(monitorMessage) bool) {
	for {
		var message monitorMessage
		testenv.Must(vm.guest, vm.messages.Decode(&message))
		if message.Error != nil || message.Data.Status == "failed" {
			vm.guest.Fatalf("QEMU has failed: %s", message.Error)
		}
		if isWanted(message) {
			return
		}
	}
}

// resumeAndSend resumes the guest, sends its supervisor a line, and waits until `true` has run.
func (vm *bareVM) resumeAndSend(line string) {
	vm.execute("cont", "{}")
	_, err := fmt.Fprintln(vm.keyboard, line)
	testenv.Must(vm.guest, err)
	vm.guest.awaitReady(vm.console)
}

// saveDevices returns the state of the guest's devices.
func (vm *bareVM) saveDevices() []byte {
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

// restoreDevices gives the result of [bareVM.saveDevices] to a QEMU that was started with "-incoming defer".
func (vm *bareVM) restoreDevices(state []byte) {
	socket := vm.guest.root + "/restore.sock"
	vm.execute("migrate-incoming", fmt.Sprintf(`{"uri": "unix:%s"}`, socket))
	conn, err := net.Dial("unix", socket)
	testenv.Must(vm.guest, err)
	defer conn.Close()
	_, err = conn.Write(state)
	testenv.Must(vm.guest, err)
	vm.awaitMessage(func(m monitorMessage) bool { return m.Data.Status == "completed" })
}

// saveMemory returns the parts of the guest's memory that are not all zeros, by their offsets.
func (g resumableGuest) saveMemory() map[int64][]byte {
	const partSize = 16 << 10
	memory, err := os.ReadFile(g.memoryPath)
	testenv.Must(g, err)

	parts := map[int64][]byte{}
	zeros := make([]byte, partSize)
	for offset := 0; offset < len(memory); offset += partSize {
		if part := memory[offset : offset+partSize]; !bytes.Equal(part, zeros) {
			parts[int64(offset)] = bytes.Clone(part)
		}
	}
	return parts
}

// clearMemory frees all of the guest's memory, and returns the open file.
func (g resumableGuest) clearMemory() *os.File {
	memory, err := os.Create(g.memoryPath)
	testenv.Must(g, err)
	testenv.Must(g, memory.Truncate(bareMemoryMiB<<20))
	return memory
}
