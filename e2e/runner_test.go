//go:build vm

package e2e

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// TestGoAPI uses package runner to pause a guest in the middle of its writes, and to power it off. It does so on each
// installed QEMU: on Debian 12, scripts/setup adds version 10 to the system's 7.2.
func TestGoAPI(t *testing.T) {
	name := "qemu-system-" + hostinfo.Arch()
	programs := map[string]string{"system": testenv.Binary(name)}
	osRelease, _ := os.ReadFile("/etc/os-release")
	if strings.Contains(string(osRelease), "VERSION_CODENAME=bookworm") {
		programs["backports"] = backportedQEMU()
	}
	for which, program := range programs {
		t.Run(which, func(t *testing.T) {
			p := newProject(t, superuser(), `image = "host"`)
			for _, entry := range append(p.env, "VIVARIUM_QEMU="+program) {
				name, value, _ := strings.Cut(entry, "=")
				t.Setenv(name, value)
			}
			file, err := config.Load(p.dir+"/vivarium.hcl", config.Options{})
			testenv.Must(t, err)
			var log termtext.Ring
			if which == "system" {
				testBlueprint(t, file.Sandboxes[0])
			}
			options := runner.Options{Dir: p.root + "/machine", Log: slog.New(slog.NewTextHandler(&log, nil))}
			machine, err := runner.Start(t.Context(), file.Sandboxes[0], options)
			testenv.Must(t, err)
			defer machine.Stop()

			written := make(chan error)
			go func() {
				const script = `i=0; until [ -e enough ]; do echo $((i+=1)) >> counted; done
					seq $i | cmp - counted && curl -s internet.test > fetched`
				command := runner.Command{Args: []string{"sh", "-c", script}}
				_, err := machine.Exec(t.Context(), command, runner.Stdio{Stderr: t.Output()})
				written <- err
			}()
			for range 3 {
				before := p.read("counted")
				testenv.Eventually(t, "the guest writes", func() bool { return p.read("counted") != before })
				testenv.Must(t, machine.Pause())
				paused := p.read("counted")
				time.Sleep(100 * time.Millisecond)
				p.expect(p.read("counted"), paused)
				testenv.Must(t, machine.Resume())
			}
			testExecOnAPausedGuest(t, machine)
			p.write(map[string]string{"enough": ""})
			testenv.Must(t, <-written)
			p.contains(p.read("fetched"), "hello from")
			err = machine.Stop()
			if err != nil || strings.Contains(log.Tail(100), "WARN") {
				t.Errorf("the guest did not stop cleanly: %v\n%s", err, log.Tail(100))
			}

			file.Sandboxes[0].Workspace.Source = p.home
			if _, err := runner.Start(t.Context(), file.Sandboxes[0], runner.Options{}); err == nil {
				t.Error("a share of the home directory was not refused")
			}
		})
	}
}

// testExecOnAPausedGuest starts more commands than the control channel has streams. The paused guest answers none of
// them, and each call must still return when its context ends.
func testExecOnAPausedGuest(t *testing.T, machine *runner.Machine) {
	testenv.Must(t, machine.Pause())
	var calls sync.WaitGroup
	for range 40 {
		calls.Go(func() {
			ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
			defer cancel()
			_, err := machine.Exec(ctx, runner.Command{Args: []string{"true"}}, runner.Stdio{})
			if !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("Exec returned %v, want a deadline error", err)
			}
		})
	}
	defer watchForHang(t, "Exec on a paused guest")()
	calls.Wait()
	testenv.Must(t, machine.Resume())
}

// testBlueprint checks that building a [runner.Blueprint] twice gives the same key, and that the blueprint can then
// start a machine through a [runner.Spare], which is a guest that was booted ahead of time.
func testBlueprint(t *testing.T, sandbox *config.Sandbox) {
	withSetup := *sandbox
	withSetup.Setup = &config.Setup{Command: []string{"true"}}
	b, err := runner.Prepare(t.Context(), &withSetup)
	testenv.Must(t, err)
	if b.Secrets() != nil {
		t.Error("the blueprint has secrets before Realize was called")
	}
	testenv.Must(t, b.Build(t.Context(), runner.Options{}))
	key := b.Key()
	testenv.Must(t, b.Build(t.Context(), runner.Options{}))
	testenv.Equal(t, b.Key(), key)

	spare, err := b.Spare(t.Context(), runner.Options{})
	testenv.Must(t, err)
	machine, err := spare.Start(t.Context(), nil, nil)
	testenv.Must(t, err)
	testenv.Must(t, machine.Stop())
}

// backportedQEMU returns the path of the newer QEMU that scripts/setup unpacks on Debian 12. Other hosts lack the file.
func backportedQEMU() string { return assets + "/tools/qemu/usr/bin/qemu-system-" + hostinfo.Arch() }
