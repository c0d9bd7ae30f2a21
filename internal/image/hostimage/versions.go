package hostimage

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// This file compares the version in a package's name with the version that the host has.

// versionArguments holds the argument that makes each of these commands print its version. No other command is ever run
// to ask for its version, because the tool names come from vivarium.hcl, and a vivarium.hcl from someone else's
// repository must not be able to run an arbitrary command on the host.
var versionArguments = map[string]string{
	"aws":     "--version",
	"clang":   "--version",
	"dotnet":  "--version",
	"gcc":     "-dumpfullversion",
	"go":      "version",
	"java":    "-version",
	"node":    "--version",
	"psql":    "--version",
	"python3": "--version",
	"ruby":    "--version",
	"zig":     "version",
}

var (
	digits        = lazy.Regexp(`\d[\d_]*`)
	dottedVersion = lazy.Regexp(`\d+(\.\d+)+|"\d+"`) // Java puts a version with no dot in quotes
)

// versionInName returns the version that a package's name asks for, such as "1.26" for go_1_26, or "".
func versionInName(attribute string) string {
	name := packageName(attribute)
	// If the command has the package's full name, as bzip2 does, any number in that name is not a version. Nor is the 2
	// in iproute2, whose command is ip.
	if mainCommandOf(attribute) == name || name == "iproute2" {
		return ""
	}
	suffix := versionSuffix().FindString(name) // such as "21_headless" for jdk21_headless
	version := strings.Trim(digits().FindString(suffix), "_")
	if strings.HasPrefix(name, "python") && len(version) > 1 { // python312 means version 3.12.
		return version[:1] + "." + version[1:]
	}
	return strings.ReplaceAll(version, "_", ".")
}

// VersionMismatch returns a warning if a package's name includes a version and the host's binary may have another
// version. Otherwise it returns "". It does not run the binary if the binary is in one of the untrusted directories, or
// is reached through a link in one of them.
func VersionMismatch(ctx context.Context, attribute string, untrusted []string) string {
	wanted := versionInName(attribute)
	command := mainCommandOf(attribute)
	binary, err := hostcmd.Find(command)
	if err != nil { // AddTool reports a missing command.
		return ""
	}
	if wanted == "" {
		return ""
	}

	actual := ""
	if !hostfs.LeadsThrough(binary, untrusted) {
		actual = hostVersion(ctx, command, binary)
	}
	if actual == "" {
		return fmt.Sprintf("tool %q asks for version %s, and vivarium cannot tell the version of the host's %s",
			attribute, wanted, command)
	}

	isOldJava := command == "java" && strings.HasPrefix(actual, "1."+wanted+".") // Java 8 calls itself 1.8.
	// The added dots make the wanted version 3.1 match 3.1 and 3.1.4, but not 3.12.
	if strings.HasPrefix(actual+".", wanted+".") || isOldJava {
		return ""
	}
	return fmt.Sprintf("tool %q asks for version %s, and the guest gets the host's %s %s",
		attribute, wanted, command, actual)
}

// hostVersion runs a binary to ask for its version. It returns "" if the version cannot be determined.
func hostVersion(ctx context.Context, command, binary string) string {
	argument, known := versionArguments[command]
	if !known {
		return ""
	}
	const timeout = 10 * time.Second
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()

	// The command runs in the root directory, where no project can configure a version manager.
	// Its error is ignored, because a command that fails prints no version.
	output, _ := hostcmd.Command(ctx, "/", binary, argument).CombinedOutput()
	return strings.Trim(dottedVersion().FindString(string(output)), `"`)
}
