package cli

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

var fmtCommand = command{
	name:    "fmt",
	summary: "Format vivarium.hcl and vivarium.local.hcl",
	details: "fmt prints the name of each file that it changes.",
	examples: []string{
		"vivarium fmt",
		"vivarium fmt --check",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		c.fileFlag(flags)
		check := flags.Bool("check", false, "change nothing, and exit with 2 if a file would change")
		return func(context.Context, []string) error { return c.formatFiles(*check) }
	},
}

func (c *cli) formatFiles(checkOnly bool) error {
	mainPath, err := c.configPath()
	if err != nil {
		return err
	}

	differs := false
	for _, path := range withLocalFile(mainPath) {
		before, after, err := config.Format(path)
		if err != nil {
			return err
		}
		if bytes.Equal(before, after) {
			continue
		}
		if !checkOnly {
			if err := hostfs.Rewrite(path, after); err != nil {
				return err
			}
		}
		differs = true
		fmt.Println(termtext.Line(filepath.Base(path)))
	}

	if checkOnly && differs {
		return exitDifferences
	}
	return nil
}

// withLocalFile returns path, followed by the vivarium.local.hcl in the same directory if that file exists.
func withLocalFile(path string) []string {
	local := filepath.Join(filepath.Dir(path), config.LocalFileName)
	if _, err := os.Stat(local); err != nil || local == path {
		return []string{path}
	}
	return []string{path, local}
}
