// Package fakevm is a backend for tests. Its guests serve the control protocol in memory and start in
// about a millisecond, so a test can cover the runner, the commands and a sandbox's background process
// (its keeper) without a VM.
//
// A fake guest runs nothing on the host. It interprets the small language that commands.go describes, and reports
// success for any other command. It mounts no share and enforces nothing, so vivarium's guarantees about a guest are
// tested in e2e, on real guests.
package fakevm

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/procgroup"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
	"github.com/vivarium-sandbox/vivarium/internal/vm/backend"
	"github.com/vivarium-sandbox/vivarium/internal/vm/spec"
)

// FailureVariable names an environment variable that makes fake guests fail. Its value is "start" for a
// backend that cannot start a guest, or "restore" for a guest that cannot continue from a snapshot.
const FailureVariable = "FAKEVM_FAILURE"

// Install makes every sandbox of this process run on a fake guest.
func Install() { spec.UseTestBackend(fakeBackend{}) }

// RunTests is the body of a TestMain. It runs the tests on fake guests, with a home directory of their own.
// If the tests start keepers, TestMain must call [Install] and keeper.RunIfKeeper before RunTests.
func RunTests(m *testing.M) int {
	Install()
	home, err := os.MkdirTemp("", "vivarium-fake")
	testenv.ExitOnError(err)
	defer func() { _ = os.RemoveAll(home) }()

	for name := range strings.FieldsSeq("HTTP_PROXY HTTPS_PROXY http_proxy https_proxy ANTHROPIC_API_KEY OPENAI_API_KEY") {
		testenv.ExitOnError(os.Unsetenv(name))
	}
	for name, value := range Environment(home) {
		testenv.ExitOnError(os.Setenv(name, value))
	}
	return m.Run()
}

// Environment returns the environment variables for running vivarium with fake guests. They put all of vivarium's
// files below home.
func Environment(home string) map[string]string {
	return map[string]string{
		"HOME":            home,
		"XDG_CACHE_HOME":  home + "/cache",
		"XDG_CONFIG_HOME": home + "/config",
		"XDG_DATA_HOME":   home + "/data",
		"XDG_STATE_HOME":  home + "/state",
		// Building a sandbox fails without a vivarium-guest binary, although no fake guest runs that binary.
		"VIVARIUM_GUEST": testenv.Binary("true"),
		// Nothing listens on this port, so no agent is ever downloaded.
		"NPM_CONFIG_REGISTRY": "http://127.0.0.1:1",
		// By default, a process that was built with -race sleeps for a second before it exits.
		"GORACE": "atexit_sleep_ms=0 halt_on_error=1",
	}
}

// WriteConfig writes a vivarium.hcl into dir, and returns its path. The file has one small sandbox named
// "dev", with the given settings.
func WriteConfig(t testing.TB, dir, settings string) string {
	content := "sandbox \"dev\" {\nimage = \"host\"\ncpus = 1\nmemory = \"512MiB\"\n" + settings + "\n}\n"
	testenv.WriteFiles(t, dir, map[string]string{config.FileName: content})
	return filepath.Join(dir, config.FileName)
}

type fakeBackend struct{}

func (fakeBackend) Check(context.Context) error { return nil }

func (fakeBackend) Complete(_ context.Context, boot *backend.Boot, _ *config.Sandbox, _ func(string)) (err error) {
	boot.Accel = "fake"
	boot.Mkfs, err = exec.LookPath("true") // no fake guest reads its disk
	return err
}

func (fakeBackend) Key(s backend.Spec) (string, error) {
	return fmt.Sprint("fake ", s.CPUs, " ", s.Memory, " ", s.Network != nil), nil
}

func (fakeBackend) Start(_ *procgroup.Group, s backend.Spec) (backend.Guest, error) {
	if os.Getenv(FailureVariable) == "start" {
		return nil, errors.New("the fake backend was told not to start")
	}
	return startGuest(s)
}

// A Console collects what fake guests write to their console, which is one line of JSON for each request
// apart from heartbeats. It is safe for concurrent use.
type Console struct {
	mu    sync.Mutex
	lines bytes.Buffer
}

func (c *Console) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.lines.Write(p)
}

// Requests returns the requests that the guests have received so far.
func (c *Console) Requests() []proto.Request {
	c.mu.Lock()
	defer c.mu.Unlock()
	var requests []proto.Request
	for line := range bytes.Lines(c.lines.Bytes()) {
		var request proto.Request
		if err := json.Unmarshal(line, &request); err == nil {
			requests = append(requests, request)
		}
	}
	return requests
}
