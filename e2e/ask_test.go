//go:build vm

package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
)

// This file tests what the user can change while a guest runs: the answers to its requests, and its forwarded ports.

const askBody = `
  network {
    # Keep this comment.
    allow = ["internet.test"]
    ask   = true
  }
  agent "sh" {
    kind    = "command"
    command = ["sh"]
  }
`

func TestAsk(t *testing.T) { testAsk(t, "qemu") }

func TestAskInGVisor(t *testing.T) { testAsk(t, "gvisor") }

func testAsk(t *testing.T, backend string) {
	p := newProjectWithImage(t, backend, config.HostImage, askBody)
	p = p.with(startSite(p).trustedBy(p)).withDesktop()
	p.commitAll()
	p.fails(1, "is not running with an allowlist", "net", "allow", "a.example.test")
	p.ok("apply", "--trust")

	for _, test := range []struct {
		name string
		run  func(*project)
	}{
		{"approved", testApprovedConnection},
		{"denied", testDeniedConnection},
		{"private", testPrivateNamesAreNotOffered},
		{"watch", testWatchingForHosts},
		{"task", testATaskWaitsForAHost},
		{"forward", testForwardCommand},
		{"save", testSavingAHost},
		{"timeout", testNobodyAnswers},
		{"run", testARunAsks},
	} {
		t.Run(test.name, func(t *testing.T) { test.run(p.in(t)) })
	}
}

// withDesktop returns a copy of the project whose desktop notifications are appended to the file ~/notices.
func (p *project) withDesktop() *project {
	p.write(map[string]string{"../home/.local/bin/notify-send": "#!/bin/sh\necho \"$@\" >>\"$HOME/notices\"\n"})
	p.onHost("chmod +x ../home/.local/bin/notify-send")
	return p.with("DISPLAY=:0")
}

// unique returns a name that resolves, and that no test on another backend looks up.
func (p *project) unique(label string) string { return label + "-" + p.backend + ".example.test" }

// startWaiting runs a script with `vivarium COMMAND`, and returns once the guest waits for a host. finish returns the
// script's output.
func (p *project) startWaiting(command, host, script string) (finish func() string) {
	p.Helper()
	cmd, out := p.start(command, "bash", "-c", "echo; exec 2>&1; "+script)
	testenv.Eventually(p, "the guest waits for "+host, func() bool {
		return strings.Contains(p.ok("net", "--pending"), host)
	})
	return func() string {
		rest, _ := io.ReadAll(out)
		_ = cmd.Wait()
		return strings.TrimSpace(string(rest))
	}
}

func testApprovedConnection(p *project) {
	host := p.unique("approved")
	p.sh("for kind in A AAAA TXT MX; do dig +short " + host + " $kind; done")
	finish := p.startWaiting("exec", host, "curl -sS https://"+host)
	if testenv.WasLookedUp(host) {
		p.Error("the name was looked up before its approval")
	}
	var listed view.Pending
	testenv.Must(p, json.Unmarshal([]byte(p.ok("net", "--pending", "--json")), &listed))
	p.expect(listed.Pending[0].Site, "example.test")
	testenv.Eventually(p, "the desktop is told", func() bool {
		notices, _ := os.ReadFile(p.home + "/notices")
		return strings.Contains(string(notices), "Sandbox dev of "+p.dir+" waits for "+host)
	})

	p.ok("net", "allow", host)
	p.expect(finish(), "HTTP/2.0 token: false size: 0")
	p.ok("apply")
	p.expect(p.sh("curl -sS "+host), "hello from "+testenv.Internet4+":80")

	// Another port needs its own approval, and a connection of any protocol goes on.
	finish = p.startWaiting("exec", host+":7", "exec 3<>/dev/tcp/"+host+"/7; echo early >&3; head -1 <&3")
	p.fails(0, "still waits for port 7", "net", "allow", host)
	p.ok("net", "allow", host+":7")
	p.expect(finish(), "early")

	// An address also has to pass the guest's own firewall.
	p.ok("net", "allow", testenv.Internet4)
	p.expect(p.sh("curl -sS "+testenv.Internet4), "hello from "+testenv.Internet4+":80")
}

func testDeniedConnection(p *project) {
	host := p.unique("denied")
	finish := p.startWaiting("exec", host, "curl -sSw '%{http_code}' https://"+host)
	p.ok("net", "deny", host)
	p.contains(finish(), "denied by the user", "vivarium net allow "+host, "403")
	p.contains(p.sh("curl -sS "+host), "denied by the user")
	p.contains(p.ok("audit", "--kind", "network"), "waiting", "denied by the user")
	if testenv.WasLookedUp(host) {
		p.Error("a denied name was looked up")
	}
	p.ok("net", "allow", host)
	p.contains(p.sh("curl -sS "+host), "hello")
}

func testPrivateNamesAreNotOffered(p *project) {
	p.expect(p.sh(`for to in wiki.corp printer -- --save.example.test `+testenv.Private4+`; do
		(exec 3<>/dev/tcp/$to/80) 2>/dev/null && echo $to; done; true`), "")
	p.expect(p.ok("net", "--pending"), "")
	p.fails(1, "allow_private", "net", "allow", testenv.Private4)
	p.fails(1, "allow_private", "net", "allow", "localhost:5432")

	// Only a lookup shows that this name is private, so it is refused after its approval.
	finish := p.startWaiting("exec", "private.test", "curl -s private.test || echo refused")
	p.ok("net", "allow", "private.test")
	p.expect(finish(), "refused")
}

func testWatchingForHosts(p *project) {
	p.fails(1, "needs a terminal", "net", "--watch")
	wanted, unwanted := p.unique("wanted"), p.unique("unwanted")
	w := p.openWindow("net", "--watch")
	finish := p.startWaiting("exec", wanted, "curl -sS "+wanted+"; curl -sS "+unwanted)
	w.typeUntil("", "wants to reach "+wanted+" (part of example.test)")
	w.typeUntil("y\n", "wants to reach "+unwanted)
	w.typeUntil("n\n", "Denied "+unwanted)
	p.contains(finish(), "hello from", "denied by the user")
}

func testATaskWaitsForAHost(p *project) {
	host := p.unique("task")
	id := p.ok("task", "add", "curl -fsS https://"+host+" >page")
	testenv.Eventually(p, "the list shows that the task waits", func() bool {
		return strings.Contains(p.ok("task", "list"), "waiting for a host")
	})
	p.contains(p.ok("task", "list", "--json"), `"waiting_for"`, host)
	p.contains(p.ok("net", "--pending"), id)
	p.ok("net", "allow", host)
	p.await(0, id)
	testenv.Eventually(p, "the desktop hears of the task's end", func() bool {
		notices, _ := os.ReadFile(p.home + "/notices")
		return strings.Contains(string(notices), "Task "+id+" in project: succeeded")
	})
}

func testForwardCommand(p *project) {
	port := fmt.Sprint(freePort(p))
	server, _ := p.start("exec", "sh", "-c", "echo; exec python3 -m http.server -b 127.0.0.1 "+port)
	defer signalAndWait(server, unix.SIGTERM)
	testenv.Eventually(p, "status lists the port", func() bool {
		return strings.Contains(p.ok("status"), "the guest listens on "+port+";")
	})

	url := p.ok("forward", port)
	p.expect(url, "http://localhost:"+port+"/")
	p.expect(p.ok("forward", port), url)
	p.fails(1, "--host-port", "forward", "--host-port", port, "81")
	p.ok("apply")
	p.contains(p.ok("status"), "localhost:"+port+" -> "+port)
	response, err := http.Get(url + "vivarium.hcl")
	testenv.Must(p, err)
	page, _ := io.ReadAll(response.Body)
	testenv.Must(p, response.Body.Close())
	p.contains(string(page), "Keep this comment")

	p.ok("forward", "--remove", port)
	if strings.Contains(listening(), ":"+port) {
		p.Error("the port is still open")
	}
	p.fails(1, "is not forwarded", "forward", "--remove", port)
	p.ok("forward", port) // The project's cleanup checks that this port closes with the sandbox.
}

func testSavingAHost(p *project) {
	p.ok("net", "allow", "--save", "@npm")
	p.contains(p.read(config.FileName), "# Keep this comment.", `allow = ["internet.test", "@npm"]`)
	p.contains(p.ok("plan"), "dev: live change", "GET https://registry.npmjs.org/**")
	p.ok("net", "allow", "--local", "mine.example.test")
	p.contains(p.read(config.LocalFileName), `allow = ["@npm", "internet.test", "mine.example.test"]`)
	p.fails(0, "use --local", "net", "allow", "--save", "ours.example.test")
	testenv.Must(p, os.Remove(p.dir+"/"+config.LocalFileName))
}

func testNobodyAnswers(p *project) {
	p.configure(strings.Replace(askBody, "ask ", "ask_timeout = \"1s\"\nask ", 1))
	p.contains(p.ok("apply"), "dev: updated")
	p.contains(p.sh("curl -sS https://late.example.test"), "nobody approved it in time", "vivarium net allow late.")
	p.expect(p.sh("exec 3<>/dev/tcp/late.example.test/7; cat <&3 2>&1 | grep -o reset"), "reset")
	p.contains(p.ok("net"), `"late.example.test"`)

	// Without ask, an unlisted name does not resolve, and `net allow` still works.
	p.configure(strings.Replace(askBody, "true", "false", 1))
	p.contains(p.ok("apply"), "dev: updated")
	p.expect(p.sh("dig +short later.example.test"), "")
	p.ok("net", "allow", "later.example.test")
	p.contains(p.sh("curl -sS later.example.test"), "hello")
	p.configure(askBody)
}

// testARunAsks also shows that an approval ends with the machine that got it.
func testARunAsks(p *project) {
	p.ok("stop")
	host := p.unique("approved")
	finish := p.startWaiting("run", host, "curl -sS "+host)
	p.ok("net", "allow", host)
	p.contains(finish(), "hello")
}
