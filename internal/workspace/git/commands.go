package git

import (
	"os"
	"slices"
	"strings"
)

// This file finds the files that are named in git's configuration, and that the user's own git would therefore run.

// CommandKeys is a regular expression for the settings that give git a command to run automatically. Aliases do not
// match, since an alias runs only when the user types it.
const CommandKeys = `core\.(fsmonitor|sshcommand|gitproxy|askpass|pager|editor|alternaterefscommand)` +
	`|filter\..*\.(clean|smudge|process)` +
	`|diff\..*\.(textconv|command)|diff\.external` +
	`|merge\..*\.driver` +
	`|hook\..*\.command` +
	`|credential(\..*)?\.helper` +
	`|remote\..*\.(uploadpack|receivepack)` +
	`|gpg(\..*)?\.program|gpg\.ssh\.defaultkeycommand` +
	`|pager\..*` +
	`|sequence\.editor` +
	`|interactive\.difffilter` +
	`|trailer\..*\.(cmd|command)` +
	`|submodule\..*\.update` +
	`|gc\.recentobjectshook` +
	`|(diff|merge)tool\..*\.(cmd|path)` +
	`|lfs\.extension\..*\.(clean|smudge)|lfs\.customtransfer\..*\.path`

// commandWords splits a shell command into words without really parsing it. It errs on the side of too many words.
func commandWords(command string) []string {
	const separators = " \t\n'\"`;|&()<>="
	command = strings.TrimPrefix(command, "!") // in some settings, "!" marks a shell command
	words := strings.FieldsFunc(command, func(r rune) bool { return strings.ContainsRune(separators, r) })

	// A path may contain spaces, either in quotes or in a setting that no shell reads.
	// So each quoted string counts as a word too, and so does the whole command.
	for _, quote := range []string{`"`, `'`} {
		for i, part := range strings.Split(command, quote) {
			isQuoted := i%2 == 1
			if isQuoted {
				words = append(words, part)
			}
		}
	}
	return append(words, command)
}

// FilesOfCommand returns the paths of the files that a shell command names when it runs in dir.
// A file need not exist, as long as its name has a slash or a dot.
func FilesOfCommand(command, dir string) []string {
	home, _ := os.UserHomeDir() // without a home directory, a path that starts there names nothing
	expand := strings.NewReplacer(
		"$HOME/", home+"/",
		"${HOME}/", home+"/",
		"$PWD/", "./",
		"${PWD}/", "./",
		"$(git rev-parse --show-toplevel)/", "./",
	)

	var paths []string
	for i, word := range commandWords(expand.Replace(command)) {
		if strings.HasPrefix(word, "~/") {
			word = home + word[1:]
		}
		isLookedUpInPATH := i == 0 && !strings.Contains(word, "/")
		if isLookedUpInPATH || word == "" || strings.HasPrefix(word, "-") {
			continue
		}

		path := Join(dir, word)
		info, err := os.Stat(path)
		isFile := err == nil && !info.IsDir()
		looksLikePath := strings.ContainsAny(word, "/.") && !strings.Contains(word, " ")
		mayBecomeFile := err != nil && looksLikePath
		if isFile || mayBecomeFile {
			paths = append(paths, path)
		}
	}
	return paths
}

// LoadsFromTree reports whether a command runs an interpreter that loads more code from the working directory, as
// `python -m` and npx do. Protecting the files that such a command names is not enough, because the guest can change
// the other code that the command loads.
func LoadsFromTree(command string) bool {
	words := commandWords(command)
	isPython := slices.ContainsFunc(words, func(word string) bool { return strings.Contains(word, "python") })
	if isPython && slices.Contains(words, "-m") {
		return true
	}
	return slices.ContainsFunc(words, func(word string) bool {
		return word == "npx" || strings.Contains(word, "node_modules/") || strings.Contains(word, "venv/bin/")
	})
}
