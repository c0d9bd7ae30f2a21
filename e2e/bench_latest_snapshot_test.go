//go:build vm

package e2e

import (
	"bufio"
	"io"
	"log/slog"
	"net"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
	"github.com/vivarium-sandbox/vivarium/internal/vm/restore"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// BenchmarkLatestSnapshot estimates how quick vivarium would be if the snapshot were taken as late as possible, of a
// guest that is completely set up and has its file system plugged in. A VM of the pool is such a guest. So the time is
// the sum of the host's part of a restore, and of a `run` from the pool in a QEMU that has no translated code, as is
// the case after a restore.
func BenchmarkLatestSnapshot(b *testing.B) {
	p := benchProject(b, "image = \"host\"\npool {}")
	restoreTime := p.restoreTimer()

	// Each new QEMU takes the socket over, so the socket leads to the VM that is waiting in the pool.
	socket := p.root + "/gdb.sock"
	pooled := p.withDevice("-gdb unix:" + socket + ",server=on,wait=off")
	pooled.ok("apply")
	defer pooled.ok("destroy")

	latestSnapshot := func() time.Duration {
		pooled.awaitPool(1)
		dropTranslatedCode(b, socket)
		runTime := p.timed(pooled.commandFunc("run", "--", "true"))()
		pooled.awaitPool(1) // The next VM's boot must not disturb the other measurements.
		return runTime + restoreTime()
	}
	compareTimes(b, 9, latestSnapshot, p.timed(p.commandFunc("run", "--cold", "--", "true")))
}

// restoreTimer returns a function that starts a guest from a snapshot in this process. That function returns the time
// that passed until the guest's CPU ran.
func (p *project) restoreTimer() func() time.Duration {
	inProcess := newProject(p.TB, superuser(), `image = "host"`)
	for _, entry := range inProcess.env {
		name, value, _ := strings.Cut(entry, "=")
		p.Setenv(name, value)
	}
	file, err := config.Load(inProcess.dir+"/vivarium.hcl", config.Options{})
	testenv.Must(p, err)
	blueprint, err := runner.Prepare(p.Context(), file.Sandboxes[0])
	testenv.Must(p, err)
	testenv.Must(p, blueprint.Realize(p.Context(), runner.Options{}))

	return func() time.Duration {
		resumed := make(chan time.Time, 1)
		noteResume := func(_ []string, attr slog.Attr) slog.Attr {
			if attr.Value.String() == restore.ResumedMessage {
				resumed <- time.Now()
			}
			return attr
		}
		logOptions := &slog.HandlerOptions{Level: slog.LevelDebug, ReplaceAttr: noteResume}
		log := slog.New(slog.NewTextHandler(io.Discard, logOptions))

		start := time.Now()
		m, err := blueprint.Launch(p.Context(), runner.Options{Log: log})
		testenv.Must(p, err)
		testenv.Must(p, m.Stop())
		if len(resumed) == 0 {
			p.Fatal("the guest did not start from a snapshot")
		}
		return (<-resumed).Sub(start)
	}
}

// dropTranslatedCode makes the QEMU of a paused VM forget the guest code that it has translated, which QEMU does
// whenever a debugger has stepped over an instruction. socket is the path of that QEMU's server for GDB. If a QEMU
// keeps its code all the same, the measured limit is too low, never too high. With KVM, nothing is translated.
func dropTranslatedCode(b *testing.B, socket string) {
	conn, err := net.Dial("unix", socket)
	testenv.Must(b, err)
	defer conn.Close()
	testenv.Must(b, conn.SetDeadline(time.Now().Add(time.Minute)))

	// vivarium has stopped the process of the paused VM too. The guest itself stays paused.
	for _, pid := range processes()[qemuName] {
		testenv.Must(b, unix.Kill(pid, unix.SIGCONT))
	}

	const step, stoppedAfterStep = "$s#73", "$T05"
	_, err = io.WriteString(conn, step)
	testenv.Must(b, err)
	reply, err := bufio.NewReader(conn).ReadString('#')
	testenv.Must(b, err)
	testenv.Contains(b, reply, stoppedAfterStep)
}
