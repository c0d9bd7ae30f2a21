package pid1

import (
	"io/fs"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// A Reaper waits for every child process, orphans included, as PID 1 must. All children must therefore be started
// through the Reaper. With os/exec, the Reaper would collect the exit status that Cmd.Wait is waiting for.
type Reaper struct {
	mu sync.Mutex
	// waiting maps the PID of each child to the channel that receives its exit status.
	waiting map[int]chan<- int
	// filteredThread runs functions on the thread that has the seccomp filter. It is nil until [Reaper.Confine] or
	// [Reaper.Intercept] is called.
	filteredThread chan<- func()
}

// A Child is a process that a [Reaper] has started.
type Child struct {
	PID int
	// Status receives the exit status once, which is 128+N if signal N ended the process.
	Status <-chan int
}

// NewReaper starts reaping this process's children. It also keeps the usual termination signals from ending this
// process.
func NewReaper() *Reaper {
	r := &Reaper{waiting: map[int]chan<- int{}}
	childExits := make(chan os.Signal, 1)
	signal.Notify(childExits, unix.SIGCHLD)

	// A stray `kill` or `pkill` must not end this process. The signals are caught rather than ignored, because
	// children would inherit an ignored signal.
	signal.Notify(make(chan os.Signal, 1), unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGPIPE)

	go func() {
		for range childExits {
			r.reap()
		}
	}()
	return r
}

// reap collects every child that has exited.
func (r *Reaper) reap() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for {
		var status unix.WaitStatus
		pid, _ := unix.Wait4(-1, &status, unix.WNOHANG, nil)
		if pid <= 0 {
			return
		}
		if waiter, ok := r.waiting[pid]; ok {
			waiter <- exitStatus(status)
			delete(r.waiting, pid)
		}
	}
}

// exitStatus converts a wait status to the number that a shell would report.
func exitStatus(status unix.WaitStatus) int {
	if status.Signaled() {
		return 128 + int(status.Signal())
	}
	return status.ExitStatus()
}

// Start starts a command. It finds the binary as a shell would, using the PATH and the working directory in attr.
func (r *Reaper) Start(args []string, attr *syscall.ProcAttr) (Child, error) {
	return r.startWith(r.forkExec, args, attr)
}

// StartUnfiltered is like [Reaper.Start], but the child does not inherit the filter from [Reaper.Confine] or
// [Reaper.Intercept]. For example, bubblewrap needs system calls that a container's filter refuses.
func (r *Reaper) StartUnfiltered(args []string, attr *syscall.ProcAttr) (Child, error) {
	return r.startWith(syscall.ForkExec, args, attr)
}

type forkExecFunc func(path string, args []string, attr *syscall.ProcAttr) (pid int, err error)

func (r *Reaper) startWith(forkExec forkExecFunc, args []string, attr *syscall.ProcAttr) (Child, error) {
	path, err := lookPath(args[0], attr)
	if err != nil {
		return Child{}, err
	}

	// Hold the lock from the fork on, so that reap cannot collect the child before it is in r.waiting.
	r.mu.Lock()
	defer r.mu.Unlock()
	pid, err := forkExec(path, args, attr)
	if err == unix.ENOEXEC { // The file is a script without a #! line.
		pid, err = forkExec("/bin/sh", append([]string{"sh", path}, args[1:]...), attr)
	}
	if err != nil {
		return Child{}, err
	}

	status := make(chan int, 1)
	r.waiting[pid] = status
	return Child{PID: pid, Status: status}, nil
}

// forkExec starts a process from the thread that has the seccomp filter, if there is such a thread.
func (r *Reaper) forkExec(path string, args []string, attr *syscall.ProcAttr) (pid int, err error) {
	if r.filteredThread == nil {
		return syscall.ForkExec(path, args, attr)
	}
	done := make(chan struct{})
	r.filteredThread <- func() {
		defer close(done)
		pid, err = syscall.ForkExec(path, args, attr)
	}
	<-done
	return pid, err
}

// lookPath finds a binary in the PATH of attr. A name that contains a slash is returned as it is.
func lookPath(name string, attr *syscall.ProcAttr) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	for _, dir := range filepath.SplitList(getenv(attr.Env, "PATH")) {
		path := filepath.Join(dir, name)
		if !filepath.IsAbs(path) {
			path = filepath.Join(attr.Dir, path)
		}
		info, err := os.Stat(path)
		if err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0 {
			return path, nil
		}
	}
	return "", fs.ErrNotExist
}

// getenv returns the last value that env gives to a variable, or "" if env does not set it.
func getenv(env []string, name string) string {
	var last string
	for _, entry := range env {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			last = value
		}
	}
	return last
}
