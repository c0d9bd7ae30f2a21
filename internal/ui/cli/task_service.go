package cli

import (
	"cmp"
	"context"
	"errors"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/fleet"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// This file chooses between the local tasks and the tasks on a fleet, and finds the tasks that arguments name.

// A serviceAction is an [action] that works on tasks.
type serviceAction func(ctx context.Context, service tasks.Service, args []string) error

// withService adds the flag --fleet, and returns an action that calls act with the service that the flag selects.
func (c *cli) withService(flags *pflag.FlagSet, act serviceAction) action {
	onFleet := flags.Bool("fleet", false, "act on the fleet that Temporal's settings name, instead of this host")
	return func(ctx context.Context, args []string) error {
		service, err := c.openService(ctx, flags, *onFleet)
		if err != nil {
			return err
		}
		defer service.Close()
		return act(ctx, service, args)
	}
}

func (c *cli) openService(ctx context.Context, flags *pflag.FlagSet, onFleet bool) (tasks.Service, error) {
	if onFleet {
		return c.fleetTasks(ctx)
	}
	if err := checkNoFleetFlags(flags); err != nil {
		return nil, err
	}
	return c.localTasks(ctx)
}

// localTasks returns the service for the tasks in the project's sandboxes. The caller must close it.
func (c *cli) localTasks(ctx context.Context) (*tasks.Local, error) {
	p, err := c.project(ctx)
	if err != nil {
		return nil, err
	}
	return tasks.NewLocal(p), nil
}

// fleetTasks returns the service for the tasks on a fleet. The caller must close it.
func (c *cli) fleetTasks(ctx context.Context) (*fleet.Service, error) {
	f, err := c.connectToFleet(ctx)
	if err != nil {
		return nil, err
	}
	checkout := c.checkout()
	// For a sandbox that sets no identity, git.Identity returns the name and email that git would use in its directory.
	author := git.Identity(ctx, &config.Sandbox{Dir: cmp.Or(checkout.WorkTree, "/")})
	return &fleet.Service{
		Fleet:    f,
		Checkout: checkout,
		Author:   author,
		NewOrder: c.newFleetOrder,
		Rules:    func(ctx context.Context) *pathrule.Rules { return c.rulesOfCheckout(ctx, checkout.WorkTree) },
	}, nil
}

// rulesOfCheckout returns the rules that say which files of the user's repository are protected. They come from the
// project's sandbox. If there is none, the built-in rules apply.
func (c *cli) rulesOfCheckout(ctx context.Context, workTree string) *pathrule.Rules {
	p, err := c.project(ctx)
	if err != nil {
		return project.BuiltinRules(ctx, workTree)
	}
	return p.RulesOfWorkspace(ctx, workTree)
}

func missingIDError(service tasks.Service) error {
	listCommand := "vivarium task list --fleet"
	if _, isLocal := service.(*tasks.Local); isLocal {
		listCommand = "vivarium task list"
	}
	return hint.Wrap(errors.New("name a task"), "`"+listCommand+"` shows their IDs")
}

// findTask returns the task that a command's only argument names.
func findTask(ctx context.Context, service tasks.Service, ids []string) (tasks.Task, error) {
	if len(ids) == 0 {
		return tasks.Task{}, missingIDError(service)
	}
	if len(ids) > 1 {
		return tasks.Task{}, errors.New("name only one task")
	}
	return service.Find(ctx, ids[0])
}

// findTasks returns the tasks with the given IDs. There must be at least one ID.
func findTasks(ctx context.Context, service tasks.Service, ids []string) ([]tasks.Task, error) {
	if len(ids) == 0 {
		return nil, missingIDError(service)
	}
	return tasks.FindAll(ctx, service, ids)
}

// selectTasks returns the tasks with the given IDs or, if all is set, the user's own tasks that match the filter.
func selectTasks(
	ctx context.Context, service tasks.Service, ids []string, all bool, filter task.Filter,
) ([]tasks.Task, error) {
	if !all {
		return findTasks(ctx, service, ids)
	}
	if len(ids) > 0 {
		return nil, errors.New("name some tasks or pass --all, but not both")
	}
	return service.ListOwn(ctx, filter)
}
