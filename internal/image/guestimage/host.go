package guestimage

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/image/hostimage"
	"github.com/vivarium-sandbox/vivarium/internal/image/npmagent"
	"github.com/vivarium-sandbox/vivarium/internal/policy/caps"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// hostBuilder makes the image "host", which runs the host's own /usr and needs no Nix.
type hostBuilder struct{}

func (hostBuilder) Plan(ctx context.Context, request PlanRequest) Plan {
	sandbox := request.Sandbox
	plan := Plan{Image: Image{Kind: config.HostImage, UsesHostSystem: true, RootOnDisk: true}}
	if len(sandbox.Modules) > 0 {
		plan.Problems = append(plan.Problems, config.Problem{
			Setting: "modules",
			Summary: "Modules need the nixos image",
			Detail:  `This sandbox boots the host image. Use image = "nixos", or remove the modules.`,
		})
	}

	capabilities := caps.Of(sandbox.Backend())
	if !capabilities.Bootable || !hostinfo.RunsGuests { // the caller reports that no guest can boot
		return plan
	}
	withRoot := capabilities.HasKernel // Only a VM has a root user.
	layout, err := hostimage.System(withRoot)
	if err != nil {
		plan.addProblem("image", "Cannot make the host image", err)
		return plan
	}
	plan.addHostTools(ctx, layout, request)
	return plan
}

// addHostTools finds the sandbox's tools among the software that is installed on the host, and adds them to layout. It
// then copies the layout into the plan's image.
func (p *Plan) addHostTools(ctx context.Context, layout *hostimage.Layout, request PlanRequest) {
	sandbox := request.Sandbox
	missing := map[string]string{}
	installed := map[string]string{}
	for _, tool := range wantedTools(sandbox) {
		paths, err := tool.addTo(ctx, layout)
		// If the host lacks an agent, vivarium may have installed the pinned version in its cache.
		_, hostLacksTool := errors.AsType[hostimage.MissingError](err)
		agent, isPinned := pinnedAgent(sandbox, tool.name)
		if hostLacksTool && isPinned && agent.Find() != "" {
			paths, err = tool.addFromCache(ctx, layout, agent)
			installed[agent.NPMPackage] = agent.Version
		}
		if absent, ok := errors.AsType[hostimage.MissingError](err); ok && !tool.required {
			if !tool.isExtraHelper {
				missing[tool.name] = absent.Command
			}
			continue
		}
		if err != nil {
			p.Problems = append(p.Problems, tool.missingProblem(err, sandbox.Image))
			continue
		}
		grants, problems := tool.checkPaths(paths, request)
		p.Grants = append(p.Grants, grants...)
		p.Problems = append(p.Problems, problems...)
	}

	p.Image.Exports = layout.Exports
	p.Image.Mounts = layout.Mounts
	p.Image.Files = layout.Files
	p.Image.Tools = Tools{
		AgentBinDirs: agentBinDirs(sandbox, hostimage.PrivateBinDir),
		SharedPaths:  layout.PathsOf(extraHelpers(sandbox)),
		Paths:        layout.ToolPaths,
		Links:        layout.ToolLinks(),
		Missing:      missing,
		Installed:    installed,
		Copyable:     !agentToolsComeFromNix(sandbox, layout.ToolPaths),
	}
}

func (hostBuilder) Build(_ context.Context, image *Image, _ BuildRequest) error {
	image.Boot.Env = map[string]string{"PATH": hostimage.Path}
	return nil
}

// Warnings compares the version in each tool's name, such as nodejs_22, with the host's version. It runs the host's
// tool to learn that version.
func (hostBuilder) Warnings(ctx context.Context, sandbox *config.Sandbox, shares []config.Share) []string {
	const advice = `the host image uses the host's own programs; put that version first on PATH, or use image = "nixos"`
	// A binary in the project or in a share may have been written by a guest, so it is never run.
	untrusted := []string{hostfs.Resolve(sandbox.Dir)}
	for _, share := range shares {
		untrusted = append(untrusted, share.Source)
	}

	var warnings []string
	for _, name := range sandbox.Packages() {
		if mismatch := hostimage.VersionMismatch(ctx, name, untrusted); mismatch != "" {
			warnings = append(warnings, "warning: "+mismatch+"\nhint: "+advice)
		}
	}
	return warnings
}

// A wantedTool is a package that a guest takes from the software that is installed on the host.
type wantedTool struct {
	name string
	// setting is the setting that asks for the package.
	setting string
	// required means that the plan fails if the host lacks the package. It is false for an agent's own package, because a
	// missing agent matters only when it is started.
	required      bool
	onlyForAgents bool
	// isFallback means that a container image's own version of the package, if it has one, wins over the host's. That
	// holds for helpers such as git. The host's version wins if the user asked for the package, or if the package loads
	// the firewall or makes a jail.
	isFallback bool
	// isExtraHelper means that the package is one of the [extraHelpers], whose absence is not reported.
	isExtraHelper bool
}

func (t wantedTool) addTo(ctx context.Context, layout *hostimage.Layout) ([]string, error) {
	if t.isFallback {
		return layout.AddHelper(ctx, t.name)
	}
	return layout.AddTool(ctx, t.name, t.onlyForAgents)
}

// addFromCache adds an agent that vivarium has installed. It returns the paths that the agent needs outside the cache,
// such as those of Node.
func (t wantedTool) addFromCache(
	ctx context.Context, layout *hostimage.Layout, agent npmagent.Agent,
) ([]string, error) {
	dir, err := agent.Dir()
	if err != nil {
		return nil, err
	}
	paths, err := layout.AddToolAt(ctx, t.name, t.onlyForAgents, agent.Find())
	isInCache := func(path string) bool { return hostfs.Within(path, hostfs.Resolve(dir)) }
	return slices.DeleteFunc(slices.Clone(paths), isInCache), err
}

// extraHelpers returns optional packages for a guest that boots a container image. The guest gets each package if the
// host has it. The host image needs no such list, because its guests see the host's whole /usr.
func extraHelpers(sandbox *config.Sandbox) []string {
	if !sandbox.Image.IsContainerImage() {
		return nil
	}
	// Claude Code needs bash, and git needs git-lfs for large files and openssh for a deploy key.
	helpers := []string{"bash", "git", "git-lfs", "nftables", "openssh"}
	return slices.DeleteFunc(helpers, func(name string) bool { return slices.Contains(sandbox.CommonPackages(), name) })
}

func wantedTools(sandbox *config.Sandbox) []wantedTool {
	required := slices.Clone(sandbox.Tools)
	for _, agent := range sandbox.Agents {
		required = append(required, agent.Tools...)
	}

	var tools []wantedTool
	for _, name := range sandbox.Packages() {
		tool := wantedTool{
			name:          name,
			setting:       "tools." + name,
			required:      slices.Contains(required, name),
			onlyForAgents: slices.Contains(sandbox.AgentPackages(), name),
		}
		tool.isFallback = sandbox.Image.IsContainerImage() && name == "git" && !tool.required
		tools = append(tools, tool)
	}
	for _, name := range extraHelpers(sandbox) {
		loadsFirewall := name == "nftables"
		tools = append(tools, wantedTool{name: name, setting: "image", isFallback: !loadsFirewall, isExtraHelper: true})
	}
	if sandbox.Docker != nil {
		tools = append(tools,
			wantedTool{name: "docker", setting: "docker", required: true},
			wantedTool{name: "iptables", setting: "docker", required: true},
		)
	}
	return tools
}

func (t wantedTool) missingProblem(cause error, image config.Image) config.Problem {
	detail := fmt.Sprintf(
		`The host image uses the host's own programs, and there is %s. Install it, or use image = "nixos".`, cause)
	if image.IsContainerImage() {
		detail = fmt.Sprintf("The setting adds the host's own programs to the image, and there is %s. "+
			"Install it, or remove the setting if the image has the program.", cause)
	}
	if meant := hostimage.PackageFor(t.name); meant != "" && t.setting != "docker" {
		detail += fmt.Sprintf(" Or did you mean %q?", meant)
	}
	return config.Problem{Setting: t.setting, Summary: "The host lacks " + t.name, Detail: detail}
}

// checkPaths looks at the host paths that the tool brings into the guest. A path in the user's home
// directory needs a grant, unless it belongs to the project.
func (t wantedTool) checkPaths(paths []string, request PlanRequest) ([]trust.Grant, []config.Problem) {
	var grants []trust.Grant
	var problems []config.Problem
	for _, path := range paths {
		if private := hostfs.FirstOverlap(path, request.PrivateDirs); private != "" {
			problems = append(problems, config.Problem{
				Setting: t.setting,
				Summary: "Tool overlaps vivarium's own files",
				Detail: fmt.Sprintf("%s needs %s, which overlaps %s. Install it elsewhere.",
					t.name, termtext.Line(path), termtext.Line(private)),
			})
			continue
		}
		if hostimage.InHome(path) && !hostfs.Within(path, request.Sandbox.Dir) {
			grants = append(grants, trust.Grant{Kind: trust.Read, Subject: path, For: "tool " + t.name})
		}
	}
	return grants, problems
}

// agentToolsComeFromNix reports whether an agent needs a tool from the host's Nix store. Such a tool
// works only at its own path, so it cannot be copied to another directory of the guest.
func agentToolsComeFromNix(sandbox *config.Sandbox, toolPaths map[string][]string) bool {
	inStore := func(path string) bool { return hostfs.Within(path, "/nix/store") }
	for _, name := range sandbox.Packages() {
		isSandboxTool := slices.Contains(sandbox.Tools, name)
		if !isSandboxTool && slices.ContainsFunc(toolPaths[name], inStore) {
			return true
		}
	}
	return false
}
