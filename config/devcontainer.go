package config

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/image/devcontainer"
	"github.com/vivarium-sandbox/vivarium/internal/policy/caps"
)

// This file fills in a sandbox from its devcontainer.json. If both files have a setting, vivarium.hcl wins.
//
// The environment, users and lifecycle commands of the devcontainer.json are not filled in here. They also depend on
// the image, and on variables of the host that need approval, so they are worked out when the image is built.

// A Devcontainer is the devcontainer.json that a sandbox is based on.
type Devcontainer struct {
	// Path is relative to [Sandbox.Dir].
	Path string `json:"path"`
	// Text is the content of the file.
	Text string `json:"text,omitempty"`
	// Ignored names each property of the file that has no effect.
	Ignored []string `json:"ignored,omitempty"`
	// FeatureDirs are the directories of the features that lie in the project, relative to [Sandbox.Dir].
	FeatureDirs []string `json:"feature_dirs,omitempty"`
}

const (
	// DirNameVariable may appear in a [Share.Target] that comes from a devcontainer.json. It stands for the base name of
	// [Sandbox.Dir]. Loading does not substitute it, so that the generated files are the same in every checkout.
	DirNameVariable = devcontainer.DirNameVariable
	// DevcontainerMountPrefix starts the name of each share that comes from the mounts of a devcontainer.
	DevcontainerMountPrefix = "devcontainer-mount-"
	// DevcontainerService is the name of the service that runs a devcontainer's postStartCommand and postAttachCommand.
	DevcontainerService = "devcontainer"
)

func decodeDevcontainer(b *block) *Devcontainer {
	file := parsed(b, "devcontainer", "", `".devcontainer/devcontainer.json"`, parseProjectFile)
	if file == "" {
		return nil
	}
	return &Devcontainer{Path: file}
}

// readDevcontainer reads the sandbox's devcontainer.json, if it has one, and fills in the sandbox from it.
func (s *Sandbox) readDevcontainer() []Diagnostic {
	d := s.Devcontainer
	if d == nil {
		return nil
	}
	var err error
	d.Text, err = s.readImageFile(d.Path)
	if err != nil {
		detail := fmt.Sprintf("Give the path of the devcontainer.json itself, or correct the file: %v.", err)
		return s.locate([]Problem{{Setting: "devcontainer", Summary: "Cannot read the devcontainer", Detail: detail}})
	}
	file, err := devcontainer.Parse(d.Text)
	if err != nil {
		return diagnoseLine(d.Path, d.Text, "Invalid devcontainer", err)
	}

	d.Ignored = file.Ignored
	for _, use := range []func(*devcontainer.Config) string{s.useImage, s.useFeatures, s.useWorkspace} {
		if complaint := use(file); complaint != "" {
			return s.locate([]Problem{{Setting: "devcontainer", Summary: "Cannot use " + d.Path, Detail: complaint}})
		}
	}
	s.usePorts(file)
	s.useMounts(file)
	return s.locate(s.backendProblems()) // Check again, because the devcontainer has added settings.
}

// projectPath turns a path that is written in the devcontainer.json into a path that is relative to s.Dir. An absolute
// path stays as it is.
func (s *Sandbox) projectPath(written string) string {
	if inProject, ok := strings.CutPrefix(written, "${localWorkspaceFolder}"); ok {
		return path.Join(".", inProject)
	}
	if path.IsAbs(written) {
		return written
	}
	return path.Join(path.Dir(s.Devcontainer.Path), written)
}

// useImage takes the sandbox's image or Dockerfile from the devcontainer. If it cannot, the result tells the user why.
func (s *Sandbox) useImage(file *devcontainer.Config) string {
	if s.Image != AutoImage {
		return "" // The configuration or a flag has already chosen the image.
	}
	if file.Build.Dockerfile != "" {
		s.Image = DockerfileImage
		s.Build = cmp.Or(s.Build, &Build{})
		s.Build.Dockerfile = s.projectPath(file.Build.Dockerfile)
		s.Build.Context = cmp.Or(s.Build.Context, s.projectPath(file.Build.Context))
		s.Build.Target = cmp.Or(s.Build.Target, file.Build.Target)
		args := map[string]string{}
		maps.Copy(args, file.Build.Args)
		maps.Copy(args, s.Build.Args) // The build block's arguments win.
		s.Build.Args = args
		return ""
	}

	ref := devcontainer.Variables{}.Substitute(file.Image) // With no variables given, each gets its default.
	if ref != file.Image {
		s.Devcontainer.Ignored = append(s.Devcontainer.Ignored, "the variables in image (their defaults are used)")
	}
	if ref == "" {
		return `It names neither an "image" nor a "build.dockerfile". Add one there, or set image here.`
	}
	if !strings.ContainsAny(ref, referenceMarks) {
		ref += ":latest" // parseImage would take a bare name, such as "ubuntu", for a misspelled keyword.
	}
	image, complaint := parseImage(ref)
	if complaint != "" || image.ArchivePath() != "" {
		return fmt.Sprintf("Its image %q is not a reference to a registry. Correct it, or set image here.", file.Image)
	}
	s.Image = image
	s.addOwnImageRef()
	return ""
}

// useFeatures records the registry reference or the directory of each of the devcontainer's features. If it cannot, the
// result tells the user why.
func (s *Sandbox) useFeatures(file *devcontainer.Config) string {
	if len(file.Features) > 0 && s.Image.ArchivePath() != "" {
		return "Its features cannot be added to an image in an archive. Use an image of a registry, or a Dockerfile."
	}
	for _, id := range slices.Sorted(maps.Keys(file.Features)) {
		if !devcontainer.IsLocalFeature(id) {
			s.addImageRef(devcontainer.FeatureRef(id))
			continue
		}
		dir := s.projectPath(id)
		if !filepath.IsLocal(dir) {
			return fmt.Sprintf("Its feature %q lies outside the project. Move the feature beside the file.", id)
		}
		s.Devcontainer.FeatureDirs = append(s.Devcontainer.FeatureDirs, dir)
	}
	return ""
}

// useWorkspace takes the workspace's target from the devcontainer. If it cannot, the result tells the user why.
func (s *Sandbox) useWorkspace(file *devcontainer.Config) string {
	if s.isWritten("workspace.target") {
		return ""
	}
	target, complaint := parseTarget(devcontainer.Variables{}.Substitute(file.WorkspaceTarget))
	if complaint != "" {
		return "Its workspaceFolder or workspaceMount cannot be used. " + complaint +
			" You can also set workspace { target } here."
	}
	s.Workspace.Target = target
	return ""
}

func (s *Sandbox) usePorts(file *devcontainer.Config) {
	for _, port := range file.Ports {
		forward := Forward{Name: fmt.Sprint("port-", port), Guest: port}
		isDeclared := func(f Forward) bool { return f.Guest == port || f.Name == forward.Name }
		if !slices.ContainsFunc(s.Network.Forwards, isDeclared) {
			s.Network.Forwards = append(s.Network.Forwards, forward)
		}
	}
	slices.SortFunc(s.Network.Forwards, func(a, b Forward) int { return strings.Compare(a.Name, b.Name) })
}

// useMounts turns each bind mount into a share. As with any share, the user must then approve a source that is
// outside the project.
func (s *Sandbox) useMounts(file *devcontainer.Config) {
	variables := devcontainer.Variables{WorkspaceFolder: s.Workspace.Target}
	for i, mount := range file.Mounts {
		source, sourceComplaint := parseSource(mount.Source)
		target, targetComplaint := parseTarget(variables.Substitute(mount.Target))
		share := Share{Name: fmt.Sprint(DevcontainerMountPrefix, i+1), Source: source, Target: target, Mode: ReadWrite}
		if mount.ReadOnly {
			share.Mode = ReadOnly
		}

		var whyIgnored string
		switch {
		case !caps.Of(s.Backend()).HasShares:
			whyIgnored = s.Backend() + " has no shares"
		case sourceComplaint != "" || targetComplaint != "":
			whyIgnored = "its source or target is not allowed for a share"
		case slices.ContainsFunc(s.Mounts(), func(m Share) bool { return m.Target == target || m.Name == share.Name }):
			whyIgnored = "another share is mounted there"
		default:
			s.Shares = append(s.Shares, share)
			continue
		}
		ignored := fmt.Sprintf("the mount at %s (%s)", mount.Target, whyIgnored)
		s.Devcontainer.Ignored = append(s.Devcontainer.Ignored, ignored)
	}
}

// Warnings returns the warnings about a valid sandbox. A warning can quote the project's files, so escape its control
// characters before printing it.
func (s *Sandbox) Warnings() []string {
	if s.Devcontainer == nil || len(s.Devcontainer.Ignored) == 0 {
		return nil
	}
	ignored := strings.ReplaceAll(strings.Join(s.Devcontainer.Ignored, ", "), "\n", " ")
	return []string{fmt.Sprintf("warning: sandbox %q ignores these parts of %s: %s", s.Name, s.Devcontainer.Path, ignored)}
}
