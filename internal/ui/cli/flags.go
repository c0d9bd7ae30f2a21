package cli

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// This file has the flags that several commands share. In a flag's description, the word in back quotes is the name
// that help gives to the flag's value.

const overrideInputFlag = "override-input"

// fileFlag adds --file. Its shorthand is -f, unless the command has already given -f to --follow.
func (c *cli) fileFlag(flags *pflag.FlagSet) {
	shorthand := "f"
	if flags.ShorthandLookup(shorthand) != nil {
		shorthand = ""
	}
	flags.StringVarP(&c.file, "file", shorthand, "", "read `FILE` instead of the nearest vivarium.hcl")
}

// selectFlags adds the flags that select a project and a sandbox. Every command that acts on sandboxes has them.
func (c *cli) selectFlags(flags *pflag.FlagSet) {
	c.fileFlag(flags)
	flags.StringVarP(&c.sandbox, "sandbox", "s", "", "act on the sandbox called `NAME`")
	flags.StringArrayVar(&c.vars, "var", nil, "set a variable of vivarium.hcl, as `NAME=VALUE`")
}

// configFlags adds the flags that select a sandbox and override its settings, for commands that read vivarium.hcl.
func (c *cli) configFlags(flags *pflag.FlagSet) {
	c.selectFlags(flags)
	c.overrideFlags(flags)
}

// overrideFlags adds the flags that replace a setting of vivarium.hcl.
func (c *cli) overrideFlags(flags *pflag.FlagSet) {
	flags.StringVar(&c.override.Image, "image", "", "override the guest's `IMAGE`: auto, nixos, host or NAME:TAG")
	flags.StringVar(&c.override.Hypervisor, "hypervisor", "", "override the `HYPERVISOR`")
	flags.StringVar(&c.override.Isolation, "isolation", "", "override the `ISOLATION`: vm, container or gvisor")
}

// bootFlags adds the flags of the commands that may boot a guest.
func (c *cli) bootFlags(flags *pflag.FlagSet) {
	c.configFlags(flags)
	c.inputFlag(flags)
	c.trustFlag(flags)
	flags.BoolVar(&c.cold, "cold", false, "boot from scratch, without a snapshot or the pool")
}

func (c *cli) inputFlag(flags *pflag.FlagSet) {
	flags.StringArrayVar(&c.inputs, overrideInputFlag, nil,
		"replace the flake input nixpkgs or microvm, as `NAME REF`")
}

func (c *cli) trustFlag(flags *pflag.FlagSet) {
	flags.BoolVar(&c.trust, "trust", false, "approve what vivarium.hcl wants from outside its project")
}

func (c *cli) jsonFlag(flags *pflag.FlagSet) {
	flags.BoolVar(&c.json, "json", false, "print the result as JSON")
}

func sinceFlag(flags *pflag.FlagSet) *time.Duration {
	return flags.Duration("since", 0, "leave out anything older than `DURATION`, such as 24h")
}

// startTime turns the value of --since into a time. It returns the zero time if the flag was not given.
func startTime(since time.Duration) time.Time {
	if since == 0 {
		return time.Time{}
	}
	return time.Now().Add(-since)
}

// variables returns the values that --var sets.
func (c *cli) variables() (map[string]string, error) {
	return parseAssignments(c.vars, "--var", "NAME=VALUE")
}

// flakeInputs returns the flake references that --override-input sets.
func (c *cli) flakeInputs() (map[string]string, error) {
	inputs, err := parseAssignments(c.inputs, "--"+overrideInputFlag, "NAME REF")
	if err != nil {
		return nil, err
	}
	for name, ref := range inputs {
		if name != "nixpkgs" && name != "microvm" {
			return nil, hint.Wrap(fmt.Errorf("the flake has no input %q", name), `it has "nixpkgs" and "microvm"`)
		}
		// Nix runs in another directory, so a path must be absolute.
		path, hasScheme := strings.CutPrefix(ref, "path:")
		if hasScheme || strings.HasPrefix(path, ".") {
			abs, _ := filepath.Abs(path)
			inputs[name] = "path:" + abs
		}
	}
	return inputs, nil
}

// parseAssignments parses the NAME=VALUE entries of a flag. The flag's name and syntax are for the error message.
func parseAssignments(entries []string, flagName, syntax string) (map[string]string, error) {
	values := map[string]string{}
	for _, entry := range entries {
		name, value, ok := strings.Cut(entry, "=")
		if !ok || name == "" {
			return nil, hint.Wrap(fmt.Errorf("%s %q has no value", flagName, entry), "write "+flagName+" "+syntax)
		}
		values[name] = value
	}
	return values, nil
}

// parseChoices checks that each word is among the known values, ignoring case and surrounding space.
// noun says what the values are, for the error message.
func parseChoices[T ~string](noun string, words []string, known []T) ([]T, error) {
	names := mapSlice(known, func(value T) string { return string(value) })
	var chosen []T
	for _, word := range words {
		word = strings.ToLower(strings.TrimSpace(word))
		if !slices.Contains(names, word) {
			return nil, hint.Wrap(fmt.Errorf("there is no %s %q", noun, word), hint.Suggest(word, names))
		}
		chosen = append(chosen, T(word))
	}
	return chosen, nil
}
