// Package project joins a configuration file to the sandboxes made from it, and
// carries out what the commands ask: plan, apply, stop and destroy.
package project

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/store"
	"github.com/vivarium-sandbox/vivarium/internal/text"
	"github.com/vivarium-sandbox/vivarium/internal/trust"
)

// A Project is a configuration file, and what the user gave beside it.
type Project struct {
	// Path is the file's canonical path.
	Path string
	// Selected is the name of one sandbox, or "" for all.
	Selected string
	Vars     map[string]string
	// Environ holds the VIVARIUM_VAR_ entries of the environment.
	Environ  []string
	Override config.Override
	Inputs   map[string]string

	// Approve is asked about grants that are not approved yet.
	Approve func(sandbox string, pending []trust.Grant) error
	// Progress is told of slow steps and warnings.
	Progress func(string)
}

// Sandboxes loads the file, and returns the selected sandboxes as apply would
// make them: with the local file, and with overrides that still stand.
func (p *Project) Sandboxes() ([]*config.Sandbox, error) {
	return p.load(config.Options{Vars: p.Vars, Environ: p.Environ, Override: p.standingOverride})
}

// Checked returns the selected sandboxes as they are checked in, which is the same
// for everyone who gives the same flags.
func (p *Project) Checked() ([]*config.Sandbox, error) {
	return p.load(config.Options{Vars: p.Vars, Environ: p.Environ, NoLocal: true, Override: func(string) config.Override { return p.Override }})
}

func (p *Project) load(opts config.Options) ([]*config.Sandbox, error) {
	file, err := config.Load(p.Path, opts)
	if err != nil {
		return nil, err
	}
	return selectFrom(file.Sandboxes, p.Selected, func(s *config.Sandbox) string { return s.Name })
}

// standingOverride lays the flags over those of the last apply.
func (p *Project) standingOverride(name string) config.Override {
	var override config.Override
	if slot, err := store.For(p.Path, name); err == nil {
		if last, _ := slot.Applied(); last != nil { // planning reports a damaged record
			override = last.Override
		}
	}
	if p.Selected == "" || p.Selected == name {
		override = config.Override{Image: cmp.Or(p.Override.Image, override.Image), Hypervisor: cmp.Or(p.Override.Hypervisor, override.Hypervisor)}
	}
	return override
}

func selectFrom[T *config.Sandbox | store.Slot](all []T, selected string, nameOf func(T) string) ([]T, error) {
	if selected == "" {
		return all, nil
	}
	var names []string
	for _, one := range all {
		if nameOf(one) == selected {
			return []T{one}, nil
		}
		names = append(names, nameOf(one))
	}
	return nil, text.Hint(fmt.Errorf("no sandbox %q", selected), text.Suggest(selected, names))
}

// only returns the only sandbox of several that a command can act on.
func only[T *config.Sandbox | store.Slot](all []T, nameOf func(T) string) (one T, err error) {
	if len(all) == 1 {
		return all[0], nil
	}
	var names []string
	for _, each := range all {
		names = append(names, nameOf(each))
	}
	return one, text.Hint(fmt.Errorf("there are %d sandboxes", len(all)), "pick one with -s: "+strings.Join(names, ", "))
}

// Slots returns the slots of the selected sandboxes, whether they are declared
// now or were applied once. So a sandbox can be stopped while its file is broken.
func (p *Project) Slots() ([]store.Slot, error) {
	existing, err := store.All()
	if err != nil {
		return nil, err
	}
	byName := map[string]store.Slot{}
	for _, slot := range existing {
		if slot.Config == p.Path {
			byName[slot.Name] = slot
		}
	}
	file, err := config.Load(p.Path, config.Options{Vars: p.Vars, Environ: p.Environ, Override: p.standingOverride})
	if err != nil && len(byName) == 0 {
		return nil, err
	} else if err == nil {
		for _, sandbox := range file.Sandboxes {
			if byName[sandbox.Name], err = store.For(p.Path, sandbox.Name); err != nil {
				return nil, err
			}
		}
	}
	slots := slices.SortedFunc(maps.Values(byName), func(a, b store.Slot) int { return strings.Compare(a.Name, b.Name) })
	return selectFrom(slots, p.Selected, slotName)
}

func slotName(s store.Slot) string { return s.Name }

// Slot is [Project.Slots] for a command that acts on one.
func (p *Project) Slot() (store.Slot, error) {
	slots, err := p.Slots()
	if err != nil {
		return store.Slot{}, err
	}
	return only(slots, slotName)
}

// Sandbox is [Project.Sandboxes] for a command that acts on one.
func (p *Project) Sandbox() (*config.Sandbox, error) {
	sandboxes, err := p.Sandboxes()
	if err != nil {
		return nil, err
	}
	return only(sandboxes, func(s *config.Sandbox) string { return s.Name })
}
