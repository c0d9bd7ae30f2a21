package hiddendir

import (
	"maps"
	"slices"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// An operation is what a system call does to a directory.
type operation int

const (
	makeDir operation = iota
	removeDir
	rename
)

// A signature describes an intercepted system call.
type signature struct {
	operation operation
	// hasDirFD means that each path comes after the descriptor of the directory that the path is relative to.
	hasDirFD bool
	// hasFlags means that the last argument has flags for a rename.
	hasFlags bool
}

// signatures returns the intercepted system calls by number.
func signatures() map[int32]signature {
	all := map[int32]signature{
		unix.SYS_MKDIRAT:   {operation: makeDir, hasDirFD: true},
		unix.SYS_UNLINKAT:  {operation: removeDir, hasDirFD: true},
		unix.SYS_RENAMEAT:  {operation: rename, hasDirFD: true},
		unix.SYS_RENAMEAT2: {operation: rename, hasDirFD: true, hasFlags: true},
	}
	maps.Copy(all, legacySignatures)
	return all
}

// syscallFilter returns a seccomp filter that sends the calls of [signatures] to the filter's listener, except for an
// unlinkat of a file. It allows all other calls, including those of 32-bit programs.
func syscallFilter() []bpf.RawInstruction {
	// These are offsets in struct seccomp_data, on a little-endian machine.
	const numberOffset, archOffset, thirdArgumentOffset = 0, 4, 32
	allow := bpf.RetConstant{Val: unix.SECCOMP_RET_ALLOW}
	notify := bpf.RetConstant{Val: unix.SECCOMP_RET_USER_NOTIF}

	// Allow every call of another architecture, and then load the call's number.
	code := []bpf.Instruction{
		bpf.LoadAbsolute{Off: archOffset, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: auditArch, SkipTrue: 1},
		allow,
		bpf.LoadAbsolute{Off: numberOffset, Size: 4},
	}
	for _, number := range slices.Sorted(maps.Keys(signatures())) {
		body := []bpf.Instruction{notify}
		if number == unix.SYS_UNLINKAT { // Notify only if the flags have AT_REMOVEDIR.
			body = []bpf.Instruction{
				bpf.LoadAbsolute{Off: thirdArgumentOffset, Size: 4},
				bpf.JumpIf{Cond: bpf.JumpBitsSet, Val: unix.AT_REMOVEDIR, SkipTrue: 1},
				allow,
				notify,
			}
		}
		// Run body if the number matches, and otherwise skip it.
		code = append(code, bpf.JumpIf{Cond: bpf.JumpEqual, Val: uint32(number), SkipFalse: uint8(len(body))})
		code = append(code, body...)
	}
	filter, _ := bpf.Assemble(append(code, allow)) // These instructions are all valid.
	return filter
}
