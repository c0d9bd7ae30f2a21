package driver

import (
	"maps"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/net/certs"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// This file lists the MCP servers that an agent gets, in the form that most agents share.

// An object is a JSON object.
type object = map[string]any

// mcpServers returns the sandbox's MCP servers, with placeholders for the secrets in their headers. A task also gets
// vivarium's own server, through which it asks questions.
func (l Launch) mcpServers() []proto.MCPServer {
	var servers []proto.MCPServer
	if l.Headless {
		servers = append(servers, proto.MCPServer{Name: config.OwnMCPServer, Command: []string{runner.AskCommand, "--mcp"}})
	}

	placeholder := func(name string) string { return secret.Placeholder(&l.Sandbox, name) }
	for _, declared := range l.Sandbox.MCPServers {
		headers := declared.HeadersWith(placeholder)
		server := proto.MCPServer{Name: declared.Name, Command: declared.Command, URL: declared.URL, Headers: headers}
		servers = append(servers, server)
	}
	return servers
}

// mcpEntries returns each server's entry in an "mcpServers" object, by the server's name. adjust adds to each entry
// what is particular to one agent.
func (l Launch) mcpEntries(adjust func(server proto.MCPServer, entry object)) object {
	entries := object{}
	for _, server := range l.mcpServers() {
		entry := object{"type": "http", "url": server.URL, "headers": server.Headers}
		if server.URL == "" { // A server without a URL always has a command.
			entry = object{"type": "stdio", "command": server.Command[0], "args": server.Command[1:]}
		}
		adjust(server, entry)
		entries[server.Name] = entry
	}
	return entries
}

// variablesOf returns the names of the environment variables that a server's command needs. Some agents give a server
// only the variables that its entry lists.
func (l Launch) variablesOf(server proto.MCPServer) []string {
	if server.Name == config.OwnMCPServer {
		return []string{proto.AskVariable}
	}
	names := slices.Concat(certs.Variables, slices.Collect(maps.Keys(l.Sandbox.Env)))
	for _, declared := range l.Sandbox.Secrets {
		names = append(names, declared.Name)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// referencesTo returns an "env" object that maps each name to "${NAME}". That makes an agent pass its own value of each
// variable on to the server.
func referencesTo(names []string) object {
	env := object{}
	for _, name := range names {
		env[name] = "${" + name + "}"
	}
	return env
}
