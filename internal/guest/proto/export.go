package proto

// An Export is a directory, or a single read-only file, that the host's file server lets the guest see.
type Export struct {
	// Name is the export's name at the root of the virtiofs device.
	Name string `json:"name"`
	// Path is the path on the host. It is absolute, and has no symbolic links in it.
	Path     string `json:"path"`
	Writable bool   `json:"writable,omitempty"`
	// Owner is the user and group that the guest sees on every file, unless the guest has changed that file's owner.
	Owner uint32 `json:"owner"`
	// Live says that the export holds the user's own files. The host may edit those files while the guest runs. Each path
	// is shared (the guest's writes reach the host), held (they wait for the user's review) or hidden (the guest has its
	// own files there).
	Live bool `json:"live,omitempty"`
	// Uncached makes the guest ask the file server about a live export's files on every access. gVisor needs this:
	// if the host replaces a cached file, gVisor returns an error instead of looking the name up again. Such a
	// guest cannot replay a [FileEvent] either, so the host does not watch the export for changes.
	Uncached bool `json:"uncached,omitempty"`
	// LongCache lets the guest cache the files of a live export for minutes. It is for VMs only, because a
	// container cannot act on [DropCaches].
	LongCache bool `json:"long_cache,omitempty"`
	// Recorded means that each change below Path is recorded in the sandbox's history before the file server makes the
	// change, so that the user can undo it.
	Recorded bool `json:"recorded,omitempty"`
	// Objects says that the export is a directory of git objects. The shares' path rules do not apply to such an export.
	Objects bool `json:"objects,omitempty"`
	// Held and Hidden are directories on the host. They receive the guest's writes to held paths and to hidden paths,
	// which must not reach Path. A writable export sets both, and also Bases.
	Held   string `json:"held,omitempty"`
	Hidden string `json:"hidden,omitempty"`
	// Bases is a directory on the host. For each held file, it records the version of the host's file that the guest
	// started from.
	Bases string `json:"bases,omitempty"`
	// OwnerTable lets the guest change the owners of files. If it is empty, every file belongs to Owner, and chown does
	// nothing. The file server records a new owner in an extended attribute or, if the file cannot carry one, in the
	// directory OwnerTable. All exports that set OwnerTable set the same directory.
	OwnerTable string `json:"owner_table,omitempty"`
	// Only lists the entries of the export's top directory to serve. If Only is nil, every entry is served.
	Only []string `json:"only,omitempty"`
	// Public restricts the export to files that any user of the host could read.
	Public bool `json:"public,omitempty"`
	// ForAll lets every user of the guest read what the owner can read, whatever the host's umask is.
	ForAll bool `json:"for_all,omitempty"`
	// Loader, unless it is the zero value, makes the executables of a read-only export name another dynamic loader. The
	// executables can then run even if the guest's own C library is different, or missing.
	Loader Loader `json:"loader,omitzero"`
}

// A Loader replaces From, the path of the host's dynamic loader, with To, a path in the guest. The path is overwritten
// in place, so To must not be longer than From.
type Loader struct{ From, To string }
