package tasks

import (
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// Transcript implements [Service].
func (l *Local) Transcript(_ context.Context, t Task) ([]byte, error) {
	return os.ReadFile(t.Transcript)
}

// Log implements [Service]. It boots nothing.
func (l *Local) Log(ctx context.Context, t Task, opts LogOptions) error {
	q := QueueOf(t)
	progress := q.Progress(t.ID)
	watcher := newWatcher(ctx, true /* withOutput */)
	defer watcher.close()

	for {
		// t was loaded before this read of the transcript. So if t.Finished is true, no output can be missed.
		if err := writeProgress(progress, opts); err != nil {
			return err
		}
		if !opts.Follow || t.Finished {
			return nil
		}
		if !t.Standalone() && !q.Dir.KeeperAlive() {
			return hint.Wrap(fmt.Errorf("sandbox %q is not running", q.Dir.Name), "`vivarium task wait` starts it")
		}
		if err := watcher.awaitChange([]Task{t}); err != nil {
			return err
		}
		if err := Refresh(ctx, &t); err != nil {
			return err
		}
	}
}

// writeProgress writes the entries that have been added to a transcript since the last call.
func writeProgress(progress *task.Progress, opts LogOptions) error {
	if opts.Raw {
		return progress.Raw(func(line []byte) error {
			_, err := opts.Output.Write(line)
			return err
		})
	}
	return progress.Read(func(lines string) error {
		_, err := io.WriteString(opts.Output, lines)
		return err
	})
}

// FollowAll writes the progress of every task that runs, until ctx is cancelled. Each line starts with the
// ID of its task. If agent is not empty, only that agent's tasks are followed.
//
// FollowAll polls, because it must also notice tasks and sandboxes that do not exist yet.
func (l *Local) FollowAll(ctx context.Context, agent string, output io.Writer) error {
	const recentTasks = 200 // finished tasks are listed too, since a quick task may never be seen running
	start := time.Now()
	followed := map[string]*task.Progress{}

	for ctx.Err() == nil {
		list, err := l.List(ctx, task.Filter{Agent: agent, Limit: recentTasks})
		if ctx.Err() != nil {
			break
		}
		if err != nil {
			return err
		}
		for _, t := range list.Tasks {
			endedBeforeStart := t.Finished && !t.Ended.After(start)
			if followed[t.ID] == nil && !endedBeforeStart {
				followed[t.ID] = QueueOf(t).Progress(t.ID)
			}
		}
		for id, progress := range followed {
			if err := writePrefixed(output, progress, id+" "); err != nil {
				return err
			}
			isStillListed := slices.ContainsFunc(list.Tasks, func(t Task) bool { return t.ID == id })
			if !isStillListed {
				delete(followed, id)
			}
		}
		_ = task.SleepOnePoll(ctx) // It fails only if ctx is cancelled, which ends the loop.
	}
	return nil
}

func writePrefixed(output io.Writer, progress *task.Progress, prefix string) error {
	return progress.Read(func(lines string) error {
		var prefixed strings.Builder
		for line := range strings.Lines(lines) {
			prefixed.WriteString(prefix + line)
		}
		_, err := io.WriteString(output, prefixed.String())
		return err
	})
}
