package gitpush

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// This file reads the commands at the start of a push, and writes the response that rejects a push. The format is that
// of gitprotocol-pack(5).

const (
	// maxCommandBytes bounds the commands of one push, which the host holds in memory.
	maxCommandBytes = 256 << 10
	// A packet starts with its own length, as this many hexadecimal digits. The packet "0000" ends a list.
	lengthSize  = 4
	flushPacket = "0000"
)

// A Push is the start of the body of a request to git-receive-pack.
type Push struct {
	// Commands is empty in the probe that git sends before a large push.
	Commands []Command
	// Raw holds every byte that was read, so that the caller can forward the whole body.
	Raw          []byte
	capabilities []string
}

// A Command asks the server to move one ref.
type Command struct {
	Ref     string
	Deletes bool
}

var (
	// commandLine matches "OLD-ID NEW-ID REF". Its groups are the new ID if it is SHA-1, the new ID if it is SHA-256, and
	// the ref.
	commandLine = lazy.Regexp(`^(?:[0-9a-f]{40} ([0-9a-f]{40})|[0-9a-f]{64} ([0-9a-f]{64})) (refs/[^*]+)$`)
	shallowLine = lazy.Regexp(`^shallow (?:[0-9a-f]{40}|[0-9a-f]{64})$`)

	errMalformed = errors.New("the push is not in the form that git sends")
)

// ReadPush reads the commands of a push from a request's body, and not a byte more. It refuses any line that it does
// not fully understand, because the server might take that line for a command.
func ReadPush(body io.Reader) (Push, error) {
	var push Push
	for {
		packet, err := readPacket(body)
		if err != nil {
			return Push{}, err
		}
		push.Raw = append(push.Raw, packet...)
		if len(push.Raw) > maxCommandBytes {
			return Push{}, errors.New("the push has over 256 KiB of commands; push fewer refs at once")
		}
		if string(packet) == flushPacket {
			return push, nil
		}
		if err := push.addLine(string(packet[lengthSize:])); err != nil {
			return Push{}, err
		}
	}
}

// readPacket returns one packet, including its length.
func readPacket(body io.Reader) ([]byte, error) {
	header := make([]byte, lengthSize)
	if _, err := io.ReadFull(body, header); err != nil {
		return nil, errMalformed
	}
	if string(header) == flushPacket {
		return header, nil
	}
	size, err := strconv.ParseUint(string(header), 16, 16)
	if err != nil || size <= lengthSize {
		return nil, errMalformed
	}

	payload := make([]byte, size-lengthSize)
	if _, err := io.ReadFull(body, payload); err != nil {
		return nil, errMalformed
	}
	return append(header, payload...), nil
}

// addLine adds the payload of one packet to the push. The client's capabilities may follow the command, after a NUL.
func (p *Push) addLine(line string) error {
	line, capabilities, _ := strings.Cut(strings.TrimSuffix(line, "\n"), "\x00")
	for capability := range strings.FieldsSeq(capabilities) {
		name, _, _ := strings.Cut(capability, "=") // Git reads "push-options=x" as "push-options", so keep only the name.
		p.capabilities = append(p.capabilities, name)
	}
	if line == "push-cert" {
		return errors.New("a signed push cannot be checked; push without --signed")
	}
	if shallowLine().MatchString(line) {
		return nil // The line only says where a shallow clone's history ends, and moves no ref.
	}

	match := commandLine().FindStringSubmatch(line)
	if match == nil {
		return errMalformed
	}
	newID := match[1] + match[2] // One of the two groups is empty.
	ref := match[3]
	if invalidRef().MatchString(ref) || strings.Contains(capabilities, "\x00") {
		return errMalformed
	}
	deletes := strings.Trim(newID, "0") == "" // An ID of all zeros deletes the ref.
	p.Commands = append(p.Commands, Command{Ref: ref, Deletes: deletes})
	return nil
}

// WantsReport reports whether the client understands the result of [Push.Rejection].
func (p Push) WantsReport() bool {
	return slices.Contains(p.capabilities, "report-status") || slices.Contains(p.capabilities, "report-status-v2")
}

// Rejection returns the body of a response that rejects every command of the push. Git prints the reason after each
// ref.
func (p Push) Rejection(reason string) []byte {
	const (
		dataBand = "\x01"
		// maxPayload keeps a packet far below the protocol's limit.
		maxPayload = 8000
	)
	report := packet("unpack ok\n")
	for _, command := range p.Commands {
		line := "ng " + command.Ref + " " + reason // "ng" is the protocol's word for a rejected ref.
		report = append(report, packet(line[:min(len(line), maxPayload)]+"\n")...)
	}
	report = append(report, flushPacket...)
	if !slices.Contains(p.capabilities, "side-band-64k") {
		return report
	}

	// The client expects several streams in one, so wrap the report in packets of the data stream.
	var multiplexed []byte
	for chunk := range slices.Chunk(report, maxPayload) {
		multiplexed = append(multiplexed, packet(dataBand+string(chunk))...)
	}
	return append(multiplexed, flushPacket...)
}

func packet(payload string) []byte {
	return fmt.Appendf(nil, "%04x%s", lengthSize+len(payload), payload)
}
