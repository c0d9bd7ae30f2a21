package config

import (
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/zclconf/go-cty/cty"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
)

// This file decodes the settings of a long-lived machine: pinned CPUs, the pool, the setup command and services.

func decodePinnedCPUs(b *block) []int {
	const maxHostCPUs = 1024

	var cpus []int
	for _, item := range b.items("pin_cpus", cty.List(cty.String), "[2, 3]") {
		cpu, err := strconv.Atoi(item.value)
		if err != nil || cpu < 0 || cpu >= maxHostCPUs {
			b.add(item.at, "Invalid pin_cpus", "List the numbers of the host's CPUs one by one, as in [2, 3] or range(2, 8).")
			continue
		}
		cpus = append(cpus, cpu)
	}
	slices.Sort(cpus)
	return slices.Compact(cpus)
}

// decodePool returns the size of the pool, which is the number of guests to boot ahead of time.
func decodePool(b *block) int {
	defer b.finish()
	const maxSize = 64

	defaultSize := 1
	if b.isOmitted() {
		defaultSize = 0
	}
	return b.integer("size", defaultSize, 0, maxSize)
}

// decodeSetup decodes the setup block. With a devcontainer, the block needs no command, because its only purpose may be
// to open the network for the devcontainer's lifecycle commands.
func decodeSetup(b *block, hasDevcontainer bool) *Setup {
	defer b.finish()
	if b.isOmitted() {
		return nil
	}
	if !hasDevcontainer {
		b.require("command", `"npm ci"`)
	}
	return &Setup{
		Command: b.command("command", `["npm", "ci"]`),
		Allow:   decodeRules(b, netrule.AllowSetting, `["packages.example.com"]`, netrule.ParsePublic),
		Inputs:  decodeSetupInputs(b),
	}
}

func decodeSetupInputs(b *block) []string {
	var inputs []string
	for _, item := range b.items("inputs", cty.List(cty.String), `["package.json", "package-lock.json"]`) {
		pattern := path.Clean(strings.TrimSpace(item.value))
		_, globErr := path.Match(pattern, "") // Match is called only to check the pattern's syntax.
		switch {
		case strings.TrimSpace(item.value) == "" || !fs.ValidPath(pattern) || strings.HasPrefix(pattern, "~/"):
			b.add(item.at, "Invalid input", `Give a path inside the workspace, from its top, such as "app/go.sum".`)
		case globErr != nil || strings.Contains(pattern, "**"):
			b.add(item.at, "Invalid input",
				`A "*" stands for part of one name, as in "packages/*/package.json". For all files below a directory, name it.`)
		default:
			inputs = append(inputs, pattern)
		}
	}
	slices.Sort(inputs)
	return slices.Compact(inputs)
}

func decodeService(b *block) Service {
	defer b.finish()
	b.require("command", `["./server"]`)
	return Service{Name: b.name, Command: b.command("command", `["./server"]`)}
}

// machineProblems lists the conflicts between the swap, setup and pool settings and the rest of the sandbox.
func (s *Sandbox) machineProblems() []Problem {
	var problems []Problem
	if s.Swap > s.Disk/2 {
		problems = append(problems, Problem{
			Setting: "swap",
			Summary: "Swap does not fit",
			Detail: fmt.Sprintf("It is a file on the disk, and may take half of that. Use at most %s, or a larger disk.",
				s.Disk/2),
		})
	}
	if s.Setup != nil && len(s.Setup.Allow) > 0 && s.Network.Mode == Bridged {
		problems = append(problems, Problem{
			Setting: "setup.allow",
			Summary: `"allow" does not go with mode "bridge"`,
			Detail:  "A guest on a bridge reaches these at all times. Remove the list.",
		})
	}
	if s.Pool > 0 && s.Network.Mode == Bridged {
		problems = append(problems, Problem{
			Setting: "pool",
			Summary: `A pool does not go with mode "bridge"`,
			Detail:  "A paused guest could not renew its address. Remove the block.",
		})
	}
	return problems
}
