package certs

import (
	"crypto/x509"
	"fmt"

	"software.sslmate.com/src/go-pkcs12"
)

// JavaTrustStore converts a PEM bundle to a PKCS #12 trust store with no password, because Java reads no PEM bundle. It
// leaves out any certificate that Go cannot parse.
func JavaTrustStore(bundle []byte) ([]byte, error) {
	var entries []pkcs12.TrustStoreEntry
	for i, der := range decodeCertificates(bundle) {
		certificate, err := x509.ParseCertificate(der)
		if err != nil {
			continue
		}
		// Java keeps only one certificate of each name, so the names are numbers and not the certificates' subjects.
		entries = append(entries, pkcs12.TrustStoreEntry{Cert: certificate, FriendlyName: fmt.Sprint("ca-", i)})
	}
	return pkcs12.Passwordless.EncodeTrustStoreEntries(entries, "")
}
