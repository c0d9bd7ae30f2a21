// Package fileserver serves directories of the host to a guest. Each served directory is an export, and
// the exports are the subdirectories of one virtiofs device or, for a container, of one FUSE mount.
//
// Requests come from a hostile kernel, so the server trusts no request to be well formed or to respect a
// mount option. Every access resolves from the root of its export without following a symbolic link, and
// the server runs in a process that the host's kernel confines to the exports.
//
// # Layers
//
// A live export is a directory that the host may change while the guest uses it. Package pathrule gives each path in a
// live export a class: shared, held or hidden. The export has one layer, or directory tree, for each class:
//
//   - The host layer is the user's own directory. Writes to shared paths go there.
//   - The held layer is private. It takes writes to held paths, which wait there for the user's review.
//   - The hidden layer is private. It takes writes to hidden paths, at which the guest never sees the
//     host's files.
//
// The guest sees the three layers merged into one ordinary tree. A path that is held or hidden is called
// guarded.
//
// # Startup
//
// [Start] (start.go) runs in the runner, which is the host process that boots the guest, and starts the server process.
// The server (serve.go) opens the exports (export.go), confines itself (confine.go) and then answers requests. It
// cannot scan the host from inside its confinement, so it asks the runner for the rules through [Callbacks] (rules.go).
//
// # The path of a request
//
//  1. A transport hands over the bytes of one FUSE request: package vhostuser for a VM, or serveFUSE
//     (devfuse.go) for a container. go-fuse decodes the request and calls the method of the same name.
//  2. The replayer (replay.go) answers the few requests that come from the guest's replay thread, and
//     passes all others to the fileSystem (filesystem.go).
//  3. The fileSystem's method takes the server's one lock. The methods are grouped by topic in names.go,
//     file.go, readdir.go, attr.go, xattr.go and tmpfile.go.
//  4. The request's node ID selects a node (node.go), which is a file that the guest has looked up. A node
//     records a parent, a name and an inode, and normally holds no descriptor. At this step a write to a
//     read-only export is refused, and the rules are refreshed if they are old (resolve.go).
//  5. The node's path is opened afresh in each layer (view.go). The result is a directory for the parent
//     and an entry for the last name, each with one fileRef per layer. A fileRef (fileref.go) is an O_PATH
//     descriptor. The entry decides which layer the guest sees, and to which layer a new file goes.
//  6. If the visible file is not the node's inode, the host has replaced the file. The reply is then
//     ESTALE, on which the guest's kernel looks the path up again and retries once (retry.go).
//  7. The operation runs on the descriptor that was checked. modify.go creates and removes entries, copy.go
//     copies a file to another layer, rename.go moves entries, and owner.go records the guest's owners.
//     Before anything in the host layer changes, history.go has package checkpoint save its state for an undo.
//
// Opening a file yields a handle (file.go). Reads, writes and syncs use the handle, and resolve no path.
// They hold the lock only while they find the handle and check it.
//
// # Changes that the host makes
//
// The watcher (watch.go) reads the host's inotify events into a changeQueue (changequeue.go), and tells the runner that
// changes are waiting. The supervisor, vivarium's process in the guest, then fetches events one at a time (events.go)
// and repeats each as a system call, which the replayer answers with success although it changes nothing. That makes
// the guest's kernel raise inotify events of its own, and forget what it has cached of the file (longcache.go).
package fileserver
