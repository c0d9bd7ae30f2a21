// Package certs finds the CA certificates that the host trusts. It also owns each sandbox's certificate authority, with
// which the host intercepts TLS connections to the servers that receive the sandbox's secrets.
package certs

import (
	"crypto/x509"
	"encoding/pem"
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// Variables lists the environment variables through which various tools are given a file of CA certificates. On the
// host, vivarium trusts the files that these variables name, as well as the system's bundle. In the guest, vivarium
// points all of the variables at one bundle.
var Variables = []string{
	"SSL_CERT_FILE",
	"NIX_SSL_CERT_FILE",
	"CURL_CA_BUNDLE",
	"GIT_SSL_CAINFO",
	"NODE_EXTRA_CA_CERTS",
	"REQUESTS_CA_BUNDLE",
	"PIP_CERT",
	"AWS_CA_BUNDLE",
	"CARGO_HTTP_CAINFO",
	"DENO_CERT",
	"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
	"CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
}

// DefaultBundlePath is where Debian, Arch and NixOS keep their bundle of CA certificates.
const DefaultBundlePath = "/etc/ssl/certs/ca-certificates.crt"

// systemPaths are the places where distributions keep their bundle of CA certificates.
var systemPaths = []string{
	DefaultBundlePath,
	"/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", // Fedora and RHEL; as released, Fedora 44 has no other path
	"/etc/pki/tls/certs/ca-bundle.crt",
	"/etc/ssl/ca-bundle.pem", // openSUSE
	"/etc/ssl/cert.pem",
}

// SystemPath returns the path of the distribution's bundle, or "" if the host has no bundle.
func SystemPath() string {
	for _, path := range systemPaths {
		if unix.Access(path, unix.R_OK) == nil {
			return path
		}
	}
	return ""
}

// System returns the distribution's bundle, which includes the certificates that an administrator has added. The result
// is empty if the host has no bundle.
func System() []byte {
	bundle, _ := os.ReadFile(SystemPath()) // Check reports a missing bundle.
	return bundle
}

// Check returns an error if the host trusts no certificate authority at all.
func Check() error {
	if SystemPath() != "" || len(Extra()) > 0 {
		return nil
	}
	return hint.Wrap(
		errors.New("this host has no bundle of CA certificates, so it can verify no HTTPS server"),
		"install the package ca-certificates, or point SSL_CERT_FILE at a bundle",
	)
}

// Extra returns, as PEM, the certificates in the files that [Variables] and SSL_CERT_DIR name in this process's
// environment. It takes nothing else from those files, because a file may also hold a private key.
func Extra() []byte {
	var bundle []byte
	seen := map[string]bool{}
	for _, path := range extraPaths() {
		content, _ := os.ReadFile(path) // The tools that read these variables skip a missing file too.
		for _, der := range decodeCertificates(content) {
			if !seen[string(der)] {
				seen[string(der)] = true
				bundle = append(bundle, encodeCertificate(der)...)
			}
		}
	}
	return bundle
}

// extraPaths returns the values of [Variables], and the files in the directories of SSL_CERT_DIR.
func extraPaths() []string {
	var paths []string
	for _, name := range Variables {
		paths = append(paths, os.Getenv(name))
	}
	for _, dir := range filepath.SplitList(os.Getenv("SSL_CERT_DIR")) {
		entries, _ := os.ReadDir(dir)
		for _, entry := range entries {
			paths = append(paths, filepath.Join(dir, entry.Name()))
		}
	}
	return paths
}

// decodeCertificates returns the DER form of each certificate in a PEM file, and skips all other blocks.
func decodeCertificates(content []byte) [][]byte {
	var certificates [][]byte
	for {
		block, rest := pem.Decode(content)
		if block == nil {
			return certificates
		}
		if block.Type == "CERTIFICATE" {
			certificates = append(certificates, block.Bytes)
		}
		content = rest
	}
}

func encodeCertificate(der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
}

// Pool returns a pool of the distribution's certificates and the extra certificates, which are in PEM form.
func Pool(extra []byte) *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AppendCertsFromPEM(System())
	pool.AppendCertsFromPEM(extra)
	return pool
}
