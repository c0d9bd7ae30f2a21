// Package trust works out what a sandbox wants from outside its project, and stores the user's approvals where no
// sandbox can reach them.
package trust

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// A Kind is a category of grant. The values are stored with the user's approvals, so they must not change.
type Kind string

// The kinds of grant.
const (
	// Read lets the guest read a path. The subject is the resolved path.
	Read Kind = "read"
	// Write lets the guest read and change a path. The subject is the resolved path.
	Write Kind = "write"
	// Listen opens a port to other machines. The subject is an address and port, where port 0 means any free port.
	Listen Kind = "listen"
	// Vsock lets the guest reach the host's vsock services. The grant has no subject.
	Vsock Kind = "vsock"
	// Reach lets the guest connect to the host or to a private network. The subject is a rule of allow_private.
	Reach Kind = "reach"
	// Pull lets the host download a container image from its own machine or a private network. The subject is a host name
	// or address, followed by the port if the URL has a port.
	Pull Kind = "pull"
	// Bridge lets the guest join a network bridge. The subject is the bridge's name.
	Bridge Kind = "bridge"
	// Kernel lets the guest share the host's kernel. The subject is the isolation, "container" or "gvisor".
	Kernel Kind = "kernel"
	// Build lets the host evaluate and build Nix code. The subject describes the code.
	Build Kind = "build"
	// Secret lets the sandbox use a secret. The subject says where the value comes from and who receives it.
	Secret Kind = "secret"
	// Unprotect lets the guest write to held files without review. The subject is a quoted pattern, followed by " in "
	// and the resolved path of the pattern's share.
	Unprotect Kind = "unprotect"
	// NoUndo lets the guest change a share without saving the changes for `vivarium undo`. The subject is the share's
	// resolved path.
	NoUndo Kind = "no-undo"
	// Notify lets the host run a command when a task ends or asks a question. The subject is the quoted list of the
	// command's arguments.
	Notify Kind = "notify"
)

// Kinds lists every kind of grant.
var Kinds = []Kind{Read, Write, Listen, Vsock, Reach, Pull, Bridge, Kernel, Build, Secret, Unprotect, NoUndo, Notify}

// A Grant is one thing that a sandbox wants from outside its project.
type Grant struct {
	Kind Kind `json:"kind"`
	// Subject says what the grant is for, such as a path. Its form depends on Kind.
	Subject string `json:"subject,omitempty"`
	// For names the setting that asks for the grant, and is only for display. An approval covers a grant of the same kind
	// and subject, no matter which setting asked for the grant.
	For string `json:"for,omitempty"`
}

// String describes the grant in a phrase that completes "the sandbox wants to". The result is safe to print.
func (g Grant) String() string {
	return termtext.Line(g.action() + " (" + g.For + ")")
}

// action says what the grant allows.
func (g Grant) action() string {
	switch g.Kind {
	case Read:
		return "read " + g.Subject
	case Write:
		return "read, change and delete " + g.Subject
	case Listen:
		return "take connections from other machines on " + g.Subject
	case Unprotect:
		return "write, with no review, to files that the host may run: " + g.Subject
	case NoUndo:
		return "change and delete files in " + g.Subject + " with no way to undo that"
	case Notify:
		return "run " + g.Subject + " on this machine whenever a task ends or asks a question"
	case Reach:
		return "connect to " + g.Subject + ", on this machine or a private network"
	case Pull:
		return "download images from " + g.Subject + ", on this machine or a private network"
	case Bridge:
		return "join the bridge " + g.Subject + " with no policy: the promise of no LAN does not hold there"
	case Build:
		return "build " + g.Subject + ", which can run code on this machine"
	case Secret:
		return "use " + g.Subject
	case Kernel:
		if g.Subject == string(config.GVisor) {
			return "run in a container, which shares the host's kernel through gVisor's: that is weaker isolation than a VM"
		}
		return "run in a container, which shares the host's kernel: one flaw in that lets the guest out"
	case Vsock:
		return "reach any service of the host that listens on vsock"
	}
	return fmt.Sprintf("%s %s", g.Kind, g.Subject)
}

// covers reports whether approving g also approves other. A grant for a directory covers everything in the directory,
// and writing includes reading.
func (g Grant) covers(other Grant) bool {
	switch g.Kind {
	case Read:
		return other.Kind == Read && hostfs.Within(other.Subject, g.Subject)
	case Write:
		return (other.Kind == Read || other.Kind == Write) && hostfs.Within(other.Subject, g.Subject)
	}
	return g.Kind == other.Kind && g.Subject == other.Subject
}

// supersedes reports whether g is a grant for a secret that git_push limits, and old is any grant for the same secret
// and server, with or without limits.
func (g Grant) supersedes(old Grant) bool {
	// The part of a subject before limitsPrefix names the secret's source and the server.
	use, _, isLimited := strings.Cut(g.Subject, limitsPrefix)
	oldUse, _, _ := strings.Cut(old.Subject, limitsPrefix)
	return g.Kind == Secret && old.Kind == Secret && isLimited && use == oldUse
}

// Sort sorts grants in place, and returns a copy without the grants that another grant covers.
func Sort(grants []Grant) []Grant {
	// A grant must come before the grants that it covers. Kinds are in descending order, which puts "write" before "read".
	// Subjects are in ascending order, which puts a directory before its contents.
	slices.SortStableFunc(grants, func(a, b Grant) int {
		return cmp.Or(cmp.Compare(b.Kind, a.Kind), cmp.Compare(a.Subject, b.Subject))
	})

	var kept []Grant
	for _, grant := range grants {
		if !Covered(kept, grant) {
			kept = append(kept, grant)
		}
	}
	return kept
}

// Covered reports whether any of the approved grants covers grant.
func Covered(approved []Grant, grant Grant) bool {
	return slices.ContainsFunc(approved, func(g Grant) bool { return g.covers(grant) })
}
