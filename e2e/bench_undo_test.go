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
// exec of its own, and so has its own checkpoint: every rewrite copies a file, and every deletion keeps one. The speed
// of a shared machine drifts within seconds, so the two shares take turns after every 500 files.
func BenchmarkUndoCost(b *testing.B) {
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

	const write = `for d in {1..10}; do for f in {1..50}; do echo "$text" > $part/$d/$f; done; done`
	steps := []struct{ name, script string }{
		{"create", "mkdir -p $part/{1..10}; " + write},
		{"rewrite", write},
		{"read", "tar -c $part | cat >/dev/null"},
		{"delete", "rm -r $part"},
	}
	// This script prints the microseconds that a step has taken on each share.
	const inTurns = `printf -v text %%13000s; declare -A total; order="on off"
		for part in {1..%d}; do
			for share in $order; do
				cd /mnt/$share; start=${EPOCHREALTIME/./}; %s; total[$share]=$((total[$share] + ${EPOCHREALTIME/./} - start))
			done
			order="${order#* } ${order%% *}"
		done
		echo ${total[on]} ${total[off]}`

	times := make([][2][]time.Duration, len(steps))
	for range scaled(3) {
		for i, step := range steps {
			p.shAsRoot("echo 3 > /proc/sys/vm/drop_caches; tar --version; rm --version")
			var on, off int64
			_, err := fmt.Sscan(p.sh(fmt.Sprintf(inTurns, scaled(10), step.script)), &on, &off)
			testenv.Must(b, err)
			times[i][0] = append(times[i][0], time.Duration(on)*time.Microsecond)
			times[i][1] = append(times[i][1], time.Duration(off)*time.Microsecond)
		}
	}
	for i, step := range steps {
		b.Run(step.name, func(b *testing.B) { testenv.Report(b, times[i]) })
	}
}

// BenchmarkUndoRestore compares the undo of 20,000 deletions, while the guest runs, with `cp -a` of those files.
func BenchmarkUndoRestore(b *testing.B) {
	p := benchProject(b, `image = "host"`)
	content, files := string(randomBytes(13<<10)), map[string]string{}
	for i := range scaled(20_000) {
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
