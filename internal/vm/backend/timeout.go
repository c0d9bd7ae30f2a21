package backend

import (
	"fmt"
	"os"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// GuestTimeout returns how long a guest may take to boot, and how long a running guest may leave the host's heartbeat
// unanswered.
func GuestTimeout() (time.Duration, error) {
	return timeoutFromEnv("VIVARIUM_GUEST_TIMEOUT", 3*time.Minute)
}

// TrialTimeout returns the time limit of the trial boot, which checks whether a kernel really boots on KVM. On a host
// whose KVM guests hang, vivarium waits this long before it falls back to emulation.
func TrialTimeout() (time.Duration, error) {
	return timeoutFromEnv("VIVARIUM_KVM_TIMEOUT", 10*time.Second)
}

func timeoutFromEnv(variable string, fallback time.Duration) (time.Duration, error) {
	value := os.Getenv(variable)
	if value == "" {
		return fallback, nil
	}
	timeout, err := time.ParseDuration(value)
	if err != nil || timeout <= 0 {
		return 0, hint.Wrap(fmt.Errorf("%s is %q", variable, value), `give a time such as "90s" or "10m"`)
	}
	return timeout, nil
}
