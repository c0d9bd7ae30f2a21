// Package desktop shows notifications on the user's desktop.
package desktop

import (
	"context"
	"html"
	"os"
	"slices"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
)

// sessionVariables are set in a desktop session.
var sessionVariables = []string{"DBUS_SESSION_BUS_ADDRESS", "WAYLAND_DISPLAY", "DISPLAY"}

// Notify shows a notification with libnotify's notify-send. It does nothing if the process is not in a desktop session.
func Notify(ctx context.Context, title, body string) error {
	if !slices.ContainsFunc(sessionVariables, func(name string) bool { return os.Getenv(name) != "" }) {
		return nil
	}
	const timeout = 10 * time.Second
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()

	// A notification's body is markup, and its title is plain text.
	_, err := hostcmd.Run(ctx, "/", "notify-send", "--app-name=vivarium", "--", title, html.EscapeString(body))
	return err
}
