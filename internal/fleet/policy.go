package fleet

import (
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/text"
	"github.com/vivarium-sandbox/vivarium/internal/trust"
)

// A Policy is what a worker's operator accepts. Its file has lines of two kinds:
//
//	remote PATTERN
//	grant KIND SUBJECT
//
// A grant is for the remotes just above it, or before the first for all.
type Policy struct {
	common  []trust.Grant
	entries []*entry
}

type entry struct {
	remotes []string
	grants  []trust.Grant
}

// checkout stands, in a grant, for the folder in which the worker has put the repository.
const checkout = "$CHECKOUT"

// ReadPolicy reports every mistake, each at its line.
func ReadPolicy(file string) (*Policy, error) {
	content, err := os.ReadFile(file)
	if err != nil {
		return nil, text.Hint(fmt.Errorf("reading the policy: %w", err), "write a line such as `remote git@github.com:acme/*` in it")
	}
	p, number := &Policy{}, 0
	var last *entry
	for line := range strings.Lines(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text.Decode(content)))) {
		number++
		word, rest := cutWord(line)
		_, malformed := path.Match(rest, "")
		switch word = strings.ToLower(word); {
		case word == "" || strings.HasPrefix(word, "#"):
		case word == "remote" && rest != "" && malformed == nil:
			if last == nil || len(last.grants) > 0 {
				last = &entry{}
				p.entries = append(p.entries, last)
			}
			last.remotes = append(last.remotes, plainRemote(rest))
		case word == "grant" && slices.Contains(trust.Kinds, trust.Kind(firstWord(rest))):
			kind, subject := cutWord(rest)
			if grant := (trust.Grant{Kind: trust.Kind(kind), Subject: subject}); last == nil {
				p.common = append(p.common, grant)
			} else {
				last.grants = append(last.grants, grant)
			}
		default:
			err = errors.Join(err, fmt.Errorf("%s:%d: write `remote PATTERN`, or a `grant` line as a refusal gives it", file, number))
		}
	}
	if err == nil && last == nil {
		err = text.Hint(fmt.Errorf("%s accepts no remote", file), "add a line such as `remote git@github.com:acme/*`")
	}
	return p, err
}

func cutWord(line string) (word, rest string) {
	line = strings.TrimSpace(line)
	word = firstWord(line)
	return word, strings.TrimSpace(line[len(word):])
}

func firstWord(line string) string { return append(strings.Fields(line), "")[0] }

// plainRemote drops the endings that name the same repository.
func plainRemote(url string) string {
	return strings.TrimSuffix(strings.TrimRight(url, "/"), ".git")
}

// matches lets no wildcard stand for what a server or a file system would read as a way up.
func matches(pattern, remote string) bool {
	matched, _ := path.Match(pattern, remote)
	return pattern == remote || matched && !strings.Contains(remote, "..") && !strings.ContainsAny(remote, "%\\?# \t\n")
}

// grantsFor reports whether a remote is accepted at all, and with what.
func (p *Policy) grantsFor(remote string) (grants []trust.Grant, accepted bool) {
	for _, e := range p.entries {
		if slices.ContainsFunc(e.remotes, func(pattern string) bool { return matches(pattern, plainRemote(remote)) }) {
			grants, accepted = append(grants, e.grants...), true
		}
	}
	return append(grants, p.common...), accepted
}

// A Refusal is a worker's last word on a task. No other is asked.
type Refusal struct{ error }

// approve refuses those of some grants that are not accepted, with the lines that would accept them.
func approve(accepted, wanted []trust.Grant, dir string) error {
	var lines string
	for _, grant := range wanted {
		if grant.Subject = strings.ReplaceAll(grant.Subject, dir, checkout); !trust.Covered(accepted, grant) {
			lines += "\n" + strings.TrimSpace(fmt.Sprintf("grant %s %s", grant.Kind, text.Line(grant.Subject)))
		}
	}
	if lines == "" {
		return nil
	}
	return Refusal{errors.New("its policy lacks these lines:" + lines)}
}
