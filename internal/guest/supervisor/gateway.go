package supervisor

import (
	"io"
	"net"
	"time"
)

// serveGateway accepts connections on [proto.GatewayAddress], and relays each to the host over the control channel.
// That is how the guest's processes reach the host's model proxy, and how tasks ask questions.
//
// Every guest has the gateway, so that a first agent can be added without a restart. Until the sandbox has an agent,
// the host answers no request.
func (s *supervisor) serveGateway() {
	for {
		client, err := s.gateway.Accept()
		if err != nil { // The process is out of descriptors for now.
			time.Sleep(100 * time.Millisecond)
			continue
		}
		go s.relayToHost(client)
	}
}

// relayToHost copies both ways between a client and a new stream to the host.
func (s *supervisor) relayToHost(client net.Conn) {
	defer client.Close()
	stream, err := s.session.Dial()
	if err != nil {
		return
	}

	go func() {
		defer stream.Close()
		_, _ = io.Copy(stream, client)
	}()
	_, _ = io.Copy(client, stream)
	_ = client.Close()
	_, _ = io.Copy(io.Discard, stream) // The host would otherwise block on writing the rest.
}
