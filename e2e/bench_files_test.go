//go:build vm

package e2e

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/fileserver"
)

// tree makes a git repository in dir with the given number of 13 KB files, 50 to a directory.
func (p *project) tree(dir string, files int) {
	content, tree := string(randomBytes(13<<10)), map[string]string{"../home/.gitconfig": testenv.GitConfig}
	for i := range files {
		tree[fmt.Sprintf("%s/%d/%d/%d", dir, i/500, i/50, i)] = content
	}
	p.write(tree)
	p.onHost("cd " + dir + "; sleep 1; git init -q; git add -A; git commit -qm tree")
}

// BenchmarkFiles compares vivarium's file server with the Rust virtiofsd, which serves the same directory to the same
// guest with its default cache policy. Unless it idles first, each round starts with the guest's caches empty.
func BenchmarkFiles(b *testing.B) {
	p := newProject(b, superuser(), `image = "host"`)
	p.tree(".", scaled(5000))
	socket := p.root + "/virtiofsd.sock"
	p.startVirtiofsd(socket, p.dir, "auto")
	p = p.withDevice("-chardev socket,id=peer,path=" + socket +
		" -device vhost-user-fs-pci,chardev=peer,queue-size=1024,tag=peer")
	p.ok("apply", "--cold")
	p.shAsRoot("mkdir /peer; mount -t virtiofs peer /peer")
	const gitStatus = "git --no-optional-locks status --short"
	withEmptyCaches := func(dir, script string) func() *exec.Cmd {
		return func() *exec.Cmd {
			p.shAsRoot("echo 3 > /proc/sys/vm/drop_caches; git version; tar --version")
			return p.command("exec", "--root", "--", "bash", "-ec", "cd "+dir+"; "+script)
		}
	}
	for _, work := range []struct{ name, script string }{
		{"git status", gitStatus},
		{"full read", "tar -c --exclude .git . | cat >/dev/null"},
		{"500 creates", fmt.Sprintf("mkdir new; for i in {1..%d}; do echo $i > new/$i; done; rm -r new", scaled(500))},
	} {
		b.Run(work.name, func(b *testing.B) {
			compare(b, p.in(b), 9, withEmptyCaches("/workspace", work.script), withEmptyCaches("/peer", work.script))
		})
	}
	// A file server cannot save the time in which the guest's CPU is busy.
	b.Run("limit of git status", func(b *testing.B) {
		onVirtiofsd := withEmptyCaches("/peer", gitStatus)
		compareTimes(b, 9, p.in(b).guestCPUTimed(onVirtiofsd), p.in(b).timed(onVirtiofsd))
	})
	// This command is so quick that starting `vivarium exec` and a shell would distort it, so the guest times it.
	afterIdling := func(b *testing.B, dir string) func() time.Duration {
		const timeFormat = "%Rs" // Bash replaces %R with the seconds. The "s" is the unit that ParseDuration needs.
		timedStatus := "TIMEFORMAT=" + timeFormat + "; { time " + gitStatus + "; } 2>&1"
		script := fmt.Sprintf("cd %s; %s; sleep 10; %s", dir, gitStatus, timedStatus)
		return func() time.Duration {
			elapsed, err := time.ParseDuration(p.in(b).ok("exec", "--root", "--", "bash", "-ec", script))
			testenv.Must(b, err)
			return elapsed
		}
	}
	b.Run("git status after idling", func(b *testing.B) {
		compareTimes(b, 7, afterIdling(b, "/workspace"), afterIdling(b, "/peer"))
	})
	b.Run("a host edit", func(b *testing.B) {
		defer os.Remove(p.dir + "/edited")
		compareTimes(b, 9, p.in(b).hostEditTimer("/workspace"), p.in(b).hostEditTimer("/peer"))
	})
	// No file server can beat the guest's own disk.
	b.Run("git status on the disk after idling", func(b *testing.B) {
		p.shAsRoot("git clone -q /peer /var/tmp/clone; sleep 1; git -C /var/tmp/clone status")
		compareTimes(b, 5, afterIdling(b, "/var/tmp/clone"), afterIdling(b, "/peer"))
	})
	p.ok("destroy") // while virtiofsd still answers
}

// hostEditTimer returns a function that empties a file on the host, just after the guest has cached the file's size.
// That function returns how long the guest, which sees the project at guestDir, took to notice.
func (p *project) hostEditTimer(guestDir string) func() time.Duration {
	return func() time.Duration {
		p.write(map[string]string{"edited": "content"})
		time.Sleep(2 * fileserver.CacheTTL)
		const script = `test -s "$1"; echo cached; while test -s "$1"; do :; done`
		cmd := p.command("exec", "--root", "--", "sh", "-ec", script, "sh", guestDir+"/edited")
		output, err := cmd.StdoutPipe()
		testenv.Must(p, err)
		testenv.Must(p, cmd.Start())
		_, err = bufio.NewReader(output).ReadString('\n')
		testenv.Must(p, err)

		start := time.Now()
		testenv.Must(p, os.Truncate(p.dir+"/edited", 0))
		testenv.Must(p, cmd.Wait())
		return time.Since(start)
	}
}

// BenchmarkFileServerMemory compares the file server's memory after the guest has looked up 50,000 files with its
// memory after 5,000.
func BenchmarkFileServerMemory(b *testing.B) {
	p := benchProject(b, `image = "host"`)
	const makeFiles = "for dir in %s/{1..%d}; do mkdir -p $dir; touch $dir/{1..50}; done"
	p.onHost(fmt.Sprintf(makeFiles, "first", scaled(100)))
	p.onHost(fmt.Sprintf(makeFiles, "rest", scaled(900)))
	var sizes [2]float64
	for i, dirs := range []string{"first", "first rest"} {
		p.sh("du -s " + dirs)
		sizes[i] = float64(numberAfter(p, fmt.Sprintf("/proc/%d/status", processes()[filesName][0]), "RssAnon:"))
	}
	b.ReportMetric(sizes[0]/1024, "MiB-at-5k")
	b.ReportMetric(sizes[1]/1024, "MiB-at-50k")
	b.ReportMetric(sizes[1]/sizes[0], "ratio")
	b.ReportMetric(0, "ns/op")
}
