//go:build vm

package e2e

import (
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// makeImage writes image.tar, the file system of a container with busybox and a web page, into the project.
func (p *project) makeImage() {
	p.onHost(`mkdir -p image/bin image/www; cd image; cp $(command -v busybox) bin
		cp --parents -L $(ldd bin/busybox | grep -o '/[^ ]*') . || true
		echo served > www/index.html; tar --owner=0 --group=0 -cf ../image.tar .`)
}

func testDocker(t *testing.T) {
	p := newProject(t, ordinary(), `
  image      = "host"
  persistent = true
  docker {}
  network {
    forward "web" { guest = 8080 }
  }
  secret "TOKEN" {
    from_env = "TOKEN"
    hosts    = ["registry.example.test"]
  }`)
	dockerPath := assets + "/tools/docker/usr/bin:" + assets + "/tools/docker/usr/sbin:" + systemPath()
	p = p.with(startSite(p).trustedBy(p), "TOKEN="+token, "PATH="+dockerPath)
	p.makeImage()
	p.ok("trust")
	p.contains(p.sh("docker pull registry.example.test/tiny"), "Downloaded newer image")
	subnets := p.sh(`docker import image.tar tiny >/dev/null; docker network create extra >/dev/null
		docker network inspect bridge extra -f '{{range .IPAM.Config}}{{.Subnet}}{{end}}'
		docker run -d --name web --network extra -p 8080:80 tiny busybox httpd -f -h /www >/dev/null`)
	p.expect(subnets, "172.20.0.0/16\n172.21.0.0/24")

	// A container cannot reach a private address, even after root has deleted the guest's firewall rules.
	const probe = `docker run --rm --network extra tiny busybox sh -c ` +
		`'for to in web internet.test ` + testenv.Private4 + `; do ` +
		`busybox wget -qO- $to 2>/dev/null || echo refused; done'`
	const reached = "served\nhello from " + testenv.Internet4 + ":80\nrefused"
	p.expect(p.sh(probe), reached)
	p.shAsRoot("nft delete table inet vivarium")
	p.expect(p.sh(probe), reached)
	p.expect(p.onHost(fmt.Sprint("curl -sS localhost:", p.status().Ports[0].Host)), "served")

	const kubeconfig = `{current-context: k, contexts: [{name: k, context: {cluster: k, user: k}}], ` +
		`users: [{name: k, user: {client-certificate-data: YQ==, client-key-data: YQ==}}],
		clusters: [{name: k, cluster: {server: "https://127.0.0.1:8080", certificate-authority-data: YQ==}}]}`
	p.sh(`mkdir ~/.kube; echo '` + kubeconfig + `' > ~/.kube/config; docker rm -f web`)
	p.contains(p.ok("kubeconfig"), fmt.Sprint("server: https://127.0.0.1:", p.status().Ports[0].Host))

	r := capture(p.program("sh", "-c", "vivarium kubeconfig > dev.yaml"))
	if !strings.Contains(r.err, "the guest could change") {
		t.Errorf("no warning about a kubeconfig that is written into the workspace: %+v", r)
	}

	p.sh("docker run -d --restart always -v /workspace:/app tiny busybox sh -c " +
		"'echo up >> /app/starts; trap exit TERM; busybox sleep 600 & wait'")
	p.ok("stop")
	p.ok("apply")
	testenv.Eventually(p, "the restarted container has written to the workspace", func() bool {
		return p.read("starts") == "up\nup\n"
	})
	p.sh("docker tag tiny later; sync")
	p.signal(keeperName, unix.SIGKILL)
	testenv.Eventually(p, "the sandbox has failed", func() bool { return p.status().State == "failed" })
	p.expect(p.sh("docker run --rm later busybox cat /www/index.html"), "served")
	p.fails(1, "its disk is persistent", "destroy")
	p.fails(1, "its disk is persistent", "apply", "--fresh")
	p.ok("destroy", "--force")
}

const livingConfigFormat = `
  image    = "host"
  cpus     = 1
  pin_cpus = [0]
  swap     = "64MiB"
  git { deploy_key = true }
  network { mode = "none" }
  setup {
    command = ["bash", "-ec", "curl -sS %s >> ~/fetched; ` +
	`(exec 3<>/dev/tcp/internet.test/7; cat <&3 || touch ~/cut) >/dev/null 2>&1 & sleep 1"]
    allow   = ["internet.test", "internet.test:7"]
  }
  service "echo" {
    command = ["sh", "-c", "echo started; echo $$ > /tmp/pid; busybox nc -ll -p 3000 -e cat; true"]
  }
  service "once" { command = "echo all done" }
`

// livingConfig returns the sandbox of [TestLongAMachineToLiveIn]. Its setup command fetches url, and leaves a
// connection open. The file ~/cut appears when that connection is reset.
func livingConfig(url string) string { return fmt.Sprintf(livingConfigFormat, url) }

// TestLongAMachineToLiveIn tests the features of a sandbox for daily work. The subtests run in order, in one sandbox.
func TestLongAMachineToLiveIn(t *testing.T) {
	p := newProject(t, ordinary(), livingConfig("forgotten.example.test"))
	p.fails(1, `refused ["forgotten.example.test"]`, "apply")
	p.contains(p.ok("logs", "--setup"), "Could not resolve host")
	p.configure(livingConfig("internet.test"))
	p.contains(p.ok("apply"), "deploy key ssh-ed25519 ")
	for _, test := range []struct {
		name string
		run  func(*project)
	}{
		{"setup", testSetup},
		{"services", testServices},
		{"machine", testMachineSettings},
		{"installing", testInstalling},
		{"ssh", testSSH},
		{"edit", testEdit},
		{"kept", testTurningPersistenceOn},
	} {
		t.Run(test.name, func(t *testing.T) { test.run(p.in(t)) })
	}
}

// testSetup checks that the network access of the setup command ends when the setup does.
func testSetup(p *project) {
	p.shAsRoot("nft flush ruleset")
	p.expect(p.sh("cat ~/fetched; until [ -e ~/cut ]; do sleep 0.1; done"), "hello from "+testenv.Internet4+":80")
	p.expect(p.reach("internet.test/80 198.18.0.1/80 "+testenv.Internet4+"/80"), "")
}

func testServices(p *project) {
	p.sh(`until [ -s /tmp/pid ]; do sleep 0.1; done
		pid=$(cat /tmp/pid); rm /tmp/pid; kill -9 $pid
		until [ -s /tmp/pid ]; do sleep 0.1; done`)
	testenv.Eventually(p, "the service's log shows two starts", func() bool {
		return strings.Count(p.ok("logs", "echo"), "started") == 2
	})
	p.contains(p.ok("logs", "echo"), "status 137")
	p.expect(p.ok("logs", "once"), "all done")
	p.contains(p.ok("status"), "service echo is running, after 1 restarts", "service once is done, after 0")
	p.fails(1, `Did you mean "echo"?`, "logs", "ecko")
}

// heldBytes returns how much storage is allocated to a file, which for a sparse file is less than its size.
func heldBytes(p *project, path string) int64 {
	var stat unix.Stat_t
	testenv.Must(p, unix.Stat(path, &stat))
	return stat.Blocks * 512
}

// guestMemoryFile is [guestMemoryOf] for the only QEMU that is running.
func guestMemoryFile(p *project) string { return guestMemoryOf(p, processes()[qemuName][0]) }

// guestMemoryOf returns the path, under /proc, of the file in which the QEMU process pid keeps its guest's memory.
func guestMemoryOf(p *project, pid int) string {
	descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	for _, path := range descriptors {
		target, _ := os.Readlink(path)
		if strings.Contains(target, "-memory") || strings.Contains(target, "memory-backend") {
			return path
		}
	}
	p.Fatal("QEMU has no open file that holds the guest's memory")
	return ""
}

func testMachineSettings(p *project) {
	p.expect(p.sh(`awk '/SwapTotal/ { print int($2 / 1024) }' /proc/meminfo
		cat /proc/sys/fs/inotify/max_user_instances`), "63\n1024")
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", processes()[qemuName][0]))
	p.contains(string(status), "Cpus_allowed_list:\t0\n")
	heldMiB := func() int64 { return heldBytes(p, guestMemoryFile(p)) >> 20 }
	p.sh("head -c 400M /dev/zero > /dev/shm/large")
	full := heldMiB()
	p.sh("rm /dev/shm/large")
	testenv.Eventually(p, "the host has its memory back", func() bool { return heldMiB() < full-300 })
	p.expect(p.sh("ssh-keygen -yf /run/vivarium/deploy_key | xargs; git config core.sshCommand | grep -c deploy_key"),
		p.status().DeployKey+"\n1")
}

func testInstalling(p *project) {
	p.write(map[string]string{
		"npm/package.json": `{"name": "tool", "version": "1.0.0", "bin": {"from-npm": "cli"}}`,
		"npm/cli":          "#!/bin/sh\necho npm\n",
		"deb/DEBIAN/control": "Package: vivarium-test\nVersion: 1\nArchitecture: all\nDepends: bash\n" +
			"Maintainer: nobody\nDescription: a test\n",
		"deb/DEBIAN/postinst":  "#!/bin/sh\necho configured > /etc/vivarium-test\n",
		"deb/usr/bin/from-apt": "#!/bin/sh\necho apt\n",
	})
	got := p.sh(`sudo id -un; sudo -l touch ran; test ! -e ran
		sudo su - agent -c pwd; sudo -iu root pwd; sudo -nHu nobody A=b sh -c 'echo $USER $A'
		sudo -u nobody sudo true 2>/dev/null || echo refused
		npm install -g --silent --offline --install-links ./npm; from-npm`)
	p.expect(got, "root\n/home/agent\n/root\nnobody b\nrefused\nnpm")

	if _, err := os.Stat("/usr/bin/apt-get"); err != nil {
		return // the guest uses the host's software, so it has apt only if the host does
	}
	p.onHost(`mkdir repo; dpkg-deb --root-owner-group -b deb repo/a.deb; cd repo
		{ dpkg-deb -f a.deb; echo Filename: a.deb; echo Size: $(stat -c %s a.deb)
			echo SHA256: $(sha256sum < a.deb | cut -c-64); } > Packages`)
	const install = `rm -f /etc/apt/sources.list.d/*; ` +
		`echo "deb [trusted=yes] copy:/workspace/repo ./" > /etc/apt/sources.list; ` +
		`apt-get update; apt-get install -y vivarium-test`
	p.expect(p.sh(`sudo sh -c '`+install+`' >&2
		from-apt; cat /etc/vivarium-test`), "apt\nconfigured")
	p.onHost("test ! -e /usr/bin/from-apt; ! dpkg -s vivarium-test 2>/dev/null")
}

// withSSHConfig returns a copy of the project whose ssh command uses the output of `vivarium ssh-config`. ssh finds its
// configuration through the password file and ignores HOME, so a wrapper script names the file with -F.
func (p *project) withSSHConfig() *project {
	p.write(map[string]string{
		"../home/ssh_config":     p.ok("ssh-config") + "\n",
		"../home/.local/bin/ssh": "#!/bin/sh\nexec /usr/bin/ssh -F \"$HOME/ssh_config\" \"$@\"\n",
		"../home/passwd":         fmt.Sprintf("tester:x:%d:%[1]d::/nonexistent:/bin/sh\n", p.user.uid),
	})
	withSSH := p.in(p.TB)
	// ssh refuses to run for a user that has no name, so commands get an /etc/passwd that lists the project's user.
	mountPasswd := []string{
		"unshare", "--mount", "sh", "-ec", `mount --bind "$0" /etc/passwd; exec "$@"`, p.home + "/passwd",
	}
	withSSH.user.prefix = slices.Concat(mountPasswd, p.user.prefix)
	return withSSH
}

func testSSH(p *project) {
	name := strings.Fields(p.ok("ssh-config"))[1]
	withSSH := p.withSSHConfig()
	p.write(map[string]string{"../sent/a b": string(randomBytes(3 << 20))})
	r := capture(withSSH.program("ssh", name, "id -un; pwd; echo oops >&2; exit 7"))
	if r != (result{"agent\n/home/agent\n", "oops\n", 7}) {
		p.Errorf("a command over ssh gave %+v", r)
	}
	got := withSSH.onHost(`cd ..; ssh root@` + name + ` id -un
		scp -qr -S ssh sent ` + name + `:copied
		echo 'get "copied/a b" by-sftp' | sftp -q -S ssh -b - ` + name + ` >/dev/null
		rsync -a ` + name + `:copied/ synced; cmp 'sent/a b' by-sftp; diff -r sent synced
		ssh-agent ssh -A -o ForwardAgent=yes ` + name + ` 'echo "agent: $SSH_AUTH_SOCK"'
		ssh -o ExitOnForwardFailure=yes -R 4000:localhost:22 ` + name + ` true 2>&1 | grep -o 'forwarding failed'`)
	p.expect(got, "root\nagent: \nforwarding failed")
	p.expect(listening(), "")
	p.configure("ssh { forward_agent = true }\n" + livingConfig("internet.test"))
	p.contains(p.ok("apply", "--trust"), "dev: updated")
	got = withSSH.onHost(`cd ..; ssh-keygen -q -t ed25519 -N '' -C made-up -f key
		ssh-agent sh -c 'ssh-add -q key; ssh -A ` + name + ` "ssh-add -l; ssh-add -l"' | grep -c made-up`)
	p.expect(got, "2")

	address := fmt.Sprint("127.0.0.1:", freePort(p))
	cmd := withSSH.program("ssh", "-L", address+":localhost:3000", name)
	terminal, err := pty.StartWithSize(cmd, &pty.Winsize{Rows: 30, Cols: 100})
	testenv.Must(p, err)
	defer terminal.Close()
	var screen termtext.Ring
	go io.Copy(&screen, terminal)
	_, _ = terminal.WriteString("echo $(stty size) $PWD\r")
	testenv.Eventually(p, "the shell answers", func() bool {
		return strings.Contains(screen.Tail(100), "30 100 /workspace")
	})
	conn, err := net.Dial("tcp", address)
	testenv.Must(p, err)
	_, _ = io.WriteString(conn, "forwarded")
	_ = conn.(*net.TCPConn).CloseWrite()
	echoed, _ := io.ReadAll(conn)
	p.expect(string(echoed), "forwarded")
	_ = conn.Close()
	_, _ = terminal.WriteString("exit\r")
	testenv.Must(p, cmd.Wait())
}

// testEdit runs `vivarium edit` with fake editors, which only record their arguments.
func testEdit(p *project) {
	withSSH := p.withSSHConfig()
	const fakeEditor = "#!/bin/sh\necho \"$@\" >> \"$HOME/opened\"\n"
	p.write(map[string]string{"../home/.local/bin/code": fakeEditor, "../home/.local/bin/zed": fakeEditor})
	withSSH.ok("edit")
	withSSH.with("EDITOR=zed --wait").ok("edit")
	opened := p.read("../home/opened")
	name := strings.Fields(p.ok("ssh-config"))[1]
	p.expect(opened, fmt.Sprintf("--remote ssh-remote+%s /workspace\nssh://%[1]s/workspace\n", name))
	p.expect(p.ok("edit", "--editor", "realpath"), "/workspace")
	p.write(map[string]string{"../home/ssh_config": ""})
	withSSH.fails(125, "vivarium ssh-config", "edit")
}

func testTurningPersistenceOn(p *project) {
	key := p.status().DeployKey
	p.configure("persistent = true\n" + livingConfig("internet.test"))
	p.ok("stop") // this keeps the disk, although the setting has not been applied yet
	p.ok("apply")
	p.expect(p.sh(`wc -l < ~/fetched; from-npm; ls /sys/class/net
		ls /sys/bus/virtio/drivers | grep balloon || true`), "1\nnpm\nlo")
	p.expect(p.status().DeployKey, key)
	p.configure("persistent = true\n" + livingConfig("internet.test/changed"))
	p.ok("apply")
	p.expect(p.sh("wc -l < ~/fetched"), "2")

	// A failing setup command does not lock the user out, and removing `persistent` from the file keeps the disk.
	p.configure("disk = \"21GiB\"\n" + livingConfig("forgotten.example.test"))
	p.fails(1, "was persistent, and stays so", "apply")
	p.ok("stop")
	p.expect(p.sh("wc -l < ~/fetched"), "2")
	p.ok("destroy", "--force")
}
