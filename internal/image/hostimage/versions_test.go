package hostimage

import (
	"os"
	"testing"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

func TestVersionsInNames(t *testing.T) {
	dir := t.TempDir()
	testenv.WriteFiles(t, dir, map[string]string{
		"node":               "#!/bin/sh\necho v22.11.0",
		"go":                 "#!/bin/sh\necho go version go1.26.3 linux/amd64",
		"python3":            "#!/bin/sh\necho Python 3.11.2",
		"java":               "#!/bin/sh\necho 'openjdk version \"1.8.0_412\"' >&2",
		"bzip2":              "",
		"ip":                 "",
		"wipe":               "#!/bin/sh\n: > $0.ran",
		"project/.venv/ruby": "#!/bin/sh\necho 3.1.0",
	})
	testenv.Must(t, os.Symlink("project/.venv/ruby", dir+"/ruby"))
	t.Setenv("PATH", dir)
	for attribute, want := range map[string]string{
		"nodejs_18":     `tool "nodejs_18" asks for version 18, and the guest gets the host's node 22.11.0`,
		"nodejs_2":      `tool "nodejs_2" asks for version 2, and the guest gets the host's node 22.11.0`,
		"go_1_25":       `tool "go_1_25" asks for version 1.25, and the guest gets the host's go 1.26.3`,
		"python312Full": `tool "python312Full" asks for version 3.12, and the guest gets the host's python3 3.11.2`,
		"jdk21":         `tool "jdk21" asks for version 21, and the guest gets the host's java 1.8.0`,
		"wipe_1":        `tool "wipe_1" asks for version 1, and vivarium cannot tell the version of the host's wipe`,
		"ruby_3_3":      `tool "ruby_3_3" asks for version 3.3, and vivarium cannot tell the version of the host's ruby`,
		"nodejs_22":     "",
		"nodejs":        "",
		"go_1_26":       "",
		"python3":       "",
		"python311":     "",
		"jdk8_headless": "",
		"bzip2":         "",
		"iproute2":      "",
		"absent_3":      "",
	} {
		testenv.Equal(t, VersionMismatch(t.Context(), attribute, []string{dir + "/project"}), want)
	}
	if _, err := os.Stat(dir + "/wipe.ran"); err == nil {
		t.Error("VersionMismatch ran a command that is not in versionArguments")
	}
}

func TestANameThatIsOnlyAVersionIsItsOwnCommand(t *testing.T) {
	testenv.Equal(t, mainCommandOf("_1"), "_1")
	testenv.Equal(t, mainCommandOf("unknown_0_13"), "unknown")
}
