package project

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// This file takes the work out of the clone in a [Throwaway], the temporary machine of `vivarium run`. The machine has
// the only copy of that work, and is about to be discarded.

// leftoverTimeout limits the wait for a guest whose git hangs, and the wait for free space on a full disk.
const leftoverTimeout = 15 * time.Minute

// PullThrowaway puts a throwaway machine's work on a branch.
// If that fails, PullThrowaway saves the work, and the hint of its error says how to get the work.
func (p *Project) PullThrowaway(
	ctx context.Context, machine Throwaway, dir state.Dir, sandbox *config.Sandbox,
) (Pulled, error) {
	var result Pulled
	var pullErr error
	err := p.withLeftover(ctx, machine, sandbox, func(ctx context.Context, work *clone.Work) error {
		result, pullErr = PullWork(ctx, work, p.Rules(ctx, dir), PullOptions{Branch: BranchOf(dir), Unique: true})
		if pullErr == nil {
			return nil
		}
		advice, saveErr := saveWork(ctx, work, dir)
		pullErr = hint.Wrap(pullErr, advice)
		// Any error here makes withLeftover copy out all the guest's files. That is needed only if the work is not saved,
		// so pullErr is reported later.
		return saveErr
	})
	if err != nil {
		return result, errors.Join(err, pullErr)
	}
	return result, pullErr
}

// SaveThrowaway saves a throwaway machine's work in the state directory, and leaves the user's repository alone.
// It returns a sentence that says how to get the work, or "" if the guest has changed nothing.
func (p *Project) SaveThrowaway(
	ctx context.Context, machine Throwaway, dir state.Dir, sandbox *config.Sandbox,
) (string, error) {
	var advice string
	err := p.withLeftover(ctx, machine, sandbox, func(ctx context.Context, work *clone.Work) error {
		if !work.Changed() {
			return nil
		}
		var err error
		advice, err = saveWork(ctx, work, dir)
		return err
	})
	return advice, err
}

// saveWork saves a guest's work on the host, and returns a sentence that says how to get the work.
// A workspace that is not a repository is saved as a patch.
func saveWork(ctx context.Context, work *clone.Work, dir state.Dir) (string, error) {
	if work.Plain() { // not a repository
		patch, err := savePatch(ctx, work, PullOptions{Branch: BranchOf(dir)})
		if err != nil {
			return "", err
		}
		if patch == "" { // the guest has changed nothing
			return "", nil
		}
		return "the guest's work is saved as the patch " + patch, nil
	}

	id, err := work.Save(ctx, BranchOf(dir))
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("the guest's work is saved: `vivarium diff %s` shows it, "+
		"`vivarium pull %[1]s` puts it on a branch, and `vivarium gc` drops it", id), nil
}

// withLeftover collects the work that is left in a throwaway machine, and calls keep to store that work on the host. It
// retries while the host's disk is full.
//
// If keep fails, or if some of the work is outside any git repository, withLeftover falls back to copying the guest's
// files to the host. It then returns an error whose hint says where the files are.
func (p *Project) withLeftover(
	ctx context.Context, machine Throwaway, sandbox *config.Sandbox, keep func(context.Context, *clone.Work) error,
) error {
	var execInGuest transfer.ExecFunc = func(ctx context.Context, args []string, stdio runner.Stdio) (int, error) {
		return machine.Exec(ctx, runner.Command{Args: args, Unrecorded: true}, stdio)
	}
	warn := func(warning string) { p.Progress("warning: " + warning) }

	keepCtx, cancel := context.WithTimeout(ctx, leftoverTimeout)
	defer cancel()
	keepAll := func(work *clone.Work) error {
		if err := keep(keepCtx, work); err != nil {
			return err
		}
		unpullable := work.UnpullableDirs()
		if len(unpullable) > 0 {
			return fmt.Errorf("%w in %s", clone.ErrNotInRepository, unpullable[0])
		}
		return nil
	}
	_ = machine.EndPrograms(keepCtx) // if the guest is gone, the next step reports that
	err := clone.RetryWhileFull(keepCtx, warn, func() error {
		return withWork(keepCtx, machine.Dir(), execInGuest, sandbox, keepAll)
	})
	if err == nil {
		return nil
	}
	if errors.Is(err, clone.ErrNothingLeft) { // the guest has no files to copy
		return err
	}

	advice, rescueErr := rescueFiles(ctx, execInGuest, sandbox, warn)
	if rescueErr != nil {
		return errors.Join(err, fmt.Errorf("copying the guest's files out: %w", rescueErr))
	}
	return hint.Wrap(err, advice)
}

// rescueFiles copies the files of a guest's clone to the host, and returns a sentence that says where they are.
func rescueFiles(
	ctx context.Context, execInGuest transfer.ExecFunc, sandbox *config.Sandbox, warn func(string),
) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, leftoverTimeout)
	defer cancel()

	var advice string
	err := clone.RetryWhileFull(ctx, warn, func() error {
		var err error
		advice, err = clone.Rescue(ctx, execInGuest, clone.GuestDir, sandbox.Name, int64(sandbox.Disk))
		return err
	})
	return advice, err
}

// WithSavedWork opens the saved work whose ID starts with id, and calls use with that work.
func WithSavedWork(id string, use func(*clone.Saved, *clone.Work) error) error {
	saved, err := clone.FindSaved(id)
	if err != nil {
		return err
	}
	work, err := saved.Open()
	if err != nil {
		return err
	}
	useErr := use(saved, work)
	return errors.Join(useErr, work.Close())
}

// RulesOfSaved returns the rules for the workspace that saved work came from. The rules say which files are protected.
func (p *Project) RulesOfSaved(ctx context.Context, saved *clone.Saved) *pathrule.Rules {
	return p.RulesOfWorkspace(ctx, saved.Source)
}

// RulesOfWorkspace returns the rules of the first selected sandbox that shares the directory source. If no sandbox
// shares it, the result is the built-in rules.
func (p *Project) RulesOfWorkspace(ctx context.Context, source string) *pathrule.Rules {
	dirs, _ := p.StateDirs() // the built-in rules apply even if vivarium.hcl is broken
	for _, dir := range dirs {
		_, shares := p.sharesOf(dir)
		if slices.ContainsFunc(shares, func(s config.Share) bool { return s.Source == source }) {
			return p.Rules(ctx, dir)
		}
	}
	return BuiltinRules(ctx, source)
}

// BuiltinRules returns the rules for a directory that no sandbox shares.
func BuiltinRules(ctx context.Context, source string) *pathrule.Rules {
	shares := []config.Share{{Source: source, Mode: config.Clone}}
	return ScanRules(ctx, &config.Sandbox{Dir: source}, shares, "" /* heldFiles */)
}

// savedGarbage lists all saved work. It marks the work that was never pulled as [Garbage.Precious].
func savedGarbage() ([]Garbage, error) {
	all, err := clone.AllSaved()
	var found []Garbage
	for _, saved := range all {
		status := "not pulled"
		if saved.Pulled {
			status = "pulled"
		}
		savedAt := saved.Time.Local().Format(time.DateTime)
		found = append(found, Garbage{
			What:     fmt.Sprintf("saved work %s of %s (%s, %s)", saved.ID, saved.Source, savedAt, status),
			Precious: !saved.Pulled,
			Remove:   func(context.Context) error { return saved.Remove() },
		})
	}
	return found, err
}
