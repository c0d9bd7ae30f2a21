package hostfs

import (
	"encoding/json"
	"fmt"
	"os"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// Stored marks a type whose values are kept on disk as JSON, by [Save] and [Load]. Its method is only a marker, and
// does nothing.
type Stored interface{ Stored() }

// An envelope wraps a stored value with the version of its format.
type envelope struct {
	Version int             `json:"version"`
	Data    json.RawMessage `json:"data"`
}

// Save atomically writes a value to path, together with the version of its format.
func Save(path string, version int, value Stored) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	content, err := json.MarshalIndent(envelope{Version: version, Data: data}, "", "  ")
	if err != nil {
		return err
	}
	return WriteFile(path, append(content, '\n'))
}

// Load reads a value that [Save] wrote. It refuses a file whose format is newer than version, because this build of
// vivarium would not know the newer fields, and would lose them when it saved the value again.
func Load[T Stored](path string, version int) (T, error) {
	var value T
	content, err := os.ReadFile(path)
	if err != nil {
		return value, err
	}

	var stored envelope
	if err := json.Unmarshal(content, &stored); err != nil {
		return value, damagedError(path, err)
	}
	if stored.Version > version {
		return value, hint.Wrap(fmt.Errorf("%s was written by a later vivarium", path), "upgrade vivarium")
	}
	if err := json.Unmarshal(stored.Data, &value); err != nil {
		return value, damagedError(path, err)
	}
	return value, nil
}

func damagedError(path string, cause error) error {
	return hint.Wrap(fmt.Errorf("%s is damaged: %w", path, cause), "delete it, and run the command again")
}
