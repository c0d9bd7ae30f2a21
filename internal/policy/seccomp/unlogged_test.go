//go:build linux

package seccomp

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

func TestTheInitsOwnCallsAreNeverLogged(t *testing.T) {
	const (
		allowed = unix.SECCOMP_RET_ALLOW
		logged  = unix.SECCOMP_RET_USER_NOTIF
	)
	for profile, want := range map[string]map[string]uint32{
		`{"defaultAction": "SCMP_ACT_LOG", "syscalls": [{"names": ["chdir"], "action": "SCMP_ACT_ERRNO"}]}`: {
			"futex": allowed, "openat": logged, "chdir": refused,
		},
		`{"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [{"names": ["futex", "openat"], "action": "SCMP_ACT_LOG"}]}`: {
			"futex": allowed, "openat": logged, "chdir": refused,
		},
	} {
		sandbox := &config.Sandbox{Profiles: map[string]string{"./own.json": profile}}
		filter, err := For(sandbox, config.Agent{Seccomp: "./own.json"})
		testenv.Must(t, err)
		for name, verdict := range want {
			if got := runFilter(t, filter, native.ID, native.SyscallNames[name]); got != verdict {
				t.Errorf("%s gets %#x, want %#x, from %s", name, got, verdict, profile)
			}
		}
	}
}
