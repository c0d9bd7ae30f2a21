package stackdump

import (
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	fileName = "vivarium-stacks"
	// endMark tells a reader that the process has finished writing its stacks.
	endMark = "\nend of stacks\n"
)

// Serve makes this process write its stacks each time it receives [Signal], until the process exits.
func Serve() {
	requests := make(chan os.Signal, 1)
	signal.Notify(requests, Signal)
	go answer(requests)
}

// answer writes the stacks for each request. It creates the memory file only when the first request arrives.
func answer(requests <-chan os.Signal) {
	<-requests
	fd, err := unix.MemfdCreate(fileName, unix.MFD_CLOEXEC)
	if err != nil {
		return
	}

	file := os.NewFile(uintptr(fd), fileName)
	for {
		// If the write fails, the reader reports that it got no answer.
		_, _ = file.WriteAt(append(Text(), endMark...), 0)
		<-requests
	}
}

// Read returns the stacks of a process that has called [Serve].
func Read(pid int) (string, error) {
	const timeout = 5 * time.Second

	if err := unix.Kill(pid, Signal); err != nil {
		return "", err
	}

	deadline := time.Now().Add(timeout)
	for time.Now().Before(deadline) {
		path := findDumpFile(pid)
		content, _ := os.ReadFile(path) // The file may not exist yet.
		if stacks, ok := strings.CutSuffix(string(content), endMark); ok {
			return stacks, os.Truncate(path, 0) // Empty the file, so that the next Read does not get these stacks again.
		}
		time.Sleep(20 * time.Millisecond)
	}
	return "", fmt.Errorf("process %d did not answer", pid)
}

// findDumpFile returns the path in /proc of the file that a process writes its stacks to, or "" if there is none yet.
func findDumpFile(pid int) string {
	descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid)) // Glob fails only for a bad pattern.
	for _, path := range descriptors {
		target, _ := os.Readlink(path)
		if strings.HasPrefix(target, "/memfd:"+fileName) {
			return path
		}
	}
	return ""
}
