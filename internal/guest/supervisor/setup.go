package supervisor

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// setUp turns the freshly booted guest into one particular sandbox. If any step fails, the whole setup fails, and the
// host then runs no command. setup.Root describes the guest's container image, and is nil for any other image.
func (s *supervisor) setUp(setup *proto.Setup) error {
	if setup.Version != proto.Version {
		return errors.New("vivarium and vivarium-guest are of different versions: install both again")
	}
	s.launcher.Env = setup.Env
	if setup.Root != nil {
		s.launcher.Account = setup.Root.Account
	}
	setClock(setup.Time, 0) // A tolerance of zero corrects any difference.
	unix.Umask(0o022)

	setUpGuest := s.setUpVM
	if pid1.InContainer {
		setUpGuest = s.setUpContainer
	}
	if err := setUpGuest(setup); err != nil {
		return err
	}

	go s.serveGateway()
	log.Printf("%s is ready", setup.Hostname)
	return nil
}

// prepareVM does the steps of a VM's setup that are the same in every sandbox. It runs before the supervisor greets the
// host, so a guest that starts from a snapshot has done them already.
func (s *supervisor) prepareVM() error {
	// Package json is slow the first time that it sees a type, because it builds a cache for the type. Decode and encode a
	// dummy message now, so that the host's first requests do not wait for those caches.
	const sample = `{"setup":{"system":[{}],"files":[{}],"link":{},"root":{"account":{}}},"change":{},"exec":{}}`
	_ = json.Unmarshal([]byte(sample), &proto.Request{})
	_, _ = json.Marshal(proto.Reply{})

	return errors.Join(raiseFileLimit(), raiseWatchLimits(), s.openLoopback())
}

// setUpVM is the part of [supervisor.setUp] for a VM.
func (s *supervisor) setUpVM(setup *proto.Setup) error {
	if err := reseed(setup.Seed); err != nil {
		return err
	}
	if err := unix.Sethostname([]byte(setup.Hostname)); err != nil {
		return err
	}

	if err := s.modules.root.Wait(); err != nil {
		return err
	}
	if err := mountDisk(setup.DiskIsNew); err != nil {
		return err
	}
	if err := enableSwap(setup.Swap); err != nil {
		return err
	}
	if s.isPID1 { // Otherwise NixOS has already set up the root.
		if err := switchRoot(setup.Root); err != nil {
			return err
		}
	}
	if lacksVirtiofs := hasKernelFlag(proto.FilesFlag); lacksVirtiofs {
		var err error
		s.fileRelayPID, err = s.startFileRelay()
		if err != nil {
			return err
		}
	}

	if err := s.populateRoot(setup); err != nil {
		return err
	}

	if err := s.modules.rest.Wait(); err != nil {
		return err
	}
	if len(setup.Firewall) == 0 {
		return errors.New("the host has sent no firewall rules")
	}
	if err := loadFirewall(setup.Firewall); err != nil {
		return err
	}
	return s.configureNetwork(setup.Link)
}

// reseed makes the kernel's random numbers depend on a seed from the host.
func reseed(seed []byte) error {
	random, err := os.OpenFile("/dev/urandom", os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer random.Close()

	info := randPoolInfo(seed)
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, random.Fd(), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&info[0])))
	if errno != 0 {
		return fmt.Errorf("seeding random numbers: %w", errno)
	}
	return unix.IoctlSetInt(int(random.Fd()), unix.RNDRESEEDCRNG, 0)
}

// randPoolInfo encodes a seed as the kernel's struct rand_pool_info: the bits of entropy, the size, and the bytes.
func randPoolInfo(seed []byte) []byte {
	info := binary.NativeEndian.AppendUint32(nil, uint32(8*len(seed)))
	info = binary.NativeEndian.AppendUint32(info, uint32(len(seed)))
	return append(info, seed...)
}

// raiseFileLimit raises the limit on open files. It must use syscall.Setrlimit: if the limit is set with a raw system
// call, Go does not notice, and restores the original limit in each child process.
func raiseFileLimit() error {
	return syscall.Setrlimit(unix.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 1 << 16, Max: 1 << 19})
}

// raiseWatchLimits allows enough inotify watches for an editor or a Kind cluster.
func raiseWatchLimits() error {
	return errors.Join(
		os.WriteFile("/proc/sys/fs/inotify/max_user_watches", []byte("524288"), 0),
		os.WriteFile("/proc/sys/fs/inotify/max_user_instances", []byte("1024"), 0),
	)
}

// populateRoot mounts the system's directories, writes the files of setup.Files, and creates the user's home.
func (s *supervisor) populateRoot(setup *proto.Setup) error {
	if err := mountAll(setup.System); err != nil {
		return err
	}
	if err := writeFiles(setup.Files); err != nil {
		return err
	}
	if err := os.MkdirAll(proto.HomeDir, 0o755); err != nil {
		return err
	}
	if err := pid1.Chown(proto.HomeDir, proto.UserID); err != nil {
		return err
	}
	if setup.Root == nil {
		return nil
	}
	return s.adaptImage(setup.Root)
}

// loadFirewall replaces the firewall rules with those of a netlink batch. An empty batch leaves the rules as they are.
func loadFirewall(batch []byte) error {
	if len(batch) == 0 {
		return nil
	}
	if err := pid1.SendToNetfilter(batch); err != nil {
		return fmt.Errorf("loading the firewall rules: %w", err)
	}
	return nil
}

// change applies the settings that can change while the guest runs.
func (s *supervisor) change(change *proto.Change) error {
	setClock(change.Time, clockTolerance)

	// A container's root is read-only, and must be writable while the shares' mount points are created. The host sends the
	// shares before it runs any command, so no command sees the root writable.
	needsWritableRoot := pid1.InContainer && len(change.Shares) > 0
	var errs []error
	if needsWritableRoot {
		errs = append(errs, remountWritable("/"), s.image.makeParentsWritable(change.Files, change.Shares))
	}
	errs = append(errs,
		loadFirewall(change.Firewall),
		writeFiles(change.Files),
		mountAll(change.Shares),
	)
	if needsWritableRoot {
		errs = append(errs, remountReadOnly("/"))
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}

	for _, daemon := range change.Daemons {
		if err := s.startDaemon(daemon); err != nil {
			return err
		}
	}
	return nil
}
