package netrule

import (
	"maps"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// presets maps the name of each preset to its rules. A package preset allows what the ecosystem's client needs to
// download, including the servers that downloads are redirected to, and no request that publishes. docs/allowlist.md
// names the source of each list.
//
// No preset has a wildcard for a domain in which anybody can register a subdomain, or in which some server is an open
// proxy.
var presets = map[string][]string{
	"@npm": {
		"GET https://registry.npmjs.org/**",
		"POST https://registry.npmjs.org/-/npm/v1/security/**", // Each install asks for an audit.
		"GET https://registry.yarnpkg.com/**",
		"POST https://registry.yarnpkg.com/-/npm/v1/security/**",
		"GET https://repo.yarnpkg.com/**",
	},
	"@pypi": {
		"GET https://pypi.org/simple/**",
		"GET https://pypi.org/pypi/**",
		"GET https://files.pythonhosted.org/**",
	},
	"@go": {
		"GET https://proxy.golang.org/**",
		"GET https://sum.golang.org/**",
		"GET https://storage.googleapis.com/proxy-golang-org-prod/**", // Large modules are redirected here.
	},
	"@crates": {
		"GET https://index.crates.io/**",
		"GET https://static.crates.io/**",
		"GET https://crates.io/api/v1/crates/**",
	},
	"@maven": {
		"GET https://repo.maven.apache.org/**",
		"GET https://repo1.maven.org/**",
		"GET https://plugins.gradle.org/m2/**",
		"GET https://plugins-artifacts.gradle.org/**", // The plugin portal redirects here, or to Maven Central.
	},
	// This preset lists its paths and does not allow every GET, because rubygems.org has had GET requests that create a
	// key or confirm an owner.
	"@rubygems": slices.Concat(rubygemsRules("rubygems.org"), rubygemsRules("index.rubygems.org")),
	"@debian": {
		"GET deb.debian.org/**",
		"GET security.debian.org/**",
	},
	"@ubuntu": {
		"GET archive.ubuntu.com/**",
		"GET *.archive.ubuntu.com/**", // These are the mirrors of countries and clouds.
		"GET security.ubuntu.com/**",
		"GET ports.ubuntu.com/**",
	},
	"@alpine": {
		"GET dl-cdn.alpinelinux.org/**",
	},
	"@docker": {
		"GET https://registry-1.docker.io/**",
		"GET,POST https://auth.docker.io/token",
		"GET https://production.cloudflare.docker.com/**",
		"GET https://production.cloudfront.docker.com/**",
		"GET https://docker-images-prod.6aa30f8b08e16409b46e0173d6de2f56.r2.cloudflarestorage.com/**",
	},
	"@nix": {
		"GET https://cache.nixos.org/**",
		"GET https://channels.nixos.org/**",
		"GET https://releases.nixos.org/**",
		"GET https://tarballs.nixos.org/**",
	},
	"@github": slices.Concat(githubDownloadHosts, []string{
		"github.com",
		"github.com:22",
		"api.github.com",
		"uploads.github.com",
		"lfs.github.com",
	}),
	"@github-read": slices.Concat(readOnly(githubDownloadHosts), []string{
		"GET https://github.com/**",
		"GIT-FETCH https://github.com/*/*",
		"GET https://api.github.com/**",
	}),
}

// githubDownloadHosts serve GitHub's archives, raw files, release assets and LFS objects.
var githubDownloadHosts = []string{
	"codeload.github.com",
	"raw.githubusercontent.com",
	"objects.githubusercontent.com",
	"objects-origin.githubusercontent.com",
	"release-assets.githubusercontent.com",
	"github-releases.githubusercontent.com",
	"github-cloud.githubusercontent.com",
	"github-cloud.s3.amazonaws.com",
}

func readOnly(hosts []string) []string {
	var rules []string
	for _, host := range hosts {
		rules = append(rules, "GET https://"+host+anyPath)
	}
	return rules
}

func rubygemsRules(host string) []string {
	paths := []string{
		"/versions", "/names", "/info/*", "/gems/*.gem", "/quick/**", "/*specs.4.8.gz", "/api/v1/dependencies",
	}
	var rules []string
	for _, path := range paths {
		rules = append(rules, "GET https://"+host+path)
	}
	return rules
}

// PresetNames returns the sorted names of the presets, each with its "@".
func PresetNames() []string { return slices.Sorted(maps.Keys(presets)) }

// IsPreset reports whether an entry of a list starts with "@", as a preset does. It does not check that the preset
// exists.
func IsPreset(text string) bool { return strings.HasPrefix(strings.TrimSpace(text), "@") }

// ParsePreset returns the canonical name of a preset. Any error is a [ParseError].
func ParsePreset(text string) (string, error) {
	name := strings.ToLower(strings.TrimSpace(text))
	if presets[name] == nil {
		return "", ParseError("There is no such preset. " + hint.Suggest(name, PresetNames()))
	}
	return name, nil
}

// PresetsIn maps each preset that the lists name to its rules. It returns nil if the lists name no preset.
func PresetsIn(lists ...[]string) map[string][]string {
	var found map[string][]string
	for _, entry := range slices.Concat(lists...) {
		if presets[entry] == nil {
			continue
		}
		if found == nil {
			found = map[string][]string{}
		}
		found[entry] = slices.Clone(presets[entry])
	}
	return found
}

// PresetFor returns the first preset that has a rule for a name, or "". It leaves out @github and @github-read, because
// only the user knows which of the two is wanted.
func PresetFor(name string) string {
	for _, preset := range PresetNames() {
		hasName := slices.ContainsFunc(ParseAll([]string{preset}), func(r Rule) bool { return r.HasName(name) })
		if hasName && !strings.HasPrefix(preset, "@github") {
			return preset
		}
	}
	return ""
}
