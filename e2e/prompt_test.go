package e2e

import (
	"io"
	"os/exec"
	"strings"
	"testing"

	"github.com/creack/pty"

	"github.com/vivarium-sandbox/vivarium/internal/testenv"
)

func TestApprovalOnATerminal(t *testing.T) {
	dir := t.TempDir()
	testenv.WriteFiles(t, dir, map[string]string{
		"project/vivarium.hcl": "sandbox \"dev\" {\nimage = \"host\"\nshare \"data\" { source = \"../data\" }\n}\n",
		"data/file":            "",
	})
	// Getting as far as the lack of QEMU means that the grant was approved.
	for _, step := range []struct{ typed, shown string }{
		{"\n", "not approved"},
		{"no\n", "not approved"},
		{"Y\n", "no-qemu"},
		{"", "no-qemu"}, // it does not ask twice
	} {
		cmd := exec.Command(assets+"/bin/vivarium", "apply")
		cmd.Dir, cmd.Env = dir+"/project", []string{"HOME=" + dir + "/home", "VIVARIUM_QEMU=/no-qemu"}
		terminal, err := pty.Start(cmd)
		testenv.Must(t, err)
		_, err = terminal.WriteString(step.typed)
		testenv.Must(t, err)
		screen, _ := io.ReadAll(terminal)
		_, _ = cmd.Wait(), terminal.Close()
		if asked := strings.Contains(string(screen), "Allow this?"); asked != (step.typed != "") || !strings.Contains(string(screen), step.shown) {
			t.Errorf("after typing %q:\n%s", step.typed, screen)
		}
	}
}
