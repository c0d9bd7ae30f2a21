package fleet

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// A Host is a worker's machine, as its operator has set it up. The directory Dir holds:
//
//	mirrors/KEY      the branches and tags of each remote
//	mirrors/KEY.lfs  the Git LFS objects that tasks have needed from that remote
//	work/NAME        the checkout of each running task
//	kept/NAME        the repository of each task whose work could not be pushed
type Host struct {
	Name   string
	Dir    string
	Labels []string
	Size   Size
	Policy *Policy
	// Override is the operator's choice of image, hypervisor and isolation. It takes precedence over [Order.Override], and
	// needs no grant in the policy.
	Override config.Override
	// Metrics is the address at which the worker serves its metrics, or "" for none.
	Metrics string
	Log     *slog.Logger
}

// A Size is the CPUs and the memory that a host has, or that a sandbox needs.
type Size struct {
	CPUs   int         `json:"cpus"`
	Memory config.Size `json:"memory"`
}

func (s Size) String() string { return fmt.Sprintf("cpus = %d and memory = %s", s.CPUs, s.Memory) }

// Claim locks the host's directory, and removes the checkouts that a killed worker has left there.
// Closing the returned file releases the lock.
func (h *Host) Claim(ctx context.Context) (*os.File, error) {
	lock, err := hostfs.TryLock(filepath.Join(h.Dir, "worker.lock"))
	if errors.Is(err, hostfs.ErrLocked) {
		return nil, hint.Wrap(fmt.Errorf("another worker uses %s", h.Dir), "give this worker another --name")
	}
	if err != nil {
		return nil, err
	}
	h.Dir = hostfs.Resolve(h.Dir)

	var errs []error
	leftovers, _ := os.ReadDir(h.workDir()) // the directory may not exist
	for _, entry := range leftovers {
		errs = append(errs, h.removeCheckout(ctx, filepath.Join(h.workDir(), entry.Name())))
	}
	if err := errors.Join(errs...); err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return lock, nil
}

func (h *Host) workDir() string { return filepath.Join(h.Dir, "work") }

// removeCheckout destroys the sandboxes of a checkout, revokes their approved grants, and deletes the checkout.
// It goes on after an error, and returns all errors together.
func (h *Host) removeCheckout(ctx context.Context, checkout string) error {
	stateDirs, err := state.All()
	errs := []error{err}
	for _, dir := range stateDirs {
		if hostfs.Within(dir.Config, checkout) {
			p := &project.Project{Path: dir.Config, Progress: func(line string) { h.Log.Info(line) }}
			errs = append(errs, p.Destroy(ctx, dir, true /* force */))
		}
	}

	approved, err := trust.ApprovedConfigs()
	errs = append(errs, err)
	for _, file := range approved {
		if hostfs.Within(file, checkout) {
			errs = append(errs, trust.Revoke(file))
		}
	}

	errs = append(errs, hostfs.RemoveAll(checkout))
	return errors.Join(errs...)
}
