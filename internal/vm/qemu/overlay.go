package qemu

import (
	"encoding/binary"
	"errors"
	"os"

	"github.com/vivarium-sandbox/vivarium/config"
)

// A qcow2Header is the start of an image in version 3 of QEMU's format, which QEMU's docs/interop/qcow2 describes.
type qcow2Header struct {
	Magic                 [4]byte
	Version               uint32
	_                     [12]byte // the name of a backing file, which is given on the command line instead
	ClusterBits           uint32
	Size                  uint64
	_                     uint32 // encryption
	L1Entries             uint32
	L1Offset              uint64
	RefcountTableOffset   uint64
	RefcountTableClusters uint32
	_                     [36]byte // snapshots and optional features
	RefcountOrder         uint32
	HeaderLength          uint32
}

// FormatOverlay implements [backend.Overlayer]. It writes an empty qcow2 image, because a host that has QEMU need not
// have qemu-img.
func (Backend) FormatOverlay(file *os.File, size config.Size) error {
	const (
		clusterBits = 16
		clusterSize = 1 << clusterBits
		entrySize   = 8
		// Each entry of the top-level (L1) table points to a cluster full of entries, and each of those covers one cluster
		// of the disk.
		bytesPerL1Entry = clusterSize / entrySize * clusterSize
		// These are the numbers of the clusters at which the parts of the file start. Cluster 0 is the header. The L1 table
		// is all zeros, and may need several clusters.
		refcountTable, refcountBlock, l1Table = 1, 2, 3
	)
	l1Entries := (int64(size) + bytesPerL1Entry - 1) / bytesPerL1Entry
	l1Clusters := (l1Entries*entrySize + clusterSize - 1) / clusterSize
	clusters := l1Table + l1Clusters

	header, err := binary.Append(nil, binary.BigEndian, qcow2Header{
		Magic:                 [4]byte{'Q', 'F', 'I', 0xfb},
		Version:               3,
		ClusterBits:           clusterBits,
		Size:                  uint64(size),
		L1Entries:             uint32(l1Entries),
		L1Offset:              l1Table * clusterSize,
		RefcountTableOffset:   refcountTable * clusterSize,
		RefcountTableClusters: 1,
		RefcountOrder:         4, // Each reference count has 2⁴ bits.
		HeaderLength:          uint32(binary.Size(qcow2Header{})),
	})
	if err != nil {
		return err
	}

	// The refcount table has one entry, which points to the block. The block marks each cluster of the file as in use.
	tableEntry := binary.BigEndian.AppendUint64(nil, refcountBlock*clusterSize)
	var refcounts []byte
	for range clusters {
		refcounts = binary.BigEndian.AppendUint16(refcounts, 1)
	}

	_, headerErr := file.WriteAt(header, 0)
	_, tableErr := file.WriteAt(tableEntry, refcountTable*clusterSize)
	_, blockErr := file.WriteAt(refcounts, refcountBlock*clusterSize)
	return errors.Join(headerErr, tableErr, blockErr, file.Truncate(clusters*clusterSize))
}
