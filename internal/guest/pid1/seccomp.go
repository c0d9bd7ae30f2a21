package pid1

import (
	"errors"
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
// If the filter returns SECCOMP_RET_USER_NOTIF for a call, the call is allowed and reported on standard output; see
// [SyscallReportPrefix]. The filter must not be empty.
func (r *Reaper) Confine(filter []bpf.RawInstruction) error {
	// A listener is the descriptor on which the kernel delivers such calls to this process. It is requested only if the
	// filter needs one, because gVisor does not support listeners.
	notify := bpf.RawInstruction{Op: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_USER_NOTIF}
	if !slices.Contains(filter, notify) {
		const noFlags = 0
		_, err := r.startFilteredThread(filter, noFlags)
		return err
	}

	listener, err := r.startFilteredThread(filter, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER)
	if err != nil {
		return err
	}
	go serveSyscalls(listener, newSyscallReporter())
	return nil
}

// Intercept is like [Reaper.Confine], but if the filter returns SECCOMP_RET_USER_NOTIF for a call, the call goes to
// handle. Several goroutines may run handle at once. If the kernel is too old, the error is [errors.ErrUnsupported].
func (r *Reaper) Intercept(filter []bpf.RawInstruction, handle SyscallHandler) error {
	const handlers = 4
	// Without WAIT_KILLABLE_RECV, a signal would interrupt a call that is being handled, and the caller would repeat the
	// call. That flag needs Linux 5.19, and older kernels refuse it with EINVAL.
	const flags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
	listener, err := r.startFilteredThread(filter, flags)
	if errors.Is(err, unix.EINVAL) {
		return fmt.Errorf("%w: %w", errors.ErrUnsupported, err)
	}
	if err != nil {
		return err
	}

	// Linux 6.6 and later can run the handler on the caller's CPU, which is faster.
	_ = unix.IoctlSetInt(int(listener), unix.SECCOMP_IOCTL_NOTIF_SET_FLAGS, unix.SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)
	for range handlers {
		go serveSyscalls(listener, handle)
	}
	return nil
}

// startFilteredThread starts the thread from which children are started, and gives that thread a filter. It returns
// the listener's descriptor if flags asks for a listener.
func (r *Reaper) startFilteredThread(filter []bpf.RawInstruction, flags uintptr) (listener uintptr, err error) {
	work := make(chan func())
	go func() {
		runtime.LockOSThread()
		for run := range work {
			run()
		}
	}()

	installed := make(chan struct{})
	work <- func() {
		defer close(installed)
		listener, err = installFilter(filter, flags)
	}
	<-installed
	if err != nil {
		close(work)
		return 0, err
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	r.filteredThread = work
	return listener, nil
}

// installFilter applies a seccomp filter, which must not be empty, to the calling thread. It returns the listener's
// descriptor if flags asks for a listener.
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

// newSyscallReporter returns a handler that lets each call continue. It prints a call only the first time that it sees
// the call's number.
func newSyscallReporter() SyscallHandler {
	seen := map[int32]bool{}
	return func(call *Syscall) (unix.Errno, bool) {
		if !seen[call.Number] {
			seen[call.Number] = true
			comm, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", call.PID))
			command := strings.Join(strings.Fields(string(comm)), " ")
			fmt.Printf("%s%d %s\n", SyscallReportPrefix, call.Number, command)
		}
		return 0, false
	}
}
