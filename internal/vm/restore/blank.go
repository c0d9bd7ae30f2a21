package restore

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"os"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/procgroup"
	"github.com/vivarium-sandbox/vivarium/internal/vm/backend"
	"github.com/vivarium-sandbox/vivarium/internal/vm/instance"
	"github.com/vivarium-sandbox/vivarium/internal/vm/spec"
)

// snapshotBlankGuest boots a blank guest, and then saves it. A blank guest has the hardware that vm describes, but none
// of the sandbox's files, settings or network. snapshotBlankGuest returns the state of the guest's devices, and leaves
// the guest's memory in the given file.
func snapshotBlankGuest(ctx context.Context, s *spec.Resolved, vm backend.Spec, memory *os.File) ([]byte, error) {
	blank, err := instance.New(rand.Text()) // The text marks the guest's processes, and only needs to be unique.
	if err != nil {
		return nil, err
	}
	stopWatching := context.AfterFunc(ctx, func() { blank.End(context.Cause(ctx)) })
	defer stopWatching()

	var devices fds.Files
	defer devices.Close()
	vm.RAM = memory
	deviceState, err := bootAndSave(blank, s, vm, &devices)
	if err != nil {
		blank.End(err)
		return nil, tearDown(blank) // This returns err, unless something else ended the guest first.
	}

	blank.End(instance.ErrStopped)
	_ = tearDown(blank) // the snapshot is good, however the hypervisor ends after saving it
	return deviceState, nil
}

// bootAndSave boots the blank guest, and returns the state of its devices. It adds the files that it opens to devices,
// which the caller must close. Those files must stay open for as long as the guest runs.
func bootAndSave(blank *instance.Instance, s *spec.Resolved, vm backend.Spec, devices *fds.Files) ([]byte, error) {
	vm, err := withBlankDevices(vm, devices)
	if err := blank.Check(err); err != nil {
		return nil, err
	}
	if err := blank.Check(blank.Start(s.Backend(), vm)); err != nil {
		return nil, err
	}
	err = blank.WithTimeout(func() error { return blank.Connect(proto.Greeting) })
	if err := blank.Check(err); err != nil {
		return nil, err
	}

	// Save takes no context, so closing the VM is the only way to interrupt it.
	stopWatching := context.AfterFunc(blank.Context(), blank.VM.Close)
	defer stopWatching()
	return blank.VM.(backend.Saver).Save() // [Supported] has checked that the backend's guests are Savers.
}

// withBlankDevices returns vm without its shares and console, and with an empty disk and an unconnected network in
// place of the sandbox's. It adds the files that it opens to devices.
func withBlankDevices(vm backend.Spec, devices *fds.Files) (backend.Spec, error) {
	vm.Files = nil
	vm.Console = io.Discard

	emptyDisk, err := devices.Add(fds.MemoryFile("disk"))
	if err != nil {
		return vm, err
	}
	if err := emptyDisk.Truncate(int64(vm.DiskSize)); err != nil {
		return vm, err
	}
	vm.Disk = emptyDisk
	vm.BaseDisk = nil

	if vm.Network == nil {
		return vm, nil
	}
	unreadEnd, guestEnd, err := fds.SocketPair()
	if err != nil {
		return vm, err
	}
	*devices = append(*devices, unreadEnd, guestEnd)
	vm.Network = guestEnd
	return vm, nil
}

// tearDown kills a blank guest, and returns why the guest ended. The guest has no data to keep, so it needs no clean
// shutdown.
func tearDown(blank *instance.Instance) error {
	var exited []*procgroup.Member
	if context.Cause(blank.Context()) == instance.ErrProcessExited {
		exited = blank.Procs.Ended()
	}
	killErr := blank.Procs.Kill(0)
	blank.Close()
	return errors.Join(blank.Failure(exited), killErr)
}
