// Package desktop shows notifications and web pages on the user's desktop.
package desktop

import (
	"cmp"
	"context"
	"html"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
)

// sessionVariables are set in a desktop session.
var sessionVariables = []string{"DBUS_SESSION_BUS_ADDRESS", "WAYLAND_DISPLAY", "DISPLAY"}

// Notify shows a notification with libnotify's notify-send. It does nothing if the process is not in a desktop session.
func Notify(ctx context.Context, title, body string) error {
	inSession := slices.ContainsFunc(sessionVariables, func(name string) bool { return os.Getenv(name) != "" })
	if !inSession {
		return nil
	}
	const timeout = 10 * time.Second
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()

	// A notification's body is markup, and its title is plain text.
	_, err := hostcmd.Run(ctx, "/", "notify-send", "--app-name=vivarium", "--", title, html.EscapeString(body))
	return err
}

// OpenBrowser opens an address with the command that BROWSER names, or else with xdg-open. It returns when that command
// ends, which may be only when the user closes the browser. The browser outlives this process.
func OpenBrowser(address string) error {
	command, _, _ := strings.Cut(os.Getenv("BROWSER"), ":") // The variable may list several commands.
	cmd := exec.Command(cmp.Or(command, "xdg-open"), address)
	cmd.Dir = "/"
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	return cmd.Run()
}
