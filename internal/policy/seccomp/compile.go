//go:build linux

package seccomp

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/elastic/go-seccomp-bpf/arch"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// The offsets of the fields of struct seccomp_data. The code in this file assumes a little-endian machine.
const (
	numberOffset    = 0
	archOffset      = 4
	argumentsOffset = 16
)

// load returns the instruction that loads the 32-bit word at an offset of struct seccomp_data.
func load(offset uint32) bpf.Instruction { return bpf.LoadAbsolute{Off: offset, Size: 4} }

// compile turns a profile into a BPF filter, which gives each system call the action of the first rule that matches.
// A call that matches no rule gets the profile's default action. If notifyUnmatched is true, such a call is instead
// reported to the process that listens for the filter's notifications.
func compile(profile *specs.LinuxSeccomp, notifyUnmatched bool) ([]bpf.RawInstruction, error) {
	table, err := arch.GetInfo("") // The empty name means this machine's architecture.
	if err != nil {
		return nil, err
	}
	defaultReturn, err := compileAction(profile.DefaultAction, profile.DefaultErrnoRet)
	if err != nil {
		return nil, err
	}
	if notifyUnmatched {
		defaultReturn.Val = unix.SECCOMP_RET_USER_NOTIF
	}

	code := prologue(table)
	numbers := numbersByName(table)
	for _, rule := range profile.Syscalls {
		body, err := compileRule(rule)
		if err != nil {
			return nil, err
		}
		for _, name := range rule.Names {
			number, known := numbers[name]
			if !known {
				continue // A profile names the system calls of every architecture.
			}
			// Run the body if the call has this number, and otherwise jump over it.
			code = append(code, bpf.JumpIf{Cond: bpf.JumpEqual, Val: uint32(number), SkipFalse: uint8(len(body))})
			code = append(code, body...)
		}
	}

	if len(code) >= unix.BPF_MAXINSNS {
		return nil, errors.New("it has more rules than the kernel accepts")
	}
	return bpf.Assemble(append(code, defaultReturn))
}

// prologue returns the code that starts every filter, and that leaves the system call's number loaded.
//
// The code fails a call with ENOSYS if the call is newer than table, or if it uses another ABI, because each ABI
// numbers its calls differently. The error is ENOSYS because a C library falls back to an older call only if the newer
// call seems not to exist.
func prologue(table *arch.Info) []bpf.Instruction {
	returnENOSYS := bpf.RetConstant{Val: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)}
	maxNumber := slices.Max(slices.Collect(maps.Keys(table.SyscallNumbers)))
	return []bpf.Instruction{
		load(archOffset),
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: uint32(table.ID), SkipTrue: 1},
		returnENOSYS,
		load(numberOffset),
		bpf.JumpIf{Cond: bpf.JumpGreaterThan, Val: uint32(maxNumber), SkipFalse: 1},
		returnENOSYS,
	}
}

// compileRule returns code that returns the rule's action if the rule's conditions hold. Otherwise the code falls
// through, with the system call's number loaded again.
func compileRule(rule specs.LinuxSyscall) ([]bpf.Instruction, error) {
	action, err := compileAction(rule.Action, rule.ErrnoRet)
	if err != nil {
		return nil, err
	}
	if len(rule.Args) == 0 {
		return []bpf.Instruction{action}, nil
	}

	alternatives, err := alternativesOf(rule)
	if err != nil {
		return nil, err
	}
	var code []bpf.Instruction
	for _, conditions := range alternatives {
		// The block is built backwards, because a condition that fails has to skip the rest of the block.
		block := []bpf.Instruction{action}
		for _, condition := range slices.Backward(conditions) {
			test, err := compileCondition(condition, uint8(len(block)))
			if err != nil {
				return nil, err
			}
			block = append(test, block...)
		}
		code = append(code, block...)
	}
	return append(code, load(numberOffset)), nil
}

// alternativesOf groups a rule's conditions, so that the rule matches if all the conditions of any group hold. Usually
// there is one group. As in runc, if two conditions are on the same argument, every condition is a group of its own.
func alternativesOf(rule specs.LinuxSyscall) ([][]specs.LinuxSeccompArg, error) {
	const (
		maxArguments = 6
		// maxConditions keeps a rule's code short enough to jump over. A conditional jump skips at most 255 instructions.
		maxConditions = 4 * maxArguments
	)

	arguments := map[uint]bool{}
	for _, condition := range rule.Args {
		if condition.Index >= maxArguments || len(rule.Args) > maxConditions {
			return nil, fmt.Errorf("the rule for %q has too many conditions, or an invalid argument index", rule.Names)
		}
		arguments[condition.Index] = true
	}

	repeatsArgument := len(arguments) < len(rule.Args)
	if repeatsArgument {
		return slices.Collect(slices.Chunk(rule.Args, 1)), nil
	}
	return [][]specs.LinuxSeccompArg{rule.Args}, nil
}

// comparisons says, for each operator, whether it holds when the argument is less than, equal to or greater than the
// condition's value.
var comparisons = map[specs.LinuxSeccompOperator]struct{ less, equal, greater bool }{
	specs.OpEqualTo:      {equal: true},
	specs.OpNotEqual:     {less: true, greater: true},
	specs.OpLessThan:     {less: true},
	specs.OpLessEqual:    {less: true, equal: true},
	specs.OpGreaterThan:  {greater: true},
	specs.OpGreaterEqual: {equal: true, greater: true},
}

// compileCondition returns code that falls through if a condition holds, and otherwise jumps over the next skip
// instructions after that code. BPF has 32-bit registers, so the code compares the two halves of the argument
// separately.
func compileCondition(condition specs.LinuxSeccompArg, skip uint8) ([]bpf.Instruction, error) {
	offset := argumentsOffset + 8*uint32(condition.Index)
	loadLow := load(offset)
	loadHigh := load(offset + 4)
	valueLow := uint32(condition.Value)
	valueHigh := uint32(condition.Value >> 32)

	if condition.Op == specs.OpMaskedEqual {
		// For this operator, Value is the mask and ValueTwo is the value to compare with.
		// If the high half differs, the first jump also has to skip the 3 instructions for the low half.
		want := condition.ValueTwo & condition.Value
		return []bpf.Instruction{
			loadHigh,
			bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: valueHigh},
			bpf.JumpIf{Cond: bpf.JumpEqual, Val: uint32(want >> 32), SkipFalse: 3 + skip},
			loadLow,
			bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: valueLow},
			bpf.JumpIf{Cond: bpf.JumpEqual, Val: uint32(want), SkipFalse: skip},
		}, nil
	}

	holds, known := comparisons[condition.Op]
	if !known {
		return nil, fmt.Errorf("it has the unknown comparison %q", condition.Op)
	}

	// Each jump's distance is the number of instructions left in this code, plus skip if the outcome fails the condition.
	ifLess := skipUnless(holds.less, skip)
	ifEqual := skipUnless(holds.equal, skip)
	ifGreater := skipUnless(holds.greater, skip)
	return []bpf.Instruction{
		loadHigh,
		bpf.JumpIf{Cond: bpf.JumpGreaterThan, Val: valueHigh, SkipTrue: 4 + ifGreater},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: valueHigh, SkipFalse: 3 + ifLess},
		loadLow,
		bpf.JumpIf{Cond: bpf.JumpGreaterThan, Val: valueLow, SkipTrue: 1 + ifGreater},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: valueLow, SkipTrue: ifEqual, SkipFalse: ifLess},
	}, nil
}

func skipUnless(holds bool, skip uint8) uint8 {
	if holds {
		return 0
	}
	return skip
}

// returnValues maps each supported action of a profile to the value that a filter returns for the action.
var returnValues = map[specs.LinuxSeccompAction]uint32{
	specs.ActAllow:       unix.SECCOMP_RET_ALLOW,
	specs.ActErrno:       unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM),
	specs.ActLog:         unix.SECCOMP_RET_USER_NOTIF,
	specs.ActKill:        unix.SECCOMP_RET_KILL_THREAD,
	specs.ActKillThread:  unix.SECCOMP_RET_KILL_THREAD,
	specs.ActKillProcess: unix.SECCOMP_RET_KILL_PROCESS,
	specs.ActTrap:        unix.SECCOMP_RET_TRAP,
	specs.ActTrace:       unix.SECCOMP_RET_TRACE,
}

// compileAction returns the instruction that ends a filter with an action. For an action that fails the system call,
// errno replaces the default of EPERM unless errno is nil.
func compileAction(action specs.LinuxSeccompAction, errno *uint) (bpf.RetConstant, error) {
	value, known := returnValues[action]
	if !known {
		return bpf.RetConstant{}, fmt.Errorf("it has the action %q, which a jail cannot take", action)
	}
	if action == specs.ActErrno && errno != nil {
		value = unix.SECCOMP_RET_ERRNO | (uint32(*errno) & unix.SECCOMP_RET_DATA)
	}
	return bpf.RetConstant{Val: value}, nil
}
