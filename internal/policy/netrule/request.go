package netrule

import (
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// This file has the request rules, which allow only some HTTP requests to a name.

const (
	// anyMethod stands for every method in a rule, and also allows an upgrade, as to WebSocket.
	anyMethod = "*"
	// gitFetchMethod stands in a rule for the requests with which git clones or fetches a repository.
	gitFetchMethod = "GIT-FETCH"
	// maxRuleLength bounds the text of a request rule.
	maxRuleLength = 1000
)

// A Request is what the policy needs to know about an HTTP request.
type Request struct {
	// Host is the name that the guest has connected to.
	Host   string
	Method string
	// Path and Query are escaped, as the guest sent them.
	Path, Query string
	Header      http.Header
}

// overrideHeaders make some servers use another method or path than the request's own.
var overrideHeaders = []string{
	"X-Http-Method-Override", "X-Http-Method", "X-Method-Override", "X-Original-Url", "X-Rewrite-Url",
}

// overrideParameter matches the query parameter "_method", which makes some servers use another method than the
// request's own. It also matches the other spellings that PHP reads as "_method".
var overrideParameter = lazy.Regexp(`(?i)^ *[_.\[]method(\x00|$)`)

// CheckOverrides returns an error if the request asks the server to use another method or path than its own.
func (r Request) CheckOverrides() error {
	for name := range r.Header {
		// Servers in the style of CGI do not tell "_" from "-".
		if slices.Contains(overrideHeaders, http.CanonicalHeaderKey(strings.ReplaceAll(name, "_", "-"))) {
			return errors.New("it has the header " + name)
		}
	}
	// Some servers end a parameter at ";" too.
	for parameter := range strings.FieldsFuncSeq(r.Query, func(r rune) bool { return r == '&' || r == ';' }) {
		escapedName, _, _ := strings.Cut(parameter, "=")
		if name, _ := url.QueryUnescape(escapedName); overrideParameter().MatchString(name) {
			return errors.New("it has the parameter _method")
		}
	}
	return nil
}

// Upgrades reports whether the request asks to switch to another protocol, whose messages no rule could judge.
func (r Request) Upgrades() bool { return r.Header.Get("Upgrade") != "" }

// A RequestMatcher is the part of a [Rule] that says which HTTP requests the rule allows.
type RequestMatcher struct {
	// methods is sorted and never empty. If it has anyMethod or gitFetchMethod, that is its only element.
	methods []string
	path    pathPattern
}

// IsRequestRule reports whether the rule allows only some HTTP requests.
func (r Rule) IsRequestRule() bool { return r.Requests != nil }

// requestRulePattern matches a rule that starts with a list of methods, and splits it from the rest.
var requestRulePattern = lazy.Regexp(`^((?:[A-Za-z*-]+\s*,\s*)*[A-Za-z*-]+)\s+(\S+)$`)

var (
	httpMethods = []string{
		http.MethodGet, http.MethodHead, http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete,
		http.MethodOptions,
	}
	knownMethods = slices.Concat(httpMethods, []string{gitFetchMethod, anyMethod})
)

// parseRequestRule reads a rule such as "GET https://example.com/docs/**", which has been split after its methods.
func parseRequestRule(methodList, location string) (Rule, error) {
	if len(location) > maxRuleLength {
		return Rule{}, parseErrorf("A rule can have at most %d characters.", maxRuleLength)
	}
	methods, err := parseMethods(methodList)
	if err != nil {
		return Rule{}, err
	}

	scheme, rest, hasScheme := strings.Cut(location, "://")
	if !hasScheme {
		scheme, rest = "", location
	}
	server, path, hasPath := strings.Cut(rest, "/")
	rule, err := parseServer(strings.ToLower(scheme), server)
	if err != nil {
		return Rule{}, err
	}

	path = "/" + path
	if !hasPath {
		path = anyPath
	}
	isGit := methods[0] == gitFetchMethod
	if isGit {
		path = trimGitSuffix(path)
	}
	pattern, err := parsePathPattern(path, isGit)
	if err != nil {
		return Rule{}, err
	}
	// The path can still end in ".git" or a slash, if it was written as "/repo.git.git" or "/repo.git/." for example.
	if isGit && trimGitSuffix(pattern.text) != pattern.text {
		return Rule{}, ParseError(`End the path after the repository's name, as in "github.com/me/repo".`)
	}
	rule.Requests = &RequestMatcher{methods: methods, path: pattern}
	return rule, nil
}

func parseMethods(list string) ([]string, error) {
	var methods []string
	for method := range strings.SplitSeq(strings.ToUpper(list), ",") {
		method = strings.TrimSpace(method)
		if !slices.Contains(knownMethods, method) {
			return nil, parseErrorf("Give one destination per string. To allow only some requests, start with methods "+
				`from %s, as in "GET,POST https://example.com/v1/**".`, strings.Join(knownMethods, ", "))
		}
		methods = append(methods, method)
	}
	slices.Sort(methods)
	methods = slices.Compact(methods)

	if len(methods) > 1 && (slices.Contains(methods, gitFetchMethod) || slices.Contains(methods, anyMethod)) {
		return nil, parseErrorf("%s and %q cannot be listed with other methods. Write two rules.",
			gitFetchMethod, anyMethod)
	}
	return methods, nil
}

// webSchemePorts maps each scheme that a request rule may have to its ports.
var webSchemePorts = map[string]Ports{"": defaultPorts, "http": {80, 80}, "https": {443, 443}}

// parseServer reads the name and the ports of a request rule.
func parseServer(scheme, server string) (Rule, error) {
	ports, isWeb := webSchemePorts[scheme]
	if !isWeb || strings.Contains(server, "@") {
		return Rule{}, ParseError(`After the methods, give an http or https URL with no user name, ` +
			`as in "GET https://example.com/docs/**".`)
	}
	rule, err := parseHostRule(server)
	if err != nil {
		return Rule{}, err
	}
	if rule.Name == "" || rule.NamesHost() {
		return Rule{}, ParseError("A rule with a method needs a server's name, and not an address or the host.")
	}
	if rule.Ports == defaultPorts {
		rule.Ports = ports
	}
	return rule, nil
}

// format returns the canonical spelling of a request rule for a name and its ports.
func (r *RequestMatcher) format(name string, ports Ports) string {
	server := Rule{Name: name, Ports: ports}.String()
	// If the ports are those of a scheme, write "https://example.com" rather than "example.com:443".
	for scheme, schemePorts := range webSchemePorts {
		if scheme != "" && schemePorts == ports {
			server = scheme + "://" + name
		}
	}
	return strings.Join(r.methods, ",") + " " + server + r.path.text
}

func (r *RequestMatcher) allowsMethod(request Request) bool {
	switch {
	case r.methods[0] == anyMethod:
		return true
	case request.Upgrades():
		return false
	case request.Method == http.MethodHead && slices.Contains(r.methods, http.MethodGet):
		return true
	}
	// gitFetchMethod exists only in rules, so a request that literally has that method matches nothing.
	return slices.Contains(r.methods, request.Method) && request.Method != gitFetchMethod
}

// Match reports whether the rule matches a request, whose normalized path is path.
func (r *RequestMatcher) Match(request Request, path Path) bool {
	if r.methods[0] != gitFetchMethod {
		return r.allowsMethod(request) && r.path.matches(path)
	}
	call := ClassifyGit(request, path)
	return call.fetches() && r.path.matches(Path{Strict: call.Repo, Loose: call.Repo})
}

// RequestRules returns the request rules that limit a connection to a name and a port. It returns nil if the policy
// does not look at that connection's requests, because a rule opens the whole server.
func (p Policy) RequestRules(name string, port uint16) []Rule {
	// If allow_private has rules for the name and port, the rules in allow are ignored. A rule in allow needs no approval,
	// so it must not widen what the user has approved.
	rules := rulesFor(p.Private, name, port)
	if len(rules) == 0 && p.Allowlist {
		rules = rulesFor(p.Allow, name, port)
	}
	opensWholeServer := func(r Rule) bool { return !r.IsRequestRule() }
	if slices.ContainsFunc(rules, opensWholeServer) {
		return nil
	}
	return rules
}

// A RequestVerdict says whether the guest may send a request.
type RequestVerdict struct {
	Verdict
	// Path is the escaped path to send to the server, if the request is allowed.
	Path string
}

// DecideRequest returns the verdict on a request. rules is a result of [Policy.RequestRules] that is not empty.
func DecideRequest(rules []Rule, request Request) RequestVerdict {
	if err := request.CheckOverrides(); err != nil {
		return RequestVerdict{Verdict: Verdict{Reason: "the request is ambiguous: " + err.Error()}}
	}
	// A push takes two requests, and git prints the reason for a refusal only if the first request is refused. So if the
	// rules would refuse the second request, refuse the first one already.
	if push, ok := pushAfter(request); ok && !DecideRequest(rules, push).Allowed {
		return RequestVerdict{Verdict: Verdict{Reason: "no rule allows a push to it", Setting: AllowSetting}}
	}
	// If a rule allows every path, it does not matter how the server reads the path, so the path is sent unchanged.
	for _, rule := range rules {
		if rule.Requests.path.text == anyPath && rule.Requests.allowsMethod(request) {
			return RequestVerdict{Verdict: allowedBy(rule), Path: request.Path}
		}
	}

	path, err := NormalizePath(request.Path)
	if err != nil {
		return RequestVerdict{Verdict: Verdict{Reason: "the path is ambiguous: " + err.Error()}}
	}
	for _, rule := range rules {
		if rule.Requests.Match(request, path) {
			return RequestVerdict{Verdict: allowedBy(rule), Path: path.Escaped}
		}
	}
	return RequestVerdict{Verdict: Verdict{Reason: "no rule allows this request", Setting: AllowSetting}}
}

func allowedBy(rule Rule) Verdict {
	reason := "by " + rule.String()
	if rule.Preset != "" {
		reason = "by " + rule.Preset + ": " + rule.String()
	}
	return Verdict{Allowed: true, Reason: reason}
}

// plainPath matches the paths that are suggested to the user in a rule. The guest chooses the path, so a suggested path
// must have no wildcard, and nothing that a shell or HCL would evaluate.
var plainPath = lazy.Regexp(`^[\w/.@:+~=,-]*$`)

// RuleFor returns the text of a narrow rule that allows a request to a port, or "" if there is no such rule. For a git
// fetch, the rule covers all the requests of that fetch.
func RuleFor(request Request, port uint16) string {
	path, err := NormalizePath(request.Path)
	if err != nil || !plainPath().MatchString(path.Loose) {
		return ""
	}

	method := request.Method
	pattern := path.Escaped
	call := ClassifyGit(request, path)
	switch {
	case request.Upgrades():
		method = anyMethod
	case call.fetches():
		method = gitFetchMethod
		pattern = call.Repo
	case call.Kind != NotGit: // A push or an upload takes several requests below the repository's path.
		method = "GET,POST"
		pattern = call.RepoAsRequested + anyPath
	case !slices.Contains(httpMethods, method):
		return ""
	}

	server := Rule{Name: request.Host, Ports: Ports{First: port, Last: port}}
	rule, err := Parse(method + " " + server.String() + pattern)
	if err != nil {
		return ""
	}
	return rule.String()
}
