package driver

import (
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// commandAgent drives an agent that is a command of the user's choice. Such an agent prints no events, and has no
// login or session that vivarium knows of.
var commandAgent = Driver{Plan: planCommand}

func planCommand(launch Launch) Plan {
	noAdjustment := func(proto.MCPServer, object) {}
	servers := object{"mcpServers": launch.mcpEntries(noAdjustment)}
	return Plan{
		Args: slices.Clone(launch.Agent.Command),
		env:  append(slices.Clip(launch.Env), "VIVARIUM_MODEL="+launch.Agent.Model, "VIVARIUM_MCP_CONFIG="+encode(servers)),
	}
}
