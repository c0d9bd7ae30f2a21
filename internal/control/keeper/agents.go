package keeper

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/manager"
	"github.com/vivarium-sandbox/vivarium/internal/agent/modelproxy"
	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// This file is the keeper's part in agents and tasks.

var errNoAgents = errors.New("the sandbox was started with no agent")

// agents holds the parts of a keeper that run agents and tasks. A keeper has them if its sandbox declares an agent, or
// if the sandbox used to declare an agent and still has a task queue.
type agents struct {
	manager   *manager.Manager
	queue     *task.Queue
	scheduler *task.Scheduler
}

// openQueue opens the task queue for the rest of the keeper's life, and recovers the tasks that the last
// keeper left running. It returns nil if the sandbox needs no queue.
func (k *keeper) openQueue(sandbox *config.Sandbox) (*task.Queue, error) {
	if len(sandbox.Agents) == 0 && !task.Exists(k.dir) {
		return nil, nil
	}
	queue, err := task.Open(k.ctx, k.dir)
	if err != nil {
		return nil, err
	}
	return queue, queue.Recover(k.ctx)
}

func (k *keeper) startAgents(queue *task.Queue, m *runner.Machine, sandbox *config.Sandbox, keys secret.Keys) error {
	recordCall := func(call modelproxy.Call) {
		if err := queue.RecordCall(call); err != nil {
			k.log.Error("counting a model call", "error", err)
		}
	}
	agentManager := manager.New(m, k.dir, sandbox, keys, recordCall)
	queue.NeedsAttention = k.newTaskNotifier(agentManager.Sandbox)
	scheduler, err := task.StartScheduler(k.ctx, queue, agentManager, k.log)
	if err != nil {
		return err
	}
	k.agents.Store(&agents{manager: agentManager, queue: queue, scheduler: scheduler})
	return nil
}

// updateAgents gives the agents new settings and keys. For a sandbox's first agent, it starts the manager
// and the scheduler.
func (k *keeper) updateAgents(machine *runner.Machine, sandbox *config.Sandbox, keys secret.Keys) error {
	if agents := k.agents.Load(); agents != nil {
		agents.manager.Update(sandbox, keys)
		agents.scheduler.Wake()
		return nil
	}
	queue, err := k.openQueue(sandbox)
	if err != nil {
		return err
	}
	if queue == nil { // the sandbox still has no agents and no tasks
		return nil
	}
	return k.startAgents(queue, machine, sandbox, keys)
}

func (k *keeper) handleCheckAgent(_ http.ResponseWriter, r *http.Request) error {
	agents := k.agents.Load()
	if agents == nil {
		return errNoAgents
	}
	request, err := readJSON[keeperapi.CheckAgentRequest](r)
	if err != nil {
		return err
	}

	// With a nil sandbox, Update only adds the keys, and leaves the settings as they are.
	agents.manager.Update(nil, request.Keys)
	agents.scheduler.Wake() // A queued task may have been waiting for one of these keys.
	_, err = agents.manager.Check(request.Name, request.ForTask)
	return err
}

func (k *keeper) handleRunAgent(w http.ResponseWriter, r *http.Request) error {
	agents := k.agents.Load()
	if agents == nil {
		return errNoAgents
	}
	request, err := readJSON[keeperapi.RunAgentRequest](r)
	if err != nil {
		return err
	}
	cmd := request.Command.Decode()

	if request.Attach {
		if cmd.Terminal == nil {
			return keeperapi.NewError(keeperapi.CodeBadRequest, errors.New("attaching to an agent needs a terminal"))
		}
		return serveCommand(w, func(ctx context.Context, stdio runner.Stdio) (int, error) {
			return agents.manager.Attach(ctx, request.Name, cmd.Terminal.Size, stdio)
		})
	}

	// The agent is checked before serveCommand upgrades the connection. After the upgrade, an error could not be sent as
	// an HTTP response, and only an HTTP response can carry a hint.
	if _, err := agents.manager.Check(request.Name, false /* forTask */); err != nil {
		return err
	}
	return serveCommand(w, func(ctx context.Context, stdio runner.Stdio) (int, error) {
		return agents.manager.RunInteractive(ctx, request.Name, cmd, stdio)
	})
}

func (k *keeper) handleTaskChanged(_ http.ResponseWriter, r *http.Request) error {
	agents := k.agents.Load()
	if agents == nil {
		return errNoAgents
	}
	agents.queue.Publish(task.Event{Type: task.Changed, Task: r.PathValue("id")})
	agents.scheduler.Wake()
	return nil
}

func (k *keeper) handleEvents(w http.ResponseWriter, r *http.Request) error {
	// After each batch the stream pauses, so that an agent cannot keep the stream's clients busy by printing without end.
	const batchInterval = 20 * time.Millisecond
	agents := k.agents.Load()
	if agents == nil {
		return errNoAgents
	}
	withOutput := r.URL.Query().Get("output") == "true"
	subscription := agents.queue.Subscribe(func(e task.Event) bool { return withOutput || e.Type != task.Output })
	defer subscription.Close()

	flush(w) // The response's header tells the client that the stream has begun.
	for {
		select {
		case <-subscription.Ready():
		case <-r.Context().Done():
			return nil
		case <-k.closing:
			return nil
		}
		for _, event := range subscription.Take() {
			writeLine(w, event)
		}
		time.Sleep(batchInterval)
	}
}
