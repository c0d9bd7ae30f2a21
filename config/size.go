package config

import (
	"fmt"
	"math/big"
	"regexp"
	"strings"
)

// A Size is a number of bytes. Those of a [Sandbox] are whole mebibytes.
type Size int64

// Units of size.
const (
	MiB Size = 1 << 20
	GiB Size = 1 << 30
	tib Size = 1 << 40
)

// String gives the size in the largest unit that divides it.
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

var sizePattern = regexp.MustCompile(`^(\d{1,20}(?:\.\d{1,20})?)\pZ*(?:([kmgt])(?:i?b|i)?|(b))?$`)

// ParseSize reads a size as the file would.
func ParseSize(written string) (Size, error) {
	size, complaint := parseSize(written)
	if complaint != "" {
		return 0, fmt.Errorf("%q is no size. %s", written, complaint)
	}
	return size, nil
}

// parseSize reads a size as Docker does: every unit is binary. It rounds up to
// a mebibyte. If it cannot, it returns a sentence that says why.
func parseSize(written string) (size Size, complaint string) {
	match := sizePattern.FindStringSubmatch(strings.ToLower(strings.TrimSpace(written)))
	if match == nil {
		return 0, `Write a number and a unit, such as "512MiB" or "1.5GiB".`
	}
	number, unit := match[1], match[2]+match[3]
	if unit == "" {
		return 0, fmt.Sprintf(`A size needs a unit: "%sMiB" or "%[1]sGiB", for example.`, number)
	}
	amount, _ := new(big.Rat).SetString(number)
	mebibytes, _ := amount.Mul(amount, big.NewRat(1<<(10*strings.Index("bkmgt", unit)), int64(MiB))).Float64()
	const tooMany = 1 << 40 // beyond every limit, and clear of overflow
	whole := Size(min(mebibytes, tooMany))
	if float64(whole) < mebibytes {
		whole++
	}
	return whole * MiB, ""
}
