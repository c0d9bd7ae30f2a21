package netrule

import (
	"net/http"
	"regexp"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// This file recognizes the requests of git's smart HTTP protocol and of Git LFS.

// A GitKind says what a request does to a repository.
type GitKind int

// The kinds of git request.
const (
	NotGit GitKind = iota
	// GitRead is a request of a clone or a fetch.
	GitRead
	// GitLFSBatch asks for the URLs of large files. It counts as a read, because an upload is a separate [GitLFSWrite].
	GitLFSBatch
	// GitPushStart asks for the refs, which is the first request of a push.
	GitPushStart
	// GitPush carries the commands and the objects of a push.
	GitPush
	// GitLFSWrite uploads a large file, or asks about locks.
	GitLFSWrite
)

// A GitCall is a request as git sees it.
type GitCall struct {
	Kind GitKind
	// Repo is the repository's decoded path without ".git", such as "/me/repo".
	Repo string
	// RepoAsRequested is like Repo, but keeps the ".git" if the request has that suffix.
	RepoAsRequested string
}

const lfsContentType = "application/vnd.git-lfs+json"

// fetches reports whether the call can be part of a clone or a fetch.
func (c GitCall) fetches() bool { return c.Kind == GitRead || c.Kind == GitLFSBatch }

// gitRoutes lists the requests of git and Git LFS. The first match counts.
var gitRoutes = []struct {
	kind GitKind
	// line matches "METHOD PATH?QUERY", where the "?" is there even if the query is empty.
	// Its capture group is the repository's path.
	line        func() *regexp.Regexp
	contentType string
}{
	{GitRead, lazy.Regexp(`^GET (/.+)/info/refs\?service=git-upload-pack$`), ""},
	{GitRead, lazy.Regexp(`^POST (/.+)/git-upload-pack\?$`), "application/x-git-upload-pack-request"},
	{GitPushStart, lazy.Regexp(`^GET (/.+)/info/refs\?service=git-receive-pack$`), ""},
	{GitPush, lazy.Regexp(`^POST (/.+)/git-receive-pack\?$`), "application/x-git-receive-pack-request"},
	{GitLFSBatch, lazy.Regexp(`^POST (/.+\.git)/info/lfs/objects/batch\?$`), lfsContentType},
	{GitRead, lazy.Regexp(`^GET (/.+\.git)/(?:info/lfs|gitlab-lfs)/objects/[^?]+\?$`), ""},
	{GitLFSWrite, lazy.Regexp(`^PUT (/.+\.git)/(?:info/lfs|gitlab-lfs)/objects/[^?]+\?$`), ""},
	{GitLFSWrite, lazy.Regexp(`^POST (/.+\.git)/info/lfs/(?:locks/verify|verify)\?$`), lfsContentType},
}

// apiPaths matches the paths at which the common forges have their APIs and web pages. Such a path never counts as a
// git request. An API's path can end in the name of a file to create, so the guest could disguise a write as a fetch by
// naming the file "git-upload-pack".
var apiPaths = lazy.Regexp(`(?i)^/(api|rest)/|/(api/v\d+|rest/api|-|_apis)/`)

// ClassifyGit says what a request, whose normalized path is path, does to a git repository.
func ClassifyGit(request Request, path Path) GitCall {
	isAPI := strings.HasPrefix(request.Host, "api.") || apiPaths().MatchString(path.Loose)
	hasEncodedSlash := path.Strict != path.Loose
	if isAPI || request.Upgrades() || hasEncodedSlash {
		return GitCall{}
	}

	method := request.Method
	if method == http.MethodHead {
		method = http.MethodGet
	}
	line := method + " " + path.Strict + "?" + request.Query
	contentType, _, _ := strings.Cut(request.Header.Get("Content-Type"), ";")
	for _, route := range gitRoutes {
		match := route.line().FindStringSubmatch(line)
		// If the captured repository contains a "?", the pattern has matched part of the query as if it were the path.
		if match == nil || strings.Contains(match[1], "?") {
			continue
		}
		if route.contentType == "" || contentType == route.contentType {
			return GitCall{Kind: route.kind, Repo: trimGitSuffix(match[1]), RepoAsRequested: match[1]}
		}
	}
	return GitCall{}
}

// pushAfter reports whether request is the first of the two requests of a push. If so, it also returns the second.
func pushAfter(request Request) (Request, bool) {
	repo, asksForRefs := strings.CutSuffix(request.Path, "/info/refs")
	push := Request{Host: request.Host, Method: http.MethodPost, Path: repo + "/git-receive-pack"}
	return push, asksForRefs && request.Query == "service=git-receive-pack"
}

// trimGitSuffix removes a final slash and ".git" from a repository's path, so "/me/repo.git/" becomes "/me/repo".
func trimGitSuffix(path string) string {
	if path == "/" {
		return path
	}
	return strings.TrimSuffix(strings.TrimSuffix(path, "/"), ".git")
}
