package devcontainer

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

func mustParse(t *testing.T, text string) *Config {
	t.Helper()
	c, err := Parse(text)
	testenv.Must(t, err)
	return c
}

func TestEveryIgnoredPartIsNamed(t *testing.T) {
	c := mustParse(t, `// A comment.
	{
		"name": "x", "image": "a:1", /* another */
		"initializeCommand": "rm -rf ~",
		"build": {"cacheFrom": "b"},
		"features": {"sshd": "latest", "ghcr.io/a/b:1": true},
		"forwardPorts": [3000, "localhost:80", "db:5432", 3000],
		"appPort": "8000:8010",
		"mounts": [
			"source=${localEnv:HOME}${localEnv:USERPROFILE}/.aws,target=/aws,type=bind,ro",
			{"source": "${localWorkspaceFolder}/data", "target": "/data", "type": "bind"},
			"source=cache,target=/cache,type=volume",
			"source=/var/run/docker.sock,target=/var/run/docker.sock,type=bind",
		],
		"unknown": 1,
	} // The end.`)
	testenv.Equal(t, fmt.Sprint(c.Ports, c.Mounts, c.Features),
		"[80 3000 8010] [{~/.aws /aws true} {./data /data false}] map[ghcr.io/a/b:1:map[]]")

	var names []string
	for _, ignored := range c.Ignored {
		name, _, _ := strings.Cut(ignored, " (")
		names = append(names, name)
	}
	testenv.Equal(t, strings.Join(names, ", "),
		"initializeCommand, build.cacheFrom, features.sshd, forwardPorts db:5432, "+
			"the mount at /cache, the mount at /var/run/docker.sock, unknown")
}

func TestMistakesNameTheirLine(t *testing.T) {
	for text, want := range map[string]string{
		"{\n\"dockerComposeFile\": \"a.yml\"}":      "line 2: \"dockerComposeFile\" cannot be used: vivarium boots one image",
		"{\n\n\"image\": 5}":                        `line 3: "image" has a JSON number`,
		"{\n\"image\" \"a\"}":                       "line 2: It is not JSON with comments",
		`{"postCreateCommand": [1]}`:                `"postCreateCommand" has a JSON number`,
		`{"features": {"http://a.test/f.tgz": {}}}`: "is not a reference to a registry",
		"[]":                        "must be a JSON object",
		strings.Repeat("[", 500000): "more than 10,000",
	} {
		_, err := Parse(text)
		testenv.ErrorContains(t, err, want)
	}
}

func TestWhereTheWorkspaceIs(t *testing.T) {
	const mount = `"workspaceMount": "source=${localWorkspaceFolder},target=/w,type=bind"`
	for members, want := range map[string]string{
		``:                                     "/workspaces/repo /workspaces/repo",
		`"workspaceFolder": "/src"`:            "/src /src",
		`"workspaceFolder": "/workspaces/a/b"`: "/workspaces/a /workspaces/a/b",
		mount + `, "workspaceFolder": "/w/b"`:  "/w /w/b",
		mount:                                  "/w /w",
	} {
		c := mustParse(t, "{"+members+"}")
		variables := Variables{ProjectDir: "/home/me/repo", WorkspaceFolder: c.WorkspaceFolder}
		testenv.Equal(t, variables.Substitute(c.WorkspaceTarget+" ${containerWorkspaceFolder}"), want)
	}
}

func TestVariables(t *testing.T) {
	variables := Variables{LocalEnv: map[string]string{"A": "${localEnv:B}"}, ContainerEnv: map[string]string{"P": "p"}}
	testenv.Equal(t, variables.Substitute("${localEnv:A} ${env:B:x:y} [${localEnv:B}] ${containerEnv:P} ${HOME:-z}"),
		"${localEnv:B} x:y [] p ${HOME:-z}")

	c := mustParse(t, `{
		"containerEnv": {"X": "${localEnv:A}"}, "remoteEnv": {"Y": "${env:B:b}", "Z": null},
		"build": {"args": {"V": "${localEnv:C}", "N": 3.10}},
		"features": {"a.test/f": {"o": "${localEnv:D}"}},
		"postStartCommand": {"n": ["echo", "${localEnv:E}"]},
		"initializeCommand": "${localEnv:UNUSED}"}`)
	testenv.Equal(t, fmt.Sprint(c.LocalEnvNames(), c.Build.Args["N"]), "[A B C D E]3.10")
}

func TestLifecycleCommandsRunInOrderUntilOneFails(t *testing.T) {
	var lifecycle Lifecycle
	for _, entry := range ParseLabel(`[{"postCreateCommand": "echo 3; exit 7"}, {"postCreateCommand": "echo never"}]`) {
		lifecycle.Add(entry, Variables{})
	}
	// Each of the two parts waits for the other, so they must run in parallel.
	lifecycle.Add(mustParse(t, `{
		"updateContentCommand": {"read": "cat pipe", "write": "echo 2 > pipe"},
		"onCreateCommand": ["echo", "1 $(it's) text"]}`).Metadata, Variables{})

	cmd := exec.Command("sh", "-c", "mkfifo pipe\n"+lifecycle.CreateScript())
	cmd.Dir = t.TempDir()
	out, _ := cmd.CombinedOutput()
	testenv.Equal(t, fmt.Sprint(string(out), cmd.ProcessState.ExitCode()), "1 $(it's) text\n2\n3\n7")
	testenv.Equal(t, lifecycle.StartScript(), "")
}

func TestUsers(t *testing.T) {
	label := ParseLabel(`{"remoteUser": "vscode"}`)
	testenv.Equal(t, fmt.Sprintln(Users(nil, "")), "root root\n")
	testenv.Equal(t, fmt.Sprintln(Users(nil, "node:node")), "node node\n")
	testenv.Equal(t, fmt.Sprintln(Users(label, "")), "root vscode\n")
	testenv.Equal(t, fmt.Sprintln(Users(append(label, Metadata{RemoteUser: "me"}), "")), "root me\n")
}

func TestInstallOrder(t *testing.T) {
	order := func(override []string, descriptions map[string]string) string {
		var features []*Feature
		for id, text := range descriptions {
			feature, err := ParseFeature("r.test/"+id, nil, text)
			testenv.Must(t, err)
			features = append(features, feature)
		}
		ordered, err := InstallOrder(features, override)
		if err != nil {
			return err.Error()
		}
		var ids string
		for _, feature := range ordered {
			ids += feature.ID[len("r.test/"):][:2] + " "
		}
		return ids
	}
	features := map[string]string{
		"aa:1": `{"installsAfter": ["r.test/cc", "r.test/absent"]}`,
		"bb:1": `{"dependsOn": {"r.test/aa:1": {}}}`,
		"cc:2": `{}`,
		"dd":   `{}`,
	}
	testenv.Equal(t, order(nil, features), "cc dd aa bb ")
	testenv.Equal(t, order([]string{"r.test/bb", "r.test/dd"}, features), "dd cc aa bb ")
	features["cc:2"] = `{"installsAfter": ["r.test/bb"]}`
	testenv.Contains(t, order(nil, features), "depend on each other")
}

func TestOptionsReachInstallScriptAsText(t *testing.T) {
	feature, err := ParseFeature("./f", Options{"2nd-name": "$(id) 'x'"}, `{"options": {"on": {"default": true}}}`)
	testenv.Must(t, err)
	dir := t.TempDir()
	testenv.WriteFiles(t, dir, map[string]string{
		"run":        feature.InstallScript("root", "0"),
		"install.sh": "#!/bin/sh\necho \"$_ND_NAME $ON $_REMOTE_USER_HOME\"",
	})
	testenv.Equal(t, testenv.Shell(t, dir, "sh ./run"), "$(id) 'x' true /root")
}

func FuzzParse(f *testing.F) {
	f.Add(`{"image": "a", "mounts": ["source=a,target=b"], "features": {"a/b": "1"}, "appPort": [1], /**/}`)
	f.Fuzz(func(t *testing.T, text string) {
		if c, err := Parse(text); err == nil && c.WorkspaceTarget == "" {
			t.Error("the workspace has no place")
		}
	})
}

func TestDockerOptionsOfALabel(t *testing.T) {
	volumes, ignored := SplitDockerOptions(ParseLabel(`[
		{"id": "docker-in-docker", "privileged": true, "mounts": [
			{"source": "data", "target": "/var/lib/docker/", "type": "volume"},
			"source=/,target=/var/lib/host,type=bind",
			"source=escape,target=/var/lib/../../usr,type=volume"]},
		{"privileged": true, "forwardPorts": [3000], "mounts": "not a list", "remoteUser": "dev"}]`))
	testenv.Equal(t, strings.Join(volumes, ", "), "/var/lib/docker")
	testenv.Equal(t, strings.Join(ignored, ", "),
		"forwardPorts, mounts, privileged, the mount at /usr, the mount at /var/lib/host")

	volumes, ignored = SplitDockerOptions(ParseLabel(`{"remoteUser": "dev"}`))
	testenv.Equal(t, strings.Join(append(volumes, ignored...), ", "), "")
}
