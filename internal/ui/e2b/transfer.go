package e2b

import (
	"cmp"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"io"
	"mime"
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/control/ondemand"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/ui/httpserver"
)

// This file uploads and downloads files. Their content is streamed, so its size does not matter.

const (
	filesPath      = "/files"
	metadataPrefix = "X-Metadata-"
)

func filesOf(r *http.Request) ondemand.Files {
	return sessionOf(r.Context()).Files(r.URL.Query().Get("username"))
}

func download(w http.ResponseWriter, r *http.Request) error {
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	content, err := filesOf(r).Read(ctx, r.URL.Query().Get("path"))
	if err != nil {
		return err
	}
	// A browser can download the file through a signed URL, which has the same origin as the dashboard. So the browser
	// must never render the guest's file as a page.
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Content-Disposition", "attachment")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	if _, err := io.Copy(w, content); err != nil {
		panic(http.ErrAbortHandler) // Drop the connection, or the truncated file would look complete.
	}
	return nil
}

type writeInfo struct {
	Name     string            `json:"name"`
	Type     string            `json:"type"`
	Path     string            `json:"path"`
	Metadata map[string]string `json:"metadata,omitempty"`
}

// upload writes the request's body to one file, or each part of a form to the file that the part names.
func upload(w http.ResponseWriter, r *http.Request) error {
	if r.Header.Get("Content-Encoding") == "gzip" {
		unzipped, err := gzip.NewReader(r.Body)
		if err != nil {
			return badRequest("the body is not in gzip's format: %w", err)
		}
		r.Body = unzipped
	}
	if strings.HasPrefix(r.Header.Get("Content-Type"), "multipart/") {
		return uploadParts(w, r)
	}
	written, err := writeFile(r, r.URL.Query().Get("path"), r.Body)
	if err != nil {
		return err
	}
	writeJSON(w, http.StatusOK, []writeInfo{written})
	return nil
}

func uploadParts(w http.ResponseWriter, r *http.Request) error {
	parts, err := r.MultipartReader()
	if err != nil {
		return badRequest("the body is not a form: %w", err)
	}
	all := []writeInfo{}
	for {
		part, err := parts.NextRawPart()
		if errors.Is(err, io.EOF) {
			writeJSON(w, http.StatusOK, all)
			return nil
		}
		if err != nil {
			return badRequest("the form is not valid: %w", err)
		}
		if part.FormName() != "file" {
			continue
		}
		// The header is parsed here because Part.FileName would drop the directories.
		_, disposition, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
		// A path in the query wins, because a signed URL's signature covers only that path.
		written, err := writeFile(r, cmp.Or(r.URL.Query().Get("path"), disposition["filename"]), part)
		if err != nil {
			return err
		}
		all = append(all, written)
	}
}

func writeFile(r *http.Request, filePath string, content io.Reader) (writeInfo, error) {
	if filePath == "" {
		return writeInfo{}, badRequest("the file has no path")
	}
	request := proto.FileRequest{Op: proto.WriteFile, Path: filePath, Metadata: map[string]string{}}
	for name := range r.Header {
		if key, isMetadata := strings.CutPrefix(name, metadataPrefix); isMetadata {
			request.Metadata[strings.ToLower(key)] = r.Header.Get(name)
		}
	}
	entry, err := filesOf(r).Write(r.Context(), request, content)
	if err != nil {
		return writeInfo{}, err
	}
	return writeInfo{Name: path.Base(entry.Path), Type: "file", Path: entry.Path, Metadata: entry.Metadata}, nil
}

// serveSignedFile answers a request for a URL that an SDK has signed with a sandbox's token. The URL does not name the
// sandbox, so each sandbox's token is tried until one gives the same signature.
func (s *Server) serveSignedFile(w http.ResponseWriter, r *http.Request) {
	query := r.URL.Query()
	sandboxes := s.manager.List()
	i := slices.IndexFunc(sandboxes, func(sandbox *ondemand.Sandbox) bool {
		return httpserver.Matches(query.Get("signature"), signatureOf(r, sandbox.Token))
	})
	expiry, err := strconv.ParseInt(query.Get("signature_expiration"), 10, 64)
	hasExpiry := err == nil

	switch {
	case i < 0:
		writeError(w, statusError{http.StatusUnauthorized, errors.New("invalid signature")})
	case hasExpiry && expiry < time.Now().Unix():
		writeError(w, statusError{http.StatusUnauthorized, errors.New("signature is already expired")})
	default:
		s.serveRunning(w, r, sandboxes[i], s.envd)
	}
}

// signatureOf returns the signature that a request for a file must have.
func signatureOf(r *http.Request, token string) string {
	query := r.URL.Query()
	operation := "write"
	if r.Method == http.MethodGet || r.Method == http.MethodHead {
		operation = "read"
	}
	signed := []string{query.Get("path"), operation, query.Get("username"), token}
	if expiry := query.Get("signature_expiration"); expiry != "" {
		signed = append(signed, expiry)
	}
	sum := sha256.Sum256([]byte(strings.Join(signed, ":")))
	return "v1_" + base64.RawStdEncoding.EncodeToString(sum[:])
}
