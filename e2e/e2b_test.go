//go:build vm

package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// This file runs E2B's real SDKs against `vivarium serve --e2b`. testdata/e2b has the programs.

// e2bProject returns a project with these templates:
//
//   - "vm" is the first, and so the default. Its workspace and its share are declared as writable. It has a secret.
//   - "container" is quick, and has a Jupyter kernel.
//   - "pooled" can be applied as it is, so that its keeper's pool serves the SDKs.
func e2bProject(t testing.TB, memory string) *project {
	p := newProjectOn(t, "container", "")
	jupyter := fmt.Sprintf(`
  share "jupyter" {
    source = %q
    target = "/opt/jupyter"
    mode   = "read-only"
  }
  env = { PYTHONPATH = "/opt/jupyter" }
`, assets+"/tools/jupyter")
	p.write(map[string]string{"greeting": "hello\n", "../data/file": "data\n", "../token.txt": token})
	p.write(map[string]string{"vivarium.hcl": fmt.Sprintf(`
sandbox "vm" {
  image  = "host"
  memory = %[1]q
  pool { size = 1 }
  share "data" {
    source = "../data"
    target = "/data"
    mode   = "read-write"
  }
  network {
    allow = ["internet.test", "*.example.test"]
    forward "web" { guest = 3000 }
  }
  secret "TOKEN" {
    from_file = "../token.txt"
    hosts     = ["api.example.test"]
  }
  %[2]s
}
sandbox "container" {
  image     = "host"
  isolation = "container"
  memory    = %[1]q
  %[2]s
}
sandbox "pooled" {
  image  = "host"
  memory = %[1]q
  pool { size = 2 }
  workspace { mode = "clone" }
  network { allow = ["a.example.test"] }
}
`, memory, jupyter)})
	p.commitAll()
	p.ok("trust")
	testenv.Must(t, os.CopyFS(p.root+"/e2b", os.DirFS("testdata/e2b")))
	return p.with("SLOWNESS=" + fmt.Sprint(testenv.Timeout(time.Second).Seconds()))
}

// serveE2B starts the server, and returns a copy of the project whose environment has the variables that it has
// printed.
func (p *project) serveE2B(flags ...string) (*project, *exec.Cmd) {
	line, server := p.serve(append([]string{"--e2b"}, flags...)...)
	variables, isExport := strings.CutPrefix(line, "export ")
	if !isExport {
		p.Fatalf("the server has printed %q", line)
	}
	return p.with(strings.Fields(variables)...), server
}

func (p *project) pythonSDK(args ...string) *exec.Cmd {
	env := "PYTHONPATH=" + assets + "/tools/e2b-python:" + p.root + "/e2b"
	return p.with(env).program("/usr/bin/python3", append([]string{"-B"}, args...)...)
}

func (p *project) javaScriptSDK(script string) *exec.Cmd {
	node := assets + "/tools/agents-more/bin/node" // The SDK needs Node 22.
	return p.with("NODE_PATH="+assets+"/tools/e2b-js/node_modules").program(node, p.root+"/e2b/"+script)
}

// passes runs a program that may take minutes, and shows its output if it fails.
func (p *project) passes(cmd *exec.Cmd) {
	p.Helper()
	if r := capture(cmd); r.status != 0 {
		p.Errorf("%s%s", r.out, r.err)
	}
}

func TestE2B(t *testing.T) {
	p := e2bProject(t, "1GiB")
	p, _ = p.with(startSite(p).trustedBy(p)).serveE2B()
	t.Run("python", func(t *testing.T) { p.in(t).passes(p.pythonSDK("-m", "unittest", "-v", "sandboxes")) })
	t.Run("javascript", func(t *testing.T) { p.in(t).passes(p.javaScriptSDK("sandboxes.js")) })
	t.Run("interpreter", func(t *testing.T) {
		p.in(t).passes(p.with("TEMPLATE=container").pythonSDK("-m", "unittest", "-v", "interpreter"))
	})
	p.expect(p.onHost("git status --short; cat ../data/*"), "data")
}

func TestLongE2BInterpreterInAVM(t *testing.T) {
	p, _ := e2bProject(t, "1GiB").serveE2B()
	const test = "interpreter.Interpreter.test_state_output_and_errors"
	p.passes(p.with("TEMPLATE=vm").pythonSDK("-m", "unittest", "-v", test))
}

func TestE2BLimitsAndTeardown(t *testing.T) {
	const key = "e2b_00000000000000000000000000000000000000aa"
	p := e2bProject(t, "1GiB")
	p.ok("apply", "-s", "pooled")
	testenv.EventuallyWithin(t, testenv.Timeout(2*time.Minute), "the pool is full", func() bool {
		return strings.Contains(p.ok("status", "-s", "pooled"), "2 of 2 ready")
	})
	p, server := p.with("E2B_API_KEY="+key).serveE2B("--max-memory", "2GiB")
	p.expect(p.onHost("echo $E2B_API_KEY"), key)

	// The key opens nothing of the dashboard, however it is sent.
	for _, header := range []string{"X-API-Key: " + key, "Authorization: Bearer " + key} {
		status := p.onHost(fmt.Sprintf(`curl -s -o /dev/null -w '%%{http_code}' -H %q $E2B_API_URL/api/v1/sandboxes`, header))
		p.expect(status, fmt.Sprint(http.StatusUnauthorized))
	}

	p.passes(p.pythonSDK("-m", "unittest", "-v", "limits"))
	p.contains(p.ok("status", "-s", "pooled"), "1 in use")
	testenv.Must(t, server.Process.Kill())
	_ = server.Wait()
	testenv.Eventually(t, "the lease has ended", func() bool {
		return strings.Contains(p.ok("status", "-s", "pooled"), "0 in use")
	})
	p.ok("stop", "-s", "pooled")
	p.checkNothingRuns()
}

// TestSoakOfE2B keeps 20 sandboxes busy for five minutes, and then checks that the server has let go of everything.
func TestSoakOfE2B(t *testing.T) {
	if !*slow {
		t.Skip("it takes minutes; `make soak` runs it")
	}
	p, server := e2bProject(t, "512MiB").serveE2B()
	describe := func() (descriptors, children int) {
		open, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fd", server.Process.Pid))
		return len(open), len(processes()[qemuName])
	}
	testenv.EventuallyWithin(t, 2*time.Minute, "both pools are full", func() bool {
		_, machines := describe()
		return machines == 3
	})
	time.Sleep(10 * time.Second) // The last spare finishes its boot.
	descriptors, machines := describe()

	r := capture(p.pythonSDK(p.root+"/e2b/load.py", "20", "300"))
	t.Logf("%s%s\nThe server has peaked at %.0f MiB.", r.out, r.err, peakMiB(p, server))
	p.expect(fmt.Sprint(r.status), "0")
	testenv.EventuallyWithin(t, 2*time.Minute, "the server holds no more than before", func() bool {
		descriptorsNow, machinesNow := describe()
		return descriptorsNow <= descriptors && machinesNow == machines
	})
}

// BenchmarkE2B compares create, one command and kill through the Python SDK with `vivarium run`, from the same pool.
func BenchmarkE2B(b *testing.B) {
	p := e2bProject(b, "1GiB")
	p.ok("apply", "-s", "pooled")
	p, _ = p.serveE2B("-s", "pooled")
	for name, baseline := range map[string][]string{"same command": {"bash", "-l", "-c", "true"}, "true": {"true"}} {
		b.Run(name, func(b *testing.B) {
			var seconds [2][]float64
			script := []string{p.root + "/e2b/timing.py", fmt.Sprint(scaled(11))}
			output := p.in(b).succeed(p.pythonSDK(append(script, baseline...)...))
			testenv.Must(b, json.Unmarshal([]byte(output), &seconds))
			reportTimes(b, seconds, time.Second)
		})
	}
}

// BenchmarkE2BTransfer compares the server's peak memory after a file of 2 GiB has gone into a sandbox and back, with
// its peak after a file of 32 MiB.
func BenchmarkE2BTransfer(b *testing.B) {
	p, server := e2bProject(b, "1GiB").serveE2B("-s", "container")
	peakAfter := func(mebibytes string) float64 {
		p.passes(p.pythonSDK(p.root+"/e2b/transfer.py", mebibytes))
		return peakMiB(p, server)
	}
	small := peakAfter("32")
	large := peakAfter("2048")
	b.ReportMetric(large, "peak-MiB")
	b.ReportMetric(large/small, "ratio")
}

// peakMiB returns the most memory that a running process has used so far.
func peakMiB(p *project, cmd *exec.Cmd) float64 {
	kibibytes, err := strconv.Atoi(p.onHost(fmt.Sprintf("awk '/^VmHWM/ { print $2 }' /proc/%d/status", cmd.Process.Pid)))
	testenv.Must(p, err)
	return float64(kibibytes) / 1024
}
