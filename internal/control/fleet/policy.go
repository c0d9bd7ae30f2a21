package fleet

import (
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
	"unicode"

	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/sys/textfile"
)

// A Policy lists the remotes and the grants that a worker's operator accepts. Its file has lines of two kinds:
//
//	remote PATTERN
//	grant KIND SUBJECT
//
// A grant applies to the last remote above it. A grant before the first remote applies to every remote.
type Policy struct {
	commonGrants []trust.Grant
	remotes      []remoteRule
}

// A remoteRule is a `remote` line with the grants that follow it.
type remoteRule struct {
	pattern string
	grants  []trust.Grant
}

// checkoutVariable stands, in a grant, for the directory in which the worker has checked out the repository.
const checkoutVariable = "$CHECKOUT"

// ReadPolicy reads a policy file. Its error reports every mistake, each with its line number.
func ReadPolicy(file string) (*Policy, error) {
	content, err := os.ReadFile(file)
	if err != nil {
		return nil, hint.Wrap(fmt.Errorf("reading the policy: %w", err),
			"write a line such as `remote git@github.com:acme/*` in it")
	}
	text := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(textfile.Decode(content)))

	policy := &Policy{}
	var mistakes []error
	for i, line := range strings.Split(text, "\n") {
		if err := policy.addLine(line); err != nil {
			mistakes = append(mistakes, fmt.Errorf("%s:%d: %w", file, i+1, err))
		}
	}
	if len(mistakes) > 0 {
		return nil, errors.Join(mistakes...)
	}
	if len(policy.remotes) == 0 {
		return nil, hint.Wrap(fmt.Errorf("%s accepts no remote", file), "add a line such as `remote git@github.com:acme/*`")
	}
	return policy, nil
}

// In the errors below, "a refusal" is the error of [approve], which prints the exact `grant` lines that a task needs.

var errMalformedLine = errors.New("write `remote PATTERN`, or a `grant` line as a refusal gives it")

func (p *Policy) addLine(line string) error {
	keyword, rest := cutWord(line)
	if keyword == "" || strings.HasPrefix(keyword, "#") {
		return nil
	}
	switch strings.ToLower(keyword) {
	case "remote":
		return p.addRemote(rest)
	case "grant":
		return p.addGrant(rest)
	}
	return errMalformedLine
}

func (p *Policy) addRemote(pattern string) error {
	singleSpaced := strings.Join(strings.Fields(pattern), " ")
	if strings.Contains(singleSpaced, " # ") {
		return errors.New("put the comment on a line of its own")
	}
	_, syntaxErr := path.Match(pattern, "")
	if syntaxErr != nil || pattern == "" {
		return errMalformedLine
	}
	p.remotes = append(p.remotes, remoteRule{pattern: normalizeRemote(pattern)})
	return nil
}

func (p *Policy) addGrant(text string) error {
	grant, err := parseGrant(text)
	if err != nil {
		return err
	}
	if len(p.remotes) == 0 {
		p.commonGrants = append(p.commonGrants, grant)
		return nil
	}
	last := &p.remotes[len(p.remotes)-1]
	last.grants = append(last.grants, grant)
	return nil
}

// parseGrant parses the KIND SUBJECT of a `grant` line.
func parseGrant(text string) (trust.Grant, error) {
	kind, subject := cutWord(text)
	grant := trust.Grant{Kind: trust.Kind(strings.ToLower(kind)), Subject: subject}
	hasSubject := subject != ""
	needsSubject := grant.Kind != trust.Vsock // the only kind that has no subject
	isKnown := slices.Contains(trust.Kinds, grant.Kind) || grant.Kind == loginsGrant
	if !isKnown || hasSubject != needsSubject {
		return trust.Grant{}, errors.New("write the whole grant, as a refusal gives it")
	}
	subjectIsPath := grant.Kind == trust.Read || grant.Kind == trust.Write || grant.Kind == loginsGrant
	if !subjectIsPath {
		return grant, nil
	}

	isAbsolute := path.IsAbs(strings.Replace(subject, checkoutVariable, "/", 1)) // "$CHECKOUT/x" counts as absolute
	if !isAbsolute {
		return trust.Grant{}, fmt.Errorf("%q is not an absolute path", subject)
	}
	grant.Subject = path.Clean(subject)
	return grant, nil
}

// cutWord splits a line into its first word and the rest, both without surrounding space.
func cutWord(line string) (word, rest string) {
	line = strings.TrimSpace(line)
	end := strings.IndexFunc(line, unicode.IsSpace)
	if end < 0 {
		return line, ""
	}
	return line[:end], strings.TrimSpace(line[end:])
}

// normalizeRemote drops a final "/" or ".git", because an address names the same repository without them.
func normalizeRemote(url string) string {
	return strings.TrimSuffix(strings.TrimRight(url, "/"), ".git")
}

// matchRemote reports whether a remote matches a pattern of the policy. It is stricter than [path.Match], so that a
// wildcard cannot admit an unintended repository.
func matchRemote(pattern, remote string) bool {
	if pattern == remote {
		return true
	}
	// A server or a file system could read such text as another path: ".." and "%2e%2e" both lead to the parent directory.
	if strings.Contains(remote, "..") || strings.ContainsAny(remote, "%\\?# \t\n") {
		return false
	}
	// A wildcard must not match ":" or "@", which separate the server's name from the rest of the address.
	for _, separator := range []string{":", "@"} {
		if strings.Count(pattern, separator) != strings.Count(remote, separator) {
			return false
		}
	}
	matched, _ := path.Match(pattern, remote)
	return matched
}

// grantsFor returns the grants that the policy gives to a remote, and reports whether it accepts the remote at all.
func (p *Policy) grantsFor(remote string) (grants []trust.Grant, accepted bool) {
	for _, rule := range p.remotes {
		if matchRemote(rule.pattern, normalizeRemote(remote)) {
			grants = append(grants, rule.grants...)
			accepted = true
		}
	}
	return append(grants, p.commonGrants...), accepted
}

// approve returns nil if the accepted grants cover all the wanted grants.
// Otherwise it returns a [PermanentError] with the lines that the policy would need.
func approve(accepted, wanted []trust.Grant, remote, checkoutDir string) error {
	var missing []string
	for _, grant := range wanted {
		grant.Subject = strings.ReplaceAll(grant.Subject, checkoutDir, checkoutVariable)
		if !trust.Covered(accepted, grant) {
			line := fmt.Sprintf("grant %s %s", grant.Kind, termtext.Line(grant.Subject))
			missing = append(missing, strings.TrimSpace(line))
		}
	}
	if len(missing) == 0 {
		return nil
	}
	return PermanentError{fmt.Errorf("its policy lacks these lines:\nremote %s\n%s", remote, strings.Join(missing, "\n"))}
}
