package cli

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"net/url"
	"os"
	"strings"
	"unicode"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/control/overview"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/desktop"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostport"
	"github.com/vivarium-sandbox/vivarium/internal/ui/httpserver"
	"github.com/vivarium-sandbox/vivarium/internal/ui/web"
)

const uiTokenVariable = "VIVARIUM_UI_TOKEN"

var uiCommand = command{
	name:    "ui",
	summary: "Open a dashboard of all your sandboxes and tasks in the browser",
	details: "ui serves the dashboard on loopback, and prints its address with a login token. " +
		"It runs until you stop it, and stopping it disturbs no sandbox.\n" +
		"The token is random, unless " + uiTokenVariable + " sets it.",
	examples: []string{
		"vivarium ui",
		"vivarium ui --listen 4970 --no-open",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		address := listenFlag(flags)
		noOpen := flags.Bool("no-open", false, "only print the address, and open no browser")
		c.fileFlag(flags)
		return func(ctx context.Context, _ []string) error { return c.serveDashboard(ctx, *address, !*noOpen) }
	},
}

var serveCommand = command{
	name:    "serve",
	summary: "Serve the HTTP API and the dashboard, and optionally E2B's SDKs",
	details: "The API is under /api/v1, and /api/v1/openapi.json describes it. Send the token as " +
		"`Authorization: Bearer TOKEN`. The token is random, unless " + uiTokenVariable + " sets it.\n" +
		"With --e2b, programs that use E2B's SDKs get fresh sandboxes of this project. " +
		"serve then prints the variables that those programs need.",
	examples: []string{
		"vivarium serve --listen 4970",
		"vivarium serve --e2b --listen 127.0.0.1:4980",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		address := listenFlag(flags)
		flags.Bool("no-open", false, "has no effect, since serve never opens a browser")
		servesE2B := flags.Bool("e2b", false, "also serve the protocols of E2B's SDKs")
		maxMemory := flags.String("max-memory", "", "with --e2b, give all sandboxes together at most `SIZE` of memory")
		c.bootFlags(flags)
		return func(ctx context.Context, _ []string) error {
			if *servesE2B {
				return c.serveE2B(ctx, *address, *maxMemory)
			}
			const openBrowser = false
			return c.serveDashboard(ctx, *address, openBrowser)
		}
	},
}

func listenFlag(flags *pflag.FlagSet) *string {
	return flags.String("listen", "", "listen on `ADDRESS`, such as 4970 or 127.0.0.1:4970, instead of any free port")
}

// A dashboard is the web server with its open listener. It answers no requests until it is passed to
// [httpserver.Serve].
type dashboard struct {
	server   *web.Server
	listener net.Listener
	token    string
}

// openDashboard listens on an address, or on any free port if address is "". The caller must close the listener.
func (c *cli) openDashboard(ctx context.Context, address string) (dashboard, error) {
	token, err := takeToken(uiTokenVariable, rand.Text())
	if err != nil {
		return dashboard{}, err
	}
	server, err := web.NewServer(overview.New(c.declaredDirs(ctx)), token)
	if err != nil {
		return dashboard{}, err
	}
	listener, err := hostport.Listen(cmp.Or(address, "0"))
	if err != nil {
		return dashboard{}, err
	}
	return dashboard{server: server, listener: listener, token: token}, nil
}

// loginURL returns the address that signs a browser in with a token or a ticket.
func (d dashboard) loginURL(token string) string {
	return fmt.Sprintf("http://%s/?token=%s", d.listener.Addr(), url.QueryEscape(token))
}

func (c *cli) serveDashboard(ctx context.Context, address string, openBrowser bool) error {
	d, err := c.openDashboard(ctx, address)
	if err != nil {
		return err
	}
	defer d.listener.Close()

	fmt.Println(d.loginURL(d.token))
	progress("Whoever has this address can act as you. Ctrl-C ends the server, and leaves the sandboxes running.")
	if openBrowser {
		go func() {
			// Other users can read the browser's command line, so it gets a single-use ticket and not the token.
			if err := desktop.OpenBrowser(d.loginURL(d.server.NewTicket())); err != nil {
				progressf("Open the address yourself, since no browser could be started: %v", err)
			}
		}()
	}
	return httpserver.Serve(ctx, d.listener, d.server)
}

// takeToken returns the token in an environment variable, or fallback if the variable is empty. It unsets the variable,
// so that the server's child processes do not inherit the token and cannot pass it on to a guest.
func takeToken(variable, fallback string) (string, error) {
	token := strings.TrimSpace(os.Getenv(variable))
	if strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r >= unicode.MaxASCII }) {
		err := fmt.Errorf("%s has a character that an HTTP header cannot carry", variable)
		return "", hint.Wrap(err, "use only ASCII letters, digits and punctuation")
	}
	return cmp.Or(token, fallback), os.Unsetenv(variable)
}

// declaredDirs returns the sandboxes of the current project, or nil if there is no valid project here.
func (c *cli) declaredDirs(ctx context.Context) []state.Dir {
	_, dirs, err := c.stateDirs(ctx)
	if err != nil && c.file != "" { // The dashboard needs no project, so warn only if --file has named one.
		progressf("warning: %v", err)
	}
	return dirs
}
