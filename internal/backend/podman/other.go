//go:build !linux

package podman

import "github.com/vivarium-sandbox/vivarium/internal/helper"

// No launcher runs where there are no namespaces.
const unshareHelper helper.Helper = ""
