package git

import (
	"cmp"
	"context"
	"os"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// This file reads the parts of the user's git configuration that a guest needs too.

const excludesKey = "core.excludesfile"

// UserSettings are the parts of the user's git configuration that matter to a guest.
type UserSettings struct {
	Identity config.Git
	// Ignores is the content of the user's global ignore file, whose patterns apply in every repository.
	Ignores string
	// LFS is true if the user has set up the Git LFS filter.
	LFS bool
	// LoadingFromTree has the settings whose command loads code from the working tree, as [LoadsFromTree] decides. It maps
	// each setting's key to the command.
	LoadingFromTree map[string]string
}

// ReadUserSettings reads the user's settings as git would see them in the sandbox's project directory.
func ReadUserSettings(ctx context.Context, sandbox *config.Sandbox) UserSettings {
	values := settingsAt(ctx, sandbox.Dir, `^(user\.(name|email)|core\.excludesfile|`+CommandKeys+`)$`)
	user := UserSettings{
		Identity:        identityOf(sandbox, values),
		LFS:             values["filter.lfs.clean"] != "" || values["filter.lfs.process"] != "",
		LoadingFromTree: map[string]string{},
	}
	for key, value := range values {
		isIdentity := strings.HasPrefix(key, "user.") // a name or an email is not a command
		if !isIdentity && LoadsFromTree(value) {
			user.LoadingFromTree[key] = value
		}
	}

	if _, ok := values[excludesKey]; ok {
		// Read the setting again outside the repository. If the repository's own value counted, a downloaded project could
		// name any of the user's files, and the guest would get a copy of that file.
		values = settingsAt(ctx, "/", `^core\.excludesfile$`)
	}
	if path := IgnoreFile(values[excludesKey]); path != "" {
		// Following symlinks is safe here: package scan protects the ignore file, so no guest can have replaced it with one.
		user.Ignores = hostfs.ReadHead(hostfs.Resolve(path))
	}
	return user
}

// Identity returns the name and email for the sandbox's commits. A field that the sandbox does not set gets the value
// that git would use in the project directory. The field stays empty if git is missing or has no such value.
func Identity(ctx context.Context, sandbox *config.Sandbox) config.Git {
	return identityOf(sandbox, settingsAt(ctx, sandbox.Dir, `^user\.(name|email)$`))
}

func identityOf(sandbox *config.Sandbox, values map[string]string) config.Git {
	return config.Git{
		Name:  cmp.Or(sandbox.Git.Name, os.Getenv("GIT_AUTHOR_NAME"), values["user.name"]),
		Email: cmp.Or(sandbox.Git.Email, os.Getenv("GIT_AUTHOR_EMAIL"), values["user.email"]),
	}
}

// IgnoreFile returns the path of the user's global ignore file, given the value of core.excludesFile, which may be "".
// It returns "" for a relative path, which names a different file in each working tree.
func IgnoreFile(path string) string {
	home, _ := os.UserHomeDir() // without a home directory, the file is simply not found
	if strings.HasPrefix(path, "~/") {
		path = home + path[1:]
	}
	if path == "" {
		path = cmp.Or(os.Getenv("XDG_CONFIG_HOME"), home+"/.config") + "/git/ignore"
	}
	if !strings.HasPrefix(path, "/") {
		return ""
	}
	return path
}

// settingsAt returns the settings whose keys match the regular expression keys, with the values that git would use in
// dir. If git is not installed, the map is empty.
func settingsAt(ctx context.Context, dir, keys string) map[string]string {
	repo, _ := Enclosing(hostfs.Resolve(dir)) // outside a repository, the user's and the system's settings still apply
	settings, _ := repo.Config(ctx, keys)

	values := map[string]string{}
	for _, setting := range settings {
		values[setting.Key] = setting.Value
	}
	return values
}
