package supervisor

import (
	"fmt"
	"io"
	"os"
	"syscall"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// This file reaches the host's file server from a guest that has no virtiofs. The guest mounts a FUSE file system,
// and a relay passes each request to the host over vsock.

// fileRelayArgument runs the supervisor's binary as the relay, with /dev/fuse as its standard input.
const fileRelayArgument = "--file-relay"

// startFileRelay mounts [proto.FilesDir], and returns the ID of the process that serves the mount.
//
// The relay must be a process of its own. When the supervisor starts a command, Go's scheduler is blocked until the
// kernel has read the command's binary. That read may need the relay, so a relay that ran as a goroutine would
// deadlock.
func (s *supervisor) startFileRelay() (int, error) {
	fd, err := syscall.Open("/dev/fuse", syscall.O_RDWR|syscall.O_CLOEXEC, 0)
	if err != nil {
		return 0, fmt.Errorf("opening /dev/fuse: %w", err)
	}
	defer func() { _ = syscall.Close(fd) }()

	options := fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions,max_read=%d",
		fd, proto.MaxFUSERead)
	if err := pid1.MountAt(proto.FilesTag, proto.FilesDir, "fuse", 0, options); err != nil {
		return 0, err
	}
	relay, err := s.launcher.Reaper.Start([]string{proto.BinDir + "/start", fileRelayArgument}, &syscall.ProcAttr{
		Env:   []string{"LD_LIBRARY_PATH=" + proto.BinDir},
		Files: []uintptr{uintptr(fd), os.Stdout.Fd(), os.Stderr.Fd()},
		Sys:   &syscall.SysProcAttr{Setsid: true},
	})
	return relay.PID, err
}

// relayFiles is the relay's main function.
func relayFiles() error {
	// The guest reads its system's files through the relay. So exempt the relay from the OOM killer.
	_ = os.WriteFile("/proc/self/oom_score_adj", []byte("-1000"), 0)
	host, err := greetOverVsock(proto.FilesPort)
	if err != nil {
		return err
	}
	// Skip the host's own greeting.
	if _, err := io.CopyN(io.Discard, host, int64(len(proto.Greeting))); err != nil {
		return err
	}
	return proto.RelayFUSE(os.Stdin, host)
}
