// Package secret reads secrets and API keys on the host. The guest holds only placeholders. This package replaces the
// placeholders in the guest's requests with the secrets, and masks the secrets in the responses.
package secret

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"golang.org/x/net/http/httpguts"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// Values maps the names of secrets to their values, and also holds the text of each .env file. The values are byte
// slices, because JSON encoding would alter a string that is not valid UTF-8.
type Values map[string][]byte

// maxSize is the largest size of a secret. It is below the kernel's limit for one environment variable.
const maxSize = 64 << 10

// Read fetches all of a sandbox's secrets. Its errors never contain a secret's value.
func Read(ctx context.Context, sandbox *config.Sandbox) (Values, error) {
	values := Values{}
	for _, s := range sandbox.Secrets {
		forHeader := !s.Expose // The host puts such a secret into the headers of the guest's requests.
		value, err := read(ctx, sandbox, s.Source, forHeader)
		if err != nil {
			return nil, fmt.Errorf("secret %q: %w", s.Name, err)
		}
		values[s.Name] = value
	}
	for _, dotenv := range sandbox.Dotenvs {
		text, err := readDotenv(sandbox, dotenv)
		if err != nil {
			return nil, fmt.Errorf("dotenv %q: %w", dotenv.Path, err)
		}
		values[dotenvName(dotenv)] = text
	}
	return values, nil
}

// read fetches a value from a source, and checks that the value fits in an environment variable. If forHeader is true,
// the value must also fit in an HTTP header.
func read(ctx context.Context, sandbox *config.Sandbox, source config.Source, forHeader bool) ([]byte, error) {
	value, err := fetch(ctx, sandbox, source)
	value = clean(value)
	if err != nil {
		return value, err
	}

	switch {
	case len(value) == 0:
		err := errors.New(Describe(sandbox, source) + " is empty")
		return value, hint.Wrap(err, "put the secret there"+orAnotherSource)
	case len(value) > maxSize || bytes.ContainsRune(value, 0):
		err := errors.New("it is over 64 KiB or has a NUL byte, so it cannot be an environment variable")
		return value, hint.Wrap(err, "encode it, or share it as a file")
	case forHeader && !httpguts.ValidHeaderFieldValue(string(value)):
		err := errors.New("it has several lines or a control character, so it cannot be an HTTP header")
		return value, hint.Wrap(err, "make its source give only the value")
	}
	return value, nil
}

// clean removes what an editor or echo adds to a value: a byte order mark, and the line end after a single line.
// A value of several lines, such as a private key, keeps its line ends.
func clean(value []byte) []byte {
	value = bytes.TrimPrefix(value, []byte("\ufeff"))
	line := bytes.TrimRight(value, "\r\n")
	if bytes.ContainsRune(line, '\n') {
		return value
	}
	return line
}

// Placeholder returns the text that the guest holds in place of a secret. The placeholder is the same at every boot, so
// it stays valid if the guest saves it in a file. The placeholder need not be hard to guess, because it is useful only
// in requests that pass through this sandbox's own network.
func Placeholder(sandbox *config.Sandbox, name string) string {
	return "vivarium-placeholder-" + hostfs.Key(sandbox.Name, name)
}
