package task

// This file lets a follow-up continue the conversation that the agent had in the task's previous turn. A turn is the
// task's first prompt, or one follow-up.

import (
	"context"
	"fmt"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/manager"
)

// sessionFile returns the path of the file that holds the agent's session as it was after a turn.
func (r *run) sessionFile(turn int) string {
	return r.queue.Path(r.task.ID, fmt.Sprintf("session-%d.tar", turn))
}

// conversation returns the prompt for the task's current turn. If the previous turn has left a session, conversation
// also returns that session's ID and file. Without a session, the prompt of a follow-up repeats the earlier prompts.
func (r *run) conversation() (prompt, session, sessionFile string) {
	turn := r.task.turn()
	session = r.task.control.Sessions[turn-1] // Sessions is a map, so this gives "" in turn 0.
	sessionFile = r.sessionFile(turn - 1)
	if manager.CanResume(session, sessionFile) {
		return r.task.currentPrompt(), session, sessionFile
	}
	return r.promptForNewSession(), "", ""
}

// promptForNewSession returns the prompt of the current turn for an agent that does not remember the earlier turns. It
// repeats the earlier prompts, except to an agent of kind "command", which always gets the prompt as it was written.
func (r *run) promptForNewSession() string {
	turn := r.task.turn()
	if turn == 0 || r.agent.Kind == config.CommandAgent {
		return r.task.currentPrompt()
	}
	earlier := strings.Join(r.task.prompts()[:turn], "\n\n")
	return "You have worked on this before:\n\n" + earlier + "\n\nNow:\n\n" + r.task.currentPrompt()
}

// setSession records the ID of the agent's session in a turn.
func (c *control) setSession(turn int, session string) {
	if c.Sessions == nil {
		c.Sessions = map[int]string{}
	}
	c.Sessions[turn] = session
}

// saveSession copies the session of the current turn to the host, if the agent has reported a session.
func (r *run) saveSession(ctx context.Context) error {
	turn := r.task.turn()
	if r.task.control.Sessions[turn] == "" {
		return nil
	}
	return r.agents.SaveSession(ctx, r.task.ID, r.agent.Kind, r.sessionFile(turn))
}
