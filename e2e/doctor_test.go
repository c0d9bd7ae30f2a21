//go:build vm

package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/doctor"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// bootChecks runs `doctor --boot`. It returns the exit status, one line with each check's name and level, and the
// findings.
func (p *project) bootChecks(flags ...string) (int, string, []doctor.Finding) {
	p.Helper()
	r := p.try(append([]string{"doctor", "--boot", "--json"}, flags...)...)
	var report struct{ Findings []doctor.Finding }
	if err := json.Unmarshal([]byte(r.out), &report); err != nil {
		p.Fatalf("%v in %+v", err, r)
	}
	var levels []string
	for _, f := range report.Findings {
		levels = append(levels, f.Check+": "+string(f.Level))
		if f.Level == doctor.Failure {
			p.Logf("%+v", f)
		}
	}
	return r.status, strings.Join(levels, ", "), report.Findings
}

const allChecksPass = "boot: ok, command: ok, share: ok, held file: ok, network: ok, jail: ok, teardown: ok"

func TestDoctorBoot(t *testing.T) {
	p := newProject(t, ordinary(), "")
	testenv.Must(t, os.Rename(p.dir+"/vivarium.hcl", p.dir+"/aside"))
	defer os.Rename(p.dir+"/aside", p.dir+"/vivarium.hcl")

	status, levels, findings := p.bootChecks()
	p.expect(levels, allChecksPass)
	p.contains(findings[0].Detail, "host image started on qemu with "+string(accel))
	left, _ := filepath.Glob(filepath.Dir(p.dir) + "/vivarium-doctor*")
	_, err := os.Stat(p.home + "/.local/state/vivarium/sandboxes")
	leftState := err == nil
	if status != 0 || len(left) > 0 || leftState {
		t.Errorf("doctor exited with %d, left the temporary files %v, and left state: %t", status, left, leftState)
	}
	p.checkNothingRuns()

	// Without --boot, the flags are still checked against the host.
	p.contains(p.ok("doctor", "--image", "host"), "this host has what the host image needs on qemu")
	for _, args := range [][]string{{"doctor", "--image", "nope"}, {"doctor", "--boot", "--image", "nope"}} {
		r := p.try(args...)
		if r.status != 1 || !strings.Contains(r.out, `Unknown image "nope"`) || strings.Contains(r.out, "bug report") {
			t.Errorf("%v: %+v", args, r)
		}
	}

	// One check that fails does not hide the others.
	p.write(map[string]string{"../home/.local/bin/bwrap": "#!/bin/sh\necho no namespaces here >&2; exit 1\n"})
	status, levels, findings = p.bootChecks()
	p.expect(levels, strings.Replace(allChecksPass, "jail: ok", "jail: error", 1))
	p.contains(findings[5].Detail+findings[5].Hint, "no namespaces here", "--report")
	if status != 1 {
		t.Errorf("doctor exited with %d, want 1", status)
	}
}

// In a project, doctor boots the kind of guest that the project declares.
func TestDoctorBootInAProject(t *testing.T) {
	p := newProjectWithImage(t, "container", config.NixOSImage, "")
	_, levels, _ := p.bootChecks(p.inputs...)
	p.expect(levels, "file: error") // running in a container needs the user's approval
	_, levels, findings := p.bootChecks(p.building("--trust")...)
	p.expect(levels, allChecksPass)
	p.contains(findings[0].Detail, "nixos image started on container")

	// The lock file of a cloned project could make Nix build a stranger's programs for the host, so it needs approval.
	pins := config.BuiltinPins()
	pins.Nixpkgs.Owner = "stranger"
	p.write(map[string]string{config.LockFileName: string(pins.LockText())})
	_, levels, findings = p.bootChecks(p.inputs...)
	p.expect(levels, "file: error")
	p.contains(findings[0].Detail, "needs your approval")
}

func TestAFailedBootSuggestsDoctor(t *testing.T) {
	p := newProject(t, ordinary(), `image = "host"`)
	const failingQEMU = "#!/bin/sh\necho \"$0: cannot set up guest memory\" >&2; exit 1\n"
	p.write(map[string]string{"../fake/bin/qemu": failingQEMU})
	p = p.with("VIVARIUM_QEMU=" + filepath.Dir(p.dir) + "/fake/bin/qemu")
	for _, args := range [][]string{{"apply"}, {"run", "true"}} {
		p.contains(p.try(args...).err,
			"cannot set up guest memory", "`vivarium doctor --boot`", "`vivarium doctor --report`")
	}
	r := p.try("doctor", "--boot", "--report")
	p.contains(r.out, "error    boot", "$VIVARIUM_QEMU: cannot set up guest memory")
	if r.status != 1 || strings.Contains(r.out+r.err, "longlong") {
		t.Errorf("want status 1 and a report without the project's path, got %+v", r)
	}
}

func TestDoctorReportKeepsTheUserOut(t *testing.T) {
	p := newProject(t, ordinary(), "")
	p.write(map[string]string{"vivarium.hcl": `sandbox "private-name" {
  env = { A = "private-value" }
  network { allow = ["private.example.com"] }
  share "private-share" { source = "../private-absent" }
  secret "PRIVATE_NAME" {
    from_command = ["private-command"]
    expose       = true
  }
}`, "../home/.local/bin/nft": "#!/bin/sh\n"})
	p = p.with(
		"HTTPS_PROXY=http://tester:private-password@127.0.0.1:3128",
		"ANTHROPIC_API_KEY=private-key",
		"VIVARIUM_VAR_x=private-variable",
		"VIVARIUM_KERNEL="+p.root+"/private kernels/vmlinuz",
	)
	hostname, err := os.Hostname()
	testenv.Must(t, err)
	forbidden := regexp.MustCompile(
		`(?i)private|tester|longlong|a b,c|vivarium-test|\b` + regexp.QuoteMeta(hostname) + `\b`)
	check := func(wanted ...string) {
		for _, flags := range [][]string{{"--report"}, {"--report", "--json"}, {"--report", "--boot"}} {
			r := p.try(append([]string{"doctor"}, flags...)...)
			p.contains(r.out, append(wanted, "distribution", "QEMU emulator version", "HTTPS_PROXY", "$PATH/nft")...)
			if found := forbidden.FindString(r.out + r.err); found != "" {
				t.Errorf("%v shows %q:\n%s%s", flags, found, r.out, r.err)
			}
		}
	}
	check("image=host backend=qemu", "secrets=1", "2 of its checks failed")
	p.write(map[string]string{"vivarium.local.hcl": "private mistake"})
	check("1 of its checks failed")
	testenv.Must(t, os.Remove(p.dir+"/vivarium.local.hcl"))
}

// TestOtherHostSettings runs vivarium under bubblewrap, which replaces some of this machine's files.
func TestOtherHostSettings(t *testing.T) {
	p := newProject(t, ordinary(), `image = "host"`)
	runWith := func(replacements []string, args ...string) result {
		return p.run(p.program("bwrap", slices.Concat([]string{"--dev-bind", "/", "/"}, replacements, args)...))
	}
	emptied := func(dirs ...string) (args []string) {
		for _, dir := range dirs {
			if _, err := os.Stat(dir); err == nil {
				args = append(args, "--tmpfs", dir)
			}
		}
		return args
	}

	inTokyo := []string{"--ro-bind", "/usr/share/zoneinfo/Asia/Tokyo", hostfs.Resolve("/etc/localtime")}
	p.expect(runWith(inTokyo, "vivarium", "run", "date", "+%z").out, "+0900\n")

	p.write(map[string]string{"../os-release": "ID=arch\n"})
	archWithoutKernel := append(emptied("/boot", "/usr/lib/modules", p.root+"/cache"),
		"--ro-bind", p.dir+"/../os-release", hostfs.Resolve("/etc/os-release"))
	r := runWith(archWithoutKernel, "vivarium", "doctor")
	p.contains(fmt.Sprintf("status %d: %s", r.status, r.out), "status 1:", "cannot download one", "pacman -S linux")

	p.configure("image = \"host\"\nsecret \"T\" {\nfrom_env = \"HOME\"\nhosts = [\"example.test\"]\n}")
	p.ok("plan")
	p.contains(runWith(emptied("/etc/ssl", "/etc/pki"), "vivarium", "plan").err, "The host lacks CA certificates")
}
