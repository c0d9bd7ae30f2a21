// Package fds works with file descriptors. It creates anonymous files and socket pairs, passes descriptors between
// processes, and keeps descriptors from leaking into child processes.
package fds

import (
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// Files is a list of open files that are closed together.
type Files []*os.File

// Add wraps a call that opens a file, as in f.Add(os.Open(path)). It adds the file to the list if the call succeeded,
// and returns the call's results unchanged.
func (f *Files) Add(file *os.File, err error) (*os.File, error) {
	if err != nil {
		return file, err
	}
	*f = append(*f, file)
	return file, nil
}

// Close closes every file and empties the list. The list may contain nil files.
func (f *Files) Close() {
	for _, file := range *f {
		_ = file.Close()
	}
	*f = nil
}

// CloseInheritedOnExec keeps child processes from inheriting this process's descriptors, other than the standard three.
// A parent such as make or a shell may wait until every copy of a pipe is closed, and would hang if a long-lived child,
// such as a sandbox's background process, inherited a copy. A hypervisor should not get these descriptors either.
func CloseInheritedOnExec() error {
	entries, err := os.ReadDir(descriptorDir)
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		if fd > unix.Stderr {
			unix.CloseOnExec(fd)
		}
	}
	return err
}
