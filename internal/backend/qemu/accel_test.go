package qemu

import (
	"os"
	"testing"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/testenv"
)

// These stand in for QEMU on a KVM that works, and on one whose guests hang.
const (
	boots = `#!/bin/bash
for arg; do [[ $arg =~ id=console,fd=([0-9]+) ]] && echo 'VFS: Unable to mount root fs' >&"${BASH_REMATCH[1]}"; done`
	hangs = "#!/bin/sh\nexec sleep 600\n"
)

func TestKVMIsUsedOnlyWhereItBoots(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("XDG_CACHE_HOME", dir)
	t.Setenv("VIVARIUM_ACCEL", "")
	testenv.WriteFiles(t, dir, map[string]string{"bin/boots": boots, "bin/hangs": hangs, "kernel": ""})
	for _, step := range []struct {
		program, device string
		again           bool
		want            Accel
		tried           bool
	}{
		{"boots", dir + "/absent", false, TCG, false},
		{"boots", os.DevNull, false, KVM, true}, // the lack of a device was not remembered
		{"boots", os.DevNull, true, KVM, false},
		{"hangs", os.DevNull, false, TCG, true},
		{"hangs", os.DevNull, false, TCG, false},
		{"hangs", os.DevNull, true, TCG, true},
	} {
		tried := false
		p := Prober{Program: dir + "/bin/" + step.program, Kernel: dir + "/kernel", Again: step.again, device: step.device, Progress: func(string) { tried = true }}
		if step.program == "hangs" {
			p.patience = 50 * time.Millisecond
		}
		choice, err := p.Choose(t.Context())
		if err != nil || choice.Accel != step.want || tried != step.tried || (choice.Why == "") != (step.want == KVM) {
			t.Errorf("%+v: got %+v, %v, tried %v", step, choice, err, tried)
		}
	}
}
