package quarantine

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
)

// Fingerprint returns a hash of some changes: of their paths, and of the host's and the guest's version of each file. A
// user interface that shows changes can send their fingerprint along with the user's decision. If the fingerprint no
// longer matches, the user has decided on changes that are out of date.
func Fingerprint(changes []Change) string {
	hash := sha256.New()
	for _, c := range changes {
		hostDigest := ""
		if c.host != nil {
			hostDigest = c.host.digest
		}
		_, _ = fmt.Fprintf(hash, "%q %q %q\n", c.Path, hostDigest, c.guestDigest())
	}
	return hex.EncodeToString(hash.Sum(nil))
}
