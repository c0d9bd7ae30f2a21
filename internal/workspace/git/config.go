package git

import (
	"context"
	"slices"
	"strings"
)

// This file reads and writes git's configuration.

// A Setting is one entry of git's configuration.
type Setting struct {
	// File is the configuration file that has the entry. It is empty if the entry did not come from a file.
	File string
	// Key is "SECTION.NAME" or "SECTION.SUBSECTION.NAME", so it always has a dot.
	Key   string
	Value string
}

// Section returns the setting's key without its last part, such as "filter.lfs" for "filter.lfs.clean".
func (s Setting) Section() string { return s.Key[:strings.LastIndexByte(s.Key, '.')] }

// Config returns the settings whose keys match the regular expression keys. The options are passed to git config.
func (r Repo) Config(ctx context.Context, keys string, options ...string) ([]Setting, error) {
	args := slices.Concat([]string{"config", "-z", "--show-origin"}, options, []string{"--get-regexp", keys})
	out, err := r.Run(ctx, args...)
	if err != nil && !IsExitOne(err) { // status 1 means that no key matches
		return nil, err
	}

	var settings []Setting
	for pair := range slices.Chunk(SplitNUL(out), 2) { // git prints "ORIGIN" and then "KEY\nVALUE"
		origin, entry := pair[0], pair[len(pair)-1]
		key, value, hasValue := strings.Cut(entry, "\n")
		if !hasValue { // in git's configuration, a key without a value means true
			value = "true"
		}
		setting := Setting{Key: key, Value: value}
		if file, ok := strings.CutPrefix(origin, "file:"); ok {
			setting.File = file
		}
		settings = append(settings, setting)
	}
	return settings, nil
}

var configEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)

// FormatConfig returns the text of a configuration file that has the given settings.
func FormatConfig(settings ...Setting) string {
	var out strings.Builder
	var lastHeader string
	for _, s := range settings {
		name := s.Key[len(s.Section())+1:]
		header, subsection, hasSubsection := strings.Cut(s.Section(), ".")
		if hasSubsection {
			header += ` "` + configEscaper.Replace(subsection) + `"`
		}
		if header != lastHeader {
			out.WriteString("[" + header + "]\n")
		}
		lastHeader = header

		out.WriteString("\t" + name + ` = "` + configEscaper.Replace(s.Value) + "\"\n")
	}
	return out.String()
}
