package runner

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/vm/guestconfig"
	"github.com/vivarium-sandbox/vivarium/internal/vm/instance"
	"github.com/vivarium-sandbox/vivarium/internal/vm/programs"
	"github.com/vivarium-sandbox/vivarium/internal/vm/settings"
)

// This file is the second half of a launch. It gives a booted guest the user's shares and secrets,
// and runs the sandbox's setup and services. boot.go is the first half.

// Launch boots a realized blueprint, and returns when the guest is ready. If Launch fails, nothing is left running.
func (b *Blueprint) Launch(ctx context.Context, opts Options) (*Machine, error) {
	requested := time.Now()
	m, err := b.boot(ctx, opts, phaseInUse)
	if err != nil {
		return nil, err
	}
	return m.activate(ctx, requested, guestconfig.Daemons(m.spec), func() error { return m.mountShares(b.secrets) })
}

// activate finishes a launch that was requested at the given time. It calls mount to give the guest its shares, and
// later starts the daemons, the setup and the services.
func (m *Machine) activate(
	ctx context.Context, requested time.Time, daemons []proto.Daemon, mount func() error,
) (*Machine, error) {
	inst := m.instance
	m.phase = phaseInUse
	err := m.runOrTearDown(ctx, func() error {
		if err := inst.Check(inst.WithTimeout(mount)); err != nil {
			return instance.SuggestDoctor(err)
		}
		// Copying a workspace and running the setup have no timeout, so from here on the heartbeat ends a guest that hangs.
		go inst.Monitor()
		go m.files.ReplayEdits(inst.Context(), inst.Guest)
		if err := inst.Check(m.files.SeedClone(inst.Context(), m.executor.AsUser(), m.opts.Progress)); err != nil {
			return err
		}
		if err := inst.Check(m.files.PlaceReplacements(inst.Context(), m.executor.AsUser(), m.dotenvs())); err != nil {
			return err
		}
		if err := inst.Check(m.moveHiddenDirsToDisk()); err != nil {
			return err
		}
		if err := inst.Check(inst.WithTimeout(func() error { return inst.StartDaemons(daemons) })); err != nil {
			return instance.SuggestDoctor(err)
		}
		if err := m.network.ListenForDecisions(m.opts.Approvals, m.executor.Settings); err != nil {
			return err
		}
		return inst.Check(m.runSetup())
	})
	if err != nil {
		return nil, err
	}

	inst.MarkReady()
	m.audit.Add(audit.Event{Kind: audit.Sandbox, Action: "started", Subject: m.auditName()})
	m.meter.Start(inst.Context(), time.Since(requested))
	m.services = programs.StartServices(m.executor, m.opts.Output)
	context.AfterFunc(inst.Context(), m.tearDown)
	return m, nil
}

// mountShares gives the guest its shares and secrets.
func (m *Machine) mountShares(secrets Secrets) error {
	sandbox := m.spec.Sandbox
	m.executor.Settings.EnforceOnHost(settings.Values{Sandbox: sandbox, Secrets: secrets})
	secretFiles := guestconfig.SecretFiles(sandbox, secrets)
	return m.instance.Configure(proto.Request{Change: &proto.Change{
		Time:   time.Now(),
		Files:  slices.Concat(secretFiles, m.executor.Config.DeployKeyFiles(), m.files.Links()),
		Shares: m.files.Mounts(),
	}})
}

// moveHiddenDirsToDisk moves directories such as node_modules to the guest's disk. They work without that, so if the
// guest reports a failure, the user only gets a warning.
func (m *Machine) moveHiddenDirsToDisk() error {
	request := m.files.HiddenDirs()
	if request == nil {
		return nil
	}
	err := m.instance.Configure(proto.Request{HiddenDirs: request})
	if refusal, ok := errors.AsType[proto.RemoteError](err); ok {
		m.warning = "a hidden directory is not on the guest's disk: " + termtext.Line(refusal.Error())
		m.opts.Progress("warning: " + m.warning)
		return nil
	}
	return err
}

// dotenvs returns the guest's version of each .env file, by its path in the workspace.
func (m *Machine) dotenvs() map[string]string {
	current := m.executor.Settings.Current()
	return secret.GuestDotenvs(current.Sandbox, current.Secrets)
}

func (m *Machine) runSetup() error {
	if !m.setupDue {
		return nil
	}
	m.opts.Progress("Running the setup")
	m.phase = phaseSetup
	setup := programs.Setup{
		Executor: m.executor, Network: m.network, Files: m.files, Output: m.opts.Output(SetupLog), Dir: m.opts.Dir,
	}
	if err := setup.Run(m.instance.Context()); err != nil {
		return err
	}
	m.phase = phaseInUse
	return nil
}

// runOrTearDown runs one part of a launch. If that part fails, ctx is cancelled or anything else ends
// the machine meanwhile, runOrTearDown tears the machine down and returns the first cause.
func (m *Machine) runOrTearDown(ctx context.Context, part func() error) error {
	stopWatching := context.AfterFunc(ctx, func() { m.instance.End(context.Cause(ctx)) })
	if err := part(); err != nil {
		m.instance.End(err)
	}
	stopWatching()

	if !m.instance.Ending() {
		return nil
	}
	m.tearDown()
	return m.instance.Wait()
}

// auditName returns the machine's name in the audit log. Several throwaway machines of one sandbox can run at the same
// time, so each is named by its process group.
func (m *Machine) auditName() string {
	if m.opts.isThrowaway() {
		return fmt.Sprint("throwaway VM ", m.instance.Procs.ID())
	}
	return m.spec.Sandbox.Name
}
