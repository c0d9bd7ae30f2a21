//go:build vm

package e2e

import (
	"fmt"
	"os/exec"
	"testing"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// BenchmarkUndoCost compares a share that has a history with a share of the same guest that has none. Each step is an
// exec of its own, and so has its own checkpoint: every rewrite copies a file, and every deletion keeps one.
func BenchmarkUndoCost(b *testing.B) {
	const rounds = 5
	p := benchProject(b, `image = "host"
  share "on" {
    source = "on"
    mode   = "read-write"
  }
  share "off" {
    source = "off"
    mode   = "read-write"
    undo   = false
  }`)
	p.onHost("mkdir on off")
	p.ok("apply", "--trust")

	const write = `printf -v text %13000s; for d in {1..100}; do for f in {1..50}; do echo "$text" > $d/$f; done; done`
	steps := []struct{ name, script string }{
		{"create", "mkdir {1..100}; " + write},
		{"rewrite", write},
		{"read", "tar -c . | cat >/dev/null"},
		{"delete", "rm -r *"},
	}
	times := make([][2][]time.Duration, len(steps))
	for round := range rounds + 1 {
		for i, step := range steps {
			for turn := range 2 {
				side := (round + turn) % 2 // Each share goes first in every other round.
				p.shAsRoot("echo 3 > /proc/sys/vm/drop_caches; tar --version")
				start := time.Now()
				p.sh(fmt.Sprintf("cd /mnt/%s; %s", []string{"on", "off"}[side], step.script))
				times[i][side] = append(times[i][side], time.Since(start))
			}
		}
	}
	for i, step := range steps {
		b.Run(step.name, func(b *testing.B) { testenv.Report(b, [2][]time.Duration{times[i][0][1:], times[i][1][1:]}) })
	}
}

// BenchmarkUndoRestore compares the undo of 20,000 deletions, while the guest runs, with `cp -a` of those files.
func BenchmarkUndoRestore(b *testing.B) {
	p := benchProject(b, `image = "host"`)
	content, files := string(randomBytes(13<<10)), map[string]string{}
	for i := range 20_000 {
		files[fmt.Sprintf("tree/%d/%d/%d", i/500, i/50, i)] = content
	}
	p.write(files)

	undo := func() *exec.Cmd {
		p.ok("history", "--clear")
		p.sh("rm -r tree")
		return p.command("undo")
	}
	copyTree := func() *exec.Cmd {
		p.onHost("rm -rf ../copy")
		return p.program("cp", "-a", "tree", "../copy")
	}
	compare(b, p, 3, undo, copyTree)
}
