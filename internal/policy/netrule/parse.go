package netrule

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"unicode/utf8"

	"golang.org/x/net/idna"

	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// schemePorts maps each known URL scheme to its port. An empty port stands for the default ports, 80 and 443.
var schemePorts = map[string]string{
	"http":       "",
	"https":      "",
	"ws":         "",
	"wss":        "",
	"git+https":  "",
	"ssh":        "22",
	"git+ssh":    "22",
	"sftp":       "22",
	"git":        "9418",
	"postgres":   "5432",
	"postgresql": "5432",
	"mysql":      "3306",
	"redis":      "6379",
	"rediss":     "6379",
	"mongodb":    "27017",
}

// A ParseError says, in full sentences, how to fix a rule.
type ParseError string

func (e ParseError) Error() string { return string(e) }

func parseErrorf(format string, args ...any) error {
	return ParseError(fmt.Sprintf(format, args...))
}

// Parse reads a rule as people type it, which may be in the form of a URL. Any error is a [ParseError].
func Parse(text string) (Rule, error) {
	text = strings.TrimSpace(text)
	if IsPreset(text) {
		return Rule{}, ParseError("A preset can be used only in allow. Name the server itself here.")
	}
	if match := requestRulePattern().FindStringSubmatch(text); match != nil {
		methods, location := match[1], match[2]
		return parseRequestRule(methods, location)
	}
	return parseHostRule(text)
}

// parseHostRule reads a rule that has no HTTP methods, such as "example.com:8443", "ssh://example.com" or "10.0.0.0/8".
func parseHostRule(text string) (Rule, error) {
	rest := text

	// The scheme or a user name may imply a port.
	impliedPort := ""
	knownScheme := true
	scheme, afterScheme, isURL := strings.Cut(rest, "://")
	if isURL {
		rest = afterScheme
		impliedPort, knownScheme = schemePorts[strings.ToLower(scheme)]
	}
	user, afterUser, hasAt := strings.Cut(rest, "@")
	hasUser := hasAt && !strings.ContainsAny(user, `/?#\`) // An "@" in the path or the query does not end a user name.
	if hasUser {
		if strings.Contains(user, ":") {
			return Rule{}, ParseError("Leave the password out: this file is checked in.")
		}
		rest = afterUser
		if !isURL {
			impliedPort = schemePorts["ssh"] // The rule has the form git@github.com.
		}
	}

	target, port, hasPort := splitPort(strings.TrimSuffix(rest, "/"))
	if !hasPort {
		if !knownScheme {
			return Rule{}, parseErrorf(`The port of %q is not known. Give it, as in "example.com:1234".`, scheme)
		}
		port = impliedPort
	}

	rule, err := parseAddressOrName(target, hasPath(rest))
	if err != nil {
		return rule, err
	}
	if !hasPort && port == "" {
		return rule, nil // The rule has the default ports.
	}
	rule.Ports, err = parsePorts(port)
	return rule, err
}

// ParseAll reads entries that have already been validated, and expands the presets among them. It leaves out any entry
// that is invalid.
func ParseAll(list []string) []Rule {
	var rules []Rule
	for _, text := range list {
		if IsPreset(text) {
			for _, rule := range ParseAll(presets[text]) {
				rule.Preset = text
				rules = append(rules, rule)
			}
			continue
		}
		if rule, err := Parse(text); err == nil {
			rules = append(rules, rule)
		}
	}
	return rules
}

// hasPath reports whether a URL without its scheme has a query, a fragment, or a path other than "/".
func hasPath(text string) bool {
	i := strings.IndexAny(text, "/?#")
	return i >= 0 && text[i:] != "/"
}

// splitPort splits "target:port" or "[target]:port", and removes the brackets. An IPv6 address without brackets has no
// port.
func splitPort(text string) (target, port string, hasPort bool) {
	if bracketed, ok := strings.CutPrefix(text, "["); ok {
		inside, after, closed := strings.Cut(bracketed, "]")
		port, hasPort = strings.CutPrefix(after, ":")
		if closed && (hasPort || after == "") {
			return inside, port, hasPort
		}
	}

	if strings.Count(text, ":") != 1 {
		return text, "", false
	}
	return strings.Cut(text, ":")
}

// parseAddressOrName returns a rule, without ports, for an address, a range or a name. withPath says that the rule's
// text seems to have a path. That is also true of a range such as 10.0.0.0/24, so withPath is checked only for a name.
func parseAddressOrName(target string, withPath bool) (Rule, error) {
	prefix, err := parsePrefix(target)
	if err != nil {
		return Rule{}, err
	}
	if prefix.IsValid() {
		return Rule{Prefix: prefix}, nil
	}

	if withPath {
		return Rule{}, ParseError(`A rule with a path starts with its methods, as in "GET https://example.com/docs/**" ` +
			`or "GIT-FETCH https://github.com/me/repo". To open the whole host, leave the path out.`)
	}
	name, err := parseNamePattern(target)
	return Rule{Name: name}, err
}

// parsePrefix reads an address or a range of addresses. If text does not start with an address, parsePrefix returns the
// zero prefix and no error.
func parsePrefix(text string) (netip.Prefix, error) {
	addrText, _, isRange := strings.Cut(text, "/")
	addr, err := netip.ParseAddr(addrText)
	if err != nil {
		return netip.Prefix{}, nil
	}
	if addr.Zone() != "" {
		return netip.Prefix{}, ParseError(`Leave out the interface after "%".`)
	}

	addr = addr.Unmap()
	if !isRange {
		return netip.PrefixFrom(addr, addr.BitLen()), nil
	}

	prefix, err := netip.ParsePrefix(text)
	if err != nil || prefix.Addr().Is4In6() {
		return netip.Prefix{}, ParseError(`Write a range as "203.0.113.0/24", ` +
			`or with a port as "203.0.113.0/24:22" or "[2001:db8::/32]:22".`)
	}
	if prefix != prefix.Masked() {
		return netip.Prefix{}, parseErrorf("Its address is not the first of its range. "+
			"Write %q for the range, or %q for the one address.", prefix.Masked(), addr)
	}
	return prefix, nil
}

var (
	// idnaProfile converts names to ASCII. It is lenient, because names with an underscore exist even though they are
	// not valid host names.
	idnaProfile = idna.New(idna.MapForLookup(), idna.StrictDomainName(false), idna.CheckHyphens(false), idna.BidiRule())
	validName   = lazy.Regexp(`^([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}$`)
	// endsInNumber matches names such as "0x7f.1" and "2130706433", which some resolvers read as addresses.
	endsInNumber = lazy.Regexp(`(^|\.)([0-9]+|0x[0-9a-f]*)$`)
)

// CleanName returns a DNS name as rules spell it, and reports whether the name is valid.
func CleanName(name string) (string, bool) {
	const maxLength = 253

	name = strings.TrimSuffix(name, ".")
	// Check for non-ASCII characters first, because lower-casing turns some into ASCII: the Kelvin sign becomes "k".
	if strings.ContainsFunc(name, func(r rune) bool { return r > '~' }) {
		return name, false
	}

	name = strings.ToLower(name)
	return name, len(name) <= maxLength && validName().MatchString(name) && !endsInNumber().MatchString(name)
}

// parseNamePattern returns the canonical spelling of a DNS name that may start with a wildcard.
func parseNamePattern(text string) (string, error) {
	rest, hasWildcard := strings.CutPrefix(text, "*.")
	switch {
	case looksLikePort(text):
		return "", parseErrorf("A port needs a name before it. "+
			`For a service of this machine, put "host:%s" in allow_private.`, text)
	case text == "*":
		return "", ParseError("To allow every name, leave the list out.")
	case strings.HasPrefix(text, "."):
		return "", parseErrorf("Write %q for the name, %q for those below it, or both.", text[1:], "*"+text)
	case strings.Contains(rest, "*"):
		return "", ParseError(`A wildcard stands alone at the start, as in "*.example.com".`)
	}

	ascii, err := idnaProfile.ToASCII(rest)
	name, valid := CleanName(ascii)
	if err != nil || !valid || !utf8.ValidString(rest) { // ToASCII lets bytes that are not UTF-8 through.
		return "", ParseError("Give one name, address or range per string, " +
			`such as "github.com", "*.example.com:8443" or "203.0.113.0/24".`)
	}
	if hasWildcard {
		return "*." + name, nil
	}
	return name, nil
}

// looksLikePort reports whether text consists of one to five digits.
func looksLikePort(text string) bool {
	return text != "" && len(text) <= len("65535") && strings.Trim(text, "0123456789") == ""
}

// parsePorts reads a port, a range of ports, or "*".
func parsePorts(text string) (Ports, error) {
	if text == "*" {
		return allPorts, nil
	}

	firstText, lastText, isRange := strings.Cut(text, "-")
	if !isRange {
		lastText = firstText
	}
	first, firstErr := strconv.ParseUint(firstText, 10, 16)
	last, lastErr := strconv.ParseUint(lastText, 10, 16)
	if firstErr != nil || lastErr != nil || first == 0 || first > last {
		return Ports{}, ParseError(`After the colon, give a port from 1 to 65535, a range such as 8000-8100, or "*".`)
	}
	return Ports{First: uint16(first), Last: uint16(last)}, nil
}
