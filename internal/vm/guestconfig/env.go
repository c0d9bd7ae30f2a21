package guestconfig

import (
	"cmp"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/image/guestimage"
	"github.com/vivarium-sandbox/vivarium/internal/net/certs"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/vm/spec"
)

// systemEnv is the environment of daemons, and the start of every command's environment.
func (c Config) systemEnv() []string {
	env := environ(c.Spec.Built.Boot.Env)
	if len(c.CABundle.Paths) > 0 {
		for _, name := range certs.Variables {
			env = append(env, name+"="+CABundlePath)
		}
	}
	return env
}

// helperEnv is the environment of the supervisor's own helper commands. With a container image, the
// supervisor runs the host's binaries, which must not load the image's libraries.
func (c Config) helperEnv() []string {
	if !c.hasContainerImage() {
		return c.systemEnv()
	}
	return slices.DeleteFunc(c.systemEnv(), func(entry string) bool { return strings.HasPrefix(entry, "LD_") })
}

// A CommandEnv holds the parts of a command's environment that can change while the guest runs.
type CommandEnv struct {
	// Sandbox and Secrets are the settings in force.
	Sandbox *config.Sandbox
	Secrets secret.Values
	// ToolDirs come before the image's own directories on PATH.
	ToolDirs []string
	// The sandbox's own variables take precedence over Defaults, and Overrides take precedence over everything. Both hold
	// NAME=VALUE entries.
	Defaults, Overrides []string
}

// Env returns the environment of a command. If a name appears more than once, the last entry wins.
func (c Config) Env(command CommandEnv) []string {
	built := c.Spec.Built
	var shellEnv, shellDirs []string
	if built.Shell != nil {
		shellEnv = environ(built.Shell.Env)
		shellDirs = filepath.SplitList(built.Shell.Env["PATH"])
	}
	path := strings.Join(slices.Concat(shellDirs, command.ToolDirs, []string{built.Boot.Env["PATH"]}), ":")

	var imageEnv []string
	if c.hasContainerImage() {
		// A login shell's profile may reset PATH, so the shell afterwards restores PATH from this copy.
		imageEnv = []string{guestimage.PathVariable + "=" + cmp.Or(command.Sandbox.Env["PATH"], path)}
		if lang, isSet := built.Boot.Env["LANG"]; isSet {
			imageEnv = append(imageEnv, "LANG="+lang) // Repeated here, so that it overrides the LANG of localeEnv.
		}
	}

	return slices.Concat(
		c.systemEnv(),
		shellEnv,
		[]string{"PATH=" + path, "VIVARIUM_SANDBOX=" + c.Spec.Sandbox.Name},
		localeEnv(built.User, command.Sandbox),
		imageEnv,
		command.Defaults,
		environ(command.Sandbox.Env),
		c.javaEnv(command.Sandbox),
		environ(secretsInGuest(command.Sandbox, command.Secrets)),
		command.Overrides,
	)
}

// javaEnv returns a JAVA_TOOL_OPTIONS entry that points every JVM at the guest's Java trust store, and keeps the
// options that are set already.
//
// The variable makes a JVM print a notice at each start, so it is set sparingly: only if the network policy inspects
// requests. Decrypting a request just to insert a secret does not count as inspecting it.
func (c Config) javaEnv(sandbox *config.Sandbox) []string {
	const variable = "JAVA_TOOL_OPTIONS"
	if c.CABundle.ForJava == nil || !c.Spec.Sandbox.InspectsRequests() {
		return nil
	}
	var fromDevshell string
	if shell := c.Spec.Built.Shell; shell != nil {
		fromDevshell = shell.Env[variable]
	}
	existing := cmp.Or(sandbox.Env[variable], fromDevshell, c.Spec.Built.Boot.Env[variable])
	return []string{strings.TrimSpace(variable + "=-Djavax.net.ssl.trustStore=" + JavaTrustStorePath + " " + existing)}
}

// localeEnv carries the user's locale and time zone into the guest.
func localeEnv(user spec.UserSettings, sandbox *config.Sandbox) []string {
	env := []string{"LANG=C.UTF-8"}
	// The host's LC_ variables would take precedence over a LANG that the sandbox sets, so the host's locale is passed on
	// only if the sandbox sets no LANG.
	if _, setsLang := sandbox.Env["LANG"]; !setsLang {
		env = append(env, user.Locale...)
	}
	if user.Zone.Rule != "" {
		env = append(env, "TZ="+user.Zone.Rule)
	}
	return env
}

// environ returns variables as NAME=VALUE entries, sorted by name.
func environ(variables map[string]string) []string {
	var env []string
	for _, name := range slices.Sorted(maps.Keys(variables)) {
		env = append(env, name+"="+variables[name])
	}
	return env
}
