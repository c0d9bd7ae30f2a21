package gitpush

import (
	"bytes"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

var (
	zeroID = strings.Repeat("0", 40)
	someID = strings.Repeat("a", 40)
	limits = NewLimits("TOKEN", []string{"me/repo:vivarium/*", "me/*:refs/tags/v*"},
		[]string{"POST https://api.git.test/repos/me/repo/pulls", "* https://git.test/wide/**"})
)

func body(lines ...string) string {
	var text string
	for _, line := range lines {
		text += string(packet(line))
	}
	return text + flushPacket
}

func update(ref string) string { return zeroID + " " + someID + " " + ref }

func TestParseTarget(t *testing.T) {
	target, err := ParseTarget(" /me/repo.git:vivarium/* ")
	testenv.Must(t, err)
	testenv.Equal(t, target.String(), "me/repo:vivarium/*")
	for _, text := range []string{"", "me/repo", "me/repo:", ":main", "https://github.com/me/repo:main", "me/repo:a..b"} {
		_, err := ParseTarget(text)
		testenv.ErrorContains(t, err, `"me/repo:vivarium/*"`)
	}
}

func TestCheckRequest(t *testing.T) {
	const onlyTo, notListed = "may push only to", "allow_writes"
	for text, want := range map[string]string{
		"GET api.git.test/repos/you/repo":                              "",
		"GET git.test/you/repo.git/info/refs?service=git-upload-pack":  "",
		"GET git.test/ME/repo.git/info/refs?service=git-receive-pack":  "",
		"POST git.test/me/repo.git/git-receive-pack":                   "",
		"PUT git.test/me/repo.git/info/lfs/objects/abc":                "",
		"POST api.git.test/repos/me/repo/pulls":                        "",
		"GET git.test/you/repo.git/info/refs?service=git-receive-pack": onlyTo,
		"POST git.test/you/repo.git/git-receive-pack":                  onlyTo,
		"POST git.test/me/repo/../../you/repo/git-receive-pack":        onlyTo,
		"PUT git.test/you/repo.git/info/lfs/objects/abc":               onlyTo,
		"POST git.test/wide/repo/git-receive-pack?x":                   "not in the form",
		"POST git.test/me/repo/%2e%2e/git-receive-pack":                "ambiguous",
		"GET api.git.test/repos/me/repo?_method=DELETE":                "ambiguous",
		"PATCH api.git.test/repos/me/repo/git/refs/heads/main":         notListed,
		"POST api.git.test/graphql":                                    notListed,
		"POST git.test/repos/me/repo/pulls":                            notListed,
	} {
		method, rest, _ := strings.Cut(text, " ")
		host, rest, _ := strings.Cut(rest, "/")
		path, query, _ := strings.Cut("/"+rest, "?")
		header := http.Header{"Content-Type": {"application/x-git-receive-pack-request"}}
		request := netrule.Request{Host: host, Method: method, Path: path, Query: query, Header: header}
		_, err := limits.CheckRequest(request, 443)
		if (err == nil) != (want == "") || (err != nil && !strings.Contains(err.Error(), want)) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}

func TestCheckPush(t *testing.T) {
	good := update("refs/heads/vivarium/a/b")
	for _, test := range []struct{ repo, body, want string }{
		{"/me/repo", body("shallow "+someID, good+"\x00 report-status", update("refs/tags/v1")+"\n"), ""},
		{"/me/repo", body(), ""},
		{"/me/other", body(good), "may push only to"},
		{"/me/repo", body(good, update("refs/heads/main")), "may push only to"},
		{"/me/repo", body(someID + " " + zeroID + " refs/heads/vivarium/a"), "may not delete"},
		{"/me/repo", body(good + "\x00 push-options"), "push options"},
		{"/me/repo", body(good + "\x00 push-options=1"), "push options"},
		{"/me/repo", body("push-cert\x00 report-status"), "signed"},
		{"/me/repo", body(update("refs/heads/vivarium/../main")), "not in the form"},
		{"/me/repo", body(good + "\n" + update("refs/heads/main")), "not in the form"},
		{"/me/repo", "0001" + body(update("refs/heads/main")), "not in the form"},
		{"/me/repo", string(packet(good)), "not in the form"},
		{"/me/repo", strings.Repeat(string(packet(good)), 3000), "256 KiB"},
	} {
		push, err := ReadPush(strings.NewReader(test.body))
		if err == nil {
			err = limits.CheckPush(test.repo, push)
		}
		if test.want == "" {
			testenv.Must(t, err)
		} else {
			testenv.ErrorContains(t, err, test.want)
		}
	}
}

func TestCheckLFSBatch(t *testing.T) {
	request := netrule.Request{Host: "git.test", Method: "POST", Header: http.Header{}}
	request.Header.Set("Content-Type", "application/vnd.git-lfs+json")
	for repo, want := range map[string]bool{"/me/repo": false, "/you/repo": true} {
		request.Path = repo + ".git/info/lfs/objects/batch"
		if allowed, err := limits.CheckRequest(request, 443); allowed.MustDownload != want || err != nil {
			t.Errorf("%s: got %+v, %v", repo, allowed, err)
		}
	}
	testenv.Must(t, limits.CheckLFSBatch([]byte(`{"operation":"download","ref":{"name":"upload"}}`)))
	testenv.ErrorContains(t, limits.CheckLFSBatch([]byte(`{"operation":"download","Operation":"upload"}`)), "only to")
	testenv.ErrorContains(t, limits.CheckLFSBatch([]byte(`{"operation":"download",`)), "not in the form")
}

func FuzzReadPush(f *testing.F) {
	f.Add([]byte(body(update("refs/heads/a")+"\x00 report-status side-band-64k") + "PACK"))
	f.Add([]byte(body("shallow " + someID)))
	f.Fuzz(func(t *testing.T, sent []byte) {
		reader := bytes.NewReader(sent)
		push, err := ReadPush(reader)
		if err != nil {
			return
		}
		rest, _ := io.ReadAll(reader)
		if !bytes.Equal(append(push.Raw, rest...), sent) {
			t.Error("the server would not get the bytes that were judged")
		}
		if !bytes.HasSuffix(push.Rejection("no"), []byte(flushPacket)) {
			t.Error("the rejection does not end")
		}
	})
}
