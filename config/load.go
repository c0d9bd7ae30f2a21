package config

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// VarPrefix is the prefix of the environment variables that set a configuration's variables:
// VIVARIUM_VAR_cpus sets var.cpus.
const VarPrefix = "VIVARIUM_VAR_"

// Options are the inputs of a configuration that are not in its file.
type Options struct {
	// Vars holds the values of variables, by name. It is an error to name a variable that the file does not declare.
	Vars map[string]string
	// Environ is a list of NAME=VALUE entries, as [os.Environ] returns. The entries that start with [VarPrefix] set
	// variables too, but Vars takes precedence.
	Environ []string
	// NoLocal makes [Load] ignore the local override file.
	NoLocal bool
	// NoLock makes [Load] ignore the lock file.
	NoLock bool
	// Override, if not nil, is called with the name of each sandbox, and returns the settings to replace in it.
	Override func(sandbox string) Override
}

// An Override replaces settings of a sandbox, whatever the file says. An empty field leaves its setting unchanged.
type Override struct {
	Image      string `json:"image,omitempty"`
	Hypervisor string `json:"hypervisor,omitempty"`
	Isolation  string `json:"isolation,omitempty"`
}

// Over returns a copy of o in which each empty field is taken from other.
func (o Override) Over(other Override) Override {
	return Override{
		Image:      cmp.Or(o.Image, other.Image),
		Hypervisor: cmp.Or(o.Hypervisor, other.Hypervisor),
		Isolation:  cmp.Or(o.Isolation, other.Isolation),
	}
}

// Find returns the absolute path of the vivarium.hcl in dir, or in the nearest parent directory that has a
// vivarium.hcl.
func Find(dir string) (string, error) {
	start, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	for dir = start; ; dir = filepath.Dir(dir) {
		path := filepath.Join(dir, FileName)
		if _, err := os.Lstat(path); err == nil {
			return path, nil
		}
		if dir == filepath.Dir(dir) {
			return "", hint.Wrap(fmt.Errorf("no %s in %s or any directory above it", FileName, start),
				"write one with `vivarium init`, or name one with -f")
		}
	}
}

// Canonical returns the [File.Path] that [Load] would give the file at path. The file need not be valid, or exist.
func Canonical(path string) (string, error) {
	abs, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}

	dir, err := filepath.EvalSymlinks(filepath.Dir(abs))
	if err != nil {
		return abs, nil // The directory need not exist either.
	}
	return filepath.Join(dir, filepath.Base(abs)), nil
}

// Load reads the configuration file at path. From the same directory, it also reads vivarium.local.hcl and
// vivarium.lock if they exist, and the files that the sandboxes name.
//
// If the configuration has mistakes, the error is an [*Error]. If the file does not exist, the error matches
// [fs.ErrNotExist].
func Load(path string, opts Options) (*File, error) {
	path, err := Canonical(path)
	if err != nil {
		return nil, err
	}

	main, err := readFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, hint.Wrap(&fs.PathError{Op: "reading", Path: path, Err: fs.ErrNotExist},
			"check the name, or write it with `vivarium init`")
	}
	if err != nil {
		return nil, err
	}

	var local []byte
	if !opts.NoLocal && filepath.Base(path) != LocalFileName {
		local, err = readFile(filepath.Join(filepath.Dir(path), LocalFileName))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}

	file, err := decodeFile(path, main, local, opts)
	if err != nil {
		return nil, err
	}
	if err := file.readReferencedFiles(opts); err != nil {
		return nil, err
	}
	return file, nil
}

// readReferencedFiles gives each sandbox the project's pins, and the text of the files that the sandbox names.
func (f *File) readReferencedFiles(opts Options) error {
	lock, err := LoadLock(filepath.Dir(f.Path))
	if opts.NoLock { // Even a damaged lock file is ignored.
		lock = Lock{}
	} else if err != nil {
		return err
	}

	var found []Diagnostic
	for _, s := range f.Sandboxes {
		s.Lock = lock.Inputs
		found = append(found, s.readDevcontainer()...)
		found = append(found, s.readDockerfile()...)
		if s.Image.IsContainerImage() {
			s.ImagePins = lock.Images
		}
		if len(s.Agents) > 0 {
			s.AgentPins = lock.Agents
		}
		found = append(found, s.locate(s.readModules())...)
		found = append(found, s.locate(s.readProfiles())...)
	}
	return newError(found)
}

// Parse is like [Load], but takes the content of the file as src, and reads nothing from disk. path is used as
// given, for [File.Path], [Sandbox.Dir] and error messages. The sandboxes use the [BuiltinPins], and their
// [Sandbox.ModuleFiles] and [Sandbox.Profiles] are empty. A sandbox with a Dockerfile or a devcontainer needs [Load].
func Parse(path string, src []byte, opts Options) (*File, error) {
	return decodeFile(path, src, nil, opts)
}

// decodeFile parses and evaluates the text of the main file, and of the local file that overrides it.
func decodeFile(path string, mainText, localText []byte, opts Options) (*File, error) {
	r := &report{sources: map[string]*source{}}
	main := r.parse(filepath.Base(path), mainText)
	local := r.parse(LocalFileName, localText) // Without a local file, the text is empty, which is valid HCL.
	if main == nil || local == nil {
		return nil, newError(r.found)
	}

	top := newEvaluator(r).root(main.body, local.body)
	file := &File{Path: path}
	top.withinCostLimit(func() {
		top.declareVariables(top.labelled("variable"), opts)
		top.declareLocals(top.repeated("locals"))
		for _, b := range top.labelled("sandbox") {
			var override Override
			hasValidName := namePattern().MatchString(b.name) // top.labelled has reported an invalid name.
			if opts.Override != nil && hasValidName {
				override = opts.Override(b.name)
			}
			file.Sandboxes = append(file.Sandboxes, decodeSandbox(b, path, override))
		}
		top.finish()
		r.checkLocalSandboxes(main.body, local.body)
		r.checkSandboxNames(file)
	})

	if len(file.Sandboxes) == 0 && len(r.found) == 0 {
		r.add(hcl.Range{Filename: main.name, Start: hcl.InitialPos}, "No sandbox",
			`Declare one: sandbox "dev" {} is a complete file.`)
	}
	if err := newError(r.found); err != nil {
		return nil, err
	}
	return file, nil
}

// checkLocalSandboxes reports each sandbox that only the local file declares. The sandbox's name is then most likely a
// misspelling, which would silently leave the intended sandbox unchanged.
func (r *report) checkLocalSandboxes(main, local *hclsyntax.Body) {
	declared := sandboxRanges(main)
	names := slices.Sorted(maps.Keys(declared))
	for name, at := range sandboxRanges(local) {
		if _, ok := declared[name]; !ok {
			r.add(at, "No such sandbox to override", "The main file does not declare it. "+hint.Suggest(name, names))
		}
	}
}

// sandboxRanges returns the range of the header of each sandbox block in body, keyed by the sandbox's name.
func sandboxRanges(body *hclsyntax.Body) map[string]hcl.Range {
	ranges := map[string]hcl.Range{}
	for _, b := range body.Blocks {
		if b.Type == "sandbox" && len(b.Labels) == 1 {
			ranges[b.Labels[0]] = b.DefRange()
		}
	}
	return ranges
}

// checkSandboxNames reports sandboxes whose names differ only in case, because they would share a directory on a
// case-insensitive file system.
func (r *report) checkSandboxNames(file *File) {
	seen := map[string]string{}
	for _, s := range file.Sandboxes {
		folded := strings.ToLower(s.Name)
		if other, taken := seen[folded]; taken {
			detail := fmt.Sprintf("Rename this one or %q.", other)
			r.found = append(r.found, s.origins[sandboxBlock].diagnostic("Sandbox names differ only in case", detail))
		}
		seen[folded] = s.Name
	}
}
