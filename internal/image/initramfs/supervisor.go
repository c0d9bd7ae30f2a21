package initramfs

import (
	"debug/elf"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

const supervisorName = "vivarium-guest"

// FindSupervisor returns the binary that VIVARIUM_GUEST names, or else the vivarium-guest that is in the same
// directory as the running binary or on PATH.
func FindSupervisor() (string, error) {
	named := os.Getenv("VIVARIUM_GUEST")
	if named == "" {
		return hostcmd.FindCompanion(supervisorName)
	}
	if !hostcmd.IsExecutable(named) {
		return "", hint.Wrap(fmt.Errorf("VIVARIUM_GUEST: %s is not a program", named), "unset it, or name vivarium-guest")
	}
	return filepath.Abs(named)
}

// Sources returns the paths of the host files that are packed for a supervisor: its binary, and any libraries.
func Sources(supervisor string) ([]string, error) {
	members, err := supervisorMembers(supervisor)
	if err != nil {
		return nil, err
	}

	var paths []string
	for _, m := range members {
		if m.hostPath != "" {
			paths = append(paths, m.hostPath)
		}
	}
	return paths, nil
}

// A member is one file of an archive.
type member struct {
	// path is the file's absolute path in the guest.
	path string
	// hostPath is the host file that holds the content. If hostPath is empty, the field text holds the content.
	hostPath string
	text     string
}

func (m member) content() ([]byte, error) {
	if m.hostPath == "" {
		return []byte(m.text), nil
	}
	return os.ReadFile(m.hostPath)
}

// supervisorMembers returns the supervisor's binary, the libraries that it needs, and a script named "start" that runs
// it. All of them go in [proto.BinDir].
func supervisorMembers(supervisor string) ([]member, error) {
	loader, libraries, err := dynamicDependencies(supervisor)
	if err != nil {
		return nil, fmt.Errorf("reading %s: %w", supervisor, err)
	}

	binary := proto.BinDir + "/" + supervisorName
	members := []member{{path: binary, hostPath: supervisor}}
	// The script is only a "#!" line, so the kernel runs it without a shell.
	start := "#!" + binary + "\n"
	if loader != "" {
		// A plain `go install` links the supervisor against the host's C library, so it must be started through the host's
		// dynamic loader.
		start = "#!" + proto.BinDir + "/" + path.Base(loader) + " " + binary + "\n"
		for _, library := range append(libraries, loader) {
			members = append(members, member{path: proto.BinDir + "/" + path.Base(library), hostPath: library})
		}
	}
	return append(members, member{path: proto.BinDir + "/start", text: start}), nil
}

// dynamicDependencies returns the paths of a binary's loader and shared libraries. Both are empty for a static binary.
func dynamicDependencies(binary string) (loader string, libraries []string, err error) {
	file, err := elf.Open(binary)
	if err != nil {
		return "", nil, err
	}
	defer file.Close()

	// The PT_INTERP segment holds the path of the loader.
	i := slices.IndexFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP })
	if i < 0 {
		return "", nil, nil
	}
	name, err := io.ReadAll(file.Progs[i].Open())
	if err != nil {
		return "", nil, err
	}
	loader = strings.TrimRight(string(name), "\x00")

	needed, err := file.ImportedLibraries()
	if err != nil {
		return "", nil, err
	}
	// A Go binary needs only parts of the C library, and those parts are in the same directory as the loader.
	for _, library := range needed {
		if library != path.Base(loader) {
			libraries = append(libraries, filepath.Join(filepath.Dir(hostfs.Resolve(loader)), library))
		}
	}
	return loader, libraries, nil
}
