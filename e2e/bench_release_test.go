//go:build vm && upgrade

package e2e

import (
	"os/exec"
	"testing"
	"time"
)

// BenchmarkRelease compares the current build with the last release, each in a project of its own.
func BenchmarkRelease(b *testing.B) {
	projects := []*project{newProject(b, ordinary(), ""), newProject(b, ordinary(), "")}
	projects[1] = projects[1].with("PATH=" + assets + "/released:" + systemPath())
	current, released := projects[0], projects[1]
	for _, p := range projects {
		defer p.ok("destroy", "--force")
		p.configure(`image = "host"`)
		p.commitAll()
	}

	// measure calls prepare for both projects before each command, so that neither disturbs the other.
	measure := func(name string, rounds int, prepare func(*project), args ...string) {
		commandIn := func(p *project) func() *exec.Cmd {
			return func() *exec.Cmd {
				prepare(current)
				prepare(released)
				return p.command(args...)
			}
		}
		b.Run(name, func(b *testing.B) { compare(b, current.in(b), rounds, commandIn(current), commandIn(released)) })
	}
	nothing := func(*project) {}
	measure("version", 101, nothing, "version")
	measure("plan", 51, nothing, "plan")
	measure("snapshot", 9, nothing, "run", "true")
	measure("cold", 7, nothing, "run", "--cold", "true")

	for _, p := range projects {
		p.configure("image = \"host\"\npool {}")
		p.ok("apply")
	}
	measure("pool", 11, func(p *project) { p.awaitPool(1) }, "run", "true")
	for _, p := range projects {
		p.configure(`image = "host"`)
		p.ok("apply")
	}
	measure("exec", 61, nothing, "exec", "true")

	for _, p := range projects {
		p.tree("tree", 5000)
	}
	outliveCache := func(*project) { time.Sleep(time.Second / 2) }
	measure("git status", 7, outliveCache, "exec", "git", "-C", "tree", "--no-optional-locks", "status", "--short")
}
