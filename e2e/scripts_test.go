package e2e

import (
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// TestScripts runs testdata/scripts. In a script, `status N COMMAND...` runs a
// command that must end with that status.
func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir: "../testdata/scripts", UpdateScripts: *update, RequireExplicitExec: true,
		Setup: func(env *testscript.Env) error {
			env.Setenv("PATH", systemPath())
			env.Setenv("HOME", env.WorkDir+"/home")
			env.Setenv("LINUX", assets+"/bin")
			env.Setenv("PORTABLE", assets+"/portable")
			env.Setenv("REPOSITORY", repository)
			env.Setenv("ACTIONLINT", testenv.Binary("actionlint"))
			// No script may boot a guest. A command that tries to fails on this missing QEMU.
			env.Setenv("VIVARIUM_QEMU", "/no-qemu")
			env.Setenv("NPM_CONFIG_REGISTRY", "http://127.0.0.1:1") // Nor may it download an agent.
			env.Cd = env.WorkDir + "/project"
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){"status": testenv.ScriptStatus},
	})
}
