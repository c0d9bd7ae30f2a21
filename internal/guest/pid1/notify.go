package pid1

import (
	"bytes"
	"unsafe"

	"golang.org/x/sys/unix"
)

// This file receives the system calls that a seccomp filter passes to user space. See seccomp_unotify(2).

// A Syscall is a system call whose caller waits for a [SyscallHandler]. It is the kernel's struct seccomp_notif.
type Syscall struct {
	id uint64
	// PID is the ID of the calling thread.
	PID    uint32
	_      uint32 // flags
	Number int32
	_      [12]byte // the architecture and the instruction pointer
	Args   [6]uint64
}

// PathArg returns the path that one of the call's arguments points to, or "" if the path cannot be read.
func (c *Syscall) PathArg(index int) string {
	var buffer [unix.PathMax]byte
	local := []unix.Iovec{{Base: &buffer[0], Len: unix.PathMax}}
	remote := []unix.RemoteIovec{{Base: uintptr(c.Args[index]), Len: unix.PathMax}}
	size, _ := unix.ProcessVMReadv(int(c.PID), local, remote, 0) // The read stops early at a page that is not mapped.

	path, _, isComplete := bytes.Cut(buffer[:max(size, 0)], []byte{0})
	if !isComplete {
		return ""
	}
	return string(path)
}

// A SyscallHandler may carry out a system call in place of the kernel. If handled is true, the kernel skips the call,
// and the caller gets errno, which is zero for success. Otherwise the kernel runs the call as usual.
type SyscallHandler func(call *Syscall) (errno unix.Errno, handled bool)

// syscallResponse is the kernel's struct seccomp_notif_resp.
type syscallResponse struct {
	id    uint64
	_     int64
	error int32
	flags uint32
}

// serveSyscalls passes each call that arrives on a filter's listener to handle, and sends the kernel the result.
func serveSyscalls(listener uintptr, handle SyscallHandler) {
	for {
		var call Syscall
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, listener, unix.SECCOMP_IOCTL_NOTIF_RECV, uintptr(unsafe.Pointer(&call)))
		if errno == unix.EINTR || errno == unix.ENOENT { // ENOENT means that the calling process has died.
			continue
		}
		if errno != 0 {
			return
		}

		response := syscallResponse{id: call.id, flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE}
		if result, handled := handle(&call); handled {
			response = syscallResponse{id: call.id, error: -int32(result)}
		}
		_, _, _ = unix.Syscall(unix.SYS_IOCTL, listener, unix.SECCOMP_IOCTL_NOTIF_SEND, uintptr(unsafe.Pointer(&response)))
	}
}
