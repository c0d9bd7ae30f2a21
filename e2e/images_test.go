//go:build vm

package e2e

import (
	"fmt"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// This file tests container images from registries and archives.

func (p *project) cached(kind string) []string {
	found, _ := filepath.Glob(p.root + "/cache/vivarium/" + kind + "/*/*")
	return found
}

// TestImageFromARegistry follows one image from its first pull to its removal from the cache.
func TestImageFromARegistry(t *testing.T) {
	p := newProject(t, ordinary(), "")
	r := startRegistry(p, true)
	ref := r.push(archived("debian"), "team/env:1", "--dest-compress-format=zstd", "--dest-compress-level=1")
	p.configure(fmt.Sprintf("image = %q\npersistent = true", ref))

	p.contains(p.ok("plan"), "needs approval: download images from "+r.address)
	p.fails(1, "needs your approval", "apply")
	p.fails(1, "docker login", "apply", "--trust")
	p.write(map[string]string{"../home/.docker/config.json": r.dockerConfig()})
	p.fails(1, "use your Docker login to pull "+r.address+"/team/env", "apply")
	p.expect(fmt.Sprint(p.cached("images"), p.read(config.LockFileName)), "[]")

	p.contains(p.ok("apply", "--trust"), "dev: created (image "+ref+")")
	digest := p.skopeo("inspect", "--tls-verify=false", "--creds", r.login, "--format", "{{.Digest}}", "docker://"+ref)
	p.contains(p.read(config.LockFileName), fmt.Sprintf("%q: %q", ref, digest))
	p.contains(p.ok("plan"), "dev: no changes")
	checkDebianImage(p)

	// A tag that moves changes nothing until `update`.
	p.sh("echo kept > ~/note; sudo touch /installed")
	r.push(archived("musl"), "team/env:1")
	p.contains(p.ok("plan"), "dev: no changes")
	p.contains(p.ok("update"), ref+": "+digest[:19]+" -> sha256:")
	p.contains(p.ok("plan"), "-      \""+ref+`": "`+digest, "dev: rebuild and restart, keeping its disk")
	p.fails(0, "the new image starts without what the guest has changed", "apply")
	p.expect(p.ok("exec", "sh", "-ec", "cat ~/note; test ! -e /installed; test ! -e /usr/bin/dpkg; touch /tmp/x"), "kept")

	r.stop()
	p.ok("exec", "sudo", "touch", "/installed")
	p.ok("stop")
	p.expect(p.ok("exec", "ls", "/installed"), "/installed")
	p.expect(p.ok("run", "readlink", "/bin/ls"), "busybox")

	p.expect(fmt.Sprint(strings.Count(p.ok("gc"), "removed image "), len(p.cached("images"))), "1 2")
	p.ok("destroy", "--force")
	p.ok("gc")
	p.expect(fmt.Sprint(p.cached("images")), "[]")
}

// checkDebianImage checks that the guest has exactly what the two layers of the image "debian" say.
func checkDebianImage(p *project) {
	p.Helper()
	p.expect(p.sh(`. /etc/os-release; echo "$VERSION_CODENAME $GREETING"; id -un; command -v capable`),
		"trixie hello from the image\nagent\n/opt/tools/capable")
	p.expect(p.sh(`bash -lc 'command -v capable'; test ! -e /usr/share/doc; test ! -e /usr/bin/busybox`),
		"/opt/tools/capable")
	p.expect(p.sh(`sudo stat -c '%u:%g %a %h' /srv/data /srv/data/two /usr/bin/su; getcap /opt/tools/capable
		sudo test /srv/data/one -ef /srv/data/two; sudo cat /home/dev/note`),
		"1500:42 2750 2\n1500:42 644 2\n0:0 4755 1\n/opt/tools/capable cap_net_raw=p\nfrom the image")
	p.expect(p.sh(`sudo dpkg --verify | grep -cv '^missing' || true`), "0")
	// The kernel loads this module through the host's modprobe.
	p.shAsRoot(`mount -t binfmt_misc none /mnt`)
}

// TestLongImagesWithoutGlibc runs a task, the host's tools, sudo and the firewall on images that help with none of
// them.
func TestLongImagesWithoutGlibc(t *testing.T) {
	for _, name := range []string{"musl", "distroless"} {
		t.Run(name, func(t *testing.T) {
			p := newProjectWithImage(t, "qemu", archived(name), "")
			provider := httptest.NewServer(&testenv.Provider{Key: modelKey})
			defer provider.Close()
			p.configure(fmt.Sprintf(`
				tools = ["curl", "python3"]
				workspace { mode = "clone" }
				network { allow = ["internet.test"] }
				provider "anthropic" { base_url = %q }
			`, provider.URL) + `
				agent "sh" {
					kind    = "command"
					command = ["bash", "-e"]
				}`)
			p.commitAll()
			p = p.with("ANTHROPIC_API_KEY=" + modelKey)
			p.ok("apply", "--trust")

			p.expect(p.sh(`test ! -e /lib64; git log --format=%s; curl -sS internet.test; sudo sh -c 'echo $USER'
				python3 -c 'import ssl, subprocess, sys; subprocess.run([sys.executable, "-c", "print(1)"])'`),
				"first\nhello from "+testenv.Internet4+":80\nroot\n1")
			p.contains(p.shAsRoot("nft list table inet vivarium"), "ip daddr 0.0.0.0/0 goto refuse")

			id := p.add("sh", "echo $USER > edit; git add edit; git commit -qm work")
			p.await(0, id)
			p.expect(p.onHost("git show vivarium/"+id+":edit"), "agent")
			p.sh("echo mine > mine")
			p.ok("cp", "dev:mine", "copied")
			p.ok("pull")
			p.expect(p.onHost("cat copied; git show vivarium/dev:mine"), "mine\nmine")
		})
	}
}

func TestImageInADockerArchive(t *testing.T) {
	p := newProjectWithImage(t, "container", "docker-archive:env.tar", "")
	p.fails(125, "env.tar: no such file", "run", "--trust", "true")
	p.skopeo("copy", string(archived("musl")), "docker-archive:"+p.dir+"/env.tar")
	p.expect(p.ok("run", "--trust", "sh", "-c", "readlink /bin/ls; touch /bin/new 2>/dev/null || echo read-only"),
		"busybox\nread-only")

	p.onHost("head -c 100000 env.tar > cut; mv -f cut env.tar")
	p.fails(125, "reading docker-archive:env.tar", "run", "true")
	p.expect(fmt.Sprint(len(p.cached("images"))), "2") // These are the two files of the first image.
}

func TestConformanceOnAContainerImage(t *testing.T) { conform(t, "qemu", archived("debian")) }

func testRealAgentsOnMusl(t *testing.T) {
	p, provider := agentProject(t, "container", archived("musl"))
	p = p.withKeys("ANTHROPIC_API_KEY")
	p.ok("trust")
	for _, agent := range realAgents {
		t.Run(agent, func(t *testing.T) { runTaskWithQuestion(p.in(t), provider, agent) })
	}
}

func testDockerOnMusl(t *testing.T) {
	p := newProjectWithImage(t, "qemu", archived("musl"), "docker {}")
	p = p.with("PATH=" + assets + "/tools/docker/usr/bin:" + assets + "/tools/docker/usr/sbin:" + systemPath())
	p.makeImage()
	p.ok("trust")
	p.expect(p.sh(`docker import image.tar tiny >/dev/null; docker run --rm tiny busybox wget -qO- internet.test`),
		"hello from "+testenv.Internet4+":80")
}
