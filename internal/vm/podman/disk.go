//go:build linux

package podman

import (
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// reportDiskUsage prints the size of a directory to w whenever the free space on the directory's file system has
// changed. It never returns. A directory that takes long to measure is measured less often.
//
// The reports stand in for a quota, which only root could set: [container.watchDisk] reads them, and ends a container
// that exceeds the size of its disk.
func reportDiskUsage(dir string, w io.Writer) {
	const (
		minInterval = time.Second
		maxInterval = 30 * time.Second
		// After a measurement, the loop sleeps idleFactor times as long as the measurement took.
		idleFactor = 20
	)

	var last unix.Statfs_t
	interval := minInterval
	for {
		var now unix.Statfs_t
		err := unix.Statfs(dir, &now)
		mayHaveChanged := err != nil || now.Bfree != last.Bfree
		if mayHaveChanged {
			start := time.Now()
			// The write fails only if the runner is gone, and this process is then about to be killed.
			_, _ = fmt.Fprintln(w, diskUsage(unix.AT_FDCWD, dir, map[uint64]bool{}))
			last = now
			interval = min(max(minInterval, idleFactor*time.Since(start)), maxInterval)
		}
		time.Sleep(interval)
	}
}

// diskUsage returns the bytes allocated to a directory entry and to everything below it. name is the entry's name, and
// parent is the descriptor of its directory. seen records the inodes of files with several links, so that each such
// file is counted once.
func diskUsage(parent int, name string, seen map[uint64]bool) int64 {
	const (
		blockSize = 512
		// unmeasurable exceeds every limit on the size of a disk.
		unmeasurable = 1 << 60
	)

	var stat unix.Stat_t
	if err := unix.Fstatat(parent, name, &stat, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return 0 // The guest may have just removed the entry.
	}
	if seen[stat.Ino] {
		return 0
	}
	size := stat.Blocks * blockSize
	if stat.Mode&unix.S_IFMT != unix.S_IFDIR {
		if stat.Nlink > 1 {
			seen[stat.Ino] = true
		}
		return size
	}

	fd, err := unix.Openat(parent, name, unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err == unix.EMFILE {
		// Each level of the recursion holds a descriptor, and they have run out. A guest could hide any amount of data below
		// this depth, so the disk counts as full.
		return unmeasurable
	}
	if err != nil {
		return size
	}
	dir := os.NewFile(uintptr(fd), name)
	defer dir.Close()

	children, _ := dir.Readdirnames(-1)
	for _, child := range children {
		size = min(size+diskUsage(fd, child, seen), unmeasurable)
	}
	return size
}
