package keeper

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/sys/reexec"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// Config is what a new keeper boots.
type Config struct {
	// Blueprint describes the sandbox to boot. [runner.Blueprint.Realize] must have been called on it.
	Blueprint *runner.Blueprint
	// Applied is recorded in the state directory once the guest is ready.
	Applied *state.Applied
	// Keys are the API keys of the sandbox's agents.
	Keys secret.Keys
	// Cold makes guests boot without a snapshot.
	Cold bool
}

// A startResult is what a keeper writes to its standard output when its boot has succeeded or failed.
type startResult struct {
	Status keeperapi.Status
	Error  *keeperapi.Error
}

// Start starts a keeper, and returns when its guest is ready.
// If the boot fails or ctx is cancelled, Start returns once nothing is left running.
func Start(ctx context.Context, dir state.Dir, config Config) (keeperapi.Status, error) {
	cmd := reexec.Helper(processName).Command(dir.Root)
	cmd.Env = os.Environ()
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return keeperapi.Status{}, err
	}
	defer stdin.Close()
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return keeperapi.Status{}, err
	}
	if err := cmd.Start(); err != nil {
		return keeperapi.Status{}, fmt.Errorf("starting the keeper: %w", err)
	}

	// Closing the keeper's standard input makes the keeper abandon its boot.
	stopWatching := context.AfterFunc(ctx, func() { _ = stdin.Close() })
	defer stopWatching()
	_ = json.NewEncoder(stdin).Encode(config) // if the keeper does not get this, it ends without a result
	var result startResult
	readErr := json.NewDecoder(stdout).Decode(&result)
	if readErr == nil && result.Error == nil {
		go func() { _ = cmd.Wait() }() // Reap the keeper if it exits before this process does.
		return result.Status, nil
	}

	// The boot has failed. Either the keeper has said why, or it has died without a result.
	exitErr := cmd.Wait()
	failure := result.Error.Decode() // nil if there is no result
	if readErr != nil {
		failure = errors.Join(describeDeath(exitErr, readErr), cleanUpAfterCrash(dir))
	}
	if ctx.Err() != nil {
		return keeperapi.Status{}, context.Cause(ctx)
	}
	return keeperapi.Status{}, failure
}

// describeDeath returns the error for a keeper that ended without writing its result.
func describeDeath(exitErr, readErr error) error {
	cause := exitErr
	if cause == nil {
		cause = readErr
	}
	return fmt.Errorf("the keeper died as the sandbox started (%w)", cause)
}
