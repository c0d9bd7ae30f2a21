// Command tinysupervisor is the least that a guest's supervisor can be. For each line of input, it runs `true` in
// /workspace, and prints "ready". If the line is "mount", it first mounts the shared file system there.
package main

import (
	"bufio"
	"fmt"
	"log"
	"os"
	"syscall"
	"time"
)

const workspace = "/workspace"

func main() {
	if err := os.Mkdir(workspace, 0o755); err != nil {
		log.Fatal(err)
	}
	fmt.Println("ready")

	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		if lines.Text() == "mount" {
			mountShare()
		}
		runTrue()
		fmt.Println("ready")
	}
}

func mountShare() {
	for {
		err := syscall.Mount("share", workspace, "virtiofs", 0, "")
		if err == nil {
			return
		}
		if err != syscall.EINVAL { // EINVAL means that the kernel has not found the device yet.
			log.Fatal(err)
		}
		time.Sleep(5 * time.Millisecond)
	}
}

func runTrue() {
	process, err := os.StartProcess("/usr/bin/true", []string{"true"}, &os.ProcAttr{Dir: workspace})
	if err != nil {
		log.Fatal(err)
	}
	state, err := process.Wait()
	if err != nil || !state.Success() {
		log.Fatal(state, err)
	}
}
