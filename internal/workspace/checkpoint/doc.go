// Package checkpoint keeps the history of a guest's changes to the user's files, and undoes them.
//
// A checkpoint is only a mark in time, so making one copies nothing. Before the file server changes a file of the
// host, it asks a [Recorder], which saves the file's previous state under the current checkpoint. To go back to a
// checkpoint, an undo gives each path the earliest state that was saved since that checkpoint. An undo is itself
// recorded as a checkpoint, which is how it can be redone.
//
// # Names and files
//
// The history records names and files separately. For a name, it records which file the name led to. For a regular
// file, it saves the content at most once in a checkpoint, and only when the content is about to be lost:
//
//   - Before the first write, the content is copied. The copy is a reflink if the file system has them.
//   - Before a name is removed, the file is parked, which means that the history makes a hard link to the file. If the
//     history is on another file system, the content is copied instead.
//
// So a rename saves no content, and hard links are restored as hard links. And since a copy is made before any write, a
// file with no copy since a checkpoint still has the content that it had then, whether it is in a share or is parked.
//
// # The host's own edits
//
// The history also records the state in which the guest left each name and each file. If the state is different later,
// the host has changed it. When the guest is about to change such a file again, the Recorder starts a new checkpoint,
// so that the user's version is saved too. Within one checkpoint, therefore, only the guest has changed a path.
//
// # The stored format
//
//	head               The [head], which is also the file that is locked.
//	N/checkpoint.json  The description of the checkpoint with the ID N. It is missing while N is being merged into the
//	                   checkpoint before it.
//	N/journal          The records of journal.go.
//	N/ID.copy          The content that the file with this [fileID] had before its first change in N. A symbolic link
//	                   in its place means that the copy was dropped to make room.
//	N/ID.parked        A hard link to the file with this fileID.
//
// Nothing is synced to the disk. The history survives the death of any process, but a power cut can lose the latest
// records.
package checkpoint
