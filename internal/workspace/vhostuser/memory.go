package vhostuser

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// The payload of a setMemTable message is a header, which starts with the number of regions, and then one
// entry for each region: its guest address, its size, its hypervisor address, and its offset in its file.
const (
	maxRegions         = 8
	memTableHeaderSize = 8
	regionEntrySize    = 32
)

// A region is a contiguous part of the guest's memory. It has two addresses. The guest refers to a request's buffers by
// guest address, while the hypervisor refers to a queue's rings by their address in its own process.
type region struct {
	guestAddr      uint64
	hypervisorAddr uint64
	data           []byte
	// mapping covers the region's file from its start to the end of data.
	mapping []byte
}

// A memory is all of the guest's memory, mapped into this process.
type memory []region

// mapMemory maps the regions that a setMemTable message describes. Each region has its own file. payload must be padded
// to [maxPayload] bytes, so that it has room for the entry of every region.
func mapMemory(payload []byte, files []*os.File) (memory, error) {
	count := le.Uint32(payload)
	if count > maxRegions || int(count) != len(files) {
		return nil, fmt.Errorf("%d memory regions with %d descriptors", count, len(files))
	}

	var m memory
	for i, file := range files {
		r, err := mapRegion(payload[memTableHeaderSize+i*regionEntrySize:], file)
		if err != nil {
			m.unmap()
			return nil, fmt.Errorf("mapping memory region %d: %w", i, err)
		}
		m = append(m, r)
	}
	return m, nil
}

func mapRegion(entry []byte, file *os.File) (region, error) {
	guestAddr := le.Uint64(entry)
	size := le.Uint64(entry[8:])
	hypervisorAddr := le.Uint64(entry[16:])
	offset := le.Uint64(entry[24:])

	info, err := file.Stat()
	if err != nil {
		return region{}, err
	}
	fileSize := uint64(info.Size())
	if size > fileSize || offset > fileSize-size {
		return region{}, errors.New("the region extends past the end of its file")
	}

	const protection = unix.PROT_READ | unix.PROT_WRITE
	mapping, err := unix.Mmap(int(file.Fd()), 0, int(offset+size), protection, unix.MAP_SHARED|unix.MAP_NORESERVE)
	if err != nil {
		return region{}, err
	}
	return region{guestAddr: guestAddr, hypervisorAddr: hypervisorAddr, data: mapping[offset:], mapping: mapping}, nil
}

func (m memory) unmap() {
	for _, r := range m {
		_ = unix.Munmap(r.mapping)
	}
}

// ring returns size bytes at an address of the hypervisor. It returns nil unless all those bytes lie in one region.
func (m memory) ring(addr, size uint64) []byte {
	for _, r := range m {
		regionSize := uint64(len(r.data))
		offset := addr - r.hypervisorAddr // For an address below the region, this wraps around and is too big.
		if offset < regionSize && size <= regionSize-offset {
			return r.data[offset : offset+size]
		}
	}
	return nil
}

// buffer returns size bytes at an address of the guest, or fewer bytes if the region ends first. It returns nil if the
// address is in no region.
func (m memory) buffer(addr, size uint64) []byte {
	for _, r := range m {
		regionSize := uint64(len(r.data))
		offset := addr - r.guestAddr // For an address below the region, this wraps around and is too big.
		if offset < regionSize {
			return r.data[offset : offset+min(size, regionSize-offset)]
		}
	}
	return nil
}
