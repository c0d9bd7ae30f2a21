package supervisor

import (
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
)

// relaySSHAgent runs this process as a relay to an SSH agent. It listens on a Unix socket at path, writes each request
// to its standard output, and reads the response from its standard input. It relays one request at a time.
func relaySSHAgent(path string) error {
	listener, err := net.Listen("unix", path)
	if err != nil {
		return err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		return err
	}
	fmt.Fprintln(os.Stderr, "listening") // The host waits for this line before it uses the socket.

	var stdioMu sync.Mutex
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go relayAgentClient(conn, &stdioMu)
	}
}

// relayAgentClient relays the requests of one client. It holds stdioMu from each request until its response.
func relayAgentClient(conn net.Conn, stdioMu *sync.Mutex) {
	defer conn.Close()
	for {
		request, err := readAgentMessage(conn)
		if err != nil {
			return
		}

		stdioMu.Lock()
		_, _ = os.Stdout.Write(request) // If this write fails, so does the read.
		response, err := readAgentMessage(os.Stdin)
		stdioMu.Unlock()
		if err != nil {
			return
		}
		_, _ = conn.Write(response)
	}
}

// readAgentMessage reads one message of the SSH agent protocol. The result includes the four-byte length prefix.
func readAgentMessage(r io.Reader) ([]byte, error) {
	const (
		prefixSize = 4
		maxSize    = 256 << 10 // OpenSSH has the same limit.
	)
	message := make([]byte, prefixSize)
	if _, err := io.ReadFull(r, message); err != nil {
		return nil, err
	}
	size := binary.BigEndian.Uint32(message)
	if size > maxSize {
		return nil, io.ErrShortBuffer
	}

	message = append(message, make([]byte, size)...)
	_, err := io.ReadFull(r, message[prefixSize:])
	return message, err
}
