//go:build vm

package e2e

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// This file tests the images that Buildah builds in a guest: from a Dockerfile, and from a devcontainer.

func TestDockerfile(t *testing.T) {
	p := newProject(t, ordinary(), `
  build {
    target = "dev"
    args   = { WHO = "$(world)" }
    allow  = ["internet.test"]
  }
  workspace { hide = ["hidden"] }
  network { mode = "none" }`)
	base := startRegistry(p, false).push(archived("musl"), "base:1")
	dockerfile := `ARG BASE=` + base + `
FROM ${BASE} AS fetch
RUN wget -qO /page internet.test && head -c 8 /dev/urandom | od -An -x > /random

FROM ` + base + ` AS dev
ARG WHO
COPY --from=fetch /page /random /
COPY src /src
RUN echo "$WHO" > /who && \
    chown 7:8 /who
ENV BUILT=yes
`
	p.write(map[string]string{
		"Dockerfile":    dockerfile + "FROM unreachable.test/unused\n",
		".dockerignore": "src/*.log\n!src/kept.log\n",
		"src/main":      "one", "src/debug.log": "", "src/kept.log": "", "src/hidden": token, "unrelated": "",
	})

	p.onHost("mv src/hidden src/target; ln -s target src/hidden") // The target of a hidden link is hidden too.
	p.contains(p.ok("apply", "--trust"), "dev: created (dockerfile image)")
	p.contains(p.read(config.LockFileName), base)
	p.expect(p.ok("exec", "sh", "-ec", `cat /page /who; stat -c %u:%g /who; ls /src; echo $BUILT
		wget -qO- internet.test 2>/dev/null || echo closed`),
		"hello from "+testenv.Internet4+":80\n$(world)\n7:8\nkept.log\nmain\nyes\nclosed")
	random := p.ok("exec", "cat", "/random")

	// The guest cannot choose what the host pulls, and only the files that the build reads count as a change.
	p.ok("exec", "sh", "-c", "echo 'FROM evil.test/x' >> Dockerfile; echo new > unrelated; echo new > src/debug.log")
	p.contains(p.ok("diff"), "M Dockerfile")
	p.ok("reject", "--all")
	p.contains(p.ok("plan"), "dev: no changes")
	p.write(map[string]string{"src/main": "two"})
	p.contains(p.ok("plan"), "dev: rebuild")
	p.ok("stop")
	p.expect(p.ok("exec", "cat", "/src/main"), "one") // Only apply changes the image.
	p.write(map[string]string{"src/main": "one"})

	// A failed build names its line, and leaves the sandbox running.
	const refusedStep = "RUN wget -qO- " + testenv.Private4 + " || wget other.example.test\n"
	p.write(map[string]string{"Dockerfile": dockerfile + refusedStep})
	r := p.try("apply")
	p.contains(r.err, "on Dockerfile line 12:", "12: RUN wget", `The network refused ["other.example.test"]`)
	p.expect(p.ok("exec", "cat", "/random"), random)

	p.write(map[string]string{"Dockerfile": dockerfile + "RUN echo last > /last\n"})
	r = p.try("apply")
	p.expect(fmt.Sprint(r.status, strings.Count(r.err, "Using cache"), strings.Count(r.err, "Loading")), "0 6 0")
	p.expect(p.ok("exec", "cat", "/last", "/random"), "last\n "+random)
}

// pushFeature publishes a devcontainer feature that consists of the given files, and returns its reference.
func (r *registry) pushFeature(repository string, files map[string]string) string {
	dir := r.p.TempDir()
	testenv.WriteFiles(r.p, dir, files)
	archive, err := exec.Command("tar", "-C", dir, "-c", ".").Output()
	testenv.Must(r.p, err)

	layer := static.NewLayer(archive, "application/vnd.devcontainers.layer.v1+tar")
	artifact, err := mutate.AppendLayers(mutate.MediaType(empty.Image, types.OCIManifestSchema1), layer)
	testenv.Must(r.p, err)
	ref, err := name.ParseReference(r.address + "/" + repository)
	testenv.Must(r.p, err)
	testenv.Must(r.p, remote.Write(ref, mutate.ConfigMediaType(artifact, "application/vnd.devcontainers")))
	return ref.String()
}

func TestLongDevcontainer(t *testing.T) {
	p := newProject(t, ordinary(), "")
	r := startRegistry(p, false)
	base := r.push(archived("musl"), "base:1")
	dependency := r.pushFeature("features/first:1", map[string]string{
		"devcontainer-feature.json": `{"entrypoint": "id -un >> order", "postCreateCommand": "echo feature >> order"}`,
		"install.sh":                "#!/bin/sh\necho first >> /installed",
	})
	feature := r.pushFeature("features/greet:1", map[string]string{
		"devcontainer-feature.json": fmt.Sprintf(`{
			"options": {"greeting": {"default": "hi"}, "is-loud": {"default": false}},
			"containerEnv": {"PATH": "/opt/greet:${PATH}"},
			"privileged": true, "mounts": [
				{"source": "/", "target": "/host", "type": "bind"},
				{"source": "data", "target": "/var/lib/greet", "type": "volume"}],
			"dependsOn": {%q: {}}}`, dependency),
		"install.sh": "#!/bin/sh\necho \"$GREETING $IS_LOUD $_REMOTE_USER $_REMOTE_USER_HOME\" >> /installed",
	})
	p.write(map[string]string{
		"../home/cache/entry": "mounted",
		"order":               "",
		".devcontainer/Dockerfile": "FROM " + base + "\nRUN echo dev:x:1500:1500::/home/dev:/bin/sh >> /etc/passwd && " +
			"mkdir -p /home/dev && echo own > /home/dev/note\n" +
			`LABEL devcontainer.metadata='{"capAdd": ["SYS_PTRACE"]}'`,
		".devcontainer/local/devcontainer-feature.json": fmt.Sprintf(`{"installsAfter": [%q]}`,
			strings.TrimSuffix(feature, ":1")),
		".devcontainer/local/install.sh": "#!/bin/sh\necho local >> /installed",
		".devcontainer/devcontainer.json": fmt.Sprintf(`{
			// A comment, and a trailing comma.
			"build": {"dockerfile": "Dockerfile"},
			"features": {%q: {"greeting": "it's me"}, "./local": {}},
			"remoteUser": "dev",
			"containerEnv": {"FROM_HOST": "${localEnv:PASSED}", "WINNER": "devcontainer"},
			"remoteEnv": {"PATH": "${containerEnv:PATH}:${containerWorkspaceFolder}/bin"},
			"forwardPorts": [3000],
			"mounts": ["source=${localEnv:HOME}/cache,target=/cache,type=bind,readonly"],
			"initializeCommand": "touch ran-on-the-host",
			"onCreateCommand": ["sh", "-c", "echo create >> order"],
			"postCreateCommand": {"only": "echo post $(id -un) >> order"},
			"postStartCommand": "httpd -p 3000 -h /cache; echo started",
			"customizations": {},
		}`, feature),
	})
	p = p.with("PASSED=from the host")

	p.onHost("rm vivarium.hcl")
	p.ok("init")
	p.contains(p.read("vivarium.hcl"), `devcontainer = ".devcontainer/devcontainer.json"`)
	p.write(map[string]string{"vivarium.local.hcl": `sandbox "dev" {
		memory = "1GiB"
		env    = { WINNER = "vivarium.hcl" }
	}`})
	p.fails(0, "ignores these parts of .devcontainer/devcontainer.json: initializeCommand", "validate")
	planned := p.ok("plan")
	p.contains(planned, "needs approval: use the variable PASSED inside the guest",
		"needs approval: read "+p.home+"/cache")
	if strings.Contains(planned, "from the host") {
		t.Errorf("the generated files have the value of a variable:\n%s", planned)
	}

	p.fails(0, "its features ask of Docker: capAdd, privileged, the mount at /host\n", "apply", "--trust")
	p.contains(p.ok("exec", "grep", "/var/lib/greet", "/proc/mounts"), " ext4 ")
	p.contains(p.read(config.LockFileName), base, feature, dependency)
	p.expect(p.ok("exec", "sh", "-ec", `cat /installed; id -un; pwd; echo $HOME $FROM_HOST $WINNER; echo more >> ~/note`),
		"first\nit's me false dev /home/dev\nlocal\ndev\n/workspaces/project\n/home/dev from the host vivarium.hcl")
	p.contains(p.ok("exec", "sh", "-c", "echo $PATH; cat ~/note"), ":/opt/greet:", ":/workspaces/project/bin", "own\nmore")
	p.expect(p.read("order"), "root\ncreate\nfeature\npost dev\n")
	p.absent("ran-on-the-host")
	testenv.Eventually(p, "postStartCommand has run", func() bool {
		return strings.Contains(p.try("logs", config.DevcontainerService).out, "started")
	})
	p.expect(p.onHost(fmt.Sprintf("curl -sS localhost:%d/entry", p.status().Ports[0].Host)), "mounted")
	p.contains(p.ok("plan"), "dev: no changes")

	// Without a remoteUser, commands run as the image's user, which is root.
	p.write(map[string]string{".devcontainer/devcontainer.json": fmt.Sprintf(
		`{"image": %q, "workspaceFolder": "/workspaces/a/.devcontainer", "postCreateCommand": "touch /made"}`, base)})
	p.ok("apply")
	p.expect(p.ok("exec", "sh", "-ec", "id -un; pwd; ls /made"), "root\n/workspaces/a/.devcontainer\n/made")
}

// A step of a build trusts the host's certificates if a request rule applies, and the image keeps no trace of them.
func TestLongDockerfileUnderRequestRules(t *testing.T) {
	p := newProject(t, ordinary(), `
  build { allow = ["GET https://docs.example.test/v1/**"] }
  network { mode = "none" }`)
	p = p.with(startSite(p).trustedBy(p))
	p.write(map[string]string{"Dockerfile": "FROM " + startRegistry(p, false).push(archived("debian"), "base:1") + `
RUN get="/usr/lib/apt/apt-helper -o APT::Sandbox::User=root -o Acquire::https::CaInfo=$SSL_CERT_FILE download-file"; \
    $get https://docs.example.test/v1/a /page && ! $get https://docs.example.test/admin /admin
`})
	p.ok("apply", "--trust")
	p.expect(p.sh("cat /page; echo ${SSL_CERT_FILE-unset}"), "HTTP/2.0 token: false size: 0\nunset")

	p.write(map[string]string{"Dockerfile": p.read("Dockerfile") + "RUN false\nRUN true\n"})
	p.fails(1, "4: RUN false", "apply")
}
