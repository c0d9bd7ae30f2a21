package certs

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"sync"
	"time"
)

// An Authority is the certificate authority of one boot of a sandbox. Its private key never leaves this process's
// memory.
type Authority struct {
	root *tls.Certificate

	mu sync.Mutex
	// issued caches certificates by server name.
	issued map[string]*tls.Certificate
}

// NewAuthority returns an Authority with a new key, for the named sandbox.
func NewAuthority(sandbox string) (*Authority, error) {
	const maxNameLength = 40 // X.509 limits the whole common name to 64 characters.
	root, err := issue(&x509.Certificate{
		Subject: pkix.Name{
			Organization: []string{"vivarium"},
			CommonName:   "vivarium sandbox " + sandbox[:min(len(sandbox), maxNameLength)],
		},
		IsCA:           true,
		MaxPathLenZero: true,
		KeyUsage:       x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
	}, nil)
	if err != nil {
		return nil, err
	}
	return &Authority{root: root, issued: map[string]*tls.Certificate{}}, nil
}

// PEM returns the authority's own certificate, which the guest must trust.
func (a *Authority) PEM() []byte { return encodeCertificate(a.root.Leaf.Raw) }

// CertificateFor returns a server certificate for a DNS name.
func (a *Authority) CertificateFor(name string) (*tls.Certificate, error) {
	// The cache needs a bound, because under a wildcard rule the guest chooses the names.
	const maxCached = 1024
	a.mu.Lock()
	defer a.mu.Unlock()
	cached := a.issued[name]
	if cached != nil {
		return cached, nil
	}
	if len(a.issued) >= maxCached {
		clear(a.issued)
	}

	certificate, err := issue(&x509.Certificate{
		Subject:     pkix.Name{Organization: []string{"vivarium"}},
		DNSNames:    []string{name},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}, a.root)
	if err != nil {
		return nil, err
	}
	a.issued[name] = certificate
	return certificate, nil
}

// issue returns a certificate with a new key. The certificate is self-signed if issuer is nil.
func issue(template *x509.Certificate, issuer *tls.Certificate) (*tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	if issuer == nil {
		issuer = &tls.Certificate{PrivateKey: key, Leaf: template}
	}

	template.BasicConstraintsValid = true
	template.NotBefore = time.Now().AddDate(0, 0, -1)
	template.NotAfter = time.Now().AddDate(2, 0, 0)
	der, err := x509.CreateCertificate(rand.Reader, template, issuer.Leaf, key.Public(), issuer.PrivateKey)
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, err
	}
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}, nil
}
