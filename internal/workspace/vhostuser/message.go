package vhostuser

import (
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// These are the requests that the hypervisor, which the specification calls the front end, can send.
const (
	getFeatures         = 1
	setFeatures         = 2
	setOwner            = 3
	resetOwner          = 4
	setMemTable         = 5
	setVringNum         = 8
	setVringAddr        = 9
	setVringBase        = 10
	getVringBase        = 11
	setVringKick        = 12
	setVringCall        = 13
	setVringErr         = 14
	getProtocolFeatures = 15
	setProtocolFeatures = 16
	getQueueNum         = 17
	setVringEnable      = 18
)

const (
	// These are the flags in a message's header.
	flagVersion   = 1
	flagReply     = 1 << 2
	flagNeedReply = 1 << 3

	// These are the virtio features that the server offers.
	featureIndirect   = 1 << 28
	featureEventIndex = 1 << 29
	featureProtocol   = 1 << 30
	featureVersion1   = 1 << 32

	// These are the features of the vhost-user protocol that the server offers.
	protocolMultiQueue = 1 << 0
	protocolReplyAck   = 1 << 3

	// A message's header has the request, the flags and the size of the payload.
	headerSize = 12
	maxPayload = memTableHeaderSize + maxRegions*regionEntrySize
)

var le = binary.LittleEndian

// A message is one request from the hypervisor.
type message struct {
	request, flags uint32
	// payload is padded with zeros to its full size, so parsing a message that is too short cannot go out of bounds.
	payload [maxPayload]byte
	files   []*os.File
}

// takeFile removes the message's file from the message and returns it.
// It returns nil unless the message has exactly one file.
func (m *message) takeFile() *os.File {
	if len(m.files) != 1 {
		return nil
	}
	file := m.files[0]
	m.files = nil
	return file
}

func readMessage(conn *net.UnixConn) (*message, error) {
	var header [headerSize]byte
	const fdSize = 4
	control := make([]byte, unix.CmsgSpace(fdSize*maxRegions)) // A message has at most one file for each memory region.
	headerRead, controlSize, _, _, err := conn.ReadMsgUnix(header[:], control)
	if err != nil {
		return nil, err
	}
	m := &message{files: receivedFiles(control[:controlSize])}
	if _, err := io.ReadFull(conn, header[headerRead:]); err != nil {
		return nil, err
	}

	m.request = le.Uint32(header[:])
	m.flags = le.Uint32(header[4:])
	size := le.Uint32(header[8:])
	if size > maxPayload {
		return nil, fmt.Errorf("vhost-user message %d has %d bytes, over the limit of %d", m.request, size, maxPayload)
	}
	if _, err := io.ReadFull(conn, m.payload[:size]); err != nil {
		return nil, err
	}
	return m, nil
}

// receivedFiles returns the files in a socket's control messages. The kernel wrote the control messages, so they are
// well formed.
func receivedFiles(control []byte) []*os.File {
	var files []*os.File
	messages, _ := unix.ParseSocketControlMessage(control)
	for i := range messages {
		fds, _ := unix.ParseUnixRights(&messages[i])
		for _, fd := range fds {
			_ = unix.SetNonblock(fd, true) // A deadline can interrupt a read only on a non-blocking file.
			files = append(files, os.NewFile(uintptr(fd), "vhost-user"))
		}
	}
	return files
}

// writeReply answers a request. Every reply that the server sends is one 64-bit value.
func writeReply(conn *net.UnixConn, request uint32, value uint64) error {
	const payloadSize = 8
	out := le.AppendUint32(nil, request)
	out = le.AppendUint32(out, flagVersion|flagReply)
	out = le.AppendUint32(out, payloadSize)
	out = le.AppendUint64(out, value)
	_, err := conn.Write(out)
	return err
}
