package nix

import (
	"context"
	"encoding/json"
	"fmt"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// Upstream maps the name of each input to the flake reference whose latest revision `vivarium update` pins.
var Upstream = Inputs{"microvm": "github:microvm-nix/microvm.nix", "nixpkgs": "github:NixOS/nixpkgs/nixos-unstable"}

// gitHubRef matches github:OWNER/REPO with an optional branch or revision. It allows no quote or dollar sign, so the
// parts are safe to put in a Nix string.
var gitHubRef = lazy.Regexp(`^github:([\w.-]+)/([\w.-]+)(?:/([\w./-]+))?$`)

var revisionPattern = lazy.Regexp(`^[0-9a-f]{40}$`)

// Latest returns the revision that a flake reference names now. Nix fetches the flake, but evaluates none of it.
func Latest(ctx context.Context, ref string, progress func(string)) (config.Pin, error) {
	parts := gitHubRef().FindStringSubmatch(ref)
	if parts == nil {
		return config.Pin{}, hint.Wrap(fmt.Errorf("%q cannot be pinned", ref),
			"write github:OWNER/REPO or github:OWNER/REPO/BRANCH")
	}
	pin := config.Pin{Owner: parts[1], Repo: parts[2]}
	branchOrRevision := parts[3]

	progress("Fetching " + ref)
	expr := fetchExpression(pin.Owner, pin.Repo, branchOrRevision)
	out, err := runIn(ctx, "/", progress, "eval", "--json", "--impure", "--refresh", "--expr", expr)
	if err != nil {
		return pin, err
	}

	if err := json.Unmarshal(out, &pin); err != nil {
		return pin, err
	}
	if !pin.Valid() {
		return pin, fmt.Errorf("for %s, Nix gave %s", ref, out)
	}
	return pin, nil
}

// fetchExpression returns the Nix expression that fetches a repository from GitHub, and gives the fields of its pin.
// An empty branchOrRevision means the default branch.
func fetchExpression(owner, repo, branchOrRevision string) string {
	source := fmt.Sprintf(`type = "github"; owner = %q; repo = %q;`, owner, repo)
	switch {
	case revisionPattern().MatchString(branchOrRevision):
		source += fmt.Sprintf(" rev = %q;", branchOrRevision)
	case branchOrRevision != "":
		source += fmt.Sprintf(" ref = %q;", branchOrRevision)
	}
	return "{ inherit (builtins.fetchTree { " + source + " }) rev narHash lastModified; }"
}
