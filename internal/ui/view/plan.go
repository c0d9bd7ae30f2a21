package view

import (
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/plan"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// Plan is the result of `vivarium plan`.
type Plan struct {
	Sandboxes []PlannedSandbox `json:"sandboxes"`
	// Undeclared names the sandboxes that were applied and are no longer in the file.
	Undeclared []string `json:"undeclared"`
}

// HasChanges reports whether apply would do anything.
func (p Plan) HasChanges() bool {
	return slices.ContainsFunc(p.Sandboxes, func(s PlannedSandbox) bool { return s.Action != plan.None })
}

// A PlannedSandbox says what apply would do to a sandbox.
type PlannedSandbox struct {
	Name      string         `json:"name"`
	Action    plan.Action    `json:"action"`
	Image     config.Image   `json:"image"`
	Backend   string         `json:"backend"`
	DropsDisk bool           `json:"drops_disk"`
	FlakeHash string         `json:"flake_hash"`
	Diff      string         `json:"diff"`
	Grants    []PlannedGrant `json:"grants"`
	// Setup is present only if the sandbox declares a setup and apply would boot a guest.
	Setup *project.SetupPlan `json:"setup,omitempty"`
	// Obstacles are the reasons why apply would fail.
	Obstacles []config.Diagnostic `json:"obstacles"`
	// Warnings name each command that is missing from the host, or whose version differs from what the sandbox asks for.
	Warnings []string `json:"warnings,omitempty"`
}

// A PlannedGrant is something that a sandbox wants from outside its project.
type PlannedGrant struct {
	trust.Grant
	Approved bool `json:"approved"`
}

// NewPlannedSandbox describes the change that was planned for a sandbox. The caller adds the setup and the
// warnings.
func NewPlannedSandbox(
	sandbox *config.Sandbox, change *project.Change, refusals []plan.Refusal,
) (PlannedSandbox, error) {
	flakeHash, err := change.Next.Files.Flake().Hash()
	if err != nil {
		return PlannedSandbox{}, err
	}
	if change.Next.Image.IsContainerImage() { // There is no flake.
		flakeHash = ""
	}
	return PlannedSandbox{
		Name:      sandbox.Name,
		Action:    change.Plan.Action,
		Image:     change.Next.Image,
		Backend:   sandbox.Backend(),
		DropsDisk: change.Plan.DropsDisk,
		FlakeHash: flakeHash,
		Diff:      change.Diff(),
		Grants:    plannedGrants(change.Blueprint.Grants(), change.PendingGrants),
		Obstacles: obstacles(change.HostErr, refusals),
	}, nil
}

// Restarts reports whether apply would shut the sandbox down and boot it again.
func (s PlannedSandbox) Restarts() bool {
	return s.Action == plan.Restart || s.Action == plan.Rebuild
}

func plannedGrants(all, pending []trust.Grant) []PlannedGrant {
	grants := []PlannedGrant{}
	for _, grant := range all {
		grants = append(grants, PlannedGrant{Grant: grant, Approved: !slices.Contains(pending, grant)})
	}
	return grants
}

// obstacles lists the reasons why apply would fail: first what the host lacks, and then what apply would refuse to do.
// hostErr is nil if the host lacks nothing.
func obstacles(hostErr *config.Error, refusals []plan.Refusal) []config.Diagnostic {
	found := []config.Diagnostic{}
	if hostErr != nil {
		found = append(found, hostErr.Diagnostics...)
	}
	for _, refusal := range refusals {
		detail := Sentence(refusal.Err.Error())
		if advice := hint.Of(refusal.Err); advice != "" {
			detail += " " + Sentence(advice)
		}
		found = append(found, config.Diagnostic{Summary: refusal.Summary, Detail: termtext.Block(detail)})
	}
	return found
}

// Sentence capitalizes an error's text or a hint, and ends it with a full stop, so that it reads like a diagnostic.
func Sentence(text string) string {
	first, size := utf8.DecodeRuneInString(text)
	return string(unicode.ToUpper(first)) + strings.TrimSuffix(text[size:], ".") + "."
}

// ApprovalRequest returns the lines that tell the user which grants a sandbox wants.
func ApprovalRequest(sandbox string, grants []trust.Grant) string {
	var out strings.Builder
	fmt.Fprintf(&out, "Sandbox %q wants to:\n", sandbox)
	for _, grant := range grants {
		fmt.Fprintf(&out, "  %s\n", grant)
	}
	return out.String()
}
