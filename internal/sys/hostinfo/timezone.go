package hostinfo

import (
	"bytes"
	"cmp"
	"os"
	"path/filepath"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// A TimeZone is described either by a zone file or by a rule.
type TimeZone struct {
	// Name is the name of the zone, such as "Asia/Tokyo".
	Name string
	// Data is the content of the zone's file.
	Data []byte
	// Rule is a value of TZ that names no file, such as "JST-9".
	Rule string
}

// LocalTimeZone returns the time zone that TZ names, or the system's time zone if TZ is not set. A value that names no
// zone file, such as "JST-9", is returned as the Rule, with the name "UTC". An absolute path that leads to no zone file
// gives plain UTC.
func LocalTimeZone() TimeZone {
	value, isSet := os.LookupEnv("TZ")
	if !isSet {
		value = "/etc/localtime"
	}
	value = strings.TrimPrefix(value, ":")

	for _, path := range zoneFilePaths(value) {
		data, err := os.ReadFile(path)
		if err != nil || !bytes.HasPrefix(data, []byte("TZif")) {
			continue
		}
		_, name, _ := strings.Cut(hostfs.Resolve(path), "/zoneinfo/")
		return TimeZone{Name: cmp.Or(name, "Local"), Data: data}
	}

	if filepath.IsAbs(value) {
		return TimeZone{Name: "UTC"}
	}
	return TimeZone{Name: "UTC", Rule: value}
}

// zoneFilePaths returns the paths at which to look for the zone file that a value of TZ names.
func zoneFilePaths(value string) []string {
	if filepath.IsAbs(value) {
		return []string{value}
	}
	dir := cmp.Or(os.Getenv("TZDIR"), "/usr/share/zoneinfo")
	return []string{filepath.Join(dir, value), filepath.Join("/etc/zoneinfo", value)}
}
