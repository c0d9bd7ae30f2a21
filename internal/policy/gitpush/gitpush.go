// Package gitpush decides what a token may do if its secret has the setting git_push. It does no I/O of its own.
//
// Such a token may read, and may push to the listed branches. The API of a forge, such as GitHub, can move a branch
// too. So the token may send no other request that writes, unless the user lists that request in allow_writes.
package gitpush

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/tidwall/gjson"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// A Target is one entry of git_push: the repositories, and the refs in them, to which a token may push.
type Target struct {
	text      string
	repo, ref *regexp.Regexp
}

var (
	validRepo = lazy.Regexp(`^[\w.~*-]+(/[\w.~*-]+)*$`)
	// invalidRef matches what git-check-ref-format(1) forbids, apart from "*".
	invalidRef = lazy.Regexp(`[\x00-\x20\x7f~^:?\[\\]|\.\.|@\{|//|/\.|\.lock(/|$)|[/.]$`)
)

// ParseTarget reads "REPOSITORY:BRANCH". The error is a sentence that says how to fix the text.
func ParseTarget(text string) (Target, error) {
	const maxLength = 500
	repo, ref, _ := strings.Cut(strings.TrimSpace(text), ":")
	repo = strings.TrimSuffix(strings.Trim(repo, "/"), ".git")
	fullRef := ref
	if !strings.HasPrefix(ref, "refs/") {
		fullRef = "refs/heads/" + ref
	}

	isValid := len(text) <= maxLength && validRepo().MatchString(repo) && !invalidRef().MatchString(fullRef)
	if !isValid || !utf8.ValidString(ref) {
		return Target{}, netrule.ParseError(`Give the repository's path with no server, a colon, and a branch, ` +
			`as in "me/repo:vivarium/*". For tags, write "me/repo:refs/tags/v*".`)
	}
	return Target{
		text: repo + ":" + ref,
		// Forges ignore the case of a repository's name.
		repo: regexp.MustCompile(`(?i)^/` + strings.ReplaceAll(regexp.QuoteMeta(repo), `\*`, `[^/]*`) + `$`),
		// As in a refspec, "*" in a ref matches slashes too.
		ref: regexp.MustCompile(`^` + strings.ReplaceAll(regexp.QuoteMeta(fullRef), `\*`, `.*`) + `$`),
	}, nil
}

// String returns the canonical spelling of the target.
func (t Target) String() string { return t.text }

// Limits say what one token may do.
type Limits struct {
	// Secret is the name of the token's secret.
	Secret  string
	Targets []Target
	// Writes holds the rules of allow_writes: the requests, other than reads and pushes, that the token may send.
	Writes []netrule.Rule
}

// NewLimits returns the limits for lists that have already been validated, or nil if there are no targets.
func NewLimits(secret string, targets, writes []string) *Limits {
	if len(targets) == 0 {
		return nil
	}
	limits := &Limits{Secret: secret, Writes: netrule.ParseAll(writes)}
	for _, text := range targets {
		if target, err := ParseTarget(text); err == nil {
			limits.Targets = append(limits.Targets, target)
		}
	}
	return limits
}

// An AllowedRequest is the result of [Limits.CheckRequest] for a request that may go on.
type AllowedRequest struct {
	// Path is the escaped path to send to the server.
	Path string
	// PushesTo names the repository if the request is a push. The request's body must then pass [Limits.CheckPush].
	PushesTo string
	// MustDownload is set for a batch request of Git LFS to a repository that the token may only read. The request's body
	// must then ask only for downloads, which [Limits.CheckLFSBatch] checks.
	MustDownload bool
}

// CheckRequest returns an error, which is meant for the guest's user to read, if the token may not send a request.
func (l *Limits) CheckRequest(request netrule.Request, port uint16) (AllowedRequest, error) {
	if err := request.CheckOverrides(); err != nil {
		return AllowedRequest{}, fmt.Errorf("the request is ambiguous: %w", err)
	}
	isRead := (request.Method == http.MethodGet || request.Method == http.MethodHead) && !request.Upgrades()
	path, err := netrule.NormalizePath(request.Path)
	if err != nil && isRead {
		// The token may read any path, so it does not matter how the server interprets an ambiguous one.
		return AllowedRequest{Path: request.Path}, nil
	}
	if err != nil {
		return AllowedRequest{}, fmt.Errorf("the path is ambiguous: %w", err)
	}

	call := netrule.ClassifyGit(request, path)
	isTarget := slices.ContainsFunc(l.Targets, func(t Target) bool { return t.repo.MatchString(call.Repo) })
	switch {
	case call.Kind == netrule.NotGit && isRead:
		return AllowedRequest{Path: request.Path}, nil
	case call.Kind == netrule.NotGit:
		if err := l.checkWrite(request, port, path); err != nil {
			return AllowedRequest{}, err
		}
		return AllowedRequest{Path: path.Escaped}, nil
	case call.Kind == netrule.GitRead:
		return AllowedRequest{Path: path.Escaped}, nil
	case call.Kind == netrule.GitLFSBatch:
		return AllowedRequest{Path: path.Escaped, MustDownload: !isTarget}, nil
	}

	// The remaining kinds write to the repository: a push, which takes two requests, and Git LFS's uploads and locks.
	if !isTarget {
		return AllowedRequest{}, l.errNotATarget()
	}
	if call.Kind == netrule.GitPush {
		return AllowedRequest{Path: path.Escaped, PushesTo: call.Repo}, nil
	}
	return AllowedRequest{Path: path.Escaped}, nil
}

// checkWrite returns an error unless allow_writes lists a request.
func (l *Limits) checkWrite(request netrule.Request, port uint16, path netrule.Path) error {
	// A server may accept a push in a form that git would not send. Such a request is not recognized as a push, so its
	// refs would go unchecked. It is therefore refused, even if allow_writes lists it.
	if strings.Contains(strings.ToLower(path.Loose), "git-receive-pack") {
		return errors.New("the push is not in the form that git sends")
	}
	for _, rule := range l.Writes {
		if rule.HasName(request.Host) && rule.Ports.Has(port) && rule.Requests.Match(request, path) {
			return nil
		}
	}
	return fmt.Errorf("%s has git_push, so it may only read and push; "+
		"the user can list this request in the secret's allow_writes", l.Secret)
}

// CheckPush returns an error if the token may not make a push to a repository.
func (l *Limits) CheckPush(repo string, push Push) error {
	// On GitLab, a push option can open a merge request and merge it.
	if slices.Contains(push.capabilities, "push-options") {
		return fmt.Errorf("%s may not send push options", l.Secret)
	}
	for _, command := range push.Commands {
		if command.Deletes {
			return fmt.Errorf("%s may not delete %s", l.Secret, command.Ref)
		}
		allows := func(t Target) bool { return t.repo.MatchString(repo) && t.ref.MatchString(command.Ref) }
		if !slices.ContainsFunc(l.Targets, allows) {
			return l.errNotATarget()
		}
	}
	return nil
}

// CheckLFSBatch returns an error unless the body of a batch request asks only for downloads. The answer to any other
// batch request holds credentials for an upload, which vivarium could not limit.
func (l *Limits) CheckLFSBatch(body []byte) error {
	// A body may repeat the key "operation", in any letter case, and the server could obey any of them. So check all.
	downloads := false
	for key, value := range gjson.ParseBytes(body).ForEach {
		if !strings.EqualFold(key.Str, "operation") {
			continue
		}
		if value.Str != "download" {
			return l.errNotATarget()
		}
		downloads = true
	}
	if !downloads || !json.Valid(body) {
		return errors.New("the request is not in the form that Git LFS sends")
	}
	return nil
}

func (l *Limits) errNotATarget() error {
	var texts []string
	for _, target := range l.Targets {
		texts = append(texts, target.text)
	}
	return fmt.Errorf("%s may push only to %s", l.Secret, strings.Join(texts, ", "))
}
