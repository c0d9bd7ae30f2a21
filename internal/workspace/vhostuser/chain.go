package vhostuser

import (
	"errors"
	"fmt"
)

const (
	// maxChainLength bounds the number of descriptors in one request, and so ends a cycle of descriptors.
	maxChainLength = 4096

	// A descriptor has a buffer's address (8 bytes) and size (4), flags (2), and the index of the next descriptor (2).
	descSize = 16

	// These are the flags of a descriptor.
	descNext     = 1 // The chain continues.
	descWrite    = 2 // The buffer is for the reply.
	descIndirect = 4 // The buffer is a table of further descriptors.
)

// A chain is one request, as read from a chain of descriptors.
type chain struct {
	// request is a private copy of what the guest sent.
	request []byte
	// replyBuffers are the parts of the guest's memory that the reply goes to.
	replyBuffers [][]byte
	// replySize is the total size of replyBuffers.
	replySize int
}

// read replaces c with the request whose first descriptor has the given index in q's table. It reuses c's slices.
// Neither the request nor the room for its reply may be larger than maxMessage.
func (c *chain) read(q *queue, index uint16, maxMessage int) error {
	*c = chain{request: c.request[:0], replyBuffers: c.replyBuffers[:0]}
	table := q.desc
	inIndirectTable := false

	for range maxChainLength {
		if int(index) >= len(table)/descSize {
			return fmt.Errorf("descriptor %d is outside its table", index)
		}
		desc := [descSize]byte(table[int(index)*descSize:]) // The guest cannot change this copy.
		addr := le.Uint64(desc[:])
		size := uint64(le.Uint32(desc[8:]))
		flags := le.Uint16(desc[12:])
		next := le.Uint16(desc[14:])

		if flags&descIndirect != 0 { // The chain goes on at the start of another table. Such tables cannot nest.
			table = q.memory.buffer(addr, size)
			isInOneRegion := uint64(len(table)) == size
			if inIndirectTable || !isInOneRegion {
				return errors.New("invalid table of indirect descriptors")
			}
			index = 0
			inIndirectTable = true
			continue
		}

		forReply := flags&descWrite != 0
		if err := c.addBuffer(q.memory, addr, size, forReply, uint64(maxMessage)); err != nil {
			return err
		}
		if flags&descNext == 0 {
			return nil
		}
		index = next
	}
	return fmt.Errorf("a request has over %d descriptors", maxChainLength)
}

// addBuffer adds one of the guest's buffers, which may span several regions, to the request or to the reply.
func (c *chain) addBuffer(m memory, addr, size uint64, forReply bool, maxMessage uint64) error {
	sizeSoFar := len(c.request)
	if forReply {
		sizeSoFar = c.replySize
	}
	if uint64(sizeSoFar)+size > maxMessage {
		return fmt.Errorf("a message is over the limit of %d bytes", maxMessage)
	}

	for size > 0 {
		part := m.buffer(addr, size)
		if part == nil {
			return fmt.Errorf("a buffer at %#x is outside the guest's memory", addr)
		}
		if forReply {
			c.replyBuffers = append(c.replyBuffers, part)
			c.replySize += len(part)
		} else {
			c.request = append(c.request, part...)
		}
		addr += uint64(len(part))
		size -= uint64(len(part))
	}
	return nil
}

// writeReply copies a reply into the guest's buffers.
func (c *chain) writeReply(reply []byte) {
	for _, buffer := range c.replyBuffers {
		copied := copy(buffer, reply)
		reply = reply[copied:]
	}
}
