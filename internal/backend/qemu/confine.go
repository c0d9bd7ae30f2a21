package qemu

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/landlock-lsm/go-landlock/landlock"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/fault"
	"github.com/vivarium-sandbox/vivarium/internal/helper"
	"github.com/vivarium-sandbox/vivarium/internal/host"
)

var confinedHelper = helper.Register("vivarium-qemu", execConfined)

// execConfined becomes the program in args[0], on the CPUs that args[1] lists, if any. Where the host has Landlock, that
// program can then read the system's software, use the files it was handed, and
// nothing else: no home folder, no network, no signal to another process.
func execConfined(args []string) error {
	program := host.Resolve(args[0])
	prefix := filepath.Dir(filepath.Dir(program))
	software := []string{"/usr", "/bin", "/lib", "/lib64", "/nix/store", "/sys/devices/system", "/sys/kernel/mm", filepath.Dir(program)}
	for _, part := range []string{"lib", "lib64", "libexec", "share/qemu", "share/seabios"} {
		software = append(software, filepath.Join(prefix, part))
	}
	rules := []landlock.Rule{
		landlock.RODirs(software...).IgnoreIfMissing(),
		landlock.ROFiles("/etc/ld.so.cache", "/dev/urandom", "/proc/cpuinfo", "/proc/meminfo").IgnoreIfMissing(),
		landlock.RWFiles("/dev/null", "/dev/kvm").WithIoctlDev().IgnoreIfMissing(),
	}
	// QEMU opens the kernel and the disks anew, through their descriptors.
	for fd := 3; ; fd++ {
		var stat unix.Stat_t
		if unix.Fstat(fd, &stat) != nil {
			break
		}
		// Files in memory need no rule, and can have none.
		path := fmt.Sprintf("/proc/self/fd/%d", fd)
		if target, _ := os.Readlink(path); stat.Mode&unix.S_IFMT != unix.S_IFREG || strings.HasPrefix(target, "/memfd:") {
			continue
		}
		if flags, _ := unix.FcntlInt(uintptr(fd), unix.F_GETFL, 0); flags&unix.O_ACCMODE == unix.O_RDONLY {
			rules = append(rules, landlock.ROFiles(path))
		} else {
			rules = append(rules, landlock.RWFiles(path))
		}
	}
	runtime.LockOSThread() // what follows are settings of the thread
	var pinned unix.CPUSet
	for word := range strings.FieldsSeq(args[1]) {
		cpu, _ := strconv.Atoi(word)
		pinned.Set(cpu)
	}
	if args = slices.Delete(args, 1, 2); pinned.Count() > 0 {
		if err := unix.SchedSetaffinity(0, &pinned); err != nil {
			return fmt.Errorf("pinning QEMU: %w", err)
		}
	}
	// This fails unless the generated profile is loaded.
	_ = os.WriteFile("/proc/thread-self/attr/apparmor/exec", []byte("exec vivarium-qemu"), 0)
	if !fault.Unconfined() {
		if err := landlock.V11.BestEffort().Restrict(rules...); err != nil {
			return fmt.Errorf("confining QEMU: %w", err)
		}
	}
	return fmt.Errorf("running %s: %w", program, syscall.Exec(program, args, os.Environ()))
}
