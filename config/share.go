package config

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"unicode"

	"github.com/zclconf/go-cty/cty"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
)

// DefaultUndoLimit is the limit on a sandbox's undo history if [Sandbox.UndoLimit] is zero.
const DefaultUndoLimit = 10 * GiB

// decodeWorkspace returns the workspace's share, and the block's undo_limit, which is zero if it is not set.
func decodeWorkspace(b *block, defaultMode ShareMode) (Share, Size) {
	defer b.finish()
	undoLimit := b.size("undo_limit", 0, MiB, 15*tib)
	return Share{
		Source:  parsed(b, "source", ".", `"."`, parseSource),
		Target:  parsed(b, "target", "/workspace", `"/workspace"`, parseTarget),
		Mode:    keyword(b, "mode", noOverride, defaultMode, ReadWrite, ReadOnly, Clone, NoShare),
		Hide:    decodePatterns(b, "hide", `[".env", "node_modules"]`),
		Protect: decodePatterns(b, "protect", `["deploy/**"]`),
		NoUndo:  decodeNoUndo(b),
	}, undoLimit
}

func decodeShare(b *block) Share {
	defer b.finish()
	b.require("source", `"./docs"`)
	return Share{
		Name:    b.name,
		Source:  parsed(b, "source", "", `"./docs"`, parseSource),
		Target:  parsed(b, "target", "/mnt/"+b.name, `"/docs"`, parseTarget),
		Mode:    keyword(b, "mode", noOverride, ReadOnly, ReadOnly, ReadWrite),
		Hide:    decodePatterns(b, "hide", `[".env", "node_modules"]`),
		Protect: decodePatterns(b, "protect", `["deploy/**"]`),
		NoUndo:  decodeNoUndo(b),
	}
}

func decodeNoUndo(b *block) bool {
	undo, _, isSet := b.value("undo", cty.Bool, "false")
	return isSet && undo.False()
}

// decodePatterns reads a list of gitignore patterns, and keeps their order.
func decodePatterns(b *block, name, example string) []string {
	var patterns []string
	for _, item := range b.items(name, cty.List(cty.String), example) {
		pattern, err := normalizePattern(item.value)
		if err != nil {
			b.add(item.at, "Invalid pattern", fmt.Sprintf(
				"It cannot be used, as %s. Write one line of a .gitignore for each, as in: %s = %s", err, name, example))
			continue
		}
		patterns = append(patterns, pattern)
	}
	return patterns
}

// normalizePattern checks a gitignore pattern, and rewrites it if Git would not read it the way the user meant.
func normalizePattern(written string) (string, error) {
	pattern, negated := strings.CutPrefix(strings.TrimSpace(written), "!")
	// In Git, a pattern that starts with "./" matches nothing.
	if relative, ok := strings.CutPrefix(pattern, "./"); ok {
		pattern = "/" + relative
	}

	if strings.ContainsFunc(pattern, unicode.IsControl) {
		return "", errors.New("it has a line break or a control character in it")
	}
	if strings.HasPrefix(pattern, "~/") {
		return "", errors.New("a pattern starts at the share's directory")
	}
	if err := pathrule.CheckPattern(pattern); err != nil {
		return "", err
	}

	if negated {
		return "!" + pattern, nil
	}
	if strings.HasPrefix(pattern, "#") { // Git would take the pattern for a comment.
		return `\` + pattern, nil
	}
	return pattern, nil
}

// parseSource cleans a host path. The result starts with "~" only if it is relative to the home directory.
func parseSource(written string) (source, complaint string) {
	first, rest, _ := strings.Cut(written, "/")
	switch {
	case written == "" || strings.ContainsRune(written, 0):
		return "", `Give the path of a directory, such as "./docs".`
	case first == "~":
		belowHome := path.Clean("./" + rest) // Cleaning the whole path would turn "~/../a" into "a".
		// For the home directory itself, belowHome is ".", and the result is "~".
		return strings.TrimSuffix("~/"+belowHome, "/."), ""
	case strings.HasPrefix(first, "~"):
		return "", `Only "~/" is expanded. Write the full path, or start with "./" for a directory of this name.`
	}

	source = path.Clean(written)
	if strings.HasPrefix(source, "~") { // Clean has dropped the "./" from a path such as "./~a".
		source = "./" + source
	}
	return source, ""
}

func parseTarget(written string) (target, complaint string) {
	if strings.EqualFold(written, SameTarget) {
		return SameTarget, ""
	}
	if written == "~" || strings.HasPrefix(written, "~/") {
		written = "/home/agent" + written[1:]
	}
	if !path.IsAbs(written) || strings.ContainsRune(written, 0) {
		return "", `Give an absolute path in the guest, or "same" for the host's own path.`
	}
	target = path.Clean(written)
	return target, targetComplaint(target)
}

// targetComplaint says why no share can be mounted at a path in the guest. It returns "" if a share can be mounted
// there.
func targetComplaint(target string) string {
	// A share may be mounted below these directories, but not at them.
	systemDirs := []string{"/", "/etc", "/home", "/nix", "/run", "/usr", "/usr/bin", "/usr/lib", "/usr/sbin", "/var"}
	// A share may be mounted neither at nor below these directories.
	systemTrees := []string{"/bin", "/dev", "/lib", "/lib64", "/nix/store", "/proc", "/run/vivarium", "/sbin", "/sys"}

	isSystemPath := slices.Contains(systemDirs, target)
	for _, tree := range systemTrees {
		isSystemPath = isSystemPath || strings.HasPrefix(target+"/", tree+"/")
	}
	if isSystemPath {
		return fmt.Sprintf(`The guest's system needs %s. Use a directory of its own, such as "/mnt/data".`, target)
	}
	return ""
}

func (s *Sandbox) targetProblems() []Problem {
	return CheckTargets(slices.DeleteFunc(s.Mounts(), func(m Share) bool { return m.Target == SameTarget }))
}

// CheckTargets returns a problem for each share whose target is used by an earlier share or by the guest's system.
// [Load] and [Parse] already check every target except [SameTarget], whose path they do not know. So call CheckTargets
// after replacing each SameTarget with the share's path on the host.
func CheckTargets(shares []Share) []Problem {
	var problems []Problem
	byTarget := map[string]Share{}
	for _, share := range shares {
		setting := share.Setting() + ".target"
		other, taken := byTarget[share.Target]
		complaint := targetComplaint(share.Target)
		switch {
		case taken:
			detail := fmt.Sprintf("%s is the target of %s already. Choose another.", share.Target, other.Setting())
			problems = append(problems, Problem{Setting: setting, Summary: "Target used twice", Detail: detail})
		case complaint != "":
			problems = append(problems, Problem{Setting: setting, Summary: "Invalid target", Detail: complaint})
		}
		byTarget[share.Target] = share
	}
	return problems
}
