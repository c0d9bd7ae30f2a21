package oci

import (
	"errors"
	"io"
	"net/http"
	"path"
	"strings"
	"time"
)

// A limitedTransport limits what a hostile server can do with its responses. It adds the checks that the registry
// library lacks.
type limitedTransport struct{ inner http.RoundTripper }

const (
	maxRedirects = 10
	// stallTimeout is how long a response's body may deliver nothing.
	stallTimeout = time.Minute
)

func (t limitedTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	// After a redirect, a request's Response field is the response that redirected to it. Follow that chain back to the
	// original request, and count the redirects.
	original := request
	for redirects := 0; original.Response != nil; redirects++ {
		if redirects == maxRedirects {
			return nil, errors.New("the server redirects without end")
		}
		original = original.Response.Request
	}

	response, err := t.inner.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	// The registry library does not hash a manifest of schema 1, but trusts the digest that the server claims. A server
	// could then put its own content into the cache under the digest of another image.
	if strings.Contains(strings.ToLower(response.Header.Get("Content-Type")), "distribution.manifest.v1") {
		_ = response.Body.Close()
		return nil, errors.New("the image has a manifest of schema 1, which is obsolete and cannot be verified")
	}

	body := response.Body
	isManifest := path.Base(path.Dir(original.URL.Path)) == "manifests" // as in /v2/NAME/manifests/TAG
	if isManifest {
		body = http.MaxBytesReader(nil, body, maxJSONSize)
	}
	stallTimer := time.AfterFunc(stallTimeout, func() { _ = body.Close() })
	response.Body = watchedBody{ReadCloser: body, stallTimer: stallTimer}
	return response, nil
}

// A watchedBody is a response body with a timer. The timer closes the body if no read starts for stallTimeout.
type watchedBody struct {
	io.ReadCloser
	stallTimer *time.Timer
}

func (b watchedBody) Read(p []byte) (int, error) {
	b.stallTimer.Reset(stallTimeout)
	return b.ReadCloser.Read(p)
}

func (b watchedBody) Close() error {
	b.stallTimer.Stop()
	return b.ReadCloser.Close()
}
