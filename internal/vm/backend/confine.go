package backend

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"

	"github.com/landlock-lsm/go-landlock/landlock"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/failpoint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/sys/reexec"
)

// A Confinement restricts a hypervisor process. If the host has Landlock, the process can read the system's software
// and use the files that it inherits, and nothing else: it has no home directory, no network, and no way to signal
// another process.
type Confinement struct {
	// CPUs lists the host CPUs that the process may run on. If it is empty, the process may use any CPU.
	CPUs []int
	// Read lists further directories that the process may read.
	Read []string
	// Write, if it is not empty, is a directory in which the process may do anything.
	Write string
	// Profile names the AppArmor profile under which the process runs, if that profile is loaded.
	Profile string
}

// Command returns a command that runs a binary under this confinement. The command starts as a helper process of
// vivarium, which confines itself and then executes the binary.
func (c Confinement) Command(binary string, args ...string) *exec.Cmd {
	encoded, _ := json.Marshal(c) // Marshalling strings and integers cannot fail.
	return confinedHelper.Command(append([]string{string(encoded), binary}, args...)...)
}

// confinedHelper is the helper process of [Confinement.Command]. Its arguments are a Confinement in JSON, and then the
// command to run.
var confinedHelper = reexec.Register("vivarium-vmm", func(args []string) error {
	var c Confinement
	if err := json.Unmarshal([]byte(args[0]), &c); err != nil {
		return err
	}
	return c.exec(args[1:])
})

// exec confines the current process, and replaces it with the command in args. It returns only if that fails.
func (c Confinement) exec(args []string) error {
	binary := hostfs.Resolve(args[0])
	rules := append(c.pathRules(binary), inheritedFileRules()...)

	// CPU affinity and the AppArmor profile are settings of a thread, so the thread that sets them must be the thread that
	// calls exec.
	runtime.LockOSThread()
	if len(c.CPUs) > 0 {
		if err := hostinfo.Pin(c.CPUs); err != nil {
			return fmt.Errorf("pinning the hypervisor: %w", err)
		}
	}
	if c.Profile != "" {
		// The profile is optional, and this write fails if it is not loaded.
		_ = os.WriteFile("/proc/thread-self/attr/apparmor/exec", []byte("exec "+c.Profile), 0)
	}
	if !failpoint.Unconfined(args[0]) { // Unconfined can be true only in a build for tests.
		if err := landlock.V11.BestEffort().Restrict(rules...); err != nil {
			return fmt.Errorf("confining the hypervisor: %w", err)
		}
	}

	err := syscall.Exec(binary, args, os.Environ())
	return fmt.Errorf("running %s: %w", binary, err)
}

// pathRules returns the Landlock rules for the system's software, for the installation that binary belongs to,
// for a few devices, and for c.Read and c.Write.
func (c Confinement) pathRules(binary string) []landlock.Rule {
	binDir := filepath.Dir(binary)
	software := []string{"/usr", "/bin", "/lib", "/lib64", "/nix/store", "/sys/devices/system", "/sys/kernel/mm", binDir}
	installPrefix := filepath.Dir(binDir)
	for _, subdir := range []string{"lib", "lib64", "libexec", "share/qemu", "share/seabios"} {
		software = append(software, filepath.Join(installPrefix, subdir))
	}

	rules := []landlock.Rule{
		landlock.RODirs(append(software, c.Read...)...).IgnoreIfMissing(),
		landlock.ROFiles("/etc/ld.so.cache", "/dev/urandom", "/proc/cpuinfo", "/proc/meminfo").IgnoreIfMissing(),
		landlock.RWFiles("/dev/null", "/dev/kvm").WithIoctlDev().IgnoreIfMissing(),
	}
	if c.Write != "" {
		rules = append(rules, landlock.RWDirs(c.Write).WithResolveUnix())
	}
	return rules
}

// inheritedFileRules returns a Landlock rule for each regular file that the process inherited, with the access that its
// descriptor has. The hypervisor opens the kernel and the disks again by their paths in /proc/self/fd, and Landlock
// checks those opens like any other.
func inheritedFileRules() []landlock.Rule {
	var rules []landlock.Rule
	for fd := 3; ; fd++ {
		var stat unix.Stat_t
		if err := unix.Fstat(fd, &stat); err != nil {
			return rules // Inherited descriptors are consecutive, so there are no more.
		}

		path := fmt.Sprintf("/proc/self/fd/%d", fd)
		target, _ := os.Readlink(path)
		isRegular := stat.Mode&unix.S_IFMT == unix.S_IFREG
		isMemfd := strings.HasPrefix(target, "/memfd:") // A memfd needs no rule, and Landlock would refuse one.
		if !isRegular || isMemfd {
			continue
		}

		flags, _ := unix.FcntlInt(uintptr(fd), unix.F_GETFL, 0)
		if flags&unix.O_ACCMODE == unix.O_RDONLY {
			rules = append(rules, landlock.ROFiles(path))
		} else {
			rules = append(rules, landlock.RWFiles(path))
		}
	}
}
