// Package templates holds the text of the generated files.
package templates

import "embed"

// Files are text/template sources, each named after its output plus ".tmpl".
//
//go:embed *.tmpl
var Files embed.FS
