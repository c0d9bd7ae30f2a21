package cli

import (
	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/project"
)

var rejectCommand = command{
	name: "reject", args: "PATH...", summary: "Drop held files",
	details:  "The guest then sees the host's again. A folder stands for all that is held in it.",
	examples: []string{"vivarium reject .git/hooks", "vivarium reject --all"},
	define: func(c *cli, flags *pflag.FlagSet) action {
		return c.settle(flags, "rejected", func(w project.Waiting, all bool) error {
			if all {
				w.Commits = nil
			}
			return w.Reject()
		})
	},
}
