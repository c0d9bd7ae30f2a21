package vhostuser

import (
	"bytes"
	"io"
	"net"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

const (
	memorySize = 1 << 16
	queueSize  = 8
	// hypervisorBase is the hypervisor's address of the guest's memory.
	hypervisorBase = 0x7f0000000000

	// These are addresses in the guest's memory.
	descAt    = 0
	availAt   = 0x1000
	usedAt    = 0x2000
	requestAt = 0x3000
	replyAt   = 0x4000
	tableAt   = 0x5000
)

// A frontEnd plays the hypervisor and the guest's driver.
type frontEnd struct {
	t          *testing.T
	conn       *net.UnixConn
	memory     []byte
	kick, call *os.File
	// served receives the result of Serve.
	served chan error
}

// connect serves a device that answers each request in upper case, and sets up the device's one queue.
func connect(t *testing.T) *frontEnd {
	ours, theirs, err := fds.SocketPair()
	testenv.Must(t, err)
	f := &frontEnd{
		t:      t,
		conn:   unixConn(t, ours),
		kick:   newEventFD(t),
		call:   newEventFD(t),
		served: make(chan error, 1),
	}
	device := Device{
		Queues:     1,
		MaxMessage: 1024,
		Handle:     func(request, reply []byte) int { return copy(reply, bytes.ToUpper(request)) },
	}
	serverConn := unixConn(t, theirs)
	go func() { f.served <- Serve(serverConn, device) }()

	ram, err := fds.MemoryFile("ram")
	testenv.Must(t, err)
	testenv.Must(t, ram.Truncate(memorySize))
	f.memory, err = unix.Mmap(int(ram.Fd()), 0, memorySize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	testenv.Must(t, err)

	features := f.send(getFeatures, nil)
	f.send(setFeatures, words(features))
	f.send(setMemTable, words(1, 0, memorySize, hypervisorBase, 0), ram)
	f.send(setVringNum, words(queueSize<<32))
	f.send(setVringAddr, words(0, hypervisorBase+descAt, hypervisorBase+usedAt, hypervisorBase+availAt, 0))
	f.send(setVringCall, words(0), f.call)
	f.send(setVringKick, words(0), f.kick)
	f.send(setVringEnable, words(1<<32))
	return f
}

// unixConn turns a socket file into a connection, and closes the file.
func unixConn(t *testing.T, file *os.File) *net.UnixConn {
	defer file.Close()
	conn, err := net.FileConn(file)
	testenv.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn.(*net.UnixConn)
}

func newEventFD(t *testing.T) *os.File {
	fd, err := unix.Eventfd(0, unix.EFD_NONBLOCK)
	testenv.Must(t, err)
	return os.NewFile(uintptr(fd), "event")
}

// words encodes 64-bit values. In a message about a queue, the low half
// of the first word is the queue's index, and the high half is the argument.
func words(values ...uint64) []byte {
	var encoded []byte
	for _, value := range values {
		encoded = le.AppendUint64(encoded, value)
	}
	return encoded
}

func descriptor(addr, size, flags, next uint64) []byte { return words(addr, size|flags<<32|next<<48) }

// send sends a message with at most one file, and returns the value in the server's reply.
func (f *frontEnd) send(request uint32, payload []byte, files ...*os.File) uint64 {
	var rights []byte
	for _, file := range files {
		rights = unix.UnixRights(int(file.Fd()))
	}
	out := le.AppendUint32(nil, request)
	out = le.AppendUint32(out, flagVersion|flagNeedReply)
	out = le.AppendUint32(out, uint32(len(payload)))
	out = append(out, payload...)
	_, _, err := f.conn.WriteMsgUnix(out, rights, nil)
	testenv.Must(f.t, err)

	reply := make([]byte, headerSize+8)
	_, err = io.ReadFull(f.conn, reply)
	testenv.Must(f.t, err)
	return le.Uint64(reply[headerSize:])
}

// submit puts descriptors at the start of the table, offers the first as a request, and kicks the queue.
func (f *frontEnd) submit(descriptors ...[]byte) {
	copy(f.memory[descAt:], bytes.Join(descriptors, nil))
	ringHeader(f.memory[availAt:]).Add(1 << 16)
	_, err := f.kick.Write(words(1))
	testenv.Must(f.t, err)
}

// awaitReply waits for an interrupt after which every request is answered, and checks the reply at replyAt.
func (f *frontEnd) awaitReply(want string) {
	f.t.Helper()
	for {
		_, err := f.call.Read(make([]byte, 8))
		testenv.Must(f.t, err)
		if ringIndex(f.memory[usedAt:]) == ringIndex(f.memory[availAt:]) {
			break
		}
	}
	got := string(f.memory[replyAt:][:len(want)])
	if got != want {
		f.t.Errorf("got %q, want %q", got, want)
	}
}

// Before 10.2, QEMU does not wait for the server when the guest masks or unmasks an interrupt.
// So a reply can be announced on the old descriptor after QEMU has stopped reading that descriptor.
func TestAReplyIsAnnouncedAgainOnANewCallDescriptor(t *testing.T) {
	f := connect(t)
	copy(f.memory[requestAt:], "early")
	f.submit(descriptor(requestAt, 5, descNext, 1), descriptor(replyAt, 5, descWrite, 0))
	f.awaitReply("EARLY")

	next := newEventFD(t)
	f.send(setVringCall, words(0), next)
	ready, err := unix.Poll([]unix.PollFd{{Fd: int32(next.Fd()), Events: unix.POLLIN}}, 0)
	if err != nil || ready != 1 {
		t.Errorf("the new descriptor was not signalled: %v", err)
	}
}

func TestServesPausesAndResumes(t *testing.T) {
	f := connect(t)
	copy(f.memory[requestAt:], "direct")
	f.submit(
		descriptor(requestAt, 6, descNext, 1),
		descriptor(replyAt, 2, descWrite|descNext, 2),
		descriptor(replyAt+2, 9, descWrite, 0),
	)
	f.awaitReply("DIRECT")

	f.send(setVringEnable, words(0))
	base := f.send(getVringBase, words(0)) >> 32
	if base != 1 {
		t.Errorf("the queue stopped at %d", base)
	}

	// A request that arrives during the pause must wait until the queue is enabled again.
	copy(f.memory[requestAt:], "paused")
	copy(f.memory[tableAt:], append(descriptor(requestAt, 6, descNext, 1), descriptor(replyAt, 6, descWrite, 0)...))
	f.submit(descriptor(tableAt, 2*descSize, descIndirect, 0))
	f.send(setVringBase, words(1<<32))
	f.send(setVringKick, words(0), f.kick)
	used := ringIndex(f.memory[usedAt:])
	if used != 1 {
		t.Errorf("%d requests were answered by a queue that is stopped", used-1)
	}
	f.send(setVringEnable, words(1<<32))
	f.awaitReply("PAUSED")

	testenv.Must(t, f.conn.Close())
	testenv.Must(t, <-f.served)
}

func TestHostileQueues(t *testing.T) {
	for want, desc := range map[string][]byte{
		"over 4096 descriptors":      descriptor(requestAt, 0, descNext, 0),
		"outside its table":          descriptor(requestAt, 1, descNext, queueSize),
		"outside the guest's memory": descriptor(memorySize-1, 2, descWrite, 0),
		"over the limit":             descriptor(0, 1<<32-1, 0, 0),
		"invalid table":              descriptor(descAt, descSize, descIndirect, 0),
	} {
		f := connect(t)
		f.submit(desc)
		err := <-f.served
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
}

func FuzzChain(f *testing.F) {
	f.Add(append(descriptor(0, 16, descNext, 1), descriptor(8, 8, descWrite, 0)...), uint16(0))
	f.Add(descriptor(1<<64-1, 16, descIndirect, 0), uint16(0))
	f.Fuzz(func(t *testing.T, ram []byte, head uint16) {
		const limit = 64
		var c chain
		q := &queue{memory: memory{{data: ram}}, desc: ram}
		if err := c.read(q, head, limit); err != nil {
			return
		}
		if len(c.request) > limit || c.replySize > limit {
			t.Errorf("a request of %d bytes, with room for %d", len(c.request), c.replySize)
		}
	})
}

func FuzzMessage(f *testing.F) {
	f.Add(uint8(setMemTable), words(9, 0, 1<<63, 0, 0))
	f.Add(uint8(setVringNum), words(1<<32|200))
	f.Add(uint8(setVringAddr), words(0, 1<<64-1, 2, 3))
	f.Fuzz(func(t *testing.T, request uint8, payload []byte) {
		s := &server{queues: make([]queue, 1)}
		m := &message{request: uint32(request)}
		copy(m.payload[:], payload)
		_, _, _ = s.apply(m)
		if err := s.queues[0].locateRings(s.memory); err == nil {
			t.Error("a queue was found in a guest that has no memory")
		}
	})
}
