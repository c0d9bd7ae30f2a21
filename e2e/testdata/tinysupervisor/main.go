// Command tinysupervisor is the least that a guest's supervisor can be. It reads lines of commands, which are separated
// by spaces, and prints "ready" whenever it waits for a line.
package main

import (
	"bufio"
	"errors"
	"fmt"
	"log"
	"os"
	"strings"
	"syscall"
	"time"
)

const workspace = "/workspace"

var commands = map[string]func() error{
	"reseed":  reseed,
	"mount":   mountShare,
	"unmount": func() error { return syscall.Unmount(workspace, 0) },
	"run":     runTrue,
}

func main() {
	if err := os.Mkdir(workspace, 0o755); err != nil {
		log.Fatal(err)
	}
	fmt.Println("ready")

	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		for _, name := range strings.Fields(lines.Text()) {
			if err := commands[name](); err != nil {
				log.Fatalf("%s: %v", name, err)
			}
		}
		fmt.Println("ready")
	}
}

// reseed makes the kernel mix a seed into its random numbers. A real supervisor gets the seed from the host.
func reseed() error {
	const reseedNow = 0x5207 // RNDRESEEDCRNG
	random, err := os.OpenFile("/dev/urandom", os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer random.Close()

	if _, err := random.WriteString("seed"); err != nil {
		return err
	}
	if _, _, errno := syscall.Syscall(syscall.SYS_IOCTL, random.Fd(), reseedNow, 0); errno != 0 {
		return errno
	}
	return nil
}

func mountShare() error {
	for {
		err := syscall.Mount("share", workspace, "virtiofs", 0, "")
		if err != syscall.EINVAL { // EINVAL means that the kernel has not found the device yet.
			return err
		}
		time.Sleep(5 * time.Millisecond)
	}
}

func runTrue() error {
	process, err := os.StartProcess("/usr/bin/true", []string{"true"}, &os.ProcAttr{Dir: workspace})
	if err != nil {
		return err
	}
	state, err := process.Wait()
	if err != nil {
		return err
	}
	if !state.Success() {
		return errors.New(state.String())
	}
	return nil
}
