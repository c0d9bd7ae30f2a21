package keeper

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/net/approval"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/procgroup"
)

// A keeper is stopped with signals rather than with a request, so that it can be stopped whether or not
// it answers, and whichever version of vivarium started it.

const (
	// stopTimeout is longer than the steps of a teardown together: 20 seconds for the guest to shut down,
	// 10 to power off, 2 for the processes to end, and 20 to check the guest's commits.
	stopTimeout = time.Minute
	// killTimeout is how long to wait for a keeper to exit after SIGKILL.
	killTimeout = 20 * time.Second
)

// An UncleanError says that a sandbox is gone, but did not end the way that it was told to.
type UncleanError string

func (e UncleanError) Error() string { return string(e) }

// Stop ends a sandbox if it is running, and cleans up after it if it died. The disk stays.
// If the keeper does not end in time, Stop kills the keeper and returns an [UncleanError].
func Stop(ctx context.Context, dir state.Dir) error {
	wasAlive := dir.KeeperAlive()
	killed, err := endKeeper(ctx, dir)
	if err != nil {
		return err
	}

	// `vivarium stop --force` may call Stop without the sandbox's command lock, so another command may start a new keeper
	// at any moment. Take the keeper's lock, so that the cleanup below cannot kill a new keeper's processes.
	lock, err := hostfs.TryLock(dir.Path(state.KeeperLock))
	if errors.Is(err, hostfs.ErrLocked) {
		return hint.Wrap(errors.New("another command has started the sandbox again"), "stop it once more")
	}
	// If the disk is too full to create the lock file, go on without the lock. No keeper can hold a lock whose file does
	// not exist.
	if err != nil && !errors.Is(err, syscall.ENOSPC) {
		return err
	}
	defer lock.Close() // After ENOSPC, lock is a nil *os.File, which is safe to close.

	endingFile := dir.Path(state.EndingFile)
	reason, _ := os.ReadFile(endingFile) // a keeper that stopped cleanly has removed the file
	if err := errors.Join(cleanUpAfterCrash(dir), os.RemoveAll(endingFile)); err != nil {
		return err
	}
	if killed {
		return UncleanError(fmt.Sprintf(
			"its keeper had not ended after %s and was killed, so the guest's last writes may be lost", stopTimeout))
	}
	if wasAlive && len(reason) > 0 {
		return UncleanError(reason)
	}
	return nil
}

// endKeeper returns once the sandbox has no keeper, and reports whether it had to send SIGKILL.
func endKeeper(ctx context.Context, dir state.Dir) (killed bool, err error) {
	const pollInterval = 2 * time.Millisecond
	var process *os.Process
	var findErr error
	for start := time.Now(); dir.KeeperAlive(); time.Sleep(pollInterval) {
		// The keeper's process is found through its socket. There is no socket just after a keeper starts or just before it
		// exits, so the search is repeated until it succeeds.
		if process == nil {
			process, findErr = terminate(dir)
		}

		waited := time.Since(start)
		switch {
		case ctx.Err() != nil:
			return false, context.Cause(ctx)
		case waited > stopTimeout && process == nil:
			return false, hint.Wrap(fmt.Errorf("cannot find the sandbox's keeper: %w", findErr),
				"end the vivarium-keeper process whose argument is "+dir.Root)
		case waited > stopTimeout+killTimeout:
			return false, fmt.Errorf("the keeper (pid %d) survives SIGKILL", process.Pid)
		case waited > stopTimeout:
			killed = true
			_ = process.Kill()
		}
	}
	return killed, nil
}

// terminate tells the keeper to stop, and returns its process.
func terminate(dir state.Dir) (*os.Process, error) {
	process, err := findProcess(dir)
	if err != nil {
		return nil, err
	}
	_ = process.Signal(syscall.SIGTERM)
	_ = process.Signal(syscall.SIGCONT) // the keeper may have been suspended with SIGSTOP
	return process, nil
}

// Thaw resumes a keeper that SIGSTOP has suspended, so that it can deliver the work of its tasks before it ends.
func Thaw(dir state.Dir) {
	process, err := findProcess(dir)
	if err != nil {
		return
	}
	_ = process.Signal(syscall.SIGCONT)
	_ = process.Release()
}

// findProcess returns a handle to the keeper's process. The handle never refers to another process, even if the keeper
// ends and its process ID is reused.
func findProcess(dir state.Dir) (*os.Process, error) {
	client := keeperclient.For(dir)
	pid, err := client.KeeperPID()
	if err != nil {
		return nil, err
	}
	process, err := os.FindProcess(pid)
	if err != nil {
		return nil, err
	}
	// The handle is a pidfd, which stays bound to the process that had the ID when the handle was opened. If the socket
	// still reports the same ID afterwards, that process was the keeper.
	if pidAfter, err := client.KeeperPID(); err != nil || pidAfter != pid {
		return nil, errors.Join(errors.New("the keeper has just ended"), process.Release())
	}
	return process, nil
}

// cleanUpAfterCrash removes any processes and any socket that a dead keeper left behind.
func cleanUpAfterCrash(dir state.Dir) error {
	approval.RemoveStaleSockets(dir.Path(state.ApprovalsDir))
	// A keeper writes this file before it starts anything, and removes it after a clean stop. So without the file, there
	// was no crash.
	if !dir.Has(state.EndingFile) {
		return nil
	}
	return errors.Join(procgroup.Sweep(dir.Root), os.RemoveAll(dir.Path(state.KeeperSocket)))
}
