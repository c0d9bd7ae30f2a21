package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/vivarium-sandbox/vivarium/internal/policy/agentkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
	"github.com/vivarium-sandbox/vivarium/internal/sys/textfile"
)

// LockFileName is the name of the file that holds a project's [Lock]. It is in the same directory as the
// configuration, and is meant to be checked in.
const LockFileName = "vivarium.lock"

const lockVersion = 1

// A Pin identifies one revision of a flake on GitHub. Its fields have the same names as in Nix's flake.lock.
type Pin struct {
	Owner        string `json:"owner"`
	Repo         string `json:"repo"`
	Rev          string `json:"rev"`
	NarHash      string `json:"narHash"`
	LastModified int64  `json:"lastModified"`
}

// URL returns the pin as a flake reference.
func (p Pin) URL() string { return "github:" + p.Owner + "/" + p.Repo + "/" + p.Rev }

var pinPattern = lazy.Regexp(`^github:[A-Za-z0-9][\w.-]*/\w[\w.-]*/[0-9a-f]{40} sha256-[A-Za-z0-9+/]{43}=$`)

// Valid reports whether the owner, repository, revision and hash of the pin are well formed.
func (p Pin) Valid() bool { return pinPattern().MatchString(p.URL() + " " + p.NarHash) }

// Pins are the inputs of every generated flake.
type Pins struct {
	Microvm Pin `json:"microvm"`
	Nixpkgs Pin `json:"nixpkgs"`
}

// BuiltinPins returns the pins of a project that has no lock file. The nixpkgs revision comes from the lock file of the
// pinned microvm.nix, so microvm.nix was tested with that revision.
func BuiltinPins() Pins {
	return Pins{
		Microvm: Pin{
			Owner:        "microvm-nix",
			Repo:         "microvm.nix",
			Rev:          "71beea0076cd46dafcee97a5a2e7d00cbba5bd2f",
			NarHash:      "sha256-4UFJOVGpaYtHW5yasSv80MaJxTBYdk2zyf3jhKtt0wA=",
			LastModified: 1786300091,
		},
		Nixpkgs: Pin{
			Owner:        "NixOS",
			Repo:         "nixpkgs",
			Rev:          "643809054d65fdd466a63e3155b8c498cb483c04",
			NarHash:      "sha256-vUfIeBEfpbAfZ5zjgIkYk7eHBeVfCYVjLbWnMkseYnk=",
			LastModified: 1785692966,
		},
	}
}

// Pins returns the pins of the project's lock file, or the [BuiltinPins] if there is no lock file.
func (s *Sandbox) Pins() Pins {
	if s.Lock == nil {
		return BuiltinPins()
	}
	return *s.Lock
}

// A Lock is the content of a lock file.
type Lock struct {
	// Inputs is nil if the file pins only container images and agents.
	Inputs *Pins `json:"inputs,omitempty"`
	// Images maps the reference of each container image and devcontainer feature, as it is written, to its digest.
	Images map[string]string `json:"images,omitempty"`
	// Agents maps the npm package of each agent that vivarium installs to its version.
	Agents map[string]string `json:"agents,omitempty"`
}

type lockFile struct {
	Version int `json:"version"`
	Lock
}

// Text returns the content of the lock file.
func (l Lock) Text() []byte {
	// Marshalling strings and integers cannot fail.
	content, _ := json.MarshalIndent(lockFile{Version: lockVersion, Lock: l}, "", "  ")
	return append(content, '\n')
}

// Save atomically replaces the lock file in dir.
func (l Lock) Save(dir string) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	return hostfs.Replace(root, LockFileName, 0o666, bytes.NewReader(l.Text()))
}

// LockText returns the content of a lock file that holds these pins.
func (p Pins) LockText() []byte { return Lock{Inputs: &p}.Text() }

// ErrLaterLock is wrapped by the error for a lock file whose format is newer than this version of vivarium.
var ErrLaterLock = errors.New("was written by a later vivarium")

// ReadLock is like [LoadLock], but returns only the [Lock.Inputs]. If there is no lock file, it returns nil and no
// error.
func ReadLock(dir string) (*Pins, error) {
	lock, err := LoadLock(dir)
	return lock.Inputs, err
}

// LoadLock reads the lock file in dir. A missing file gives an empty lock. The result's Images is never nil.
func LoadLock(dir string) (Lock, error) {
	empty := Lock{Images: map[string]string{}}
	path := filepath.Join(dir, LockFileName)
	content, err := readFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return empty, nil
	}
	if err != nil {
		return empty, err
	}

	var file lockFile
	err = json.Unmarshal(textfile.Decode(content), &file)
	// The version is checked before the error, because a later format may not fit lockFile.
	if file.Version > lockVersion {
		return empty, hint.Wrap(fmt.Errorf("%s %w", path, ErrLaterLock), "upgrade vivarium")
	}
	if err != nil {
		return empty, damagedLockError(path, err)
	}
	if !file.isValid() {
		return empty, damagedLockError(path, errors.New("a pin is missing or malformed"))
	}
	if file.Images == nil {
		file.Images = map[string]string{}
	}
	return file.Lock, nil
}

// isValid reports whether the lock pins at least one thing, and every pin is well formed.
func (l Lock) isValid() bool {
	for _, digest := range l.Images {
		if !digestPattern().MatchString(digest) {
			return false
		}
	}
	for _, version := range l.Agents {
		if !agentkind.IsVersion(version) {
			return false
		}
	}
	if l.Inputs == nil {
		return len(l.Images)+len(l.Agents) > 0
	}
	return l.Inputs.Microvm.Valid() && l.Inputs.Nixpkgs.Valid()
}

func damagedLockError(path string, cause error) error {
	return hint.Wrap(fmt.Errorf("%s is damaged: %w", path, cause),
		"restore it with git, delete it, or run `vivarium update`")
}
