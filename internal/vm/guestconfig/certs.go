package guestconfig

import (
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/image/guestimage"
	"github.com/vivarium-sandbox/vivarium/internal/net/certs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// A CABundle replaces the CA certificates of a guest's image. The zero value leaves them alone.
type CABundle struct {
	// CopyOf, if it is set, is the path at which the guest can read the host's CA certificates. The bundle consists of
	// that file's content, followed by the field PEM.
	CopyOf string
	PEM    []byte
	// Paths are where the bundle is written in the guest. Environment variables point to the first path. The other paths
	// are for software that ignores those variables.
	Paths []string
	// ForJava holds all of the bundle's certificates as a Java trust store. It is nil unless [CABundle.WithJavaTrustStore]
	// has set it.
	ForJava []byte
}

// WithJavaTrustStore returns the bundle with ForJava set.
func (b CABundle) WithJavaTrustStore() (CABundle, error) {
	certificates := b.PEM
	if b.CopyOf != "" { // PEM lacks the host's certificates, because the guest copies those itself.
		certificates = slices.Concat(certs.System(), b.PEM)
	}
	store, err := certs.JavaTrustStore(certificates)
	b.ForJava = store
	return b, err
}

// LoadCABundle returns the bundle for a guest that has a network. The bundle holds the host's CA certificates, then the
// certificates that a container image adds, and then the PEM certificates in extra.
//
// If the guest would gain no certificate, LoadCABundle returns the zero value.
func LoadCABundle(image guestimage.Image, extra []byte) CABundle {
	hostPath := certs.SystemPath()
	extra = slices.Concat(image.Certificates, extra)
	// An image that uses the host's system already has the host's certificates, including any that an administrator added.
	needsHostCertificates := hostPath != "" && !image.UsesHostSystem
	if len(extra) == 0 && !needsHostCertificates {
		return CABundle{}
	}

	bundle := CABundle{
		CopyOf: image.HostCertificates,
		PEM:    slices.Concat([]byte("\n"), extra),
		Paths:  []string{CABundlePath, certs.DefaultBundlePath},
	}
	if bundle.CopyOf == "" { // The guest cannot read the host's certificates, so they must be sent.
		bundle.PEM = slices.Concat(certs.System(), bundle.PEM)
	}
	if image.UsesHostSystem && hostPath != "" {
		// On Fedora and Arch, several symbolic links lead to one bundle, so the file that they lead to is replaced too.
		bundle.Paths = slices.Compact([]string{CABundlePath, hostfs.Resolve(hostPath), hostPath})
	}
	return bundle
}
