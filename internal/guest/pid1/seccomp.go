package pid1

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// SyscallReportPrefix starts each line of standard output that reports a system call. The call's number, a space and
// the name of the calling command follow.
const SyscallReportPrefix = "call "

// Confine makes all later children start from a thread that has a seccomp filter, which the children inherit. The
// other threads of this process stay unfiltered, because they need system calls that the filter might refuse.
//
// If the filter asks for user notifications, the calls that match are printed; see [SyscallReportPrefix].
func (r *Reaper) Confine(filter []bpf.RawInstruction) error {
	// A listener is the descriptor on which the kernel delivers those notifications. It is requested only if the filter
	// needs one, because gVisor does not support listeners.
	var flags uintptr
	listeners := make(chan uintptr, 1)
	notify := bpf.RawInstruction{Op: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_USER_NOTIF}
	if slices.Contains(filter, notify) {
		flags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER
		go func() { reportSyscalls(<-listeners) }()
	}

	work := make(chan func())
	installed := make(chan error)
	go func() {
		runtime.LockOSThread()
		listener, err := installFilter(filter, flags)
		if err != nil {
			installed <- err
			return
		}
		listeners <- listener
		close(installed)
		for run := range work {
			run()
		}
	}()

	r.mu.Lock()
	defer r.mu.Unlock()
	r.filteredThread = work
	return <-installed
}

// installFilter applies a seccomp filter to the calling thread. It returns the listener's descriptor if flags asks for
// a listener.
func installFilter(filter []bpf.RawInstruction, flags uintptr) (uintptr, error) {
	prog := unix.SockFprog{
		Len:    uint16(len(filter)),
		Filter: (*unix.SockFilter)(unsafe.Pointer(&filter[0])),
	}
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&prog)))
	if errno != 0 {
		return 0, fmt.Errorf("loading the seccomp filter: %w", errno)
	}
	return fd, nil
}

// seccompNotif is the kernel's struct seccomp_notif.
type seccompNotif struct {
	id         uint64
	pid, flags uint32
	number     int32
	_          [60]byte
}

// seccompNotifResp is the kernel's struct seccomp_notif_resp.
type seccompNotifResp struct {
	id    uint64
	_     [12]byte
	flags uint32
}

// reportSyscalls receives the system calls that the filter reports, and lets each call continue. It prints a call only
// the first time that it sees the call's number.
func reportSyscalls(listener uintptr) {
	seen := map[int32]bool{}
	for {
		var call seccompNotif
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, listener, unix.SECCOMP_IOCTL_NOTIF_RECV, uintptr(unsafe.Pointer(&call)))
		if errno == unix.EINTR || errno == unix.ENOENT { // ENOENT means that the calling process has died.
			continue
		}
		if errno != 0 {
			return
		}

		if !seen[call.number] {
			seen[call.number] = true
			comm, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", call.pid))
			command := strings.Join(strings.Fields(string(comm)), " ")
			fmt.Printf("%s%d %s\n", SyscallReportPrefix, call.number, command)
		}

		response := seccompNotifResp{id: call.id, flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE}
		_, _, _ = unix.Syscall(unix.SYS_IOCTL, listener, unix.SECCOMP_IOCTL_NOTIF_SEND, uintptr(unsafe.Pointer(&response)))
	}
}
