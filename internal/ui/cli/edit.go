package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
)

var editCommand = command{
	name:    "edit",
	summary: "Open the guest's workspace in an editor",
	details: "edit uses $VISUAL or $EDITOR, or else looks for VS Code or Zed. VS Code and Zed run on the host and " +
		"connect over SSH. Any other editor runs in the guest.\n" +
		"An editor that connects over SSH places a lot of trust in the guest: see docs/living.md.",
	examples: []string{
		"vivarium edit",
		"vivarium edit --editor zed",
	},
	exitsWithGuestStatus: true,
	flagsComeFirst:       true,
	define: func(c *cli, flags *pflag.FlagSet) action {
		editor := flags.String("editor", "", "run `EDITOR` instead of the default")
		c.bootFlags(flags)
		return func(ctx context.Context, _ []string) error { return c.edit(ctx, *editor) }
	},
}

// The remote editors run on the host and connect to the guest over SSH.
var (
	vsCodeCommands = []string{"code", "code-insiders", "codium", "cursor"}
	zedCommands    = []string{"zed", "zeditor"}
	remoteEditors  = slices.Concat(vsCodeCommands, zedCommands)
)

func (c *cli) edit(ctx context.Context, editorFlag string) error {
	// A missing project is reported before a missing editor.
	if _, err := c.project(ctx); err != nil {
		return err
	}
	editor, err := chooseEditor(editorFlag)
	if err != nil {
		return err
	}

	binary := strings.Fields(editor)[0] // chooseEditor never returns a blank command line.
	runsInGuest := !slices.Contains(remoteEditors, filepath.Base(binary))
	if runsInGuest {
		return c.exec(ctx, guestOptions{}, []string{"sh", "-c", "exec " + editor + " ."})
	}

	_, dir, err := c.ensureRunning(ctx)
	if err != nil {
		return err
	}
	if err := checkSSHConfig(ctx, dir); err != nil {
		return err
	}
	_, err = hostcmd.Run(ctx, "/", binary, remoteEditorArgs(binary, sshHostName(dir), guestWorkspace(dir))...)
	return err
}

// chooseEditor returns the editor's command line, which is never blank.
func chooseEditor(editorFlag string) (string, error) {
	editor := strings.TrimSpace(cmp.Or(editorFlag, os.Getenv("VISUAL"), os.Getenv("EDITOR")))
	if editor != "" {
		return editor, nil
	}
	for _, name := range remoteEditors {
		if _, err := hostcmd.Find(name); err == nil {
			return name, nil
		}
	}
	return "", hint.Wrap(errors.New("found no editor"), "set EDITOR, or pass --editor")
}

// guestWorkspace returns the workspace's path in the guest, or the home directory if there is no workspace.
func guestWorkspace(dir state.Dir) string {
	applied, _ := dir.Applied()
	if applied == nil {
		return proto.HomeDir
	}
	for _, share := range applied.Shares {
		if share.Name == "" { // only the workspace has no name
			return share.Target
		}
	}
	return proto.HomeDir
}

func remoteEditorArgs(binary, host, path string) []string {
	if slices.Contains(zedCommands, filepath.Base(binary)) {
		location := url.URL{Scheme: "ssh", Host: host, Path: path}
		return []string{location.String()}
	}
	return []string{"--remote", "ssh-remote+" + host, path}
}

// checkSSHConfig asks ssh whether it knows the sandbox. vivarium never edits the user's SSH configuration itself.
func checkSSHConfig(ctx context.Context, dir state.Dir) error {
	settings, err := hostcmd.Run(ctx, "/", "ssh", "-G", sshHostName(dir))
	if err != nil {
		return err
	}
	if !strings.Contains(settings, proxyArguments(dir)) {
		return hint.Wrap(fmt.Errorf("ssh does not know %s as this sandbox", sshHostName(dir)),
			"put the output of `vivarium ssh-config` at the top of ~/.ssh/config")
	}
	return nil
}
