package pid1

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// These are the exit statuses that a shell gives to a command that never started.
const (
	statusCannotRun = 126
	statusNotFound  = 127
)

// ServeExec runs the requested command with its standard streams on conn, and then sends its exit status.
func (l *Launcher) ServeExec(conn *proto.Conn, request *proto.Exec) error {
	return conn.Serve(context.Background(), func(ctx context.Context, stdio proto.Stdio) (int, error) {
		return l.exec(ctx, request, stdio)
	})
}

// exec runs a command in a session of its own, and returns its exit status.
func (l *Launcher) exec(ctx context.Context, request *proto.Exec, stdio proto.Stdio) (int, error) {
	attr, err := l.procAttr(request)
	if err != nil {
		return 0, err
	}
	args := []string(request.Args)
	if len(args) == 0 {
		args = []string{getenv(attr.Env, "SHELL"), "-l"}
	}

	// The streams must belong to the command's user. In a jail or a container there is no Credential, because the command
	// runs as this process's own user. A container's command merely sees that user under another ID; see [RunAs].
	owner := os.Getuid()
	if attr.Sys.Credential != nil {
		owner = int(attr.Sys.Credential.Uid)
	}
	streams, err := openStreams(request.Terminal, owner)
	if err != nil {
		return 0, err
	}
	attr.Files = streams.childFDs()
	attr.Sys.Setctty = request.Terminal != nil

	child, startErr := l.Reaper.Start(args, attr)
	if startErr == nil && request.ReportsPID {
		stdio.Started(child.PID) // This must precede any output, so it comes before connect.
	}
	// Even if the start has failed, connect and finish must run, because they close the streams.
	streams.connect(stdio)
	defer streams.finish()
	if startErr != nil {
		return reportStartFailure(stdio.Stderr, args[0], startErr, streams.newline()), nil
	}

	status := waitForExit(ctx, child, stdio, streams)
	guestIsStopping := l.Stopping.Err() != nil
	failureEndsGroup := request.EndsGroup && status != 0 && !guestIsStopping
	if ctx.Err() != nil || failureEndsGroup {
		_ = unix.Kill(-child.PID, unix.SIGKILL) // The command has exited, so this kills the rest of its process group.
	}
	return status, nil
}

// reportStartFailure prints why a command did not start, and returns the exit status that a shell would give it.
func reportStartFailure(stderr io.Writer, command string, err error, newline string) int {
	name := termtext.Line(command)
	if !errors.Is(err, fs.ErrNotExist) {
		_, _ = fmt.Fprintf(stderr, "vivarium: %s: %v%s", name, err, newline)
		return statusCannotRun
	}

	_, _ = fmt.Fprintf(stderr, "vivarium: %s: command not found in the guest%s", name, newline)
	if strings.ContainsAny(command, " =") {
		_, _ = fmt.Fprintf(stderr, "hint: no shell reads this command; use sh -c for that, or -e NAME=VALUE%s", newline)
	}
	return statusNotFound
}

// waitForExit forwards signals and window sizes to a command until it exits, and returns its exit status. If ctx is
// cancelled, the command's process group gets SIGHUP, as when a terminal is closed, and SIGKILL a little later.
func waitForExit(ctx context.Context, child Child, stdio proto.Stdio, streams *streams) int {
	const gracePeriod = 2 * time.Second
	cancelled := ctx.Done()
	var graceOver <-chan time.Time
	for {
		select {
		case status := <-child.Status:
			return status
		case sig := <-stdio.Signals:
			_ = unix.Kill(-child.PID, sig)
		case size := <-stdio.Resizes:
			streams.resize(size)
		case <-cancelled:
			_ = unix.Kill(-child.PID, unix.SIGHUP)
			cancelled = nil
			graceOver = time.After(gracePeriod)
		case <-graceOver:
			_ = unix.Kill(-child.PID, unix.SIGKILL)
		}
	}
}

// procAttr returns the user, working directory and environment of the requested command.
func (l *Launcher) procAttr(request *proto.Exec) (*syscall.ProcAttr, error) {
	sys := &syscall.SysProcAttr{Setsid: true}
	user, home, err := l.chooseUser(request, sys)
	if err != nil {
		return nil, err
	}
	if request.IgnorePermissions && !InContainer && !l.InJail {
		sys.AmbientCaps = []uintptr{unix.CAP_DAC_OVERRIDE}
	}
	dir, err := chooseDirectory(request, home)
	if err != nil {
		return nil, err
	}

	env := []string{
		"HOME=" + home,
		"USER=" + user,
		"LOGNAME=" + user,
		"SHELL=" + l.loginShell(),
		"PWD=" + filepath.Clean(dir),
	}
	if request.Root { // Root gets neither the npm prefix nor the longer PATH below.
		return &syscall.ProcAttr{Dir: dir, Env: dedupEnv(append(env, request.Env...)), Sys: sys}, nil
	}

	// Make npm install its global packages in the home directory, unless nvm can install them. nvm refuses to work if
	// they go anywhere but to its own directory, and that directory is writable only in a VM, outside a jail.
	hasWritableNVM := getenv(request.Env, "NVM_DIR") != "" && !l.InJail && !InContainer
	if !hasWritableNVM {
		env = append(env, "NPM_CONFIG_PREFIX="+home+"/.local")
	}
	env = append(env, request.Env...)

	// Add the usual bin directories of the home directory to PATH. A PATH that does not end with the system's PATH was
	// chosen by the user, and is left alone.
	path := getenv(request.Env, "PATH")
	systemPath := getenv(l.Env, "PATH")
	if strings.HasSuffix(path, systemPath) {
		dirs := []string{path, home + "/.local/bin", home + "/go/bin", home + "/.cargo/bin"}
		env = append(env, "PATH="+strings.Join(dirs, ":"))
	}
	return &syscall.ProcAttr{Dir: dir, Env: dedupEnv(env), Sys: sys}, nil
}

// chooseDirectory returns a command's working directory.
func chooseDirectory(request *proto.Exec, home string) (string, error) {
	if request.Dir == "" {
		return firstDirectory(request.Dirs, home), nil
	}
	dir := proto.ResolvePath(request.Dir, home)
	if !isDirectory(dir) {
		return "", fmt.Errorf("the working directory %q does not exist", dir)
	}
	return dir, nil
}

// firstDirectory returns the first of paths that is a directory, or fallback if none is.
func firstDirectory(paths []string, fallback string) string {
	for _, path := range paths {
		if isDirectory(path) {
			return path
		}
	}
	return fallback
}

func isDirectory(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

// loginShell returns the system's bash, or else /bin/sh. It ignores the command's own PATH, because the bash of a Nix
// dev shell has no line editing.
func (l *Launcher) loginShell() string {
	shell, err := lookPath("bash", &syscall.ProcAttr{Env: l.Env})
	if err != nil {
		return "/bin/sh"
	}
	return shell
}

// dedupEnv keeps only the last entry for each variable, because commands differ on which duplicate they would read.
func dedupEnv(env []string) []string {
	seen := map[string]bool{}
	var kept []string
	for _, entry := range slices.Backward(env) {
		name, _, _ := strings.Cut(entry, "=")
		if !seen[name] {
			seen[name] = true
			kept = append(kept, entry)
		}
	}
	slices.Reverse(kept)
	return kept
}
