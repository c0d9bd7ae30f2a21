//go:build vm

package e2e

import (
	"archive/tar"
	"fmt"
	"os"
	"os/exec"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-containerregistry/pkg/crane"
	"github.com/google/go-containerregistry/pkg/v1/empty"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// BenchmarkImageStart compares a cached container image with the host image.
func BenchmarkImageStart(b *testing.B) {
	p := benchProject(b, "")
	r := startRegistry(p, false)
	ref := r.push(archived("debian"), "env:1")
	p.configure(fmt.Sprintf("image = %q", ref))
	p.ok("run", "--trust", "true")
	r.stop()

	for name, flags := range map[string][]string{"snapshot": {"run"}, "cold": {"run", "--cold"}} {
		onHostImage := slices.Concat(flags, []string{"--image", "host", "true"})
		b.Run(name, func(b *testing.B) {
			compare(b, p.in(b), 9, p.commandFunc(append(flags, "true")...), p.commandFunc(onHostImage...))
		})
	}
}

// BenchmarkImageRead reads the same files of the host's /usr from a container image and from the host image.
// Each round starts with the guest's caches empty.
func BenchmarkImageRead(b *testing.B) {
	const files = "usr/include/linux usr/share/i18n usr/share/zsh"
	p := benchProject(b, "")
	p.onHost("tar -C / -cf layer.tar " + files)
	base, err := crane.Load(p.dockerArchiveOf("debian"))
	testenv.Must(b, err)
	image, err := crane.Append(base, p.dir+"/layer.tar")
	testenv.Must(b, err)
	testenv.Must(b, crane.Save(image, "env:1", p.dir+"/env.tar"))
	const sandbox = "sandbox %q {\nimage = %q\nmemory = \"1GiB\"\n}\n"
	p.write(map[string]string{
		"vivarium.hcl": fmt.Sprintf(sandbox+sandbox, "ours", "docker-archive:env.tar", "host", config.HostImage),
	})
	p.ok("apply")

	readIn := func(name string) func() *exec.Cmd {
		return func() *exec.Cmd {
			p.ok("exec", "-s", name, "--root", "sh", "-c", "echo 3 > /proc/sys/vm/drop_caches; tar --version")
			return p.command("exec", "-s", name, "sh", "-c", "tar -C / -c "+files+" | cat >/dev/null")
		}
	}
	compare(b, p, 5, readIn("ours"), readIn("host"))
}

func (p *project) dockerArchiveOf(name string) string {
	path := p.root + "/" + name + ".tar"
	p.skopeo("copy", string(archived(name)), "docker-archive:"+path)
	return path
}

// BenchmarkImagePull compares the pull and conversion of a 1 GB image with `podman pull`, from one registry.
func BenchmarkImagePull(b *testing.B) {
	p := benchProject(b, "")
	r := startRegistry(p, false)
	ref := r.address + "/large:1"
	image, err := crane.Append(empty.Image, p.writeLargeLayers()...)
	testenv.Must(b, err)
	testenv.Must(b, crane.Push(image, ref))
	p.configure(fmt.Sprintf("image = %q", ref))
	p.ok("trust")

	// Linux counts a parent's peak memory as its child's too, so the memory that made the layers must be forgotten.
	const resetPeakMemory = "5"
	debug.FreeOSMemory()
	testenv.Must(b, os.WriteFile("/proc/self/clear_refs", []byte(resetPeakMemory), 0))

	var last *exec.Cmd
	ours := func() *exec.Cmd {
		testenv.Must(b, os.RemoveAll(p.root+"/cache/vivarium/images"))
		// The hypervisor is looked for only after the image is converted, and its absence ends the command there.
		last = p.with("VIVARIUM_QEMU=/none").program("sh", "-c", "vivarium run true 2>&1 | grep -q VIVARIUM_QEMU")
		return last
	}
	podman := newPodmanPeer(p)
	theirs := func() *exec.Cmd {
		p.succeed(podman.command("rmi", "--all"))
		return podman.command("pull", "--tls-verify=false", ref)
	}
	compare(b, p, 3, ours, theirs)
	b.ReportMetric(float64(last.ProcessState.SysUsage().(*syscall.Rusage).Maxrss)/1024, "peak-MiB")
}

// writeLargeLayers writes four layers with 1 GB in 40,000 files, which compress to about a third, and returns the
// paths.
func (p *project) writeLargeLayers() []string {
	const layers, filesPerLayer, fileSize = 4, 10_000, 25_000
	random := randomBytes(fileSize * filesPerLayer / 3)
	filler := strings.Repeat("text that compresses well\n", fileSize)

	var paths []string
	for layer := range layers {
		file, err := os.Create(fmt.Sprint(p.root, "/layer", layer))
		testenv.Must(p, err)
		archive := tar.NewWriter(file)
		for i := range filesPerLayer {
			content := (string(random[i*(fileSize/3):][:fileSize/3]) + filler[:fileSize])[:fileSize]
			header := &tar.Header{Name: fmt.Sprintf("%d/%d/%d", layer, i/100, i), Mode: 0o644, Size: fileSize}
			testenv.Must(p, archive.WriteHeader(header))
			_, err := archive.Write([]byte(content))
			testenv.Must(p, err)
		}
		testenv.Must(p, archive.Close())
		testenv.Must(p, file.Close())
		paths = append(paths, file.Name())
	}
	return paths
}
