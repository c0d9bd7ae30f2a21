//go:build faults

package failpoint

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"
)

// Step counts a step, and injects a fault if the test asked for one at that step. Steps are numbered across processes:
// each step appends a byte to the file that VIVARIUM_FAULT_COUNTER names. At step N, Step returns an error if
// VIVARIUM_FAULT is "fail N", and kills this process if VIVARIUM_FAULT is "kill N".
func Step() error {
	counter, err := os.OpenFile(os.Getenv("VIVARIUM_FAULT_COUNTER"), os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return nil
	}
	defer counter.Close()

	_, _ = counter.WriteString(".")
	step, _ := counter.Seek(0, io.SeekCurrent) // The offset after the append is this step's number.

	switch os.Getenv("VIVARIUM_FAULT") {
	case fmt.Sprint("fail ", step):
		return errors.New("injected fault")
	case fmt.Sprint("kill ", step):
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		select {} // Wait for the signal to take effect.
	}
	return nil
}

// Unconfined reports whether QEMU should run without Landlock. It returns true if the binary to start as
// QEMU is in a directory named "with-baseline". A benchmark puts a wrapper there, which gives QEMU extra devices to
// compare with vivarium's own devices.
func Unconfined(binary string) bool { return filepath.Base(filepath.Dir(binary)) == "with-baseline" }

// Firewall returns the netlink messages for a guest's firewall. If VIVARIUM_FAULT is "firewall", one chain is misnamed,
// so that the guest's kernel refuses the messages.
func Firewall(batch []byte) []byte {
	if os.Getenv("VIVARIUM_FAULT") != "firewall" {
		return batch
	}
	return bytes.Replace(batch, []byte("egress"), []byte("absent"), 1)
}
