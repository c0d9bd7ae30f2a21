package hostinfo

import (
	"context"
	"os"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
)

// Locale returns the LANG and LC_ variables to pass to a guest, as sorted NAME=VALUE entries. It passes only the UTF-8
// locales that are installed on the host, because with any other locale, commands would fall back to ASCII. It leaves
// out C.UTF-8, which is the guest's default.
func Locale(ctx context.Context) []string {
	var entries []string
	for _, entry := range os.Environ() {
		name, value, _ := strings.Cut(entry, "=")
		if name != "LANG" && !strings.HasPrefix(name, "LC_") {
			continue
		}
		locale := normalizeLocale(value)
		if strings.Contains(locale, ".utf8") && locale != "c.utf8" {
			entries = append(entries, entry)
		}
	}
	if len(entries) == 0 {
		return nil
	}

	// If the locale command is missing, no locale counts as installed.
	listing, _ := hostcmd.Run(ctx, "/", "locale", "-a")
	installed := strings.Fields(normalizeLocale(listing))
	entries = slices.DeleteFunc(entries, func(entry string) bool {
		_, value, _ := strings.Cut(entry, "=")
		return !slices.Contains(installed, normalizeLocale(value))
	})
	slices.Sort(entries)
	return entries
}

// normalizeLocale gives the same spelling to equivalent locale names, such as en_US.UTF-8 and en_US.utf8.
func normalizeLocale(name string) string { return strings.ReplaceAll(strings.ToLower(name), "-", "") }
