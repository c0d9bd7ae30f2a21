package hostimage

import (
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// This file lets a guest that boots a container image run the host's commands too, whatever C library the image has.
//
// The guest sees the host's system directories below [proto.HostRoot]. The file server changes the name of the dynamic
// loader in each executable that it serves from the host. The new name leads to a copy of the host's loader that finds
// the host's libraries: see loader.go. So a host command needs no wrapper and no environment variable, and can start
// itself again through /proc/self/exe. If it starts one of the image's commands, that command is unaffected.

const (
	// kernelRoot is the directory below which modprobe finds the kernel's modules.
	kernelRoot = "/run/vivarium/kernel"
	// Modprobe is the guest's command that loads those modules.
	Modprobe = toolsDir + "/modprobe"
)

// ForContainerImage returns the layout of a guest that boots a container image, with no tools added yet. If withRoot is
// true, the guest has a root user and a kernel, and the layout includes sudo and modprobe.
func ForContainerImage(withRoot bool) (*Layout, error) {
	hostLoader, err := findLoader()
	if err != nil {
		return nil, err
	}
	l := &Layout{loader: proto.Loader{From: hostLoader, To: guestLoader}}

	for _, dir := range systemDirs {
		info, err := os.Lstat(dir)
		switch {
		case err != nil:
			continue
		case info.Mode()&fs.ModeSymlink != 0:
			l.Files = append(l.Files, proto.File{Path: proto.HostRoot + dir, Link: proto.HostRoot + hostfs.Resolve(dir)})
		default:
			l.mount(proto.FromHost, proto.Export{Path: dir, Public: true}, proto.HostRoot+dir)
		}
	}
	if withRoot {
		l.addSudo()
		l.addModprobe()
	}
	return l, nil
}

// PathWithImage returns the guest's PATH, given the image's PATH. The tools that the sandbox asks for come first. The
// helpers, which are host commands such as git, come last, so that they only fill in for what the image lacks.
func PathWithImage(imagePath string) string {
	return toolsDir + ":" + imagePath + ":" + proto.HelpersDir
}

// AddHelper is like [Layout.AddTool], but puts the package's commands in [proto.HelpersDir].
func (l *Layout) AddHelper(ctx context.Context, attribute string) ([]string, error) {
	return l.addPackage(ctx, attribute, proto.HelpersDir)
}

// guestPath returns the path at which the guest sees hostPath. hostPath must have no symbolic links in it.
func (l *Layout) guestPath(hostPath string) string {
	if l.isForContainerImage() && inSystem(hostPath) {
		return proto.HostRoot + hostPath
	}
	return hostPath
}

func (l *Layout) addModprobe() {
	modprobe, err := hostcmd.Find("modprobe")
	if err != nil {
		return // The guest then has only the modules of its initramfs.
	}
	// The binary is usually kmod, which acts as modprobe only if it is started under that name.
	const modprobeLink = kernelRoot + "/modprobe"
	l.Files = append(l.Files,
		proto.File{Path: modprobeLink, Link: l.guestPath(hostfs.Resolve(modprobe))},
		proto.File{Path: kernelRoot + "/lib", Link: "usr/lib"},
		wrapper(Modprobe, nil, modprobeLink, "--dirname", kernelRoot))
}

// addCommandWithImage makes a binary of the host available at path, in a guest that boots a container image. It returns
// the host paths outside the system directories that the binary needs.
func (l *Layout) addCommandWithImage(ctx context.Context, path, binary string) ([]string, error) {
	needed, err := neededPaths(ctx, binary)
	if err != nil {
		return nil, err
	}
	// path is normally a link. It is a wrapper script if the command needs extra variables or an interpreter.
	file := proto.File{Path: path, Link: l.guestPath(binary)}
	if env := l.relocationEnv(filepath.Base(path)); env != nil {
		file = wrapper(path, env, l.guestPath(binary))
	}

	// A script runs with the host's interpreter. That interpreter is not put on PATH, where it would hide the image's own
	// version from the project's commands.
	if interpreter, args := findInterpreter(ctx, binary); interpreter != "" {
		interpreterPaths, err := neededPaths(ctx, interpreter)
		if err != nil {
			return nil, err
		}
		needed = append(needed, interpreterPaths...)
		l.linkDataDirs(interpreter)
		file = wrapper(path, nil, l.guestPath(interpreter), append(args, l.guestPath(binary))...)
	}

	l.Files = append(l.Files, file)
	l.linkDataDirs(binary)
	for _, hostPath := range needed {
		l.exportToolPath(hostPath)
	}
	return needed, nil
}

// findInterpreter returns the resolved path of a script's interpreter on the host, and the interpreter's arguments.
// The path is "" if the file is not a script, or if the host lacks the interpreter.
func findInterpreter(ctx context.Context, script string) (string, []string) {
	words := shebangOf(script)
	if len(words) == 0 {
		return "", nil
	}
	interpreter := words[0]
	if !filepath.IsAbs(interpreter) {
		interpreter = findFirst([]string{interpreter})
	}
	if !hostcmd.IsExecutable(interpreter) {
		return "", nil
	}
	return hostfs.Resolve(resolveShim(ctx, interpreter)), words[1:]
}

// compiledInDirs lists the directories whose absolute paths are compiled into a command, each with the variable that
// overrides the path. Distributions differ, so each directory has several glob patterns.
var compiledInDirs = []struct {
	command, variable string
	patterns          []string
}{
	{"git", "GIT_EXEC_PATH", []string{"/usr/lib/git-core", "/usr/libexec/git-core", "/usr/libexec/git"}},
	{"git", "GIT_TEMPLATE_DIR", []string{"/usr/share/git-core/templates"}},
	{"dockerd", "XTABLES_LIBDIR", []string{"/usr/lib/*/xtables", "/usr/lib64/xtables", "/usr/lib/xtables"}},
}

// relocationEnv returns the NAME=VALUE entries that point a command to its [compiledInDirs], which the guest sees below
// [proto.HostRoot].
func (l *Layout) relocationEnv(command string) []string {
	var env []string
	for _, dir := range compiledInDirs {
		if dir.command != command {
			continue
		}
		for _, pattern := range dir.patterns {
			if found, _ := filepath.Glob(pattern); len(found) > 0 {
				env = append(env, dir.variable+"="+l.guestPath(found[0]))
				break
			}
		}
	}
	return env
}

// dataDirs maps a distribution's command to glob patterns for its data directories. The command reads them at fixed
// paths, and no variable overrides those paths.
var dataDirs = map[string][]string{
	"node":   {"/usr/share/nodejs", "/usr/share/node[-_]*", "/usr/lib/node_modules*"},
	"docker": {"/usr/libexec/docker/cli-plugins", "/usr/lib/docker/cli-plugins"},
}

// linkDataDirs puts a symbolic link at each of a binary's [dataDirs] in the guest, unless the image has that path.
// The link leads to the host's version of the directory.
func (l *Layout) linkDataDirs(binary string) {
	if !inSystem(binary) {
		return
	}
	command, _, _ := strings.Cut(filepath.Base(binary), "-") // Fedora's binary is node-22.
	for _, pattern := range dataDirs[command] {
		dirs, _ := filepath.Glob(pattern) // Glob fails only for a bad pattern.
		for _, dir := range dirs {
			l.Files = append(l.Files, proto.File{Path: dir, Link: l.guestPath(hostfs.Resolve(dir)), Keep: true})
		}
	}
}

// wrapper returns a script that exports env, and runs a binary with args followed by the script's own arguments.
func wrapper(path string, env []string, binary string, args ...string) proto.File {
	lines := []string{"#!" + proto.HostShell}
	if len(env) > 0 {
		lines = append(lines, "export "+termtext.Command(env))
	}
	lines = append(lines, "exec "+termtext.Command(append([]string{binary}, args...))+` "$@"`, "")
	return proto.File{Path: path, Content: []byte(strings.Join(lines, "\n")), Mode: 0o755}
}
