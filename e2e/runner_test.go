//go:build vm

package e2e

import (
	"log/slog"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/host"
	"github.com/vivarium-sandbox/vivarium/internal/testenv"
	"github.com/vivarium-sandbox/vivarium/internal/text"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// TestGoAPI pauses a guest in the middle of its writes, and powers it off, on each
// QEMU there is. On Debian 12, scripts/setup adds version 10 to the system's 7.2.
func TestGoAPI(t *testing.T) {
	name := "qemu-system-" + host.Arch()
	programs := map[string]string{"system": testenv.Program(name)}
	if release, _ := os.ReadFile("/etc/os-release"); strings.Contains(string(release), "VERSION_CODENAME=bookworm") {
		programs["backports"] = assets + "/tools/qemu/usr/bin/" + name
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
			var log text.Ring
			machine, err := runner.Start(t.Context(), file.Sandboxes[0], runner.Options{Dir: p.root + "/machine", Log: slog.New(slog.NewTextHandler(&log, nil))})
			testenv.Must(t, err)
			defer machine.Stop()

			written := make(chan error)
			go func() {
				script := "i=0; until [ -e enough ]; do echo $((i+=1)) >> counted; done; seq $i | cmp - counted && curl -s internet.test > fetched"
				_, err := machine.Exec(t.Context(), runner.Command{Args: []string{"sh", "-c", script}}, runner.Stdio{Stderr: t.Output()})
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
			p.write(map[string]string{"enough": ""})
			testenv.Must(t, <-written)
			p.contains(p.read("fetched"), "hello from")
			if err := machine.Stop(); err != nil || strings.Contains(log.Tail(100), "WARN") {
				t.Errorf("%v\n%s", err, log.Tail(100))
			}

			file.Sandboxes[0].Workspace.Source = p.home
			if _, err := runner.Start(t.Context(), file.Sandboxes[0], runner.Options{}); err == nil {
				t.Error("a share of the home folder was not refused")
			}
		})
	}
}
