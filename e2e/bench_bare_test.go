//go:build vm

package e2e

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/image/initramfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
	"github.com/vivarium-sandbox/vivarium/internal/vm/backend"
	"github.com/vivarium-sandbox/vivarium/internal/vm/guestconfig"
	"github.com/vivarium-sandbox/vivarium/internal/vm/qemu"
)

// This file measures bare QEMU, which shows how quick and how small any guest with vivarium's kernel can be.

// sandboxDevices are QEMU's arguments for devices like a sandbox's, except its file system, which needs a server. The
// caller must add a block device named "disk". As in an emulated sandbox, event indexes are off, so that a lost
// notification cannot hang the guest.
var sandboxDevices = strings.Fields(`
	-global virtio-device.event_idx=off
	-device virtio-serial-pci,max_ports=2,disable-legacy=on
	-device virtio-blk-pci,drive=disk,num-queues=1,disable-legacy=on
	-device virtio-net-pci,disable-legacy=on,romfile=
	-device virtio-balloon-pci,free-page-reporting=on,disable-legacy=on`)

const bareMemoryMiB = 1024

// A bareGuest has the kernel and the machine type of a project's sandbox, and the init in testdata/bareinit.c.
type bareGuest struct {
	*project
	sandbox *config.Sandbox
	boot    backend.Boot
	// memoryPath names the file that holds the guest's memory. If it is empty, QEMU makes its own.
	memoryPath string
}

func newBareGuest(b *testing.B) bareGuest {
	g := bareGuest{project: benchProject(b, `image = "host"`)}
	b.Setenv("XDG_CACHE_HOME", assets+"/xdg")
	b.Setenv("VIVARIUM_ACCEL", string(accel))
	file, err := config.Load(g.dir+"/vivarium.hcl", config.Options{})
	testenv.Must(b, err)
	g.sandbox = file.Sandboxes[0]
	testenv.Must(b, qemu.Backend{}.Complete(b.Context(), &g.boot, g.sandbox, func(string) {}))
	g.succeed(exec.Command("gcc", "-static", "-O", "-s", "-o", g.root+"/init", "testdata/bareinit.c"))
	return g
}

// qemuFunc returns a function that makes a command for QEMU. If there are devices, the initramfs has the kernel modules
// that a sandbox needs, and any extra files.
func (g bareGuest) qemuFunc(devices []string, kernelParameters string, extraFiles ...string) func() *exec.Cmd {
	args, cmdline := qemu.MachineArgs(accel, 2, bareMemoryMiB, g.memoryPath)
	var modules [][]string
	if devices != nil {
		modules = append(slices.Clone(g.boot.Modules), extraFiles)
	}
	initrd, err := initramfs.Build(g.root+"/init", modules)
	testenv.Must(g, err)
	g.Cleanup(func() { _ = initrd.Close() })

	args = slices.Concat(args, devices, []string{
		"-serial", "stdio", "-kernel", g.boot.Kernel, "-initrd", "/proc/self/fd/3",
		"-append", fmt.Sprint(cmdline, " ", initramfs.Cmdline, " ", kernelParameters),
	})
	return func() *exec.Cmd {
		cmd := exec.Command(g.boot.QEMU, args...)
		cmd.ExtraFiles = []*os.File{initrd}
		return cmd
	}
}

// startUntilReady starts a QEMU whose guest has the parameter "stay=1", and returns when the guest is ready.
func (g bareGuest) startUntilReady(cmd *exec.Cmd) (kill func()) {
	console, err := cmd.StdoutPipe()
	testenv.Must(g, err)
	kill = g.startKillable(cmd)
	g.awaitReady(bufio.NewScanner(console))
	return kill
}

// awaitReady reads a guest's console up to the next line that says "ready".
func (g bareGuest) awaitReady(console *bufio.Scanner) {
	var output string
	for console.Scan() {
		if strings.TrimSpace(console.Text()) == "ready" {
			return
		}
		output += console.Text() + "\n"
	}
	g.Fatalf("QEMU has ended before its guest was ready:\n%s", output)
}

// formatDisk makes a new disk at path, which holds only the sandbox's firewall rules and the host's ld.so.cache.
func (g bareGuest) formatDisk(path string) {
	rules, err := guestconfig.Firewall(g.sandbox)
	testenv.Must(g, err)
	linkerCache, err := os.ReadFile("/etc/ld.so.cache")
	testenv.Must(g, err)
	files := g.root + "/on-disk"
	testenv.WriteFiles(g, files, map[string]string{"firewall": string(rules), "ld.so.cache": string(linkerCache)})
	g.succeed(exec.Command(testenv.Binary("mkfs.ext4"), "-qF", "-O", "^has_journal", "-d", files, path, "1G"))
}

// BenchmarkColdRun compares a cold `vivarium run` with bare QEMU that has no devices.
func BenchmarkColdRun(b *testing.B) {
	g := newBareGuest(b)
	compare(b, g.project, 15, g.commandFunc("run", "--cold", "--", "true"), g.qemuFunc(nil, ""))
}

// BenchmarkLimitOfIdleMemory measures the memory of 20 idle bare guests, as BenchmarkIdle does for sandboxes.
func BenchmarkLimitOfIdleMemory(b *testing.B) {
	g := newBareGuest(b)
	newCommand := g.qemuFunc(slices.Concat([]string{"-blockdev", "null-co,node-name=disk"}, sandboxDevices), "stay=1")
	for range scaled(20) {
		g.startUntilReady(newCommand())
	}
	b.ReportMetric(memoryInUse(g.project).all, "MB")
	b.ReportMetric(0, "ns/op")
}
