package config

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"unicode"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/hashicorp/hcl/v2"
	"github.com/zclconf/go-cty/cty"

	"github.com/vivarium-sandbox/vivarium/internal/image/devcontainer"
	"github.com/vivarium-sandbox/vivarium/internal/image/dockerfile"
	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
	"github.com/vivarium-sandbox/vivarium/internal/sys/textfile"
)

// This file decodes the settings that choose what a guest boots.

// These prefixes make an [Image] the path of an archive.
const (
	OCIArchivePrefix    = "oci-archive:"
	DockerArchivePrefix = "docker-archive:"
)

// referenceMarks are the characters that tell a container image, such as "node:22", from a keyword, such as "nixos".
const referenceMarks = ":/@"

// IsContainerImage reports whether the image comes from a registry, an archive or a Dockerfile.
func (i Image) IsContainerImage() bool {
	return i == DockerfileImage || strings.ContainsAny(string(i), referenceMarks)
}

// ArchivePath returns the path of the archive that holds the image, as it is written, or "" if the image is not in an
// archive. [Sandbox.HostPath] makes the path absolute.
func (i Image) ArchivePath() string {
	for _, prefix := range []string{OCIArchivePrefix, DockerArchivePrefix} {
		if archive, ok := strings.CutPrefix(string(i), prefix); ok {
			return archive
		}
	}
	return ""
}

// A Build says how to build a sandbox's image.
type Build struct {
	// Dockerfile is a path relative to [Sandbox.Dir]. It is empty unless the sandbox's image is [DockerfileImage].
	Dockerfile string `json:"dockerfile,omitempty"`
	// Text is the content of the Dockerfile.
	Text string `json:"text,omitempty"`
	// Context is the directory whose files the Dockerfile may copy. [Sandbox.HostPath] makes it absolute.
	Context string `json:"context,omitempty"`
	// Target is the stage to build, or "" for the last stage.
	Target string `json:"target,omitempty"`
	// Args holds the values of the Dockerfile's ARG instructions.
	Args map[string]string `json:"args,omitempty"`
	// Allow lists public destinations that are open only while the image is built.
	Allow []string `json:"allow,omitempty"`
}

// parseImage parses the value of the "image" setting, or of the flag that overrides it. If the value is invalid,
// complaint tells the user what to write instead.
func parseImage(written string) (image Image, complaint string) {
	image = Image(strings.TrimSpace(written))
	keywords := []string{string(AutoImage), string(NixOSImage), string(HostImage)}
	word := strings.ToLower(string(image))
	switch {
	case slices.Contains(keywords, word):
		return Image(word), ""
	case !strings.ContainsAny(word, referenceMarks):
		if meant := hint.Closest(word, keywords); meant != "" {
			return "", fmt.Sprintf("Did you mean %q? For a container image of this name, write %q.", meant, word+":latest")
		}
		return "", fmt.Sprintf(`Did you mean %q? A container image needs a tag. The other choices are "auto", "nixos" `+
			`and "host".`, cmp.Or(word, "ubuntu")+":latest")
	case strings.HasPrefix(word, OCIArchivePrefix) || strings.HasPrefix(word, DockerArchivePrefix):
		if image.ArchivePath() == "" || strings.ContainsFunc(word, unicode.IsControl) {
			return "", `Give the path of the archive, as in "oci-archive:env.tar".`
		}
		return image, ""
	}

	image = Image(strings.TrimPrefix(string(image), "docker://"))
	isRelativePath := strings.HasPrefix(word, ".")
	if _, err := name.ParseReference(string(image)); err != nil || isRelativePath {
		return "", `Write it in lower case as [REGISTRY/]NAME[:TAG][@DIGEST], such as "node:22". ` +
			`For a file, write "oci-archive:PATH" or "docker-archive:PATH".`
	}
	return image, ""
}

func decodeImage(b *block, override string) Image {
	image := AutoImage
	setImage := func(written string, at hcl.Range, summary string) {
		parsed, complaint := parseImage(written)
		if complaint != "" {
			b.add(at, summary, complaint)
			return
		}
		image = parsed
	}
	if v, expr, ok := b.value("image", cty.String, `"node:22"`); ok {
		setImage(v.AsString(), expr.Range(), "Unknown image")
	}
	if override != "" {
		setImage(override, hcl.Range{}, fmt.Sprintf("Unknown image %q", override))
	}
	return image
}

func decodeBuild(b *block) *Build {
	defer b.finish()
	if b.isOmitted() {
		return nil
	}
	build := &Build{
		Dockerfile: parsed(b, "dockerfile", "", `"Dockerfile"`, parseProjectFile),
		Context:    parsed(b, "context", "", `"."`, parseSource),
		Target:     b.line("target", `"dev"`),
		Allow:      decodeRules(b, netrule.AllowSetting, `["deb.debian.org"]`, netrule.ParsePublic),
		Args:       map[string]string{},
	}
	for _, arg := range b.items("args", cty.Map(cty.String), `{ VERSION = "22" }`) {
		if !envPattern().MatchString(arg.key) || strings.ContainsRune(arg.value, 0) {
			b.add(arg.at, "Invalid argument", `Name it with letters, digits and "_", and give it no NUL characters.`)
			continue
		}
		build.Args[arg.key] = arg.value
	}
	return build
}

// parseProjectFile cleans the path of a file that must lie in the project.
func parseProjectFile(written string) (file, complaint string) {
	file = path.Clean(strings.TrimSpace(written))
	if !filepath.IsLocal(file) || file == "." || strings.ContainsFunc(file, unicode.IsControl) {
		return "", "Give the path of a file in the project, relative to the directory of vivarium.hcl."
	}
	return file, ""
}

// chooseImage decides what the guest boots, from the settings image, build and devcontainer, and returns a problem if
// they conflict, as image = "nixos" does with a build block. In a conflict, the image wins and the other setting is
// dropped. That is no mistake if the image is meant as an override: either it comes from a flag (isOverridden), or it
// is in vivarium.local.hcl while the other setting is in vivarium.hcl.
func (s *Sandbox) chooseImage(isOverridden bool) []Problem {
	// A build block implies a Dockerfile, unless the block only adjusts the devcontainer's own build.
	adjustsDevcontainer := s.Build != nil && s.Devcontainer != nil && s.Build.Dockerfile == ""
	hasDockerfile := s.Build != nil && !adjustsDevcontainer
	if s.Image == AutoImage {
		if hasDockerfile {
			s.Image = DockerfileImage
			s.Build.Context = cmp.Or(s.Build.Context, ".")
			s.Build.Dockerfile = cmp.Or(s.Build.Dockerfile, path.Join(s.Build.Context, "Dockerfile"))
		}
		return nil
	}

	var conflict string
	switch {
	case s.Devcontainer != nil && !s.Image.IsContainerImage():
		conflict = "devcontainer"
		s.Devcontainer = nil
	case hasDockerfile:
		conflict = "build"
	default:
		return nil
	}
	s.Build = nil // In either conflict, nothing is left to build.
	// A setup block without a command runs the devcontainer's commands, so it is dropped along with the devcontainer.
	if s.Devcontainer == nil && s.Setup != nil && s.Setup.Command == nil {
		s.Setup = nil
	}

	isOverriddenLocally := s.isInLocalFile("image") && !s.isInLocalFile(conflict)
	if isOverridden || isOverriddenLocally {
		return nil
	}
	return []Problem{{
		Setting: "image",
		Summary: fmt.Sprintf(`"image" does not go with %q`, conflict),
		Detail:  "Each of them says what the guest boots. Remove one of the two.",
	}}
}

// isInLocalFile reports whether a setting is written in vivarium.local.hcl.
func (s *Sandbox) isInLocalFile(setting string) bool {
	source := s.origins[setting].source
	return source != nil && source.name == LocalFileName
}

// needsContainerImage reports whether a sandbox's image is a container image, or will be one once its devcontainer.json
// has been read.
func (s *Sandbox) needsContainerImage() bool {
	return s.Image.IsContainerImage() || s.Devcontainer != nil
}

func (s *Sandbox) imageProblems() []Problem {
	var problems []Problem
	if s.needsContainerImage() && len(s.Modules) > 0 {
		problems = append(problems, Problem{
			Setting: "modules",
			Summary: "Modules need the nixos image",
			Detail:  `This sandbox boots a container image. Use image = "nixos", or remove the modules.`,
		})
	}
	if s.Build != nil && len(s.Build.Allow) > 0 && s.Network.Mode == Bridged {
		problems = append(problems, Problem{
			Setting: "build.allow",
			Summary: `"allow" does not go with mode "bridge"`,
			Detail:  "A guest on a bridge reaches these at all times. Remove the list.",
		})
	}
	return problems
}

// addImageRef records that the sandbox needs something from a registry.
func (s *Sandbox) addImageRef(refs ...string) {
	s.ImageRefs = slices.Compact(slices.Sorted(slices.Values(slices.Concat(s.ImageRefs, refs))))
}

// addOwnImageRef records the sandbox's own image, if the image comes from a registry.
func (s *Sandbox) addOwnImageRef() {
	if s.Image.IsContainerImage() && s.Image != DockerfileImage && s.Image.ArchivePath() == "" {
		s.addImageRef(string(s.Image))
	}
}

var digestPattern = lazy.Regexp(`^sha256:[0-9a-f]{64}$`)

// ImageDigest returns the digest that a reference stands for: the digest in the reference itself, or else its pin in
// the lock file. It returns "" for a reference that is not pinned yet.
func (s *Sandbox) ImageDigest(ref string) string {
	if _, digest, _ := strings.Cut(ref, "@"); digestPattern().MatchString(digest) {
		return digest
	}
	return s.ImagePins[ref]
}

// staticBuildArgs returns the build's arguments without reading the host's environment. Only a devcontainer's arguments
// can refer to the host's variables, and each such variable is treated as unset.
func (s *Sandbox) staticBuildArgs() map[string]string {
	args := map[string]string{}
	for argName, value := range s.Build.Args {
		if s.Devcontainer != nil {
			value = devcontainer.Variables{}.Substitute(value)
		}
		args[argName] = value
	}
	return args
}

// readDockerfile reads and checks the sandbox's Dockerfile, if it has one.
func (s *Sandbox) readDockerfile() []Diagnostic {
	if s.Image != DockerfileImage {
		return nil
	}
	setting := "build.dockerfile"
	if !s.isWritten(setting) && s.Devcontainer != nil {
		setting = "devcontainer" // The Dockerfile's path comes from the devcontainer.json, so point at that setting.
	}
	var err error
	s.Build.Text, err = s.readImageFile(s.Build.Dockerfile)
	if err != nil {
		detail := fmt.Sprintf("Correct the path or the file: %v.", err)
		return s.locate([]Problem{{Setting: setting, Summary: "Cannot read the Dockerfile", Detail: detail}})
	}

	file, err := dockerfile.Parse(s.Build.Text, s.staticBuildArgs(), s.Build.Target)
	if err != nil {
		return diagnoseLine(s.Build.Dockerfile, s.Build.Text, "Invalid Dockerfile", err)
	}
	s.addImageRef(file.Bases()...)
	return nil
}

// readImageFile reads a Dockerfile or a devcontainer.json as UTF-8 with plain line feeds.
func (s *Sandbox) readImageFile(file string) (string, error) {
	if !filepath.IsLocal(file) {
		return "", fmt.Errorf("%s is outside the directory of %s", file, s.File)
	}
	// The content goes into the generated files, so a link must not lead to a file outside the project.
	resolved, err := filepath.EvalSymlinks(filepath.Join(s.Dir, file))
	if err != nil {
		return "", err
	}
	if relative, _ := filepath.Rel(s.Dir, resolved); !filepath.IsLocal(relative) {
		return "", fmt.Errorf("%s is a link that leads out of the project", file)
	}

	content, err := readFile(resolved)
	if err != nil {
		return "", err
	}
	text := strings.ToValidUTF8(string(textfile.Decode(content)), "\uFFFD")
	if len(content) > maxFileSize || strings.ContainsRune(text, 0) {
		return "", fmt.Errorf("%s is not text, or is over 1 MiB", file)
	}
	return strings.ReplaceAll(text, "\r\n", "\n"), nil
}

// diagnoseLine turns a [textfile.LineError] in a file with the given text into a diagnostic.
func diagnoseLine(file, text, summary string, err error) []Diagnostic {
	const maxSnippetLength, maxDetailLength = 200, 2000
	mistake, _ := errors.AsType[textfile.LineError](err)
	lines := strings.Split(text, "\n")
	line := min(max(mistake.Line, 1), len(lines))
	return []Diagnostic{{
		Summary: summary,
		Detail:  shorten(mistake.Message, maxDetailLength),
		File:    file,
		Line:    line,
		Column:  1,
		Snippet: shorten(lines[line-1], maxSnippetLength),
	}}
}
