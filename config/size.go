package config

import (
	"fmt"
	"math/big"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// A Size is a number of bytes. Every size in a [Sandbox] is a whole number of mebibytes.
type Size int64

// These are the binary units of a [Size].
const (
	MiB Size = 1 << 20
	GiB Size = 1 << 30
	tib Size = 1 << 40
)

// String formats the size in the largest of TiB, GiB and MiB that divides it exactly, or else in bytes.
func (s Size) String() string {
	switch {
	case s != 0 && s%tib == 0:
		return fmt.Sprintf("%dTiB", s/tib)
	case s != 0 && s%GiB == 0:
		return fmt.Sprintf("%dGiB", s/GiB)
	case s%MiB == 0:
		return fmt.Sprintf("%dMiB", s/MiB)
	}
	return fmt.Sprintf("%dB", int64(s))
}

// sizePattern matches a size in lower case. Its groups are the number, the first letter of a unit such as "gib", "gb",
// "gi" or "g", and the unit "b". At most one of the last two groups is set.
var sizePattern = lazy.Regexp(`^(\d{1,20}(?:\.\d{1,20})?)\pZ*(?:([kmgt])(?:i?b|i)?|(b))?$`)

// ParseSize parses a size as it is written in a configuration, such as "512MiB" or "1.5G". A unit is required, and
// every unit is binary, so "1GB" equals "1GiB". The result is rounded up to a whole number of mebibytes.
func ParseSize(written string) (Size, error) {
	size, complaint := parseSize(written)
	if complaint != "" {
		return 0, fmt.Errorf("%q is not a size. %s", written, complaint)
	}
	return size, nil
}

// parseSize parses a size as Docker does, where every unit is binary, and rounds it up to a mebibyte.
// If the text is not a size, complaint is a sentence that says why.
func parseSize(written string) (size Size, complaint string) {
	match := sizePattern().FindStringSubmatch(strings.ToLower(strings.TrimSpace(written)))
	if match == nil {
		return 0, `Write a number and a unit, such as "512MiB" or "1.5GiB".`
	}
	number := match[1]
	unit := match[2] + match[3] // This is one letter, or empty.
	if unit == "" {
		return 0, fmt.Sprintf(`A size needs a unit: "%sMiB" or "%[1]sGiB", for example.`, number)
	}

	amount, _ := new(big.Rat).SetString(number) // sizePattern matches only valid numbers.
	powerOf1024 := strings.Index("bkmgt", unit)
	unitBytes := int64(1) << (10 * powerOf1024)
	mebibytes, _ := amount.Mul(amount, big.NewRat(unitBytes, int64(MiB))).Float64()

	const maxMebibytes = 1 << 40 // This exceeds every limit, yet does not overflow as a number of bytes.
	whole := Size(min(mebibytes, maxMebibytes))
	if float64(whole) < mebibytes {
		whole++
	}
	return whole * MiB, ""
}
