package pathrule

import (
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

var (
	// webUserinfo matches the user and password of an HTTP or FTP URL, where a token often takes the place of the user.
	webUserinfo = lazy.Regexp(`(?i)\b((?:https?|ftps?)://)[^/\s]*@`)
	// urlPassword matches only the password of any other URL. The user name stays, because a URL such as
	// ssh://git@github.com needs it.
	urlPassword = lazy.Regexp(`(?i)\b([a-z][a-z0-9+.-]*://[^/\s:@]*):[^/\s]*@`)
	// secretSetting matches a setting whose value may be a credential. CI systems put their token in an extra header,
	// and people put theirs in a credential helper.
	secretSetting = lazy.Regexp(
		`(?i)^(\s*(?:\[[^\]]*\]\s*)?(?:extraheader|helper|password|smtppass|[a-z-]*token)\s*=)[^\r\n]*`)
)

// Redact removes the credentials from a git configuration, line by line.
func Redact(config string) string {
	var out strings.Builder
	for line := range strings.Lines(config) {
		line = webUserinfo().ReplaceAllString(line, "$1")
		line = urlPassword().ReplaceAllString(line, "$1@")
		line = secretSetting().ReplaceAllString(line, "$1")
		out.WriteString(line)
	}
	return out.String()
}

// A lineKey identifies a line of a redacted git configuration by its text and by the header of its section.
type lineKey struct{ section, line string }

// next returns the key of line, given the key k of the line before it.
func (k lineKey) next(line string) lineKey {
	k.line = strings.TrimSpace(line)
	if strings.HasPrefix(k.line, "[") {
		k.section = k.line
	}
	return k
}

// Unredact puts the credentials of original back into edited, which is a version of Redact(original) that the guest has
// edited. It restores only the lines that are unchanged and still in the same section.
func Unredact(edited, original string) string {
	// Several lines may look the same once they are redacted, so each key has a queue of original lines.
	originals := map[lineKey][]string{}
	var key lineKey
	for line := range strings.Lines(original) {
		key = key.next(Redact(line))
		originals[key] = append(originals[key], strings.TrimSuffix(line, "\n"))
	}

	var out strings.Builder
	key = lineKey{}
	for line := range strings.Lines(edited) {
		key = key.next(line)
		queue := originals[key]
		if len(queue) > 0 {
			originalLine := queue[0]
			originals[key] = queue[1:]
			hadCredential := Redact(originalLine) != originalLine
			if hadCredential {
				line = originalLine + "\n"
			}
		}
		out.WriteString(line)
	}
	return out.String()
}
