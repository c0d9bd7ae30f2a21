package state

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

func TestLogsAreCapped(t *testing.T) {
	const lineLength = 1001
	dir := Dir{Root: t.TempDir()}
	log := dir.Log(ConsoleLog)
	for i := range 5000 {
		_, _ = fmt.Fprintf(log, "%01000d\n", i)
	}

	var kept strings.Builder
	testenv.Must(t, dir.ReadLog(t.Context(), ConsoleLog, true, &kept))
	size := kept.Len()
	if size < maxLogSize || size > 2*(maxLogSize+lineLength) || !strings.HasSuffix(kept.String(), "4999\n") {
		t.Errorf("%d bytes are kept, ending in %q", size, kept.String()[size-10:])
	}
}

// testdata/v1 is a state directory as version 1 of the format wrote it. It is never regenerated.
func TestOpensVersion1(t *testing.T) {
	stateHome := t.TempDir()
	t.Setenv("XDG_STATE_HOME", stateHome)
	testenv.Must(t, os.CopyFS(stateHome+"/vivarium", os.DirFS("testdata/v1")))

	dir, err := For("/project/vivarium.hcl", "dev")
	testenv.Must(t, err)
	all, err := All()
	if err != nil || len(all) != 1 || all[0] != dir {
		t.Fatalf("got %v, %v; want %v", all, err, dir)
	}

	applied, err := dir.Applied()
	testenv.Must(t, err)
	testenv.Equal(t, string(applied.Image), "host")
	testenv.Equal(t, fmt.Sprint(applied.Shares), "[{ /project /workspace read-write [] [] false}]")
	testenv.Equal(t, fmt.Sprint(applied.Override, applied.Vars, applied.Files), "{host  } map[n:1] map[flake.nix:{ }]")
	sandbox := applied.Sandbox
	testenv.Equal(t, fmt.Sprint(sandbox.Memory, sandbox.Tools, sandbox.Env), "4GiB [git] map[A:b]")
	testenv.Equal(t, fmt.Sprint(sandbox.Network.Forwards[0].Guest, sandbox.Docker.Subnet), "3000 172.20.0.0/14")
	testenv.Equal(t, fmt.Sprint(sandbox.Agents[0].Name, " ", sandbox.Agents[0].Kind), "a codex")

	pending, err := trust.Pending(dir.Config, []trust.Grant{{Kind: trust.Read, Subject: "/data"}})
	if err != nil || len(pending) > 0 {
		t.Errorf("an approval is lost: %v, %v", pending, err)
	}
}

func TestRemoveKeepsHeldFilesOnlyIfAsked(t *testing.T) {
	t.Setenv("XDG_STATE_HOME", t.TempDir())
	dir, err := For("/project/vivarium.hcl", "dev")
	testenv.Must(t, err)
	lock, err := dir.Lock(t.Context(), nil)
	testenv.Must(t, err)
	defer lock.Close()
	testenv.Must(t, dir.SaveApplied(&Applied{}))
	testenv.WriteFiles(t, dir.Root, map[string]string{HeldDir + "/file": ""})

	testenv.Must(t, dir.Remove(HeldDir))
	testenv.Equal(t, testenv.Shell(t, dir.Root, "ls | xargs"), "command.lock held owner.json")
	if applied, err := dir.Applied(); applied != nil || err != nil {
		t.Errorf("got %v, %v; want no record of an apply", applied, err)
	}

	testenv.Must(t, dir.Remove())
	if dir.Has("") {
		t.Error("the directory is still there")
	}
}
