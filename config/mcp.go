package config

import (
	"fmt"
	"net/url"
	"os"
	"slices"
	"strings"

	"github.com/zclconf/go-cty/cty"
	"golang.org/x/net/http/httpguts"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
)

// An MCPServer is a server of the Model Context Protocol that every agent gets. It has either a Command or a URL.
type MCPServer struct {
	// Name is the label of the mcp block.
	Name string `json:"name"`
	// Command holds the arguments that start the server in the guest.
	Command []string `json:"command,omitempty"`
	// URL is the address at which the guest reaches the server over HTTP.
	URL string `json:"url,omitempty"`
	// Headers are sent to URL. In a value, $NAME stands for the secret NAME. The guest sends a placeholder, which the host
	// replaces with the secret's value.
	Headers map[string]string `json:"headers,omitempty"`
}

// OwnMCPServer is the name of the MCP server through which a task asks the user a question.
const OwnMCPServer = "vivarium"

func decodeMCPServer(b *block) MCPServer {
	defer b.finish()

	server := MCPServer{
		Name:    b.name,
		Command: b.command("command", `["npx", "my-server"]`),
		URL:     parsed(b, "url", "", `"https://mcp.example.com/mcp"`, parseMCPURL),
	}
	for _, item := range b.items("headers", cty.Map(cty.String), `{ Authorization = "Bearer $TOKEN" }`) {
		if !httpguts.ValidHeaderFieldName(item.key) || !httpguts.ValidHeaderFieldValue(item.value) {
			b.add(item.at, "Invalid header", `Use letters, digits and "-" in its name, and one line as its value.`)
			continue
		}
		if server.Headers == nil {
			server.Headers = map[string]string{}
		}
		server.Headers[item.key] = item.value
	}

	switch {
	case strings.EqualFold(b.name, OwnMCPServer):
		b.add(b.at, "Name is taken", "vivarium's own MCP server has this name. Choose another.")
	case b.isSet("command") == b.isSet("url"):
		b.add(b.at, "MCP server needs a command or a URL", `Give exactly one of "command" and "url".`)
	case b.isSet("command") && b.isSet("headers"):
		b.add(b.attribute("headers").NameRange, `"headers" needs "url"`,
			"A command gets the sandbox's variables and secrets in its environment. Remove this.")
	}
	return server
}

func parseMCPURL(written string) (address, complaint string) {
	u, err := url.Parse(strings.TrimSpace(written))
	if err != nil || (u.Scheme != "https" && u.Scheme != "http") || u.Hostname() == "" {
		return "", `Give an http or https address, such as "https://mcp.example.com/mcp".`
	}
	if u.User != nil {
		return "", `Take the credential out of it. Declare a secret, and name that secret in "headers".`
	}
	return u.String(), ""
}

// HeadersWith returns the server's headers, with each $NAME replaced by what valueOf returns, and each $$ by $.
func (m MCPServer) HeadersWith(valueOf func(secretName string) string) map[string]string {
	expand := func(name string) string {
		if name == "$" {
			return "$"
		}
		return valueOf(name)
	}
	headers := map[string]string{}
	for name, value := range m.Headers {
		headers[name] = os.Expand(value, expand)
	}
	return headers
}

// mcpProblems returns a problem for each $NAME in an MCP server's headers, unless NAME is a secret that has the server
// among its hosts.
func (s *Sandbox) mcpProblems() []Problem {
	var problems []Problem
	for _, server := range s.MCPServers {
		address, err := url.Parse(server.URL)
		if err != nil || server.URL == "" {
			continue
		}
		// HeadersWith is called only to visit each $NAME. Its result is not needed.
		server.HeadersWith(func(name string) string {
			if !s.sendsSecretTo(name, address.Hostname()) {
				problems = append(problems, Problem{
					Setting: "mcp." + server.Name + ".headers",
					Summary: "Header names no secret for this server",
					Detail:  fmt.Sprintf(`Declare secret %q, with %q in its "hosts".`, name, address.Hostname()),
				})
			}
			return ""
		})
	}
	return problems
}

// sendsSecretTo reports whether the named secret has a server among its hosts, on any port.
func (s *Sandbox) sendsSecretTo(secretName, server string) bool {
	matches := func(host string) bool {
		rule, err := netrule.Parse(host)
		return err == nil && rule.HasName(strings.ToLower(server))
	}
	return slices.ContainsFunc(s.Secrets, func(secret Secret) bool {
		return secret.Name == secretName && slices.ContainsFunc(secret.Hosts, matches)
	})
}
