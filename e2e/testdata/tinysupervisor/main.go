// Command tinysupervisor is the least that a guest's supervisor can be. It reads lines of commands, which are separated
// by spaces, and prints "ready" whenever it waits for a line.
//
// Each command stands for a step that `vivarium run` cannot leave out without breaking a promise.
package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// share is where the host's files are mounted. They are the directories "usr" and "workspace".
	share     = "/share"
	workspace = "/workspace"
	userID    = 1000
)

var commands = map[string]func() error{
	"identify":          identify,
	"set-clock":         setClock,
	"mount-system":      mountSystem,
	"mount-workspace":   func() error { return unix.Mount(share+workspace, workspace, "", unix.MS_BIND, "") },
	"unmount-workspace": func() error { return unix.Unmount(workspace, 0) },
	"run":               runTrue,
	"flush":             flushShare,
}

func main() {
	for _, dir := range []string{share, workspace, "/usr", "/disk/upper", "/disk/work"} {
		if err := os.Mkdir(dir, 0o755); err != nil {
			log.Fatal(err)
		}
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

// identify gives the guest new entropy, the time, a host name and a machine ID. A real supervisor gets those values
// from the host.
func identify() error {
	return errors.Join(
		reseed(),
		setClock(),
		unix.Sethostname([]byte("guest")),
		os.WriteFile("/machine-id", []byte("1\n"), 0o644),
	)
}

// setClock steps the clock, which falls behind while a guest is paused or saved.
func setClock() error { return unix.Settimeofday(&unix.Timeval{Sec: time.Now().Unix() + 1}) }

// reseed makes the kernel mix a seed into its random numbers.
func reseed() error {
	random, err := os.OpenFile("/dev/urandom", os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer random.Close()

	if _, err := random.WriteString("seed"); err != nil {
		return err
	}
	return unix.IoctlSetInt(int(random.Fd()), unix.RNDRESEEDCRNG, 0)
}

// mountSystem mounts the share, and then an overlay of the share's /usr that keeps its changes on the disk.
func mountSystem() error {
	if err := mountShare(); err != nil {
		return err
	}
	return unix.Mount("overlay", "/usr", "overlay", 0, "lowerdir="+share+"/usr,upperdir=/disk/upper,workdir=/disk/work")
}

func mountShare() error {
	for {
		err := unix.Mount("share", share, "virtiofs", 0, "")
		if err != unix.EINVAL { // EINVAL means that the kernel has not found the device yet.
			return err
		}
		time.Sleep(5 * time.Millisecond)
	}
}

// runTrue runs `true` in the workspace as an ordinary user, and passes on its output.
func runTrue() error {
	output, childEnd, err := os.Pipe()
	if err != nil {
		return err
	}
	defer output.Close()

	process, startErr := os.StartProcess("/usr/bin/true", []string{"true"}, &os.ProcAttr{
		Dir:   workspace,
		Files: []*os.File{os.Stdin, childEnd, childEnd},
		Sys:   &syscall.SysProcAttr{Setsid: true, Credential: &syscall.Credential{Uid: userID, Gid: userID}},
	})
	if err := errors.Join(startErr, childEnd.Close()); err != nil {
		return err
	}
	if _, err := io.Copy(os.Stdout, output); err != nil {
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

// flushShare returns when everything that was written to the share has reached the host.
func flushShare() error {
	root, err := os.Open(share)
	if err != nil {
		return err
	}
	defer root.Close()
	return unix.Syncfs(int(root.Fd()))
}
