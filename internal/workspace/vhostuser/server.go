// Package vhostuser is the back end of the vhost-user protocol, by which a
// hypervisor hands a virtio device's queues to another process. It follows
// QEMU's docs/interop/vhost-user.rst, and the split virtqueues of virtio 1.x.
//
// The queues lie in memory that the guest can change at any moment. So each value is read
// from that memory only once, and a handler only ever sees a private copy of a request.
package vhostuser

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// A Device describes the virtio device that [Serve] serves.
type Device struct {
	// Queues is the number of virtqueues.
	Queues int
	// MaxMessage bounds the size of a request and the size of its reply.
	MaxMessage int
	// Handle writes the answer to a request into reply, and returns the number
	// of bytes that it wrote. Several calls of Handle run at once.
	Handle func(request, reply []byte) int
}

type server struct {
	device Device
	conn   *net.UnixConn
	// features are the virtio features that the hypervisor has accepted.
	features uint64
	memory   memory
	queues   []queue
	// queueErr receives the first error of any queue's worker.
	queueErr chan error
}

// Serve runs a device until the hypervisor hangs up, and then returns nil. It returns an error
// if the guest corrupts a queue or the hypervisor sends a message that the server cannot follow.
func Serve(conn *net.UnixConn, device Device) error {
	s := &server{
		device:   device,
		conn:     conn,
		queues:   make([]queue, device.Queues),
		queueErr: make(chan error, 1),
	}
	defer s.close()

	for {
		err := s.handleNextMessage()
		// A queue that fails also ends the wait for a message, so its error takes precedence over err.
		select {
		case cause := <-s.queueErr:
			return cause
		default:
		}
		if errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

func (s *server) close() {
	s.stopQueues()
	for i := range s.queues {
		s.queues[i].closeFiles()
	}
	s.memory.unmap()
}

// fail makes Serve return cause, unless an earlier call has already given a cause.
func (s *server) fail(cause error) {
	select {
	case s.queueErr <- cause:
		_ = s.conn.CloseRead() // This wakes Serve, which waits for a message.
	default:
	}
}

// handleNextMessage waits for a message from the hypervisor, and stops every queue while it acts on the message.
// That has two benefits. The queues' settings need no locks. And no request is in flight when the hypervisor asks for a
// queue's position, as it does to pause the guest.
func (s *server) handleNextMessage() error {
	m, err := readMessage(s.conn)
	if err != nil {
		return err
	}

	s.stopQueues()
	reply, hasReply, err := s.apply(m)
	for _, file := range m.files {
		_ = file.Close()
	}
	if err != nil {
		return fmt.Errorf("vhost-user message %d: %w", m.request, err)
	}
	if err := s.startQueues(); err != nil {
		return err
	}

	wantsAck := m.flags&flagNeedReply != 0
	if !hasReply && !wantsAck {
		return nil
	}
	return writeReply(s.conn, m.request, reply)
}

// apply does what a message asks. hasReply is true for the requests that always get a reply.
func (s *server) apply(m *message) (reply uint64, hasReply bool, err error) {
	switch m.request {
	case getFeatures:
		return featureIndirect | featureEventIndex | featureProtocol | featureVersion1, true, nil
	case getProtocolFeatures:
		return protocolMultiQueue | protocolReplyAck, true, nil
	case getQueueNum:
		return uint64(len(s.queues)), true, nil
	case setFeatures:
		s.features = le.Uint64(m.payload[:])
		return 0, false, nil
	case setOwner, resetOwner, setProtocolFeatures, setVringErr:
		return 0, false, nil
	case setMemTable:
		s.memory.unmap()
		s.memory, err = mapMemory(m.payload[:], m.files)
		return 0, false, err
	default:
		return s.applyToQueue(m)
	}
}

// applyToQueue is the part of apply for the messages whose payload starts with the index of a queue.
func (s *server) applyToQueue(m *message) (reply uint64, hasReply bool, err error) {
	index := int(m.payload[0])
	if index >= len(s.queues) {
		return 0, false, fmt.Errorf("no queue %d", index)
	}
	q := &s.queues[index]
	value := le.Uint32(m.payload[4:]) // Most of these payloads are two 32-bit fields: the index and a value.

	switch m.request {
	case setVringNum:
		q.size = value
	case setVringAddr:
		q.descAddr = le.Uint64(m.payload[8:])
		q.usedAddr = le.Uint64(m.payload[16:])
		q.availAddr = le.Uint64(m.payload[24:])
	case setVringBase:
		q.nextAvail = uint16(value)
	case getVringBase:
		// This request also stops the queue, until the hypervisor sends a new kick descriptor.
		replaceFile(&q.kick, nil)
		return uint64(index) | uint64(q.nextAvail)<<32, true, nil // The reply has the same two fields.
	case setVringKick:
		replaceFile(&q.kick, m.takeFile())
	case setVringCall:
		replaceFile(&q.call, m.takeFile())
		// QEMU before 10.2 may have missed the server's last signal on the old descriptor, so the server signals again on the
		// new descriptor. A guest ignores an interrupt that it does not need.
		if q.call != nil && q.kick != nil {
			signal(q.call)
		}
	case setVringEnable:
		q.enabled = value != 0
	default:
		return 0, false, errors.ErrUnsupported
	}
	return 0, false, nil
}

// replaceFile stores a file in slot, and closes the file that was there.
func replaceFile(slot **os.File, file *os.File) {
	if *slot != nil {
		_ = (*slot).Close()
	}
	*slot = file
}

// startQueues starts every queue that is enabled and has a kick descriptor.
func (s *server) startQueues() error {
	// Without protocol features, the hypervisor has no message with which to enable a queue.
	alwaysEnabled := s.features&featureProtocol == 0
	for i := range s.queues {
		q := &s.queues[i]
		enabled := q.enabled || alwaysEnabled
		if q.kick == nil || !enabled {
			continue
		}
		q.hasEventIndex = s.features&featureEventIndex != 0
		if err := q.start(s.memory, s.device, s.fail); err != nil {
			return fmt.Errorf("queue %d: %w", i, err)
		}
	}
	return nil
}

func (s *server) stopQueues() {
	for i := range s.queues {
		s.queues[i].stop()
	}
}
