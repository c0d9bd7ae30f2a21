package egress

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"net/netip"
	"net/url"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/policy/gitpush"
	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
)

// This file makes two checks on each HTTP request of a flow. Request rules say which methods and paths the guest may
// request from a server. Limits come from a secret's git_push setting, and say where that secret may be used to push.

// authorizeRequest reports whether a request may be forwarded, and answers the request if not. The checks normalize the
// path, so authorizeRequest also updates r, to give the server exactly the path that was checked.
func (h *httpRelay) authorizeRequest(w http.ResponseWriter, r *http.Request) bool {
	request := netrule.Request{
		Host:   h.Name,
		Method: r.Method,
		Path:   r.URL.EscapedPath(),
		Query:  r.URL.RawQuery,
		Header: r.Header.Clone(),
	}
	verdict, hasRules := h.decideRequest(request)
	if !verdict.Allowed {
		h.refuse(w, r, request, verdict.Verdict)
		return false
	}
	request.Path = verdict.Path

	for _, limits := range h.limitsOn(r) {
		allowed, ok := h.applyLimits(w, r, request, limits)
		if !ok {
			return false
		}
		request.Path = allowed.Path
		if !hasRules { // No rule has given a reason for the ledger.
			verdict.Reason = "within the limits of " + limits.Secret
		}
	}

	wasChecked := verdict.Reason != "" // Without a reason, no rule or limit has applied.
	if wasChecked {
		h.recordRequest(h.Destination, request, verdict.Verdict)
	}
	r.URL.RawPath = request.Path
	r.URL.Path, _ = url.PathUnescape(request.Path) // The path comes from EscapedPath, so its escapes are well formed.
	return true
}

// decideRequest applies the flow's request rules, and reports whether there are any. If there are none, the request is
// allowed with no reason.
func (f *flow) decideRequest(request netrule.Request) (verdict netrule.RequestVerdict, hasRules bool) {
	// Stack.Update stores new settings, and then takes this lock to check f.upgrade again. So either the check below uses
	// the new settings, or Update finds the request in f.upgrade.
	f.mu.Lock()
	defer f.mu.Unlock()
	verdict = netrule.RequestVerdict{Verdict: netrule.Verdict{Allowed: true}, Path: request.Path}
	rules := f.settings.Load().Policy.RequestRules(f.Name, f.Port)
	if rules != nil {
		verdict = netrule.DecideRequest(rules, request)
	}
	if verdict.Allowed && request.Upgrades() {
		f.upgrade = &request
	}
	return verdict, rules != nil
}

// markUninspected notes that the flow's bytes are relayed without being read as requests, so that [Stack.Update] cuts
// the flow off if the name gets request rules. It returns false if the name has request rules already.
func (f *flow) markUninspected() (allowed bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	hasRules := f.settings.Load().Policy.RequestRules(f.Name, f.Port) != nil
	f.uninspected = !hasRules
	return !hasRules
}

// violatesRequestRules reports whether an open flow carries something that the current request rules would refuse. The
// caller holds the Stack's mutex.
func (f *flow) violatesRequestRules() bool {
	rules := f.settings.Load().Policy.RequestRules(f.Name, f.Port)
	if rules == nil {
		return false
	}
	if f.uninspected {
		return true
	}
	return f.upgrade != nil && !netrule.DecideRequest(rules, *f.upgrade).Allowed
}

// limitsOn returns the limits of the secrets that would be put into a request.
func (h *httpRelay) limitsOn(r *http.Request) []*gitpush.Limits {
	if !h.isTLS {
		return nil
	}
	return h.settings.Load().Swaps.For(h.Name, h.Port).LimitsOn(r.Header)
}

// applyLimits checks a request against the limits of one secret. If the request is refused, applyLimits answers it and
// returns false.
func (h *httpRelay) applyLimits(
	w http.ResponseWriter, r *http.Request, request netrule.Request, limits *gitpush.Limits,
) (gitpush.AllowedRequest, bool) {
	allowed, err := limits.CheckRequest(request, h.Port)
	if err != nil {
		h.refuse(w, r, request, netrule.Verdict{Reason: err.Error()})
		return allowed, false
	}
	if allowed.MustDownload { // This is a Git LFS request, and only its body says whether it downloads or uploads.
		const maxBatchSize = 1 << 20
		body, _ := io.ReadAll(io.LimitReader(r.Body, maxBatchSize)) // A body that is cut short is not valid JSON.
		r.Body = io.NopCloser(bytes.NewReader(body))
		if err := limits.CheckLFSBatch(body); err != nil {
			h.refuse(w, r, request, netrule.Verdict{Reason: err.Error()})
			return allowed, false
		}
	}
	if allowed.PushesTo == "" {
		return allowed, true
	}

	push, err := peekPush(r)
	if err != nil {
		h.refuse(w, r, request, netrule.Verdict{Reason: err.Error()})
		return allowed, false
	}
	if err := limits.CheckPush(allowed.PushesTo, push); err != nil {
		h.rejectPush(w, r, request, push, err)
		return allowed, false
	}
	return allowed, true
}

// peekPush reads the commands of a push, and leaves the request's body as it was.
func peekPush(r *http.Request) (gitpush.Push, error) {
	if len(r.Header.Values("Content-Encoding")) > 0 { // Git never compresses a push.
		return gitpush.Push{}, errors.New("the push is compressed")
	}
	push, err := gitpush.ReadPush(r.Body)
	if err != nil {
		return push, err
	}
	r.Body = struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(push.Raw), r.Body), r.Body}
	return push, nil
}

// rejectPush refuses a push in git's own protocol, because git does not print the body of a 403 at this step.
func (h *httpRelay) rejectPush(
	w http.ResponseWriter, r *http.Request, request netrule.Request, push gitpush.Push, reason error,
) {
	verdict := netrule.Verdict{Reason: reason.Error()}
	if !push.WantsReport() {
		h.refuse(w, r, request, verdict)
		return
	}
	h.recordRequest(h.Destination, request, verdict)
	_, _ = io.Copy(io.Discard, r.Body) // Git reads no response until it has sent its objects.
	w.Header().Set("Content-Type", "application/x-git-receive-pack-result")
	_, _ = w.Write(push.Rejection("vivarium: " + reason.Error()))
}

// refuse records that a request was refused, and tells the guest why.
func (h *httpRelay) refuse(w http.ResponseWriter, r *http.Request, request netrule.Request, verdict netrule.Verdict) {
	// For a private destination, do not suggest `vivarium net allow`. Only an approved change to allow_private can widen
	// its rules.
	var local []netip.Prefix // The host's own networks matter only for an address, and this destination is a name.
	if verdict.Setting != "" && h.settings.Load().Policy.Decide(h.Destination, local).Private {
		verdict.Setting = netrule.PrivateSetting
	}
	entry := h.recordRequest(h.Destination, request, verdict)

	rule := ""
	if entry.Setting == netrule.AllowSetting {
		rule = entry.Rule
	}
	discardSmallBody(w, r)
	forbid(w, entry.Subject(), verdict.Reason, rule)
}

// discardSmallBody reads and discards the body of an HTTP/2 request, up to a small size and for a short time. If a
// handler responds before the request has ended, net/http resets the stream, and some versions of curl then drop the
// response.
func discardSmallBody(w http.ResponseWriter, r *http.Request) {
	const maxSize, timeout = 1 << 20, 2 * time.Second
	if r.ProtoMajor != 2 {
		return
	}
	if err := http.NewResponseController(w).SetReadDeadline(time.Now().Add(timeout)); err != nil {
		return
	}
	_, _ = io.CopyN(io.Discard, r.Body, maxSize)
}
