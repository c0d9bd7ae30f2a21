package host

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/vivarium-sandbox/vivarium/internal/testenv"
)

func TestInstallHints(t *testing.T) {
	for release, want := range map[string]string{
		"ID=debian\n":                              "sudo apt-get install qemu-system-x86",
		"ID=pop\nID_LIKE=\"ubuntu debian\"\n":      "sudo apt-get install qemu-system-x86",
		"ID=rocky\nID_LIKE=\"rhel centos fedora\"": "sudo dnf install qemu-system-x86-core",
		"ID=arch\n":                                "sudo pacman -S qemu-system-x86",
		"ID=nixos\n":                               "add pkgs.qemu_kvm to environment.systemPackages",
		"ID=alpine\n":                              "install qemu-system-x86 with your package manager",
	} {
		if got := installHint(parseRelease(release), "qemu-system-x86_64"); got != want {
			t.Errorf("%q: got %q", release, got)
		}
	}
}

func TestMakeOnce(t *testing.T) {
	path := filepath.Join(t.TempDir(), "thing")
	err := MakeOnce(t.Context(), path, func(scratch string) error {
		return errors.Join(os.WriteFile(scratch, []byte("half"), 0o600), os.ErrClosed)
	})
	if _, missing := os.Stat(path); err == nil || missing == nil {
		t.Fatalf("a failed build gave %v, and left its file: %v", err, missing == nil)
	}
	var builds atomic.Int32
	var racing sync.WaitGroup
	for range 8 {
		racing.Go(func() {
			_ = MakeOnce(t.Context(), path, func(scratch string) error {
				builds.Add(1)
				return os.WriteFile(scratch, []byte("whole"), 0o600)
			})
		})
	}
	racing.Wait()
	if content, _ := os.ReadFile(path); builds.Load() != 1 || string(content) != "whole" {
		t.Errorf("%d builds made %q", builds.Load(), content)
	}
}

type note struct{ Text string }

func (note) Stored() {}

func TestStoredFormats(t *testing.T) {
	path := filepath.Join(t.TempDir(), "note.json")
	testenv.Must(t, Save(path, 2, note{"kept"}))
	if got, err := Load[note](path, 2); err != nil || got.Text != "kept" {
		t.Errorf("got %v, %v", got, err)
	}
	if _, err := Load[note](path, 1); err == nil || !strings.Contains(err.Error(), "later vivarium") {
		t.Errorf("a later format: %v", err)
	}
}
