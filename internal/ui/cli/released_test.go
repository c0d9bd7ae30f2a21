package cli

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
	"github.com/vivarium-sandbox/vivarium/internal/ui/mcp"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
)

// These tests check that everything that scripts could use in the last release still exists. The files in
// testdata/released list it, one fact on each line. When you make a release, record its interface with:
//
//	go test ./internal/ui/cli -run TestReleased -update

var update = flag.Bool("update", false, "record today's commands, JSON keys and MCP tools as released")

const releasedDir = "../../../testdata/released"

// jsonResults has a value of the type that each command prints with --json, and that each MCP tool with a type of
// its own returns. `task log` prints an agent's transcript, whose format is not vivarium's.
var jsonResults = map[string]any{
	"apply":         view.Apply{},
	"audit":         audit.Event{},
	"diff":          view.Diff{},
	"doctor":        view.Doctor{},
	"forward":       view.Forward{},
	"net --pending": view.Pending{},
	"task compare":  view.TaskComparison{},
	"task land":     view.Landed{},
	"task pr":       view.PullRequest{},
	"gc":            view.GC{},
	"mcp exec":      mcp.ExecResult{},
	"mcp status":    mcp.StatusResult{},
	"mcp task_diff": mcp.DiffPage{},
	"mcp task_log":  mcp.LogResult{},
	"net":           view.Net{},
	"plan":          view.Plan{},
	"pull":          view.Pull{},
	"status":        view.Status{},
	"task add":      view.Task{},
	"task answer":   view.Task{},
	"task continue": view.Task{},
	"task list":     view.TaskList{},
	"task log":      struct{}{},
	"task retry":    view.Task{},
	"task run":      view.TaskDetails{},
	"task show":     view.TaskDetails{},
	"task wait":     view.TaskList{},
	"checkpoint":    view.Checkpoint{},
	"history":       view.History{},
	"redo":          view.Undo{},
	"undo":          view.Undo{},
	"usage":         view.Usage{},
	"validate":      view.Validate{},
	"version":       view.Version{},
}

// everyCommand includes the hidden commands and the subcommands.
func everyCommand() []command {
	all := slices.Concat(visibleCommands(), hiddenCommands())
	for i := 0; i < len(all); i++ {
		all = append(all, all[i].subcommands...)
	}
	return all
}

func TestReleasedCommandsAndFlagsStillExist(t *testing.T) {
	var lines []string
	for _, cmd := range everyCommand() {
		lines = append(lines, cmd.name)
		flags, _ := new(cli).flagsOf(cmd)
		flags.VisitAll(func(f *pflag.Flag) {
			lines = append(lines, fmt.Sprintf("%s: --%s %s", cmd.name, f.Name, f.Value.Type()))
			if f.Shorthand != "" {
				lines = append(lines, fmt.Sprintf("%s: -%s means --%s", cmd.name, f.Shorthand, f.Name))
			}
		})
	}
	checkReleased(t, "commands.txt", lines)
}

func TestReleasedJSONKeysStillExist(t *testing.T) {
	for _, cmd := range everyCommand() {
		flags, _ := new(cli).flagsOf(cmd)
		if flags.Lookup("json") != nil && jsonResults[cmd.name] == nil {
			t.Errorf("%s has --json, so add the type of its result to jsonResults", cmd.name)
		}
	}

	var lines []string
	for name, result := range jsonResults {
		for _, key := range jsonKeys(reflect.TypeOf(result)) {
			lines = append(lines, name+": "+key)
		}
	}
	checkReleased(t, "json.txt", lines)
}

func TestReleasedMCPToolsStillExist(t *testing.T) {
	var lines []string
	for _, tool := range listTools(t) {
		lines = append(lines, tool.Name)
		schema := tool.InputSchema.(map[string]any)
		required, _ := schema["required"].([]any)
		for key, property := range schema["properties"].(map[string]any) {
			lines = append(lines, fmt.Sprintf("%s: %s %v", tool.Name, key, property.(map[string]any)["type"]))
			if !slices.Contains(required, any(key)) {
				lines = append(lines, fmt.Sprintf("%s: %s is optional", tool.Name, key))
			}
		}
	}
	checkReleased(t, "mcp.txt", lines)
}

// listTools asks the MCP server for its tools, as a client does.
func listTools(t *testing.T) []*sdk.Tool {
	server := mcp.NewServer(&project.Project{}, "test")
	serverEnd, clientEnd := sdk.NewInMemoryTransports()
	go func() { _ = server.Serve(t.Context(), serverEnd) }()

	session, err := sdk.NewClient(&sdk.Implementation{Name: "test"}, nil).Connect(t.Context(), clientEnd, nil)
	testenv.Must(t, err)
	defer session.Close()

	listed, err := session.ListTools(t.Context(), nil)
	testenv.Must(t, err)
	return listed.Tools
}

// checkReleased fails if the named file has a line that is not among today's. With -update it rewrites the file.
func checkReleased(t *testing.T, name string, today []string) {
	t.Helper()
	path := filepath.Join(releasedDir, name)
	slices.Sort(today)
	if *update {
		testenv.Must(t, os.WriteFile(path, []byte(strings.Join(today, "\n")+"\n"), 0o666))
		return
	}

	released, err := os.ReadFile(path)
	testenv.Must(t, err)
	var missing strings.Builder
	for line := range strings.Lines(string(released)) {
		if _, found := slices.BinarySearch(today, strings.TrimSuffix(line, "\n")); !found {
			missing.WriteString("  " + line)
		}
	}
	if missing.Len() > 0 {
		t.Errorf("these lines of testdata/released/%s were released, and are now gone or changed:\n%s"+
			"Users' scripts rely on them, so restore them. Use -update only when you make a release.",
			name, &missing)
	}
}
