// Package hostimage lays out the file system of the image "host", which reuses the software that is installed on the
// host and needs no Nix. The guest gets the host's /usr, with an overlay that keeps the guest's changes on its own
// disk. It also gets a fresh /etc, and the sandbox's tools from wherever they are installed on the host.
package hostimage

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/image/kernel"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// A Layout is the part of a guest's file system that is not the user's shares.
type Layout struct {
	Exports []proto.Export `json:"exports"`
	Mounts  []proto.Mount  `json:"mounts"`
	Files   []proto.File   `json:"files"`
	// ToolPaths maps each package to the host paths that it needs outside the system directories.
	ToolPaths map[string][]string `json:"tool_paths"`

	// loader tells the file server how to change the dynamic loader of the host's executables. It is set only in a layout
	// from [ForContainerImage].
	loader proto.Loader
}

// isForContainerImage reports whether the layout comes from [ForContainerImage].
func (l *Layout) isForContainerImage() bool { return l.loader.From != "" }

const (
	toolsDir      = "/run/vivarium/tools"
	agentToolsDir = "/run/vivarium/agent-tools"
)

// Path is the guest's PATH.
const Path = toolsDir + ":/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// PrivateBinDir returns the guest directory for the commands of a private package, which is a package that only agents
// ask for. The directory is not on [Path]. attribute is the package's name in nixpkgs.
func PrivateBinDir(attribute string) string { return agentToolsDir + "/" + attribute }

// ToolLinks returns the symbolic links that put the tools' commands on [Path] or in a [PrivateBinDir].
func (l *Layout) ToolLinks() []proto.File {
	return slices.DeleteFunc(slices.Clone(l.Files), func(f proto.File) bool {
		inToolDir := hostfs.Within(f.Path, toolsDir) || hostfs.Within(f.Path, agentToolsDir)
		isToolLink := f.Link != "" && inToolDir
		return !isToolLink
	})
}

// PathsOf returns the paths outside the system directories that a guest needs in order to run the given packages.
func (l *Layout) PathsOf(attributes []string) []string {
	paths := []string{toolsDir}
	for _, attribute := range attributes {
		paths = append(paths, l.ToolPaths[attribute]...)
	}
	return paths
}

// systemDirs are the directories that hold the distribution's software. On current systems, most link into /usr.
var systemDirs = []string{"/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"}

// publicEtc holds glob patterns for everything that a guest gets from the host's /etc. Files in /usr link to many of
// these paths. Maven's settings.xml is left out, since it may hold a password.
var publicEtc = []string{
	"alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d/*", "os-release", "protocols", "services",
	"manpath.config", "man_db.conf",
	// Certificates and OpenSSL
	"ca-certificates/extracted", "crypto-policies/back-ends", "ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf",
	"pki/ca-trust/extracted", "pki/tls/certs", "pki/tls/cert.pem", "pki/tls/openssl.cnf", "pki/tls/fips_local.cnf",
	"pki/tls/openssl.d",
	// Java
	"java", "java-*", "java[0-9]*", "pki/java/cacerts", "m2.conf", "maven/m2.conf", "maven/logging",
}

// System returns the layout of a guest that has no tools added. If withRoot is true, the guest has a root user, and
// the layout includes sudo and apt's files so that the guest can install more software.
func System(withRoot bool) (*Layout, error) {
	if !inSystem(hostfs.Resolve("/bin/sh")) {
		return nil, hint.Wrap(errors.New("the host image is made from /usr, and this host keeps its programs elsewhere"),
			`use image = "nixos"`)
	}

	l := &Layout{Files: baseFiles()}
	for _, dir := range systemDirs {
		if err := l.mirror(dir); err != nil {
			return nil, err
		}
	}
	for _, pattern := range publicEtc {
		paths, _ := filepath.Glob("/etc/" + pattern) // Glob fails only for a bad pattern.
		for _, path := range paths {
			if err := l.mirror(path); err != nil {
				return nil, err
			}
		}
	}
	if !withRoot {
		return l, nil
	}
	l.addSudo()
	l.addSu()
	return l, l.addApt()
}

// mirror gives the guest a private, writable version of a host path: an overlay for a directory, and a copy for a file
// or a link. It skips a path that does not exist or is not world-readable.
func (l *Layout) mirror(path string) error {
	info, err := os.Lstat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case info.Mode()&fs.ModeSymlink != 0:
		target, err := os.Readlink(path)
		l.Files = append(l.Files, proto.File{Path: path, Link: target, Keep: true})
		return err
	case !isWorldReadable(info):
		return nil
	case info.IsDir():
		l.mount(proto.Overlay, proto.Export{Path: hostfs.Resolve(path), Public: true}, path)
		return nil
	}
	content, err := os.ReadFile(path)
	l.Files = append(l.Files, proto.File{Path: path, Content: content})
	return err
}

func isWorldReadable(info fs.FileInfo) bool { return info.Mode()&0o004 != 0 }

// mount exports a host path under a new name, and mounts that export at target in the guest.
func (l *Layout) mount(kind proto.MountKind, export proto.Export, target string) {
	export.Name = fmt.Sprintf("system-%d", len(l.Exports))
	export.Loader = l.loader
	l.Exports = append(l.Exports, export)
	l.Mounts = append(l.Mounts, proto.Mount{
		Kind:     kind,
		Export:   export.Name,
		Target:   target,
		ReadOnly: kind == proto.FromHost,
	})
}

// AddModules lets the guest load the rest of its kernel's modules on demand.
// hasContainerImage says that the guest boots a container image.
func (l *Layout) AddModules(k kernel.Kernel, hasContainerImage bool) {
	modulesDir := hostfs.Resolve("/lib") + "/modules"
	if hasContainerImage {
		modulesDir = kernelRoot + "/usr/lib/modules"
	}
	isExported := slices.ContainsFunc(l.Exports, func(e proto.Export) bool { return e.Path == k.Modules })
	if isExported {
		return
	}
	l.mount(proto.FromHost, proto.Export{Path: k.Modules}, filepath.Join(modulesDir, k.Release))
}

// Has reports whether the host has a command in one of the directories of [Path], in which case every guest of this
// image has the command too.
func Has(command string) bool {
	return slices.ContainsFunc(filepath.SplitList(Path), func(dir string) bool {
		return hostcmd.IsExecutable(filepath.Join(dir, command))
	})
}

// inSystem reports whether a path is in one of the system directories.
func inSystem(path string) bool {
	for _, dir := range systemDirs {
		if hostfs.Within(path, dir) {
			return true
		}
	}
	return false
}

// baseFiles returns the directories and the files in /etc that every guest starts with. The files are not rewritten on
// later boots, because installing a package in the guest may add lines to them.
func baseFiles() []proto.File {
	shell := "/bin/sh"
	if hostcmd.IsExecutable("/bin/bash") {
		shell = "/bin/bash"
	}
	file := func(path, content string) proto.File {
		return proto.File{Path: path, Content: []byte(content), Keep: true}
	}
	passwd := fmt.Sprintf("root:x:0:0:root:/root:%s\n", shell) +
		fmt.Sprintf("%s:x:%d:%d::%s:%s\n", proto.User, proto.UserID, proto.UserID, proto.HomeDir, shell) +
		"nobody:x:65534:65534::/nonexistent:/bin/false\n"
	group := "root:x:0:\ntty:x:5:\n" +
		fmt.Sprintf("docker:x:999:%s\n", proto.User) +
		fmt.Sprintf("%s:x:%d:\n", proto.User, proto.UserID) +
		"nogroup:x:65534:\n"

	return []proto.File{
		{Path: "/tmp", Mode: fs.ModeDir | fs.ModeSticky | 0o777},
		{Path: "/var/tmp", Mode: fs.ModeDir | fs.ModeSticky | 0o777},
		{Path: "/var/log", Mode: fs.ModeDir | 0o755},
		{Path: "/root", Mode: fs.ModeDir | 0o755},
		{Path: "/var/run", Link: "../run", Keep: true},
		{Path: "/etc/mtab", Link: "../proc/self/mounts", Keep: true},
		file("/etc/passwd", passwd),
		file("/etc/group", group),
		file("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n"),
		file("/etc/profile", `[ -z "$BASH" ] || PS1='\u@\h:\w\$ '`+"\n"),
	}
}
