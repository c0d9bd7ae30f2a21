package spec

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/net/bridge"
	"github.com/vivarium-sandbox/vivarium/internal/net/certs"
	"github.com/vivarium-sandbox/vivarium/internal/net/egress"
	"github.com/vivarium-sandbox/vivarium/internal/policy/seccomp"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
)

// hostProblems lists what this host lacks to run a sandbox, apart from its backend, image and shares. private lists the
// directories that no guest may see; see [privateDirs].
func hostProblems(sandbox *config.Sandbox, private []string) []config.Problem {
	return slices.Concat(
		networkProblems(sandbox.Network),
		certificateProblems(sandbox),
		capacityProblems(sandbox),
		agentProblems(sandbox, private),
		devshellProblems(sandbox),
	)
}

func networkProblems(network config.Network) []config.Problem {
	if network.Mode == config.Bridged {
		if _, err := bridge.MTU(network.Bridge); err != nil {
			return []config.Problem{{
				Setting: "network.bridge",
				Summary: "No such bridge",
				Detail:  fmt.Sprintf(`Here %s. "ip link show type bridge" lists the host's bridges.`, err),
			}}
		}
	}
	if network.Filtered() {
		if err := egress.CheckProxy(); err != nil {
			return []config.Problem{{
				Setting: "network",
				Summary: "Cannot use the host's proxy",
				Detail:  fmt.Sprintf("%s: %s.", err, hint.Of(err)),
			}}
		}
	}
	return nil
}

// certificateProblems refuses a sandbox if the host must make HTTPS requests for it, but has no CA certificates.
func certificateProblems(sandbox *config.Sandbox) []config.Problem {
	setting := settingThatNeedsHTTPS(sandbox)
	if setting == "" {
		return nil
	}
	err := certs.Check()
	if err == nil {
		return nil
	}
	return []config.Problem{{
		Setting: setting,
		Summary: "The host lacks CA certificates",
		Detail:  fmt.Sprintf("This setting needs HTTPS, but %v: %s.", err, hint.Of(err)),
	}}
}

// settingThatNeedsHTTPS returns the first setting that needs the host to make HTTPS requests, or "".
func settingThatNeedsHTTPS(sandbox *config.Sandbox) string {
	for _, secret := range sandbox.Secrets {
		if len(secret.Hosts) > 0 {
			return "secret." + secret.Name
		}
	}
	for _, dotenv := range sandbox.Dotenvs {
		if len(dotenv.Secrets) > 0 {
			return "dotenv." + dotenv.Path
		}
	}
	if sandbox.InspectsRequests() {
		return "network"
	}
	for _, agent := range sandbox.Agents {
		for _, provider := range sandbox.ProvidersOf(agent) {
			if !strings.HasPrefix(provider.BaseURL, "http:") {
				return "agent." + agent.Name
			}
		}
	}
	return ""
}

// capacityProblems refuses more memory than the host has, and a pinned CPU that this process may not use.
func capacityProblems(sandbox *config.Sandbox) []config.Problem {
	var problems []config.Problem
	memoryBytes, usableCPUs := hostinfo.Resources()
	hostMemory := config.Size(memoryBytes) / config.MiB * config.MiB // rounded down to whole MiB
	if sandbox.Memory > hostMemory {
		problems = append(problems, config.Problem{
			Setting: "memory",
			Summary: "More memory than the host has",
			Detail: fmt.Sprintf("The sandbox asks for %s, and this host has %s. Ask for less, here or in %s.",
				sandbox.Memory, hostMemory, config.LocalFileName),
		})
	}
	for _, cpu := range sandbox.PinCPUs {
		if slices.Contains(usableCPUs, cpu) {
			continue
		}
		return append(problems, config.Problem{ // Only the first such CPU is reported.
			Setting: "pin_cpus",
			Summary: "No such CPU",
			Detail: fmt.Sprintf(
				"This host lets you use %d CPUs, and number %d is not among them. `taskset -cp $$` lists them.",
				len(usableCPUs), cpu),
		})
	}
	return problems
}

func agentProblems(sandbox *config.Sandbox, private []string) []config.Problem {
	var problems []config.Problem
	for _, agent := range sandbox.Agents {
		for _, dotfile := range trust.FindDotfiles(agent.Files) {
			if dir := hostfs.FirstOverlap(dotfile.Source, private); dir != "" {
				problem := newProblem("Files overlap vivarium's own",
					"~/%s overlaps %s. Name something narrower.", dotfile.Name, dir)
				problem.Setting = "agent." + agent.Name + ".files"
				problems = append(problems, *problem)
			}
		}

		if _, hasCustomProfile := sandbox.Profiles[agent.Seccomp]; !hasCustomProfile {
			continue
		}
		if _, err := seccomp.For(sandbox, agent); err != nil {
			problem := newProblem("Cannot use this profile", "It must be in Docker's format: %v.", err)
			problem.Setting = "agent." + agent.Name + ".seccomp"
			problems = append(problems, *problem)
		}
	}
	return problems
}

func devshellProblems(sandbox *config.Sandbox) []config.Problem {
	if sandbox.Devshell == "" {
		return nil
	}
	problems := problemsIfNixIsMissing("devshell", "A dev shell")

	files := sandbox.DevshellFiles()
	if files == nil { // the flake is not a local one
		return problems
	}
	// Without this check, Nix would look for a flake in the parent directories.
	flakeFile := files[0] // The files are flake.nix and flake.lock.
	if _, err := os.Stat(flakeFile); err != nil {
		problem := newProblem("No such flake", "%s does not exist. Name the directory that has the flake.", flakeFile)
		problem.Setting = "devshell"
		problems = append(problems, *problem)
	}
	return problems
}

// problemsIfNixIsMissing refuses a setting that needs Nix to build something, if the host has no Nix.
func problemsIfNixIsMissing(setting, whatIsBuilt string) []config.Problem {
	_, err := hostcmd.Find("nix")
	if err == nil {
		return nil
	}
	return []config.Problem{{
		Setting: setting,
		Summary: "The host lacks Nix",
		Detail:  whatIsBuilt + " is built on the host: " + hint.Of(err) + ".",
	}}
}
