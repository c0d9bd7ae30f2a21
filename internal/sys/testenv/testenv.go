// Package testenv holds the helpers that vivarium's tests share: assertions and fixtures, seeded property tests, a
// network with no route out, and fake servers for the internet, the LAN and the model providers.
package testenv

import (
	"bytes"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/vivarium-sandbox/vivarium/internal/sys/stackdump"
)

// ExitOnError exits the test binary if err is not nil. It is for errors in setting up the tests' environment.
func ExitOnError(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "setting up the tests:", err)
		os.Exit(1)
	}
}

// Binary returns the path of a binary that the tests require. It exits the test binary if the binary is missing.
func Binary(name string) string {
	for _, candidate := range []string{name, filepath.Join("/usr/sbin", name), filepath.Join("/sbin", name)} {
		path, err := exec.LookPath(candidate)
		if err == nil {
			return path
		}
	}
	ExitOnError(fmt.Errorf("%s is missing: `scripts/setup test` installs it", name))
	return ""
}

// Check runs a property test. The seed is fixed, unless the flag -rapid.seed gives another seed.
func Check(t *testing.T, property func(*rapid.T)) {
	t.Helper()
	seed := flag.Lookup("rapid.seed").Value
	if isUnset := seed.String() == "0"; isUnset {
		Must(t, seed.Set("1"))
		Must(t, flag.Set("rapid.nofailfile", "true"))
	}
	rapid.Check(t, property)
}

// MemoryDir returns a temporary directory for a test that creates very many files. The directory is in memory if
// possible.
func MemoryDir(t *testing.T) string {
	dir, err := os.MkdirTemp("/dev/shm", "vivarium-test")
	if err != nil {
		return t.TempDir()
	}
	t.Cleanup(func() { Must(t, os.RemoveAll(dir)) })
	return dir
}

// Failer is the part of a test that [Must] needs. Both [testing.T] and [rapid.T] implement it.
type Failer interface {
	Helper()
	Fatal(args ...any)
}

// Must fails and stops the test if err is not nil.
func Must(t Failer, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// WriteFiles creates executable files below dir, along with their parent directories. files maps paths to contents.
func WriteFiles(t Failer, dir string, files map[string]string) {
	t.Helper()
	for name, content := range files {
		path := filepath.Join(dir, name)
		Must(t, os.MkdirAll(filepath.Dir(path), 0o755))
		Must(t, os.WriteFile(path, []byte(content), 0o755))
	}
}

// Timeout returns how long a test should wait for something: the given duration, or VIVARIUM_GUEST_TIMEOUT if that is
// longer. Set the variable on a slow host.
func Timeout(usual time.Duration) time.Duration {
	raised, _ := time.ParseDuration(os.Getenv("VIVARIUM_GUEST_TIMEOUT")) // An unset variable gives zero.
	return max(usual, raised)
}

// DescribeHang returns the text that a test logs when a wait times out. The end-to-end tests replace the function, to
// describe their child processes too.
var DescribeHang = func() string { return string(stackdump.Text()) }

// Eventually waits until condition returns true. The timeout is there only to end a test that hangs, and does not
// measure speed. description completes the message "still waiting until".
func Eventually(t testing.TB, description string, condition func() bool) {
	t.Helper()
	EventuallyWithin(t, 2*time.Minute, description, condition)
}

// EventuallyWithin is like [Eventually], for a step that may take longer on a busy machine.
func EventuallyWithin(t testing.TB, limit time.Duration, description string, condition func() bool) {
	t.Helper()
	deadline := time.Now().Add(Timeout(limit))
	for !condition() {
		if time.Now().After(deadline) {
			t.Log(DescribeHang())
			t.Fatal("still waiting until " + description)
		}
		time.Sleep(10 * time.Millisecond)
	}
}

// Replay returns a connection whose peer sends input and discards everything that is written to it.
func Replay(input []byte) io.ReadWriteCloser {
	return struct {
		io.ReadCloser
		io.Writer
	}{io.NopCloser(bytes.NewReader(input)), io.Discard}
}

// GitConfig is the content of a test user's .gitconfig.
const GitConfig = `[user]
name = Host
email = host@example.com
[init]
defaultBranch = main
[protocol "file"]
allow = always
`

// GitHome gives the test a home directory of its own, in which git has an identity.
func GitHome(t *testing.T) {
	home := t.TempDir()
	WriteFiles(t, home, map[string]string{".gitconfig": GitConfig})
	t.Setenv("HOME", home)
	t.Setenv("XDG_CONFIG_HOME", "")
	t.Setenv("XDG_CACHE_HOME", "")
	t.Setenv("XDG_STATE_HOME", "")
	t.Setenv("GIT_CONFIG_NOSYSTEM", "1")
}

// Shell runs a bash script in dir, and returns the script's standard output without surrounding white space. It stops
// the test if the script fails.
func Shell(t Failer, dir, script string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.Command("bash", "-ec", script)
	cmd.Dir = dir
	cmd.Stderr = &stderr

	out, err := cmd.Output()
	if err != nil {
		t.Fatal(script, ": ", err, ": ", stderr.String())
	}
	return strings.TrimSpace(string(out))
}

// Equal fails the test if two strings differ, and lets the test continue.
func Equal(t testing.TB, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("got  %q\nwant %q", got, want)
	}
}
