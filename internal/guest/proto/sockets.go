package proto

import "net/netip"

// TaskVariable is the environment variable that holds the ID of the task that a process belongs to.
const TaskVariable = "VIVARIUM_TASK"

// Sockets is what a guest says about its TCP sockets.
type Sockets struct {
	// Listening holds the ports on which a process other than the supervisor listens.
	Listening []uint16 `json:"listening,omitempty"`
	// OfTasks holds the connections that tasks have open to servers whose names they have looked up in DNS.
	OfTasks []TaskConnection `json:"of_tasks,omitempty"`
}

// A TaskConnection is a TCP connection that a process of a task has opened.
type TaskConnection struct {
	Task   string         `json:"task"`
	Remote netip.AddrPort `json:"remote"`
}

// Truncated returns s with at most 256 entries in each list, which is more than a person could want to see.
func (s Sockets) Truncated() Sockets {
	const maxEntries = 256
	return Sockets{
		Listening: s.Listening[:min(len(s.Listening), maxEntries)],
		OfTasks:   s.OfTasks[:min(len(s.OfTasks), maxEntries)],
	}
}
