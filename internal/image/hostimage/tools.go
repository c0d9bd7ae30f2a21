package hostimage

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// A MissingError says which command of a package the host lacks.
type MissingError struct{ Command string }

func (e MissingError) Error() string { return fmt.Sprintf("no %q on PATH", e.Command) }

// AddTool puts a package's commands on the guest's PATH, or in the package's [PrivateBinDir] if private is true. It
// returns the files and directories that the package exposes to the guest, apart from the system directories.
func (l *Layout) AddTool(ctx context.Context, attribute string, private bool) ([]string, error) {
	return l.addPackage(ctx, attribute, binDirOf(attribute, private))
}

// AddToolAt is like [Layout.AddTool] for a package whose only command is not on PATH, but at the given path.
func (l *Layout) AddToolAt(ctx context.Context, attribute string, private bool, path string) ([]string, error) {
	paths, err := l.addBinary(ctx, binDirOf(attribute, private), mainCommandOf(attribute), path)
	if err != nil {
		return nil, err
	}
	return l.setToolPaths(attribute, paths), nil
}

func binDirOf(attribute string, private bool) string {
	if private {
		return PrivateBinDir(attribute)
	}
	return toolsDir
}

// addPackage is [Layout.AddTool] for any directory of commands.
func (l *Layout) addPackage(ctx context.Context, attribute, binDir string) ([]string, error) {
	var toolPaths []string
	for i, names := range commandsOf(attribute) {
		paths, err := l.addCommand(ctx, binDir, names)
		_, missing := err.(MissingError)
		if missing && i > 0 {
			continue // Only the first command of a package is required.
		}
		if err != nil {
			return nil, err
		}
		toolPaths = append(toolPaths, paths...)
	}
	return l.setToolPaths(attribute, toolPaths), nil
}

// setToolPaths records the paths that a package needs, and returns them sorted and without repeats.
func (l *Layout) setToolPaths(attribute string, paths []string) []string {
	slices.Sort(paths)
	if l.ToolPaths == nil {
		l.ToolPaths = map[string][]string{}
	}
	l.ToolPaths[attribute] = slices.Compact(paths)
	return l.ToolPaths[attribute]
}

// addCommand links a host command into binDir, and exports the files that the command needs, including its interpreter.
// It returns the paths of those files. names are the one or more names that the command may have on the host. The link
// gets the first name.
func (l *Layout) addCommand(ctx context.Context, binDir string, names []string) ([]string, error) {
	command := names[0]
	found := findFirst(names)
	if found == "" {
		return nil, MissingError{Command: command}
	}
	return l.addBinary(ctx, binDir, command, resolveShim(ctx, found))
}

// addBinary is like [Layout.addCommand], for a command that is known to be at foundAt on the host.
func (l *Layout) addBinary(ctx context.Context, binDir, command, foundAt string) ([]string, error) {
	binary := hostfs.Resolve(foundAt)
	if l.isForContainerImage() {
		return l.addCommandWithImage(ctx, binDir+"/"+command, binary)
	}

	link := proto.File{Path: binDir + "/" + command, Link: binary}
	alreadyAdded := slices.ContainsFunc(l.Files, func(f proto.File) bool { return f.Path == link.Path })
	if alreadyAdded {
		return neededPaths(ctx, binary)
	}
	// A system command in /usr/bin is on the guest's PATH already, and gets no link. A link would break commands such as
	// git and gcc, which find their own files from the path by which they were run.
	isOnGuestPath := foundAt == filepath.Join("/usr/bin", command) && inSystem(binary)
	if !isOnGuestPath {
		l.Files = append(l.Files, link)
	}

	paths, err := neededPaths(ctx, binary)
	for _, path := range paths {
		l.exportToolPath(path)
	}
	if err != nil {
		return paths, err
	}

	interpreter := envInterpreterOf(binary)
	if interpreter == "" || interpreter == command {
		return paths, nil
	}
	// The error is ignored: without its interpreter, the script fails in the guest just as it does on the host.
	interpreterPaths, _ := l.addCommand(ctx, binDir, []string{interpreter})
	return append(paths, interpreterPaths...), nil
}

// findFirst returns the path of the first of the named commands that the host has, or "" if it has none of them.
func findFirst(names []string) string {
	for _, name := range names {
		path, _ := hostcmd.Find(name)
		if path != "" {
			return path
		}
	}
	return ""
}

// exportToolPath mounts a host path read-only at the same path in the guest, unless an export already covers it.
func (l *Layout) exportToolPath(path string) {
	if slices.ContainsFunc(l.Exports, func(e proto.Export) bool { return hostfs.Within(path, e.Path) }) {
		return
	}
	onlyWorldReadable := !InHome(path) // See [InHome].
	l.mount(proto.FromHost, proto.Export{Path: path, Owner: proto.UserID, Public: onlyWorldReadable, ForAll: true}, path)
}

// resolveShim returns the binary that a version manager's shim would run, or path itself if path is not a shim.
// The manager runs in the root directory, where no project can configure it.
func resolveShim(ctx context.Context, path string) string {
	manager := versionManagerOf(path)
	if manager == "" {
		return path
	}

	out, err := hostcmd.Run(ctx, "/", manager, "which", filepath.Base(path))
	resolved := strings.TrimSpace(out)
	if err != nil || !filepath.IsAbs(resolved) || !hostcmd.IsExecutable(resolved) {
		return path
	}
	return resolved
}

// versionManagerOf returns the command of the version manager that owns a shim, or "" if path is not a shim.
func versionManagerOf(path string) string {
	dir := filepath.Dir(path)

	// pyenv, rbenv, asdf, mise and similar managers keep their shims in a directory such as ~/.pyenv/shims.
	if filepath.Base(dir) == "shims" {
		name := strings.TrimPrefix(filepath.Base(filepath.Dir(dir)), ".")
		bundled := filepath.Join(dir, "../bin", name)
		if hostcmd.IsExecutable(bundled) {
			return bundled
		}
		return name
	}

	// The shims of rustup are links to rustup itself.
	rustup := filepath.Join(dir, "rustup")
	if sameFile(path, rustup) {
		return rustup
	}
	return ""
}

func sameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

// envInterpreterOf returns COMMAND from a script's "#!/usr/bin/env COMMAND" line, or "" if the file has no such line.
func envInterpreterOf(binary string) string {
	words := shebangOf(binary)
	if len(words) == 0 || filepath.IsAbs(words[0]) { // env does not search PATH for an absolute path.
		return ""
	}
	return words[0]
}

// shebangOf returns the interpreter in a script's "#!" line, followed by the interpreter's arguments. It leaves out
// an env command that only finds the interpreter. It returns nil for a file that is not a script.
func shebangOf(binary string) []string {
	file, err := os.Open(binary)
	if err != nil {
		return nil
	}
	defer file.Close()
	line, _ := bufio.NewReader(file).ReadSlice('\n')
	rest, isScript := strings.CutPrefix(string(line), "#!")
	words := strings.Fields(rest)
	if !isScript || len(words) == 0 {
		return nil
	}
	if filepath.Base(words[0]) != "env" {
		return words
	}

	// Skip env's own options and NAME=VALUE assignments, up to the command.
	optionsWithValue := []string{"-u", "--unset", "-C", "--chdir"}
	for i := 1; i < len(words); i++ {
		isOptionOrValue := strings.HasPrefix(words[i], "-") || slices.Contains(optionsWithValue, words[i-1])
		if !isOptionOrValue && !strings.Contains(words[i], "=") {
			return words[i:]
		}
	}
	return nil
}

// installedParts are the entries that the guest gets from an installation prefix, which is a directory such as /opt/go
// that has a tool's bin directory. Other entries, such as etc, may hold settings and logins.
var installedParts = []string{
	"bin", "sbin", "lib", "lib64", "libexec", "include", "share", "conf", "jmods", "pyvenv.cfg",
}

// goParts are the entries that the guest gets from a Go installation, in addition to installedParts.
var goParts = []string{"pkg", "src", "api", "go.env", "VERSION"}

const nodeModules = "/node_modules/"

// neededPaths returns the paths that a binary needs and that are not in the system directories.
func neededPaths(ctx context.Context, binary string) ([]string, error) {
	dir := filepath.Dir(binary)
	inBinDir := filepath.Base(dir) == "bin" || filepath.Base(dir) == "sbin"
	switch {
	case binary == "/usr/bin/snap": // Every command of a snap is a link to this binary.
		return nil, errors.New("only a snap of it, which cannot run in a guest")
	case inSystem(binary):
		return nil, nil
	case hostfs.Within(binary, "/nix/store"):
		out, err := hostcmd.Run(ctx, "/", "nix-store", "--query", "--requisites", binary)
		return strings.Fields(out), err
	case strings.Contains(binary, nodeModules):
		return []string{npmPackageDir(binary)}, nil
	case inBinDir && isInstallPrefix(filepath.Dir(dir)):
		return prefixParts(filepath.Dir(dir)), nil
	}
	return []string{binary}, nil
}

// npmPackageDir returns the directory of the outermost npm package that contains path.
func npmPackageDir(path string) string {
	prefix, rest, _ := strings.Cut(path, nodeModules)
	parts := strings.Split(rest, "/")
	depth := 1
	if strings.HasPrefix(rest, "@") && len(parts) > 1 { // The name of a scoped package has two parts.
		depth = 2
	}
	return prefix + nodeModules + strings.Join(parts[:depth], "/")
}

// prefixParts returns the paths of the entries of an installation prefix that the guest gets.
func prefixParts(prefix string) []string {
	parts := installedParts
	isGoRoot := exists(prefix + "/pkg/tool")
	if isGoRoot {
		parts = slices.Concat(parts, goParts)
	}

	var paths []string
	for _, part := range parts {
		path := filepath.Join(prefix, part)
		info, err := os.Lstat(path)
		// A symbolic link is left out, because it could lead anywhere.
		if err != nil || info.Mode()&os.ModeSymlink != 0 {
			continue
		}
		paths = append(paths, path)
	}
	return paths
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// InHome reports whether a path is in the user's home directory. A tool from the home directory needs the user's
// approval. A tool from anywhere else needs no approval, but the guest gets only the tool's world-readable files.
func InHome(path string) bool { return hostfs.Within(path, home()) }

func home() string {
	dir, err := os.UserHomeDir()
	if err != nil {
		return "/nonexistent"
	}
	return hostfs.Resolve(dir)
}

// isInstallPrefix reports whether a directory holds the installation of a single tool, so that the guest may get its
// bin, lib and similar entries. A directory directly in / or in the home directory, such as .local, .cargo or go,
// usually serves many tools and mixes binaries with data. Such a directory counts only if it is clearly a conda
// environment, a Python virtual environment or a Go installation.
func isInstallPrefix(dir string) bool {
	containsHome := hostfs.Within(home(), dir)
	if containsHome {
		return false
	}
	parent := filepath.Dir(dir)
	if parent != home() && parent != "/" {
		return true
	}

	markers := []string{"conda-meta", "pyvenv.cfg", "pkg/tool"}
	return slices.ContainsFunc(markers, func(name string) bool { return exists(filepath.Join(dir, name)) })
}
