package runner

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/net/approval"
	"github.com/vivarium-sandbox/vivarium/internal/net/sshkey"
	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/meter"
	"github.com/vivarium-sandbox/vivarium/internal/vm/backend"
	"github.com/vivarium-sandbox/vivarium/internal/vm/executor"
	"github.com/vivarium-sandbox/vivarium/internal/vm/guestconfig"
	"github.com/vivarium-sandbox/vivarium/internal/vm/instance"
	"github.com/vivarium-sandbox/vivarium/internal/vm/network"
	"github.com/vivarium-sandbox/vivarium/internal/vm/programs"
	"github.com/vivarium-sandbox/vivarium/internal/vm/restore"
	"github.com/vivarium-sandbox/vivarium/internal/vm/settings"
	"github.com/vivarium-sandbox/vivarium/internal/vm/tools"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/session"
)

// A launch has two halves. This file is the first half, which boots a guest and gives it its system, but
// none of the user's files or secrets. A [Spare] waits between the halves. launch.go is the second half.

// A phase says how far a launch has got.
type phase int

const (
	// phaseSpare is the phase of a [Spare] from its boot until [Spare.Start]. Nobody uses the machine yet.
	phaseSpare phase = iota
	// phaseInUse means that the machine belongs to a user, and that the setup is not running.
	phaseInUse
	// phaseSetup lasts from the start of the setup until it has succeeded.
	phaseSetup
)

// boot starts a machine in the phase initial. It uses a snapshot if it can, and falls back to a cold boot.
func (b *Blueprint) boot(ctx context.Context, opts Options, initial phase) (*Machine, error) {
	if b.spec.Built == nil {
		return nil, errors.New("the blueprint is not realized")
	}
	opts = opts.withDefaults()
	if opts.Cold || !restore.Supported(&b.spec) {
		return b.bootFrom(ctx, nil, opts, initial)
	}

	snapshot := &restore.Attempt{}
	m, snapshotErr := b.bootFrom(ctx, snapshot, opts, initial)
	coldBootMayHelp := snapshotErr != nil && snapshot.Suspect() && ctx.Err() == nil
	if !coldBootMayHelp {
		return m, snapshotErr
	}
	m, err := b.bootFrom(ctx, nil, opts, initial)
	if err != nil {
		return nil, err
	}
	snapshot.Reject(snapshotErr, opts.Log, opts.Progress)
	return m, nil
}

// bootFrom makes one attempt to start a guest. A nil snapshot means a cold boot.
func (b *Blueprint) bootFrom(
	ctx context.Context, snapshot *restore.Attempt, opts Options, initial phase,
) (*Machine, error) {
	inst, err := instance.New(cmp.Or(opts.Dir, rand.Text())) // The argument marks the machine's processes.
	if err != nil {
		return nil, err
	}
	resolved := b.spec // a copy, because the caller may build the blueprint again
	m := &Machine{
		spec:     &resolved,
		opts:     opts,
		audit:    audit.Open(opts.Audit),
		instance: inst,
		network:  network.New(inst, &resolved, opts.Log),
		snapshot: snapshot,
		harmless: make(chan struct{}),
		phase:    initial,
	}
	memoryGiB := float64(resolved.Sandbox.Memory) / float64(config.GiB)
	m.meter = meter.NewSampler(memoryGiB, m.counters, opts.Meter)

	err = m.runOrTearDown(ctx, m.bootGuest)
	if err == nil {
		return m, nil
	}
	if inst.VM != nil && ctx.Err() == nil { // errors from before the VM started have their own hints
		err = instance.SuggestDoctor(err)
	}
	return nil, err
}

func (m *Machine) counters() meter.Counters {
	return meter.Counters{CPU: m.instance.Procs.CPUTime(), Refused: m.network.Refusals()}
}

// bootGuest is the first half of a launch. For a spare, it leaves two steps to [Spare.Start]: opening the forwarded
// ports, and recording the shares' git refs, by which the guest's commits are later told from the user's.
func (m *Machine) bootGuest() error {
	inst := m.instance
	if m.phase != phaseSpare {
		if err := inst.Check(m.network.OpenForwards(m.opts.isThrowaway(), m.opts.Progress)); err != nil {
			return err
		}
	}
	if err := inst.Check(m.openHostFiles()); err != nil {
		return err
	}
	if err := inst.Check(m.startProcesses()); err != nil {
		return err
	}
	if m.phase != phaseSpare { // record the git refs while the guest boots, before it can write to a share
		if err := inst.Check(m.files.BeginWrites(inst.Context())); err != nil {
			return err
		}
	}
	return inst.WithTimeout(m.setUpGuest)
}

// openHostFiles prepares the machine's directory, its shares and its deploy key.
func (m *Machine) openHostFiles() error {
	ctx := m.instance.Context()
	var err error
	if m.opts.isThrowaway() {
		m.scratch, err = hostfs.NewScratch()
		if err != nil {
			return err
		}
	}

	m.disk, err = programs.PlanDisk(ctx, m.spec, m.Dir())
	if err != nil {
		return err
	}
	m.files, err = session.Open(ctx, session.Options{
		Layout:       m.spec.Workspace,
		Capabilities: m.spec.Capabilities(),
		Dir:          m.Dir(),
		HasDisk:      m.disk.Exists,
		SetupOutputs: m.disk.SetupOutputs,
		HeldDir:      cmp.Or(m.opts.Held, filepath.Join(m.Dir(), "held")),
		History:      checkpoint.Store{Dir: m.opts.History},
		HistoryLimit: int64(cmp.Or(m.spec.Sandbox.UndoLimit, config.DefaultUndoLimit)),
		Audit:        m.audit,
		Log:          m.opts.Log,
	})
	if err := m.instance.Check(err); err != nil {
		return err
	}

	m.setupDue, err = m.disk.SetupIsDue(m.files.NeedsSeeding())
	if err != nil {
		return err
	}
	if m.spec.Sandbox.Git.DeployKey {
		m.deployKey, err = sshkey.Load(ctx, cmp.Or(m.opts.DeployKey, filepath.Join(m.Dir(), "deploy_key")))
	}
	return err
}

// startProcesses starts the file server and the VM, and gives the VM its disk, network and memory.
func (m *Machine) startProcesses() error {
	inst := m.instance
	vm := m.spec.Hardware(m.opts.isThrowaway())
	vm.Console = m.opts.Console
	output := backend.LogWriter(m.opts.Log)
	vm.Log = output
	var devices fds.Files // the VM gets its own copies of these
	defer devices.Close()

	// The file server starts up while the disk is being made. Until Wait returns, only Attach may use vm.
	var attaching errgroup.Group
	attaching.Go(func() error { return m.disk.Attach(inst.Context(), &vm, &devices) })
	serverSocket, serverErr := m.files.StartServer(inst.Procs, m.exports(), output)
	diskErr := attaching.Wait()
	if err := inst.Check(serverErr); err != nil {
		return err
	}
	if err := inst.Check(diskErr); err != nil {
		return err
	}
	vm.Files = serverSocket

	startOptions := network.StartOptions{Dir: m.Dir(), RunsSetup: m.setupDue, Audit: m.audit}
	if m.opts.Approvals != "" {
		startOptions.Approvals = approval.NewQueue(m.opts.Asked)
	}
	nic, err := m.network.Start(startOptions)
	devices = append(devices, nic.Frames, nic.Tap)
	if err := inst.Check(err); err != nil {
		return err
	}
	vm.Network, vm.Tap, vm.MAC, vm.Tunnel = nic.Frames, nic.Tap, nic.MAC, nic.Tunnel

	if m.snapshot != nil {
		vm.Portable = true
		vm.RAM, err = m.snapshot.Open(inst, m.spec, vm, m.opts.Log)
		if err := inst.Check(err); err != nil {
			return err
		}
		vm.Incoming = true // set only now, because Open may use vm to boot the guest that it snapshots
	}
	return inst.Start(m.spec.Backend(), vm)
}

func (m *Machine) exports() []proto.Export { return guestconfig.Exports(m.spec, m.files.Exports()) }

// setUpGuest connects to the supervisor, and sends it the mounts, files and firewall rules of this sandbox.
func (m *Machine) setUpGuest() error {
	inst := m.instance
	if err := inst.Check(m.connect()); err != nil {
		return err
	}

	bundle, err := m.network.CABundle()
	if err != nil {
		return err
	}
	guest := guestconfig.Config{
		Spec:         m.spec,
		Link:         m.network.Link,
		CABundle:     bundle,
		DeployKey:    m.deployKey.File,
		FromSnapshot: m.snapshot != nil,
		DiskIsNew:    !m.disk.Exists,
	}
	m.executor = &executor.Executor{
		Instance: inst,
		Config:   guest,
		Settings: settings.New(m.spec, inst.Guest, m.network),
		Tools:    tools.NewSet(m.spec),
		Audit:    m.audit,
	}

	setup, err := guest.Setup(time.Now(), guestconfig.NewEntropy())
	if err != nil {
		return err
	}
	if err := inst.Check(inst.Configure(proto.Request{Setup: setup})); err != nil {
		return err
	}
	return inst.Check(m.network.OpenTunnel())
}

func (m *Machine) connect() error {
	if m.snapshot != nil {
		return m.snapshot.Restore(m.instance, m.opts.Log)
	}
	return m.instance.Connect(proto.Greeting)
}
