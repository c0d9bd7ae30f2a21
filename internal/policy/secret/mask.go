package secret

import (
	"bytes"
	"io"
	"net/http"
)

// A Mask overwrites secrets with asterisks in a response, which may echo the request's headers. Masking never changes
// the length of the data.
type Mask [][]byte

// With returns the mask with one more value to overwrite. It ignores a short value, because a short value would also
// occur by chance, and masking it would corrupt a download.
func (m Mask) With(value string) Mask {
	const minLength = 8
	if len(value) < minLength {
		return m
	}
	return append(m, []byte(value))
}

// overwrite masks every secret in data, in place.
func (m Mask) overwrite(data []byte) {
	for _, value := range m {
		rest := data
		for {
			i := bytes.Index(rest, value)
			if i < 0 {
				break
			}
			copy(rest[i:], bytes.Repeat([]byte("*"), len(value)))
			rest = rest[i+len(value):]
		}
	}
}

// Header masks the values of header in place.
func (m Mask) Header(header http.Header) {
	for _, values := range header {
		for i := range values {
			value := []byte(values[i])
			m.overwrite(value)
			values[i] = string(value)
		}
	}
}

// partialMatch returns the length of the longest suffix of data that could be the start of a secret.
func (m Mask) partialMatch(data []byte) int {
	length := 0
	for _, value := range m {
		for n := min(len(value)-1, len(data)); n > length; n-- {
			if bytes.HasPrefix(value, data[len(data)-n:]) {
				length = n
				break
			}
		}
	}
	return length
}

// Body returns a reader that masks a response body. If body is also a writer, as it is after a protocol upgrade, the
// result is a writer too.
func (m Mask) Body(body io.ReadCloser) io.ReadCloser {
	masked := &maskedBody{ReadCloser: body, mask: m}
	if upgraded, ok := body.(io.Writer); ok {
		return struct {
			io.ReadCloser
			io.Writer
		}{masked, upgraded}
	}
	return masked
}

// If a read ends with what could be the start of a secret, those bytes are withheld until more data comes. But a very
// short match often occurs by chance, and withholding it would stall an interactive protocol. So a match of up to
// maxLeakedPrefix bytes is delivered at once, and that much of a real secret may reach the guest unmasked.
const maxLeakedPrefix = 3

// A maskedBody masks a stream, even if a secret is split across reads.
type maskedBody struct {
	io.ReadCloser
	mask Mask

	// buffer holds data that has been read and masked.
	buffer []byte
	// delivered is the number of bytes at the start of buffer that Read has already returned.
	delivered int
	// withheld is the number of bytes at the end of buffer that Read may not return yet, as they may start a secret.
	withheld int
	// err is the error that ended the underlying stream.
	err error
}

func (b *maskedBody) Read(p []byte) (int, error) {
	for b.available() == 0 && b.err == nil && len(p) > 0 {
		b.fill(p)
	}

	n := copy(p, b.buffer[b.delivered:b.delivered+b.available()])
	b.delivered += n
	if b.available() > 0 {
		return n, nil
	}
	return n, b.err
}

// available returns the number of buffered bytes that Read may return now.
func (b *maskedBody) available() int {
	return max(0, len(b.buffer)-b.withheld-b.delivered)
}

// fill reads once from the underlying stream, and adds the masked data to the buffer. scratch is temporary space for
// that read.
func (b *maskedBody) fill(scratch []byte) {
	// The last few delivered bytes stay in the buffer. If they are the start of a secret, overwrite needs them to
	// recognize the secret and mask the rest of it.
	dropped := max(0, b.delivered-maxLeakedPrefix)
	kept := copy(b.buffer, b.buffer[dropped:])
	b.delivered -= dropped

	n, err := b.ReadCloser.Read(scratch)
	b.err = err
	b.buffer = append(b.buffer[:kept], scratch[:n]...)
	b.mask.overwrite(b.buffer)

	b.withheld = b.mask.partialMatch(b.buffer)
	if err == io.EOF || b.withheld <= maxLeakedPrefix {
		b.withheld = 0
	}
}
