// Command tinysupervisor is the least that a guest's supervisor can be. It reads lines of commands, which are separated
// by spaces, and prints "ready" whenever it waits for a line.
//
// Each command that the benchmarks time stands for a step that `vivarium run` cannot leave out. The commands
// "rehearse" and "unmount-workspace" only prepare a guest, and are never timed.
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
	"rehearse":          rehearse,
	"run":               runTrue,
	"flush":             flushShare,
}

func main() {
	for _, dir := range []string{share, workspace, "/usr", "/disk/upper", "/disk/work"} {
		if err := os.Mkdir(dir, 0o755); err != nil {
			log.Fatal(err)
		}
	}
	if err := speedUpConsole(); err != nil {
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

// speedUpConsole turns the echo off and raises the baud rate, which determines how long the serial port holds back the
// last bytes of a line.
func speedUpConsole() error {
	settings, err := unix.IoctlGetTermios(unix.Stdin, unix.TCGETS)
	if err != nil {
		return err
	}
	settings.Lflag &^= unix.ECHO
	settings.Cflag = settings.Cflag&^unix.CBAUD | unix.B115200
	return unix.IoctlSetTermios(unix.Stdin, unix.TCSETS, settings)
}

// rehearse does as much of a run as a guest without its share can, so that a real run finds the caches warm.
func rehearse() error {
	if err := runTrue(); !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("want `true` to be missing, got: %w", err)
	}
	return identify()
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

// setClock steps the clock, which falls behind while a guest is paused or saved. Any step costs the same.
func setClock() error { return unix.Settimeofday(&unix.Timeval{Sec: time.Now().Unix()}) }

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

	// Unlike os.StartProcess, ForkExec does not probe the kernel on its first use.
	pid, startErr := syscall.ForkExec("/usr/bin/true", []string{"true"}, &syscall.ProcAttr{
		Dir:   workspace,
		Files: []uintptr{os.Stdin.Fd(), childEnd.Fd(), childEnd.Fd()},
		Sys:   &syscall.SysProcAttr{Setsid: true, Credential: &syscall.Credential{Uid: userID, Gid: userID}},
	})
	if err := errors.Join(startErr, childEnd.Close()); err != nil {
		return err
	}
	if _, err := io.Copy(os.Stdout, output); err != nil {
		return err
	}

	var status unix.WaitStatus
	if _, err := unix.Wait4(pid, &status, 0, nil); err != nil {
		return err
	}
	if status != 0 {
		return fmt.Errorf("`true` ended with wait status %#x", status)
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
