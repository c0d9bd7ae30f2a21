package git

import (
	"cmp"
	"context"
	"os"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/host"
)

// Identity fills in what the sandbox leaves out from what git would use in
// the project. Without git, or without an identity, that is nothing.
func Identity(ctx context.Context, sandbox *config.Sandbox) config.Git {
	out, _ := host.Run(ctx, sandbox.Dir, "git", "config", "--null", "--get-regexp", `^user\.(name|email)$`)
	hosts := map[string]string{}
	for entry := range strings.SplitSeq(out, "\x00") {
		key, value, _ := strings.Cut(entry, "\n")
		hosts[key] = value
	}
	return config.Git{
		Name:  cmp.Or(sandbox.Git.Name, os.Getenv("GIT_AUTHOR_NAME"), hosts["user.name"]),
		Email: cmp.Or(sandbox.Git.Email, os.Getenv("GIT_AUTHOR_EMAIL"), hosts["user.email"]),
	}
}
