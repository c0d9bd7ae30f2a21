//go:build vm

package e2e

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// This file tests what the host does with the guest's HTTP requests: request rules, git_push and dotenv.

const requestsBody = `
  network {
    allow = [
      "GET docs.example.test/v1/**",
      "GET docs.example.test:7/**",
      "GIT-FETCH https://read.example.test/served",
      "push.example.test",
      "pay.example.test",
    ]
  }
  secret "TOKEN" {
    from_env = "TOKEN"
    hosts    = ["read.example.test"]
  }
  secret "PUSHER" {
    from_env     = "TOKEN"
    hosts        = ["push.example.test"]
    git_push     = ["served:vivarium/*"]
    allow_writes = ["POST https://push.example.test/api/pulls"]
  }
  dotenv "app/.env" {
    secrets = { PAY_KEY = ["pay.example.test"] }
    expose  = ["PORT"]
  }
  agent "sh" {
    kind    = "command"
    command = ["sh"]
  }
`

const hostDotenv = "PAY_KEY=" + token + "\nPORT=3000\nPASSWORD=hunter2\n"

func TestRequests(t *testing.T) {
	p := newProjectWithImage(t, "qemu", config.HostImage, requestsBody)
	s := startSite(p)
	s.mux.HandleFunc("/v1/", func(w http.ResponseWriter, r *http.Request) { _, _ = fmt.Fprintln(w, "got", r.RequestURI) })
	s.mux.HandleFunc("/other.git/", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("WWW-Authenticate", "Basic")
		w.WriteHeader(http.StatusUnauthorized)
	})
	p = p.with(s.trustedBy(p), "TOKEN="+token)
	p.write(map[string]string{"app/.env": hostDotenv, "app/main": "", ".gitignore": ".env\n"})
	p.commitAll()
	p.onHost("git branch -M main; git clone -q --bare . " + p.root + "/served.git")
	p.contains(p.ok("plan"), `only to read and to push to ["served:vivarium/*"]`, "PAY_KEY of the file")
	p.ok("apply", "--trust")

	for _, test := range []struct {
		name string
		run  func(*project)
	}{
		{"paths", testPathRules},
		{"read-only git", testReadOnlyGit},
		{"git_push", testLimitedPush},
		{"dotenv", testDotenv},
		{"narrowed", testNarrowingCutsConnections},
	} {
		t.Run(test.name, func(t *testing.T) { test.run(p.in(t)) })
	}
}

func testPathRules(p *project) {
	// Each curl sends all its requests on one connection.
	for _, version := range []string{"1.1", "2"} {
		p.expect(p.sh(`site=https://docs.example.test
			curl -sS --path-as-is --http`+version+` -w '%{http_code} %{http_version} %{num_connects}\n' \
				$site/v1/a?q=1 $site/admin $site/v1/../admin $site/v1/%2e%2e/admin $site//v1/x/../b | grep '^[0-9g]'`),
			strings.ReplaceAll("got /v1/a?q=1\n200 V 1\n403 V 0\n403 V 0\n403 V 0\ngot /v1/b\n200 V 0", "V", version))
	}
	p.contains(p.sh("curl -sS docs.example.test/v1/a; curl -sS -d x docs.example.test/v1/a"),
		"hello from", "refused POST docs.example.test:80/v1/a", "vivarium net allow 'POST http://docs.example.test/v1/a'")
	p.expect(p.sh(`exec 3<>/dev/tcp/docs.example.test/7; echo raw >&3; cat <&3 2>&1 | grep -o reset`), "reset")

	p.ok("net", "allow", "POST https://docs.example.test/v1/a")
	p.expect(p.sh("curl -sS -d x https://docs.example.test/v1/a"), "got /v1/a")
	for _, report := range []string{p.ok("net"), p.ok("audit", "--kind", "network")} {
		p.contains(report, "GET docs.example.test:443/v1/b", "by GET docs.example.test/v1/**",
			"GET docs.example.test:443/admin", "the path is ambiguous")
	}
}

func testReadOnlyGit(p *project) {
	p.contains(p.sh(`cd /tmp; git clone -q https://me:$TOKEN@read.example.test/served.git read; cd read
		git fetch -q; git log --format=%s; git push origin HEAD:new 2>&1 || true`),
		"first", "remote: vivarium: the sandbox refused GET read.example.test:443/served.git/info/refs")
}

func testLimitedPush(p *project) {
	p.sh(`cd /tmp; git clone -q https://me:$PUSHER@push.example.test/served.git push; cd push
		git commit -qm second --allow-empty; git push -q origin HEAD:refs/heads/vivarium/a
		head -c 2M /dev/urandom >large; git add large; git commit -qm large`)
	const onlyTo = "PUSHER may push only to served:vivarium/*"
	for push, want := range map[string]string{
		"origin HEAD:main": "[remote rejected] HEAD -> main (vivarium: " + onlyTo + ")",
		"origin HEAD:refs/heads/vivarium/b HEAD:refs/tags/v1": onlyTo,
		"origin :vivarium/a": "PUSHER may not delete refs/heads/vivarium/a",
		"https://me:$PUSHER@push.example.test/other.git HEAD:vivarium/a": onlyTo,
	} {
		p.contains(p.sh("cd /tmp/push; ! git push "+push+" 2>&1"), want)
	}
	p.expect(p.onHost("git -C "+p.root+"/served.git for-each-ref --format='%(refname) %(subject)'"),
		"refs/heads/main first\nrefs/heads/vivarium/a second")

	// Git sends a push of over 1 MiB in chunks, after a probe.
	p.sh("cd /tmp/push; git push -q origin HEAD:vivarium/a")
	p.contains(p.sh(`call() { curl -sS -H "Authorization: Bearer $PUSHER" "$@"; }
		call https://push.example.test/api/refs
		call -d ab https://push.example.test/api/pulls
		call -X PATCH https://push.example.test/api/refs`),
		"token: true size: 0", "token: true size: 2", "may only read and push")
}

const checkDotenv = `. app/.env; echo ${PAY_KEY%-*} $PORT $PASSWORD; curl -sS -u me:$PAY_KEY https://pay.example.test`

const guestDotenv = "vivarium-placeholder 3000 vivarium-dummy\nHTTP/2.0 token: true size: 0"

func testDotenv(p *project) {
	p.expect(p.sh(checkDotenv), guestDotenv)
	id := p.ok("task", "add", "("+checkDotenv+") >seen")
	p.await(0, id)
	p.expect(p.onHost("git show vivarium/"+id+":seen"), guestDotenv)
	p.expect(p.onHost("git diff --name-only HEAD vivarium/"+id), "seen")

	// Whatever the guest does to its file, the host's file stays, and apply gives the guest the current values.
	p.sh("rm app/.env; mkdir -p app/.env/x")
	p.expect(p.read("app/.env"), hostDotenv)
	p.write(map[string]string{"app/.env": hostDotenv + "PORT=4000\n"})
	p.ok("apply")
	testenv.Eventually(p, "the guest has the new file", func() bool {
		return p.sh("tail -1 app/.env || true") == "PORT=4000"
	})
}

func TestDotenvInOtherWorkspaces(t *testing.T) {
	for _, mode := range []config.ShareMode{config.ReadOnly, config.Clone} {
		t.Run(string(mode), func(t *testing.T) {
			p := newProjectWithImage(t, "container", config.HostImage, requestsBody+fmt.Sprintf("workspace { mode = %q }", mode))
			p = p.with(startSite(p).trustedBy(p), "TOKEN="+token)
			p.write(map[string]string{"app/.env.real": hostDotenv})
			p.onHost("ln -s .env.real app/.env; echo '.env*' >.gitignore")
			p.commitAll()
			p.expect(p.ok("run", "--trust", "bash", "-ec", checkDotenv+"; ls -A app; git status --short"), guestDotenv+"\n.env")
		})
	}
}

func testNarrowingCutsConnections(p *project) {
	p.configure(strings.Replace(requestsBody, `"pay.example.test",`, `"pay.example.test", "docs.example.test:7",`, 1))
	p.ok("apply")
	cmd, out := p.start("exec", "bash", "-c", `exec 3<>/dev/tcp/docs.example.test/7; echo open >&3; head -1 <&3
		cat <&3 2>&1 | grep -o reset`)
	p.configure(requestsBody)
	p.ok("apply")
	rest, _ := io.ReadAll(out)
	testenv.Must(p, cmd.Wait())
	p.expect(string(rest), "reset\n")
}

func TestTheFirstRequestRuleNeedsARestart(t *testing.T) {
	p := newProjectWithImage(t, "container", config.HostImage, `network { allow = [] }`)
	p = p.with(startSite(p).trustedBy(p))
	p.ok("apply", "--trust")
	p.fails(1, "restart the sandbox", "net", "allow", "--save", "GET a.example.test")
	p.contains(p.ok("apply"), "dev: restarted")
	p.contains(p.sh("curl -sS https://a.example.test"), "token: false")
}
