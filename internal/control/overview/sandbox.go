package overview

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/net/approval"
	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// A Sandbox is one sandbox of a [Session].
type Sandbox struct {
	// ID is the name of the sandbox's state directory. Unlike the sandbox's name, it is unique among projects.
	ID  string
	Dir state.Dir
	// Project has this sandbox selected. It approves no grant.
	Project *project.Project
	Tasks   *tasks.Local
	session *Session
}

func newSandbox(dir state.Dir, session *Session) *Sandbox {
	p := &project.Project{
		Path:     dir.Config,
		Selected: dir.Name,
		Approve:  RefuseGrants,
		Progress: func(message string) {
			if warning, isWarning := strings.CutPrefix(message, "warning: "); isWarning {
				session.warn(warning)
			}
		},
	}
	return &Sandbox{ID: filepath.Base(dir.Root), Dir: dir, Project: p, Tasks: tasks.NewLocal(p), session: session}
}

// RefuseGrants is the [project.Project.Approve] of a server, which has no terminal on which to ask the user.
func RefuseGrants(sandbox string, pending []trust.Grant) error {
	message := fmt.Sprintf("sandbox %q needs your approval to:", sandbox)
	for _, grant := range pending {
		message += fmt.Sprint("\n  ", grant)
	}
	return hint.Wrap(errkind.NeedsApproval.Mark(errors.New(message)), "run `vivarium trust` in the project's directory")
}

// ProjectDir returns the directory of the file that declares the sandbox.
func (s *Sandbox) ProjectDir() string { return filepath.Dir(s.Dir.Config) }

// Settings returns the sandbox as it was last applied or, if it was never applied, as it is declared. It returns nil if
// neither can be read.
func (s *Sandbox) Settings() *config.Sandbox {
	if applied, _ := s.Dir.Applied(); applied != nil {
		return applied.Sandbox
	}
	declared, _ := s.Project.Sandbox()
	return declared
}

// AgentNames returns the names of the sandbox's agents. The result is never nil.
func (s *Sandbox) AgentNames() []string {
	names := []string{}
	if settings := s.Settings(); settings != nil {
		for _, agent := range settings.Agents {
			names = append(names, agent.Name)
		}
	}
	return names
}

// Status returns the sandbox's status. If the keeper hangs, Status gives up sooner than the CLI would.
func (s *Sandbox) Status(ctx context.Context) keeperapi.Status {
	status, ok := askBriefly(func() keeperapi.Status { return keeperclient.For(s.Dir).Status(ctx) })
	if !ok {
		return keeperapi.Status{State: keeperapi.Unresponsive, Reason: "its keeper does not answer"}
	}
	return status
}

// PendingHosts returns the guests' requests to reach a server that still await the user's decision.
func (s *Sandbox) PendingHosts() []approval.Request {
	requests, _ := askBriefly(func() []approval.Request {
		requests, _ := project.Approvals(s.Dir).Pending() // A machine that is stopping gives no answer.
		return requests
	})
	return requests
}

// askBriefly returns the result of ask, or false if ask is slow, so that one frozen sandbox cannot hold up a page that
// shows all sandboxes. After a timeout, ask keeps running in the background, so it must have a time limit of its own.
func askBriefly[T any](ask func() T) (result T, ok bool) {
	const timeout = 2 * time.Second
	answered := make(chan T, 1)
	go func() { answered <- ask() }()
	select {
	case result = <-answered:
		return result, true
	case <-time.After(timeout):
		return result, false
	}
}

// Stop is [project.Project.Stop]. If the sandbox keeps its disk, the session gets a warning that says why.
func (s *Sandbox) Stop(ctx context.Context, force bool) error {
	// The message about a kept disk does not start with "warning: ", so s.Project would drop it. Use a copy of the
	// project that turns every message into a warning.
	p := *s.Project
	p.Progress = s.session.warn
	return p.Stop(ctx, s.Dir, force)
}

// AllowHost lets the sandbox's running guests reach a server. With save, it also adds the rule to vivarium.hcl.
func (s *Sandbox) AllowHost(rule string, save bool) error {
	entry, err := netrule.ParsePublic(rule)
	if err != nil {
		return errkind.BadRequest.Mark(fmt.Errorf("%q is not a valid destination: %w", rule, err))
	}
	if save {
		if _, err := s.Project.SaveAllowed(entry, false /* local */); err != nil {
			return err
		}
	}
	err = project.Approvals(s.Dir).Allow(entry)
	if save && errors.Is(err, approval.ErrNoMachine) {
		return nil // No guest is running, but the saved rule will apply to the next one.
	}
	return err
}

// DenyHost refuses a server until the sandbox stops.
func (s *Sandbox) DenyHost(rule string) error {
	if _, err := netrule.ParseName(rule); err != nil {
		return errkind.BadRequest.Mark(fmt.Errorf("%q is not a valid destination: %w", rule, err))
	}
	return project.Approvals(s.Dir).Deny(rule)
}

// A Log is the end of one of a sandbox's logs. Its fields appear in the HTTP API.
type Log struct {
	Name string `json:"name"`
	// Names lists all the logs that the sandbox has.
	Names []string `json:"names"`
	Text  string   `json:"text"`
}

// Log returns the end of a log. name is "sandbox", "console", "setup", or "service-" followed by a service's name. The
// empty name stands for "sandbox".
func (s *Sandbox) Log(ctx context.Context, name string) (Log, error) {
	const maxSize = 32 << 10
	names := []string{"sandbox", "console", "setup"}
	files := []string{state.KeeperLog, state.ConsoleLog, state.OutputLog(runner.SetupLog)}
	if settings := s.Settings(); settings != nil {
		for _, service := range settings.Services {
			names = append(names, "service-"+service.Name)
			files = append(files, state.OutputLog(service.Name))
		}
	}
	if name == "" {
		name = names[0]
	}
	i := slices.Index(names, name)
	if i < 0 {
		return Log{}, hint.Wrap(errkind.NotFound.Mark(fmt.Errorf("there is no log %q", name)), hint.Suggest(name, names))
	}

	var whole bytes.Buffer
	err := s.Dir.ReadLog(ctx, files[i], false /* follow */, &whole)
	tail := whole.Bytes()
	if len(tail) > maxSize {
		tail = tail[len(tail)-maxSize:]
		tail = tail[bytes.IndexByte(tail, '\n')+1:] // Drop the incomplete first line.
	}
	return Log{Name: name, Names: names, Text: string(tail)}, err
}
