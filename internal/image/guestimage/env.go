package guestimage

import (
	"bytes"
	"encoding/pem"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/image/hostimage"
	"github.com/vivarium-sandbox/vivarium/internal/image/imagedisk"
	"github.com/vivarium-sandbox/vivarium/internal/net/certs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// This file adapts a container image's environment and certificates to a guest.

// imageEnv returns the variables of an image's ENV, with Docker's default for PATH.
func imageEnv(entries []string) map[string]string {
	env := map[string]string{"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
	for _, entry := range entries {
		name, value, isValid := strings.Cut(entry, "=")
		if isValid && name != "" && !strings.ContainsRune(entry, 0) {
			env[name] = value
		}
	}
	return env
}

// defaultLibraryDir matches the directories in which every dynamic loader looks for libraries anyway.
var defaultLibraryDir = lazy.Regexp(`^(/usr)?/lib(64|/[^/]+-linux-gnu)?/?$`)

// adaptEnv changes an image's variables where their values would not work in a guest.
func adaptEnv(env map[string]string) {
	env["PATH"] = hostimage.PathWithImage(env["PATH"])
	// These variables depend on which user runs a command, so the image's values are dropped.
	maps.DeleteFunc(env, func(name, _ string) bool { return name == "HOME" || name == "USER" || name == "LOGNAME" })

	// The host's commands obey LD_LIBRARY_PATH too, and would crash if it led them to the image's C library. So the
	// default library directories are removed from the list.
	if dirs, isSet := env["LD_LIBRARY_PATH"]; isSet {
		kept := slices.DeleteFunc(filepath.SplitList(dirs), defaultLibraryDir().MatchString)
		env["LD_LIBRARY_PATH"] = strings.Join(kept, ":")
	}
}

// downloadDirs says where each language's tool downloads packages.
var downloadDirs = []struct {
	// variable is the environment variable that names the tool's directory.
	variable string
	// packagesSubdir is the subdirectory that holds the downloaded packages.
	packagesSubdir string
	// defaultInHome is the tool's default directory, relative to the home directory.
	defaultInHome string
}{
	{"GOPATH", "pkg/mod", "go"},
	{"CARGO_HOME", "registry", ".cargo"},
}

// moveDownloadsToHome makes Go and Cargo download into the home directory. Their official images name another
// directory, which is read-only in a jail and in a container. If the image already has packages in that directory, the
// variable is left unchanged.
func moveDownloadsToHome(env map[string]string, disk *imagedisk.Disk) {
	for _, dir := range downloadDirs {
		current := env[dir.variable]
		isOutsideHome := current != "" && !strings.HasPrefix(current, "/home/")
		if isOutsideHome && !disk.Has(path.Join(current, dir.packagesSubdir)) {
			env[dir.variable] = path.Join(proto.HomeDir, dir.defaultInHome)
		}
	}
}

// ownCertificates returns, as PEM, the CA certificates that an image trusts and the host does not.
func ownCertificates(env map[string]string, disk *imagedisk.Disk) []byte {
	paths := []string{certs.DefaultBundlePath, "/etc/pki/tls/certs/ca-bundle.crt"}
	for _, variable := range certs.Variables {
		paths = append(paths, env[variable])
	}

	seen := map[string]bool{}
	// markSeen adds the certificates of a bundle to seen, and returns those that were new.
	markSeen := func(bundle []byte) []byte {
		var added bytes.Buffer
		for block, rest := pem.Decode(bundle); block != nil; block, rest = pem.Decode(rest) {
			if block.Type == "CERTIFICATE" && !seen[string(block.Bytes)] {
				seen[string(block.Bytes)] = true
				_ = pem.Encode(&added, block) // Writing to a buffer cannot fail.
			}
		}
		return added.Bytes()
	}
	markSeen(certs.System()) // The host's certificates are marked first, so that they are not added below.

	var own []byte
	for _, bundlePath := range slices.Compact(paths) {
		own = append(own, markSeen([]byte(disk.ReadText(bundlePath)))...)
	}
	return own
}
