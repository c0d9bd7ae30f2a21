package qemu

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
	"github.com/vivarium-sandbox/vivarium/internal/vm/backend"
)

// This file saves and restores the state of a guest's devices, using QEMU's migration.
// A vhost-user-fs device cannot be migrated, so it is plugged in after the state has been restored.

// filesPort is the ID of the PCIe port into which the vhost-user-fs device is plugged.
const filesPort = "files-port"

// cpuDescription matches the lines of /proc/cpuinfo that do not change while the host runs, on x86_64 and on arm64.
var cpuDescription = lazy.Regexp(
	`(?m)^(vendor_id|cpu family|model|model name|stepping|microcode|flags|Features|CPU \w+)\s*:.*`)

// Key implements [backend.Snapshotter]. The key covers the host's CPU and kernel, QEMU, and QEMU's arguments.
func (Backend) Key(spec backend.Spec) (string, error) {
	qemuKey, err := hostfs.FileKey(spec.Boot.QEMU)
	if err != nil {
		return "", err
	}

	// The guest cannot see how the host caches and stores the disk, so those settings are left out of the key.
	spec.Scratch = false
	spec.BaseDisk = nil
	// The arguments name files only by the numbers that they will have in QEMU, so no file needs to be open.
	args := strings.Join(newCommandLine(spec, childFiles{}).args, "\x00")
	// The value of the kernel parameter tsc_early_khz is left out too. It is measured, and differs a little each time.
	args = strings.Replace(args, fmt.Sprint("=", counterKHz()), "", 1)

	return hostfs.Key(append(describeCPU(), qemuKey, hostinfo.KernelRelease(), args)...), nil
}

// describeCPU returns the lines of /proc/cpuinfo that identify the host's CPUs, sorted and without duplicates.
func describeCPU() []string {
	cpuinfo, _ := os.ReadFile("/proc/cpuinfo")
	lines := cpuDescription().FindAllString(string(cpuinfo), -1)
	slices.Sort(lines)
	return slices.Compact(lines)
}

// migrate runs a QMP command that moves the device state through a socket, and waits for the migration to end.
// transfer is called to read or write the state at the other end of the socket.
func (vm *vm) migrate(command string, transfer func(*os.File) error) error {
	hostEnd, qemuEnd, err := fds.SocketPair()
	if err != nil {
		return err
	}
	defer hostEnd.Close()
	_ = hostEnd.SetDeadline(time.Now().Add(monitorTimeout)) // This cannot fail for a socket.

	err = vm.prepareMigration(qemuEnd)
	// Close this process's copy of QEMU's end, so that a read of hostEnd ends when QEMU closes its copy.
	if err := errors.Join(err, qemuEnd.Close()); err != nil {
		return err
	}

	if err := vm.monitor.execute(command, `{"uri":"fd:state"}`); err != nil {
		return err
	}
	if err := transfer(hostEnd); err != nil {
		return err
	}

	status := <-vm.monitor.migrated
	if status != "completed" {
		return errors.New("QEMU's migration has failed")
	}
	return nil
}

// prepareMigration tells QEMU to leave the shared memory out of a migration and to report the migration's status.
// It then passes socket to QEMU under the name "state".
func (vm *vm) prepareMigration(socket *os.File) error {
	const capabilities = `{"capabilities":[` +
		`{"capability":"x-ignore-shared","state":true},{"capability":"events","state":true}]}`
	if err := vm.monitor.execute("migrate-set-capabilities", capabilities); err != nil {
		return err
	}
	return vm.monitor.execute("getfd", `{"fdname":"state"}`, socket)
}

// Save implements [backend.Saver].
func (vm *vm) Save() ([]byte, error) {
	if err := vm.monitor.execute("stop", "{}"); err != nil {
		return nil, err
	}

	var state []byte
	err := vm.migrate("migrate", func(socket *os.File) error {
		var err error
		state, err = io.ReadAll(socket)
		return err
	})
	return state, err
}

// Restore implements [backend.Saver].
func (vm *vm) Restore(state []byte) error {
	err := vm.migrate("migrate-incoming", func(socket *os.File) error {
		_, err := socket.Write(state)
		return err
	})
	if err != nil {
		return err
	}

	device := fmt.Sprintf(`{"driver":"vhost-user-fs-pci","bus":%q,"chardev":"files","queue-size":%d,"tag":%q}`,
		filesPort, filesQueueSize, proto.FilesTag)
	if err := vm.monitor.execute("device_add", device); err != nil {
		return err
	}
	return vm.Resume()
}
