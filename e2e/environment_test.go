//go:build vm

package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/image/kernel"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
	"github.com/vivarium-sandbox/vivarium/internal/vm/qemu"
)

// This file prepares the machine for the tests that boot guests.

// accel is the accelerator of the tests' guests: KVM where it works, and otherwise emulation. VIVARIUM_ACCEL overrides
// the choice.
var accel qemu.Accel

func init() {
	beforeSealing = func() {
		// The tests start again in their own namespaces (see testenv.Seal), and inherit the choice from this variable.
		testenv.ExitOnError(os.Setenv("VIVARIUM_ACCEL", string(prepareFirstBoot())))
		goCommand("build", "-tags", "faults", "-o", ".cache/faults/", "./cmd/...")
		goCommand("test", "-c", "-o", ".cache/bin/share.test", "./internal/workspace/fileserver")
		goCommand("build", "-ldflags=-s", "-o", ".cache/bin/", "./e2e/testdata/tinysupervisor")
		goCommand("mod", "vendor", "-o", ".cache/vendored")
		build("make", "install", "PREFIX="+repository+"/.cache/installed")
	}
	afterSealing = func() {
		accel = qemu.Accel(os.Getenv("VIVARIUM_ACCEL"))
		testenv.AddTopDirectory("/nix")
		describeBeforeTimeout()
	}
}

// prepareFirstBoot does what a user's first boot does: it gets a kernel, and finds out whether KVM works.
// The results go into a cache directory, and each project gets a copy of that directory.
func prepareFirstBoot() qemu.Accel {
	ctx, progress := context.Background(), func(line string) { fmt.Println(line) }
	cache := repository + "/.cache/xdg"
	testenv.ExitOnError(os.MkdirAll(cache, 0o755))
	testenv.ExitOnError(os.Setenv("XDG_CACHE_HOME", cache))
	defer os.Unsetenv("XDG_CACHE_HOME") // Go's own cache must not land there

	k, err := kernel.Get(ctx, progress)
	testenv.ExitOnError(err)
	image, err := kernel.Loadable(ctx, k.Image)
	testenv.ExitOnError(err)
	program, err := qemu.Find()
	testenv.ExitOnError(err)
	choice, err := qemu.Prober{Program: program, Kernel: image, Progress: progress}.Choose(ctx)
	testenv.ExitOnError(err)
	if choice.Why != "" {
		progress("The tests use software emulation, as " + choice.Why)
	}
	if choice.Accel == qemu.TCG {
		_, err = kernel.Uncompressed(ctx, image)
		testenv.ExitOnError(err)
	}
	return choice.Accel
}

// openToEveryone lets the unprivileged user open a device until the test ends, as a distribution's udev rules and
// groups would. Only the tests' own mount namespace sees the change. It does nothing unless root runs the tests.
func openToEveryone(t testing.TB, device string) {
	if os.Getuid() != 0 {
		return
	}
	var stat unix.Stat_t
	testenv.Must(t, unix.Stat(device, &stat))
	// The node gets a file system of its own, because many distributions mount /tmp with "nodev".
	dir := t.TempDir()
	testenv.Must(t, unix.Mount("devices", dir, "tmpfs", 0, ""))
	t.Cleanup(func() { testenv.Must(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	node := filepath.Join(dir, filepath.Base(device))
	testenv.Must(t, unix.Mknod(node, unix.S_IFCHR, int(stat.Rdev)))
	testenv.Must(t, os.Chmod(node, 0o666))
	bindUntilEnd(t, node, device)
}

// bindUntilEnd mounts source on target until the test ends.
func bindUntilEnd(t testing.TB, source, target string) {
	testenv.Must(t, unix.Mount(source, target, "", unix.MS_BIND, ""))
	t.Cleanup(func() { testenv.Must(t, unix.Unmount(target, unix.MNT_DETACH)) })
}
