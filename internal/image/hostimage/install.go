package hostimage

import (
	"bytes"
	_ "embed" // for sudo.sh
	"os"
	"path/filepath"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// This file lets the guest install software. Everything that the guest installs goes to the guest's disk.

//go:embed sudo.sh
var sudoScript []byte

var commentLine = lazy.Regexp(`(?m)^\s*#.*\n`)

// addSudo gives the guest a sudo command: the script sudo.sh, which switches users with a setuid copy of setpriv.
func (l *Layout) addSudo() {
	const setpriv = "/usr/bin/setpriv"
	script := sudoScript
	// With a container image, change the script's "#!" line to the host's shell. The script relies on the host's
	// commands, and the image's shell might run its own built-in versions of them instead.
	if l.isForContainerImage() {
		script = bytes.Replace(script, []byte("/bin/sh"), []byte(proto.HostShell), 1)
	}
	if hostcmd.IsExecutable(setpriv) {
		l.Files = append(l.Files,
			proto.File{Path: "/usr/libexec/vivarium/setpriv", CopyOf: l.guestPath(setpriv), Mode: os.ModeSetuid | 0o750},
			proto.File{Path: toolsDir + "/sudo", Content: script, Mode: 0o755})
	}
}

// addSu gives the guest the PAM settings for su and runuser.
func (l *Layout) addSu() {
	// With these PAM rules, root can use su and runuser, and nobody else can.
	const rootOnly = "auth required pam_rootok.so\naccount required pam_permit.so\nsession required pam_permit.so\n"
	for _, service := range []string{"su", "su-l", "runuser", "runuser-l"} {
		l.Files = append(l.Files, proto.File{Path: "/etc/pam.d/" + service, Content: []byte(rootOnly), Keep: true})
	}
}

// aptDirs are the directories that apt and debconf expect to exist.
var aptDirs = []string{
	"/etc/apt/apt.conf.d", "/etc/apt/preferences.d", "/etc/apt/sources.list.d",
	"/var/cache/apt/archives/partial", "/var/cache/debconf", "/var/lib/apt/lists/partial", "/var/log/apt",
}

// aptSettings are the glob patterns, relative to /etc/apt, of the settings that are copied to the guest.
var aptSettings = []string{
	"sources.list", "sources.list.d/debian.*", "sources.list.d/ubuntu.*", "mirrors/*.list", "apt-mirrors.txt",
	"preferences", "preferences.d/*", "trusted.gpg",
}

// addApt gives the guest the host's record of installed packages, and the distribution's own package sources and
// keys. Other sources and settings are left out, since they may hold a token or a password.
func (l *Layout) addApt() error {
	if !Has("apt-get") || !Has("dpkg") {
		return nil
	}

	for _, path := range []string{"/var/lib/dpkg", "/etc/debconf.conf", "/etc/apt/trusted.gpg.d"} {
		if err := l.mirror(path); err != nil {
			return err
		}
	}
	// Replace some of dpkg's files with empty files. To open a file for writing, the guest's overlay must first copy it,
	// which fails for the host's lock files because they are not world-readable. statoverride names users that the guest
	// lacks.
	for _, name := range []string{"lock", "lock-frontend", "triggers/Lock", "statoverride"} {
		l.Files = append(l.Files, proto.File{Path: "/var/lib/dpkg/" + name})
	}
	for _, dir := range aptDirs {
		l.Files = append(l.Files, proto.File{Path: dir, Mode: os.ModeDir | 0o755, Keep: true})
	}
	l.Files = append(l.Files,
		// Make apt download as root, because the guest has no _apt user.
		proto.File{Path: "/etc/apt/apt.conf.d/00vivarium", Content: []byte("APT::Sandbox::User \"root\";\n"), Keep: true},
		// Keep packages from starting their services, because the guest has no init system.
		proto.File{Path: "/usr/sbin/policy-rc.d", Content: []byte("#!/bin/sh\nexit 101\n"), Mode: 0o755, Keep: true})

	for _, pattern := range aptSettings {
		if err := l.copyAptSettings(pattern); err != nil {
			return err
		}
	}
	return nil
}

// copyAptSettings copies the world-readable files in /etc/apt that match a pattern. From the files that hold URLs,
// it removes the comments and the credentials.
func (l *Layout) copyAptSettings(pattern string) error {
	holdsURLs := strings.HasPrefix(pattern, "sources") || strings.Contains(pattern, "mirrors")
	paths, _ := filepath.Glob("/etc/apt/" + pattern) // Glob fails only for a bad pattern.
	for _, path := range paths {
		info, err := os.Stat(path)
		if err != nil || !info.Mode().IsRegular() || !isWorldReadable(info) {
			continue
		}

		content, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		if holdsURLs {
			content = []byte(pathrule.Redact(commentLine().ReplaceAllString(string(content), "")))
		}
		l.Files = append(l.Files, proto.File{Path: path, Content: content, Keep: true})
	}
	return nil
}
