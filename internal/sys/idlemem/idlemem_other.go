//go:build !linux

package idlemem

// Start does nothing on this platform, where no sandbox runs.
func Start() {}
